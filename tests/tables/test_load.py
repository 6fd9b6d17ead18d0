"""From a [table] section to inputs, outputs and variables."""

import json

import numpy as np
import pandas as pd
import pytest
from SALib.util import read_param_file, scale_samples

import vitalfew
from tests.conftest import ROOT
from vitalfew import InputError
from vitalfew.problem.space import Space
from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.tables.load import load_table
from vitalfew.tables.salib import read_salib
from vitalfew.tables.space import infer_space
from vitalfew.tables.spec import TableSpec

DATA = ROOT / "tests/data"
ROWS = 30


@pytest.fixture
def runs():
    table = pd.DataFrame(np.random.default_rng(0).random((ROWS, 2)), columns=["a", "b"])
    return table.assign(y=2 * table.a + table.b)


@pytest.fixture
def load(tmp_path):
    def write_and_load(table, variables=None, index=False, **keys):
        table.to_csv(tmp_path / "runs.csv", index=index)
        return load_table(
            TableSpec.from_mapping({"path": "runs.csv", "outputs": "y"} | keys, "table"), tmp_path, variables
        )

    return write_and_load


def join_notes(loaded):
    return " ".join(loaded.notes)


def test_bookkeeping_is_left_out_and_reported(load, runs):
    runs = runs.assign(
        **{"Run ID": range(101, 101 + ROWS)},
        label=[f"case {i}" for i in range(ROWS)],
        day=np.repeat(["2024-03-01", "2024-03-02"], ROWS // 2),
        notes="checked",
        date=45_000 + np.arange(ROWS) // 3,
        spare=np.nan,
    )
    loaded = load(runs, index=True)
    assert list(loaded.inputs) == ["a", "b"]
    assert loaded.notes[0] == "Read 30 rows from runs.csv: 2 inputs (a and b) and 1 output (y)."
    for reason in (
        "bookkeeping: c1 and Run ID",
        "label, which holds labels",
        "day, which holds dates",
        "spare, which is empty",
    ):
        assert reason in join_notes(loaded)
    assert loaded.inputs.index.tolist() == list(range(2, ROWS + 2))


def test_row_counter_is_input_only_when_named(load, runs):
    runs.insert(0, "teeth", range(1, ROWS + 1))
    assert "teeth, which numbers the rows" in load(runs).warnings[0]
    assert list(load(runs, inputs=["teeth", "a"]).inputs) == ["teeth", "a"]


def test_names_match_regardless_of_case_spacing_and_unit(load, runs):
    runs = runs.rename(columns={"a": " Wing  span ", "y": "Lift (N)"}).assign(T_1=1.0, T_2=2.0)
    loaded = load(runs, outputs=["lift", "T_*"], inputs=["wing_span", "B"], failed_when="LIFT > 2")
    assert (list(loaded.inputs), list(loaded.outputs)) == (["Wing span", "b"], ["Lift (N)", "T_1", "T_2"])
    assert loaded.outputs["T_1"].isna().tolist() == (runs["Lift (N)"] > 2).tolist()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outputs": "yy"}, "Unknown column 'yy'. Did you mean 'y'"),
        ({"outputs": "Ab"}, "'Ab' could be 'ab' and 'AB'"),
        ({"outputs": "word"}, "Output 'word' must hold numbers, but row 2 has 'w0'"),
        ({"inputs": ["a", "y"]}, "both an input and an output"),
        ({"inputs": ["word"]}, "cannot be an input: it holds labels"),
        ({"failed_when": "y"}, "should be a comparison"),
        ({"failed_when": "y > -5"}, "holds in every row"),
        ({"groups": {"g": ["a", "c"]}}, "Group 'g': Unknown input 'c'"),
        ({"groups": {"g": ["a"], "h": ["a"]}}, "'a' is in two groups"),
        ({"path": "other.csv"}, "There is no file"),
        ({"outputs": []}, "outputs is required"),
    ],
)
def test_invalid_keys_are_reported(load, runs, keys, message):
    with pytest.raises(InputError, match=message):
        load(runs.assign(ab=1, AB=2, word=[f"w{i}" for i in range(ROWS)]), **keys)


