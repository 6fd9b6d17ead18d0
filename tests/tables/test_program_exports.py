"""Tables as DOE and simulation programs export them."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc

import vitalfew
from tests.support.table_scoring import approx_shares, assess_table, parametrize_interface, score_table
from vitalfew import InputError, read_table
from vitalfew.tables import read
from vitalfew.tables.cells import parse_cell
from vitalfew.tables.load import load_table
from vitalfew.tables.spec import TableSpec

X = qmc.LatinHypercube(3, rng=0).random(60).round(5)
Y = (2 * X[:, 0] + X[:, 1]).round(5)
FACTORS = ["Temp", "Press", "Time", "Speed"]


def format_lines(*columns, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def write_and_load(study, text, outputs, **keys):
    study.write("runs.csv", text)
    return load_table(TableSpec(path="runs.csv", outputs=outputs, **keys), study.directory)


def build_factorial():
    """Two levels of four factors and three centre points, in random order."""
    rng = np.random.default_rng(0)
    coded = np.array([*product((-1, 1), repeat=4), *[(0,) * 4] * 3])
    table = pd.DataFrame(coded * (25, 1, 10, 100) + (175, 2, 30, 300), columns=FACTORS)
    table["Yield"] = (60 + 4 * coded[:, 3] + 2 * coded[:, 2] + rng.normal(0, 0.1, 19)).round(2)
    order = rng.permutation(19)
    return table.iloc[order].reset_index(drop=True), coded[order], order + 1


def build_export(program):
    table, coded, standard = build_factorial()
    count, corner = np.arange(1, 20), coded.any(axis=1)
    added = {
        "Minitab": {"StdOrder": standard, "RunOrder": count, "CenterPt": corner + 0, "Blocks": 1},
        "Minitab with fits": {
            "StdOrder": standard,
            "RunOrder": count,
            "PtType": corner + 0,
            "FITS1": table.Yield.round(),
        },
        "JMP": {
            "Pattern": ["".join("0+−"[i] for i in row) for row in coded],
            "Pred Formula Yield": table.Yield.round(),
        },
        "Design-Expert": {
            "Std": standard,
            "Run": count,
            "Space Type": np.where(corner, "Factorial", "Center"),
        },
        "optiSLang": {
            "Design": count * 2,
            "Feasible": table.Yield < 62,
            "Duplicates": "",
            "Status": "Succeeded",
        },
        "pandas": {"": standard},
        "pandas, appended": {"": count % 9},
    }[program]
    return pd.concat([pd.DataFrame(added), table], axis=1)


@parametrize_interface
def test_minitab_bookkeeping_is_not_scored(study, interface):
    result = score_table(study, interface, build_export("Minitab"), "Yield")
    assert (list(result.scores), result.rows) == (FACTORS, 19)
    assert "inseparable" not in result.messages
    assert result.scores == pytest.approx({"Temp": 0, "Press": 0, "Time": 0.2, "Speed": 0.8}, abs=0.02)


@pytest.mark.parametrize(
    "program", ["Minitab with fits", "JMP", "Design-Expert", "optiSLang", "pandas", "pandas, appended"]
)
def test_only_factors_are_inputs(study, program):
    table = write_and_load(study, build_export(program).to_csv(index=False), "Yield")
    pd.testing.assert_frame_equal(table.inputs.reset_index(drop=True), build_factorial()[0][FACTORS])
    for frame in (read_table("runs.csv"), pd.read_csv("runs.csv")):
        result = vitalfew.score(frame.drop(columns="Yield"), frame.Yield, technique="ridge", std=False)
        assert list(result.scores.dropna().index) == FACTORS


def test_design_expert_header_has_three_rows(study):
    body = build_export("Design-Expert").to_csv(index=False, header=False)
    head = ",,,Factor 1,Factor 2,Factor 3,Factor 4,Response 1\n"
    head += "Std,Run,Space Type,A:Temp,B:Press,C:Time,D:Speed,Yield\n"
    table = write_and_load(study, head + ",,,deg C,bar,min,rpm,%\n" + body, "yield", ignore="Press")
    assert list(table.inputs) == ["A:Temp", "C:Time", "D:Speed"] and len(table.inputs) == 19


@parametrize_interface
def test_blocks_are_unordered_factor(study, interface):
    count, blocks = np.arange(1, 61), np.resize([1, 2, 3], 60)
    text = format_lines(count, count, blocks, X[:, 0], X[:, 0] + (blocks == 2))
    result = score_table(study, interface, "StdOrder,RunOrder,Blocks,a,y\n" + text, "y")
    assert result.scores == approx_shares(Blocks=2 / 9, a=1 / 12)
    assert set(load_table(TableSpec(path="runs.csv", outputs="y"), study.directory).inputs.Blocks) == {*"123"}


def test_factors_named_like_bookkeeping_are_kept(study):
    table = pd.DataFrame(
        {
            "Design": np.resize([1, 2, 3], 60),
            "Pattern": np.resize(["grid", "gyroid", "lines", "cubic"], 60),
            "state": np.resize(["idle", "running", "running", "idle", "idle"], 60),
            "Std": X[:, 0],
            "Run": X[:, 1],
            "duration": X[:, 2],
        }
    )
    assert list(write_and_load(study, table.assign(y=Y).to_csv(index=False), "y").inputs) == list(table)
    assert list(assess_table(table, Y).scores) == list(table)
    assert (
        "RunOrder"
        in write_and_load(study, build_export("Minitab").to_csv(), "Yield", inputs=["RunOrder"]).inputs
    )


LEGEND = {
    "P1": "width [mm]",
    "P2": "height [mm]",
    "P3": "fillet [mm]",
    "P4": "stress [MPa]",
    "P5": "mass [kg]",
}
VALUES = dict(zip(LEGEND, [*X.T, Y, X[:, 2] + 1], strict=True))
FIRST = ["P1", "P2", "P3", "P4"]


def format_ansys(names, rows, legend=LEGEND, values=VALUES):
    labels = ",".join(f"{name} - {legend[name]}" for name in names)
    head = f"# \n# The parameters defined in the project are:\n# ,{labels}\n# \nName,{','.join(names)}\n"
    return head + format_lines([f"DP {i}" for i in range(60)[rows]], *(values[name][rows] for name in names))


@pytest.mark.parametrize(
    ("later", "rows"),
    [(["P3", "P2", "P1", "P4"], 60), (["P1", "P2", "P3", "P5"], 30), (["P4", "P1", "P2", "P3"], 60)],
    ids=["reordered", "replaced", "output first"],
)
@parametrize_interface
def test_later_header_is_matched_by_name(study, interface, later, rows):
    result = score_table(
        study, interface, format_ansys(FIRST, slice(30)) + format_ansys(later, slice(30, 60)), "stress"
    )
    assert (result.rows - result.failed, result.scores) == (rows, approx_shares(P1=4, P2=1, P3=0))
    assert interface == "frame" or not result.failed


def test_legend_labels_select_columns(study):
    keys = {"inputs": ["width", "P2 - height [mm]", "P3"], "groups": {"g": ["width", "fillet"]}}
    table = write_and_load(
        study, format_ansys(FIRST, slice(60)), "P4 - stress [MPa]", failed_when="stress > 2", **keys
    )
    assert list(table.inputs) == ["P1", "P2", "P3"] and list(table.declared_specs) == ["P1", "P3"]
    np.testing.assert_array_equal(table.outputs["P4"], np.where(Y > 2, np.nan, Y))


def test_later_legend_identifies_columns(study):
    swapped = [mapping | {"P1": mapping["P2"], "P2": mapping["P1"]} for mapping in (LEGEND, VALUES)]
    text = format_ansys(FIRST, slice(30)) + format_ansys(FIRST, slice(30, 60), *swapped)
    np.testing.assert_array_equal(write_and_load(study, text, "P4").inputs, X)
    text = format_ansys(FIRST, slice(30)) + format_ansys(FIRST, slice(30, 60), LEGEND | {"P4": "mass [kg]"})
    assert write_and_load(study, text, "mass").outputs.iloc[:, 0].tolist() == Y[30:].tolist()


@pytest.mark.parametrize("seed", range(24))
def test_appended_tables_match_pandas_concat(study, monkeypatch, seed):
    monkeypatch.setattr(read, "BLOCK_CELLS", 1)
    rng, parts = np.random.default_rng(seed), []
    for _ in range(3):
        names = rng.permutation(["x1", "x2", "x3", "y", "z"][: rng.integers(3, 6)])
        parts.append(pd.DataFrame(rng.normal(size=(rng.choice([3, 30, 220]), len(names))), columns=names))
    delimiter, comment_marker = [(",", ""), (" ", ""), (" ", "# "), ("\t", ""), (",", "# "), (";", "")][
        seed % 6
    ]
    text = "".join(comment_marker + part.to_csv(index=False, sep=delimiter) for part in parts)
    table = read_table(study.write("t.txt", text))
    pd.testing.assert_frame_equal(table.reset_index(drop=True), pd.concat(parts, ignore_index=True))


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ("a,b,y", "p,q,r", "Row 32 starts a second table, with other names"),
        ("a [mm],b,y", "a [m],b,y", r"Row 32 has 'a \[m\]' where the rows above have 'a \[mm\]'"),
        ("a,b,y\nmm,s,N", "a,b,y\nm,s,N", "Row 33 has 'a in m' where the rows above have 'a in mm'"),
        ("a,b,y", "a,a,y", "Row 32 names several columns 'a'"),
    ],
)
def test_incompatible_later_header_is_rejected(study, first, later, message):
    body = format_lines(*X[:30].T)
    with pytest.raises(InputError, match=message):
        read_table(study.write("t.csv", f"{first}\n{body}{later}\n{body}"))


@pytest.mark.parametrize("later", [["P3", "P2", "P1", "P4"], ["P1", "P2", "P3", "P5"]])
def test_header_row_inside_dataframe_is_rejected(study, later):
    path = study.write("t.csv", format_ansys(FIRST, slice(30)) + format_ansys(later, slice(30, 60)))
    table = pd.read_csv(path, comment="#")
    with pytest.raises(InputError, match=r"Row 30 is another header.*read_table"):
        vitalfew.score(table[FIRST[:3]], table["P4"])


def test_later_legend_may_omit_column(study):
    later = format_ansys(FIRST, slice(30, 60)).replace("P3 - fillet [mm]", "")
    np.testing.assert_array_equal(
        write_and_load(study, format_ansys(FIRST, slice(30)) + later, "P4").inputs, X
    )


def test_narrower_table_is_never_read_by_position(study):
    above, below = "a,b,y\n" + format_lines(*X[:5].T), format_lines(X[:5, 0], Y[:5])
    assert read_table(study.write("t.csv", f"{above}p,y\n{below}"))["y"].tolist()[5:] == Y[:5].tolist()
    with pytest.raises(InputError, match="Row 7 starts a second table"):
        read_table(study.write("t.csv", f"{above}p,q\n{below}"))
    assert len(read_table(study.write("t.csv", f"{above}y,rerun\n{format_lines(*X[:5].T)}"))) == 10


def test_unit_spelled_like_name_is_not_header(study):
    text = (
        "m,L,y\nkg,m,N\n" + format_lines(*X[:5].T) + "L,m,y\nm,kg,N\n" + format_lines(*X[5:10, [1, 0, 2]].T)
    )
    np.testing.assert_array_equal(read_table(study.write("t.csv", text)), X[:10])


def test_minitab_column_numbers_are_not_names(study):
    table = build_export("Minitab")
    text = ",".join(f"C{i + 1}" for i in range(table.shape[1])) + "\n" + table.to_csv(index=False)
    assert list(read_table(study.write("t.csv", text))) == list(table)


def test_repeated_header_and_comments_are_skipped(study):
    body = format_lines(*X[:5].T)
    table = read_table(study.write("t.csv", f"0,1,2\n{body}0,1,2\n{body}"))
    assert len(table) == 10
    table = read_table(study.write("t.csv", f"a,b,y\n{body}# swapped: y,b,a\n#0.5,1,2\n{body}"))
    np.testing.assert_array_equal(table, np.vstack([X[:5], X[:5]]))
    assert table.attrs["warnings"] == ["Left out as a comment, though it looks like a run: row 8."]


def test_failed_run_without_numbers_is_kept(study):
    runs = "steel,rough,1,2\nalu,smooth,3,4\n" * 3
    text = f"metal,finish,y,z\nalu,rough,,\n{runs}steel,smooth,diverged,error\n{runs}Source: rig 2\n"
    assert read_table(study.write("t.csv", text))["y"].isna().tolist() == ([True] + [False] * 6) * 2


def test_retyped_states_and_names_are_recognized(study):
    states = np.resize(["COMPLETE", "Complete.", "PRUNED", "NA", "rerun", "COMPLETE"], 60)
    table = write_and_load(study, "a,State,Loss （dB）\n" + format_lines(X[:, 0], states, Y), "loss")
    assert list(table.inputs) == ["a"]
    assert table.outputs.iloc[:, 0].isna().tolist() == (states == "PRUNED").tolist()


COMSOL = '% Model,plate.mph\n% Version,COMSOL 6.1.0.252\n% Date,"Mar 3 2024, 10:15"\n% Table,Table 1\n'


@parametrize_interface
def test_comsol_header_is_read(study, interface):
    text = COMSOL + "% w (um),gap (um),T0 (K),Total force (N)\n" + format_lines(*X.T, Y)
    result = score_table(study, interface, text, "Total force")
    assert result.scores == approx_shares(**{"w (um)": 4, "gap (um)": 1, "T0 (K)": 0})


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (COMSOL + "% w (um),E (V/m)\n" + format_lines(X[:, 0], Y), ["w (um)", "E (V/m)"]),
        (COMSOL + "% w (um),int1(x, y) (m^2),y\n" + format_lines(*X.T), ["w (um)", "int1(x, y) (m^2)", "y"]),
        (
            "% Model:   plate.mph\n% Table:   Table 1\n% w (um)    air gap (um)    Total force (N)\n"
            + format_lines(*X.T, delimiter="     "),
            ["w (um)", "air gap (um)", "Total force (N)"],
        ),
        ("% w (um),b,y\n" + format_lines(*X.T), ["% w (um)", "b", "y"]),
    ],
    ids=["two columns", "comma in a name", "text", "header alone"],
)
def test_comsol_header_variants_are_read(study, text, names):
    assert list(read_table(study.write("t.csv", text))) == names
    for name in ("w", "% w (um)"):
        assert (
            write_and_load(study, text, names[-1], inputs=name).inputs.iloc[:, 0].tolist() == X[:, 0].tolist()
        )


Z = 1000 + Y + 1j * (X[:, 2] - 0.5)
COMPLEX = "L,w,t,Eigenfrequency (Hz)\n" + format_lines(*X.T, [f"{z.real:.5f}{z.imag:+.5f}i" for z in Z])


@pytest.mark.parametrize("interface", ["command", "study"])
@pytest.mark.parametrize(
    ("part", "variances"), [("real", (4, 1, 0)), ("imag", (0, 0, 1)), ("abs", (4, 1, 0))]
)
def test_complex_output_is_scored_by_parts(study, interface, part, variances):
    result = score_table(study, interface, COMPLEX, f"{part}(Eigenfrequency)")
    assert result.scores == approx_shares(**dict(zip("Lwt", variances, strict=True)))


@parametrize_interface
def test_complex_output_is_rejected_with_parts_named(study, interface):
    with pytest.raises(InputError, match=r"is complex.*real.*imag.*abs"):
        score_table(study, interface, COMPLEX, "Eigenfrequency")


def test_expression_accepts_complex_output(study):
    study.write("runs.csv", COMPLEX)
    table = '[table]\npath = "runs.csv"\noutputs = "Eigenfrequency"\n[outputs]\n'
    study.write("study.toml", table + 'loss = { expression = "2 * imag(Eigenfrequency)" }')
    assert study.run().result.scores.to_dict() == {"loss": approx_shares(L=0, w=0, t=1)}
    study.write("study.toml", table + 'loss = { expression = "2 * Eigenfrequency" }')
    with pytest.raises(InputError, match=r"is complex. Take its real\(\)"):
        study.run()


@pytest.mark.parametrize("delimiter", [",", ";", " "])
def test_complex_number_spellings_are_parsed(study, delimiter):
    cells = ["1.5", "(1-2j)", "-1.5E7+2.7E-7i", "2i", "NaN", "3", "0.5-0.25i", "4", "5"]
    text = format_lines(["a", *range(9)], ["z", *cells], delimiter=delimiter)
    table = read_table(study.write("t.csv", text.replace(".", ",") if delimiter == ";" else text))
    np.testing.assert_array_equal(
        table["z"], [1.5, 1 - 2j, -1.5e7 + 2.7e-7j, 2j, np.nan, 3, 0.5 - 0.25j, 4, 5]
    )


@parametrize_interface
def test_fortran_exponents_without_letter_are_scored(study, interface):
    cells = [f"{value:.3E}".replace("E", "") for value in (1 + Y) * 1e-105]
    result = score_table(study, interface, "a,b,c,y\n" + format_lines(*X.T, cells), "y")
    assert (result.failed, result.scores) == (0, approx_shares(a=4, b=1, c=0))


@pytest.mark.parametrize(
    ("cell", "value"),
    [("1.234-105", 1.234e-105), ("-0.5+101", -0.5e101), ("1.-300", 1e-300), (".25-100", 0.25e-100)],
)
def test_fortran_spellings_are_parsed(cell, value):
    assert parse_cell(cell).point == value


def test_lot_codes_are_not_fortran_numbers():
    assert not parse_cell("2024-105").is_valid


def test_adjacent_fortran_columns_are_split(study):
    table = read_table(study.write("t.dat", "a b\n" + "1.0E+00 2.0E+00\n" * 3 + "3.0E+00-1.234-105\n"))
    assert table.iloc[-1].tolist() == [3, -1.234e-105]


def test_submitted_results_may_be_na_but_not_complex(study):
    study.write_study(entry="external = true", rest="[outputs]\ny = {}")
    study.run_command("pending", "study.toml", "--to", "design.csv")
    sheet = pd.read_csv("design.csv")[:5].assign(y=1.5, **{"call failed": ["yes"] + ["NA"] * 4})
    sheet.assign(y="1+2i").to_csv("results.csv", index=False)
    assert "y is complex" in study.run_command("submit", "study.toml", "results.csv")[2]
    sheet.to_csv("results.csv", index=False)
    summary = json.loads(study.run_command("submit", "study.toml", "results.csv", "--json")[1])
    assert (summary["saved"], summary["failed"]) == (5, 1)
