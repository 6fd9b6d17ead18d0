"""Files as people save them give the clean file's values, and what is ambiguous is refused."""

import gzip

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook, load_workbook

from vitalfew import InputError
from vitalfew.tables import read
from vitalfew.tables.cells import parse_cell
from vitalfew.tables.read import read_table
from vitalfew.utils import limits

CLEAN = {"a": [1.5, 2.25, -3.0, 4.0], "b": [10, 20, 1300, 40], "y": [0.5, 0.25, 0.125, 8.0]}
BODY = "1.5,10,0.5\n2.25,20,0.25\n-3,1300,0.125\n4,40,8\n"
CSV = "a,b,y\n" + BODY
SPACED = BODY.replace(",", "   ")
EUROPEAN = CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def write_text(tmp_path):
    def write_file(text, name="runs.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_file


@pytest.fixture
def write_sheets(tmp_path):
    def write_workbook(**sheets):
        book = Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "runs.xlsx")
        return tmp_path / "runs.xlsx"

    return write_workbook


EQUIVALENT_TEXTS = {
    "plain": CSV,
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old Mac line ends": CSV.replace("\n", "\r"),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "decimal commas and thousands points": EUROPEAN.replace("1300", "1.300"),
    "decimal commas and thousands spaces": EUROPEAN.replace("1300", "1\u00a0300"),
    "decimal commas between spaces": EUROPEAN.replace(";", " "),
    "decimal commas between tabs": EUROPEAN.replace(";", "\t"),
    "thousands commas": CSV.replace("1300", '"1,300"'),
    "one decimal comma among points": CSV.replace("2.25", '"2,25"'),
    "stray spaces": CSV.replace(",", " , "),
    "comma and tab": CSV.replace(",", ",\t"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "title": "Wind tunnel, March\n\n" + CSV,
    "padded title and details": "Results,,\nRuns:,4,\n,,\n" + CSV,
    "separator hint": "sep=;\n" + EUROPEAN,
    "group names above": "inputs,,outputs\n" + CSV,
    "units": "a,b,y\nm,kg,N/mm2\n" + BODY,
    "units with a 1": "a,b,y\n[m],1,[Pa]\n" + BODY,
    "empty rows and columns": "\n" + "".join(f",{line},,\n\n" for line in CSV.splitlines()) + ",,,,,\n",
    "comments": "# made by hand\n" + CSV.replace("\n4,", "\n# rerun\n4,"),
    "long comments": "# a note\n" * 300 + CSV,
    "header again": CSV.replace("\n4,", "\na,b,y\n4,"),
    "footer": CSV + "\nSource: test rig\n",
    "totals": CSV + "Total,1370,8.875\n",
    "percentages": CSV.replace("0.5\n", "50%\n").replace("0.125", "12.5 %").replace(",8", ",800%"),
    "typographic minus": CSV.replace("-", "−"),
    "Fortran exponents": CSV.replace("1.5", "0.15D+01"),
    "Markdown": "| a | b | y |\n|---|---|---|\n"
    + "".join(f"|{x.replace(',', '|')}|\n" for x in BODY.split()),
    "spaces": "a b y\n" + SPACED,
    "spaces under a comment": "# run 7 of 9\n# a b y\n" + SPACED,
    "spaces under a title of three words": "Wind tunnel results\na b y\n" + SPACED,
    "spaces, units and a rule": "a b y\n(m) (kg) (N)\n--- --- ---\n" + SPACED,
    "spaces and a trailing comment": "a b y\n" + SPACED.replace("0.5", "0.5  # first try"),
    "aligned by tabs": "a\t\tb\ty\n" + BODY.replace(",", "\t").replace("1.5\t", "1.5\t\t"),
}


@pytest.mark.parametrize("text", EQUIVALENT_TEXTS.values(), ids=EQUIVALENT_TEXTS)
def test_file_variants_give_clean_values(write_text, text):
    assert read_table(write_text(text)).to_dict("list") == CLEAN


REJECTED_TEXTS = {
    "": "no rows",
    "a,b,y\n": "no rows of data",
    "a;y\n1.234;5\n987;6\n2.500;7\n": r"row 2, column 'a': '1.234' may be 1.234 or 1234",
    'a,y\n1.1,1\n"1,234",2\n1.3,3\n1.4,4\n': r"row 3, column 'a': '1,234' may be 1234 or 1.234",
    "a,y\n5 g,1\n7 g,2\n1 kg,3\n": r"row 4, column 'a': '1 kg' is not in g",
    "a,y\n4.7k,1\n10k,2\n470,3\n": "'470' is not in k",
    "a,y\n7,1\n12,2\n5%,3\n": "'5%' is a percentage among plain numbers",
    "a;b;y\n" + "0,5;5,173;9,356.25\n0,7;6,100;1,200.5\n" * 3 + "0,1;7,000;8\n": "'5,173' may be 5173 or",
    "a,a,y\n" + BODY: "Several columns are named 'a'",
    "a,y\n1,5,2,5\n2,5,3,5\n3,5,1,5\n": "Row 1 has 2 names, but the rows below have 4 cells",
    'a,b,y\n1,2,3\n"4,5,6\n7,8,9\n1,2,4\n': "Row 3 opens a quote",
    "a b y\n" + "1 2 3\n" * 6 + "1 2\n" * 4: "Row 8 has 2 cells, not 3",
}


@pytest.mark.parametrize(("text", "message"), REJECTED_TEXTS.items(), ids=range(len(REJECTED_TEXTS)))
def test_ambiguous_and_invalid_files_are_rejected_with_location(write_text, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write_text(text))


def test_options_resolve_ambiguous_files(write_text):
    path = write_text("a;y\n1.234;5\n987;6\n")
    assert read_table(path, decimal=",")["a"].tolist() == [1234, 987]
    assert read_table(path, decimal=".")["a"].tolist() == [1.234, 987]
    assert list(read_table(write_text("10,20\n1,2\n3,4\n"), header=1)) == ["10", "20"]
    assert read_table(write_text("a:y\n1:2\n3:4\n"), delimiter=":")["y"].tolist() == [2, 4]
    path = write_text("T °C,y\n1,2\n3,4\n", encoding="cp1252")
    assert list(read_table(path, encoding="cp1252")) == ["T °C", "y"]
    with pytest.raises(InputError, match="set encoding"):
        read_table(path)


def test_rows_keep_their_numbers_and_bad_cell_becomes_nan(write_text):
    table = read_table(write_text("Title\n\na,b,y\n1,2,3\n\n4,5O,6\n7,8,9\n1,2,3,4\n2,3,\n"))
    assert table.index.tolist() == [4, 6, 7, 9]
    np.testing.assert_array_equal(table["b"], [2, np.nan, 8, 3])
    assert table.attrs["warnings"] == [
        "Left out 1 row without 3 cells: row 8.",
        "b has 1 cell with no number, such as '5O' in row 6.",
    ]


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        (SPACED, ["c1", "c2", "c3"], 4),
        ("Some title\n" + BODY, ["c1", "c2", "c3"], 4),
        ("1.5,2,failed\n" + BODY, ["c1", "c2", "c3"], 5),
        ("0,1,2\n" + BODY, ["0", "1", "2"], 4),
        (",0,1\n0,5,6\n1,7,8\n", ["c1", "0", "1"], 2),
        ("x,0.5,1.0\n" + BODY, ["x", "0.5", "1.0"], 4),
        ('"a" "y"\n"1" 0.5 2\n"2" 0.7 3\n', ["c1", "a", "y"], 2),
        ("wing span  tip chord  lift (N)\n" + SPACED, ["wing span", "tip chord", "lift (N)"], 4),
        ("a [m] b [kg] y\n" + SPACED, ["a [m]", "b [kg]", "y"], 4),
        ("% carbon,b,y\n" + BODY, ["% carbon", "b", "y"], 4),
        ("m,V,T\n" + BODY, ["m", "V", "T"], 4),
        ("a,b,y\n1,2,failed\n" + BODY, ["a", "b", "y"], 5),
        ("y\n1,5\n2,25\n3,5\n", ["y"], 3),
        ("metal,finish,y\nsteel,rough,1\nalu,smooth,\nalu,rough,3\n", ["metal", "finish", "y"], 3),
    ],
)
def test_header_is_distinguished_from_data(write_text, text, names, rows):
    table = read_table(write_text(text))
    assert (list(table), len(table)) == (names, rows)