def test_category_spellings_are_merged(load, runs):
    metal = ["steel", "alu", "None"] * (ROWS // 3)
    metal[:2] = " Steel", "alu."
    loaded = load(runs.assign(metal=metal, code=[1, 2, 3] * (ROWS // 3)), categorical="code")
    space = infer_space(loaded.inputs, loaded.declared_specs)
    assert (space["metal"].choices, space["code"].choices) == (("None", "alu", "steel"), ("1", "2", "3"))
    assert "took 'steel' and 'Steel' as one category" in join_notes(loaded)


def test_mostly_numeric_codes_are_rejected(load, runs):
    runs["grade"] = ["304", "316", "316L"] * (ROWS // 3)
    with pytest.raises(InputError, match=r"'316L' in row 4.*list it under categorical"):
        load(runs)
    assert load(runs, categorical="grade").inputs["grade"].nunique() == 3


@pytest.mark.parametrize(
    ("column", "good", "bad", "condition"),
    [
        ("status", "ok", "diverged", "status != 'ok'"),
        ("done", True, False, "not done"),
        ("code", 0, 3, "code > 0"),
    ],
)
def test_failure_flag_is_not_input(load, runs, column, good, bad, condition):
    loaded = load(runs.assign(**{column: [bad] * 3 + [good] * (ROWS - 3)}), failed_when=condition)
    assert list(loaded.inputs) == ["a", "b"]
    assert loaded.outputs.index[loaded.outputs["y"].isna()].tolist() == [2, 3, 4]


def test_mostly_failed_output_stays_numeric(load, runs):
    runs["y"] = runs["y"].astype(object).mask(runs.index < 20, "FAILED")
    assert load(runs).outputs["y"].count() == 10
    assert load(runs, failed_when="y == 'FAILED'").outputs["y"].count() == 10


def test_summary_row_is_left_out(load, runs):
    runs.insert(0, "run", range(ROWS))
    summary = pd.DataFrame([["Mean", *runs.iloc[:, 1:].mean()]], columns=runs.columns)
    loaded = load(pd.concat([runs, summary]))
    assert len(loaded.inputs) == ROWS
    assert loaded.warnings == ["Left out as a summary of the others: row 32 (Mean)."]


def test_dakota_bookkeeping_and_failures_are_recognized():
    loaded = load_table(TableSpec(path="dakota.dat", outputs=("response_fn_3",)), DATA)
    assert list(loaded.inputs) == ["x1", "x2"]
    # The last response is -1 in one good run too.
    np.testing.assert_array_equal(loaded.outputs["response_fn_3"], [np.nan, 0.5, -1, np.nan, 2.5, 1.5])


def test_second_file_is_joined_by_id(load, runs, tmp_path):
    runs.insert(0, "id", range(ROWS))
    runs[["id", "y"]].iloc[:0:-1].to_csv(tmp_path / "y.csv", index=False)
    loaded = load(runs.drop(columns="y"), outputs=[], outputs_path="y.csv")
    assert list(loaded.inputs) == ["a", "b"]
    np.testing.assert_array_equal(loaded.outputs["y"], [np.nan, *runs["y"][1:]])


def test_salib_files_are_joined_by_position(runs, tmp_path):
    np.savetxt(tmp_path / "X.txt", runs[["a", "b"]])
    np.savetxt(tmp_path / "Y.txt", runs["y"])
    (tmp_path / "p.txt").write_text("span 0 1 wing\nchord 0 1 wing\n")
    spec = TableSpec(path="X.txt", outputs_path="Y.txt", parameters="p.txt")
    loaded = load_table(spec, tmp_path)
    np.testing.assert_array_equal(loaded.inputs.join(loaded.outputs), runs)
    assert infer_space(loaded.inputs, loaded.declared_specs).group_members == {"wing": ["span", "chord"]}
    assert spec.get_paths() == ["X.txt", "Y.txt", "p.txt"]
    np.savetxt(tmp_path / "Y.txt", runs["y"][1:])
    with pytest.raises(InputError, match=r"X.txt has 30 rows but Y.txt has 29"):
        load_table(spec, tmp_path)


def test_declared_specs_survive_storage(load, runs, tmp_path):
    variables = {
        "a": VariableSpec(range=(1e-3, 1), log=True, unit="m", role="condition"),
        "size": VariableSpec(choices=(10, 20), nominal=20),
    }
    loaded = load(runs.assign(size=[10, 20] * (ROWS // 2)), variables, groups={"g": ["a", "b"]})
    loaded.inputs.to_parquet(tmp_path / "inputs.parquet")
    inputs = pd.read_parquet(tmp_path / "inputs.parquet")
    space = infer_space(inputs, json.loads(json.dumps(loaded.declared_specs)))
    assert space["a"].spec == variables["a"].model_copy(update={"group": "g"})
    assert space["size"].nominal == 20
    assert space["size"].to_coordinates(inputs["size"])[:2].tolist() == [0, 1]


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_salib_distributions_agree_with_salib(tmp_path, delimiter):
    lines = [
        "a -1 3 g unif",
        "b 2 0.5 g norm",
        "c 0.3 0.2 h lognorm",
        "d 0.1 10 h logunif",
        "e 4 0.25 NA triang",
    ]
    (tmp_path / "p.txt").write_text("\n".join(lines).replace(" ", delimiter))
    unit = np.random.default_rng(0).random((20, 5))
    space = Space.from_mapping(read_salib(tmp_path / "p.txt"))
    with pytest.warns(DeprecationWarning):
        expected = scale_samples(unit.copy(), read_param_file(str(tmp_path / "p.txt"), delimiter))
    np.testing.assert_allclose(space.unit_to_points(unit), expected)
    assert space.group_members == {"g": ["a", "b"], "h": ["c", "d"], "e": ["e"]}


def test_sample_accepts_salib_file(tmp_path):
    (tmp_path / "p.txt").write_text(
        "\ufeff# bounds\r\nname;lower;upper\r\na;0,5;1,5\r\n\r\nb;2;3\r\n", "utf-8"
    )
    points = vitalfew.sample(tmp_path / "p.txt", 20).points
    assert points["a"].between(0.5, 1.5).all() and points["b"].between(2, 3).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b 0", "expected a name, 2 numbers"),
        ("a 0 2", "listed twice"),
        ("b 0 1 g nrom", "Did you mean 'norm'"),
        ("b 0 1 norm", "write NA before it"),
        ("b 0 1,500", "not clearly one number"),
    ],
)
def test_invalid_salib_line_is_reported(tmp_path, line, message):
    (tmp_path / "p.txt").write_text(f"a 0 1\n{line}\n")
    with pytest.raises(InputError, match=f"p.txt, line 2: .*{message}"):
        read_salib(tmp_path / "p.txt")