@pytest.mark.parametrize(
    ("cell", "value"),
    [("(1.5)", -1.5), ("1.5-", -1.5), ("$1,234.50", 1234.5), ("1'234.5", 1234.5), ("'2.5", 2.5),
     ("１．５", 1.5), ("1.2345-100", 1.2345e-100), ("1,23,456.5", 123456.5), ("-inf", -np.inf), (".5", 0.5)],
)  # fmt: skip
def test_number_spellings_are_parsed(cell, value):
    assert parse_cell(cell).point == value


@pytest.mark.parametrize(
    "cell", ["01.02.2024", "2024-01-02", "1-2", "2024-T3", "12:30", "1.2.3", "<5", "e5", "1/2", "-"]
)
def test_other_cells_are_not_numbers(cell):
    assert not parse_cell(cell).is_valid


@pytest.mark.parametrize("seed", range(12))
def test_pandas_tables_round_trip_exactly(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(read, "BLOCK_CELLS", 1)
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([5, 40, 450]))
    table = pd.DataFrame(rng.normal(size=(rows, 3)) * 10.0 ** rng.integers(-12, 12, 3), columns=list("abc"))
    table["count"] = rng.integers(-5, 5000, rows)
    table["kind"] = rng.choice(["mild steel", "alu, cast", "None"], rows)
    table.loc[rows - 1, "c"] = np.nan
    delimiter, decimal = [(",", "."), (";", ","), ("\t", ","), (";", "."), (" ", "."), ("\t", ".")][seed % 6]
    table.to_csv(tmp_path / "t.txt", sep=delimiter, decimal=decimal, index=False, na_rep="nan")
    pd.testing.assert_frame_equal(
        read_table(tmp_path / "t.txt").reset_index(drop=True), table, check_exact=True
    )


def test_text_cell_in_late_block_is_reported(write_text, monkeypatch):
    monkeypatch.setattr(read, "BLOCK_CELLS", 1)
    table = read_table(
        write_text("a,b,y\n" + "".join(f"{i},{i % 3},{i / 2}\n" for i in range(500)) + "7,1,oops\n")
    )
    assert table["y"].iloc[499] == 249.5
    assert table.attrs["warnings"] == ["y has 1 cell with no number, such as 'oops' in row 502."]


def test_unlabeled_row_of_sums_is_left_out(write_text):
    table = read_table(write_text("a,y\n" + "".join(f"{i},{i * i}\n" for i in range(10)) + "45,285\n"))
    assert table["a"].tolist() == list(range(10))
    assert table.attrs["warnings"] == ["Left out as the sum of the others: row 12."]


def test_expected_numeric_names_form_header(write_text):
    assert list(read_table(write_text("10,20,30\n" + BODY), expected=["30"])) == ["10", "20", "30"]


def test_second_table_is_read_by_its_names(write_text):
    table = read_table(write_text(CSV + "\nb,a,z\n" + BODY))
    assert table["a"].tolist() == CLEAN["a"] + CLEAN["b"]
    np.testing.assert_array_equal(table["z"], [np.nan] * 4 + CLEAN["y"])
    assert table.attrs["warnings"] == [
        "Row 7 is another header, and the rows below it were read by its names. Only some rows have y and z."
    ]


def test_parquet_and_compressed_text_are_read(tmp_path):
    pd.DataFrame(CLEAN).to_parquet(tmp_path / "runs.parquet")
    (tmp_path / "runs.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    for name in ("runs.parquet", "runs.csv.gz"):
        assert read_table(tmp_path / name).to_dict("list") == CLEAN


def test_workbook_with_title_and_text_numbers_is_read(write_sheets):
    rows = [["Tests"], [], [None, "a", "b", "y"], [None, "1,5", 10, 0.5], [None, 2.25, 20, 0.25]]
    rows += [[None, -3, "1.300", 0.125], [None, 4, 40, 8]]
    table = read_table(write_sheets(about=[["Made in March"]], data=rows))
    assert table.to_dict("list") == CLEAN
    assert table.index.tolist() == [4, 5, 6, 7]


def test_merged_cell_fills_its_rows(write_sheets):
    path = write_sheets(
        data=[["metal", "a", "y"], ["steel", 1, 2], [None, 3, 4], ["alu", 5, 6], [None, 7, 8]]
    )
    book = load_workbook(path)
    book.active.merge_cells("A2:A3")
    book.save(path)
    assert read_table(path)["metal"].fillna("").tolist() == ["steel", "steel", "alu", ""]


def test_missing_marker_is_distinguished_from_empty_cell(write_text):
    columns = read.read_columns(
        write_text("a,y,z\n1,2,1\n2,,nan\n3,#N/A,2\n4,n.a.,3\n5,oops,4\n6,7,5\n8,9,6\n")
    ).columns
    assert (columns["y"].missing_marker_rows.tolist(), columns["z"].missing_marker_rows.tolist()) == (
        [4, 5],
        [3],
    )


def test_sheet_is_selected_by_name_position_or_expected_names(write_sheets):
    path = write_sheets(Old=[["a", "y"], [1, 2], [3, 4], [5, 6]], New=[["a", "z"], [7, 8], [9, 1], [2, 3]])
    for options in ({"sheet": "new"}, {"sheet": 2}, {"expected": ["z"]}):
        assert read_table(path, **options)["a"].tolist() == [7, 9, 2]
    with pytest.raises(InputError, match="Several sheets hold tables: Old and New"):
        read_table(path)
    with pytest.raises(InputError, match="Did you mean 'New'"):
        read_table(path, sheet="Neww")


@pytest.mark.parametrize("name", ["bad.xlsx", "bad.parquet", "bad.csv.gz"])
def test_damaged_files_are_rejected_by_name(write_text, name):
    with pytest.raises(InputError, match=name):
        read_table(write_text("not what its name says", name))


def test_oversized_file_is_rejected_from_its_head(tmp_path, monkeypatch):
    monkeypatch.setitem(limits.LIMITS, "rows", 50_000)
    # Bytes that are not text come last, and would raise another error if they were reached.
    (tmp_path / "huge.csv").write_bytes(b"a,y\n" + b"1,2\n" * 200_000 + b"\xff")
    with pytest.raises(InputError, match="About 200,000 rows is past the limit of 50,000"):
        read_table(tmp_path / "huge.csv")
