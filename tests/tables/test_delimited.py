"""The reader of delimited text, which tables, SALib files and simulators' output files share."""

import subprocess
import sys

import pytest

from vitalfew import InputError, read_table
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.simulators.output_parsing import MissingOutputError, parse_output
from vitalfew.tables import read
from vitalfew.tables.delimited import RecordReader, format_line, parse_records


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
def test_formatted_cells_round_trip(delimiter):
    cells = ["a,b", 'say "c"', "d;e|f\tg", "two\nlines", ""]
    lines = (2 * format_line(cells, delimiter)).splitlines(keepends=True)
    assert list(parse_records(lines, delimiter)) == [cells, cells]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('note,y\n"a;b;c",1.5\n', 1.5),
        ("note,y\na;b,1.5\n", 1.5),
        ('note,y\n"two\nlines",1.5\n', 1.5),
        ("y,\t4\n", 4),
        ("f(a,b,c);y\n1;2,5\n", 2.5),
        ("# comment; with, delimiters\r\nx\ty\r\n1\t2\r\n", 2),
    ],
)
def test_output_file_is_split_at_delimiter_of_its_names(text, expected):
    assert parse_output("y", OutputSpec(file="out.csv"), text).value == expected


@pytest.mark.parametrize("row_count", [3, 40_000], ids=["short", "past the cell size limit"])
def test_unclosed_quote_in_output_file_is_missing_output(row_count):
    text = 'x,y\n1,2\n"3,4\n' + "5,6\n" * row_count
    with pytest.raises(MissingOutputError, match=r"Row 3 .*quote"):
        parse_output("y", OutputSpec(file="out.csv"), text)


def test_whitespace_row_may_exceed_cell_size_limit(tmp_path):
    path = tmp_path / "wide.txt"
    path.write_text((" ".join(["0.1234567890123456789012345678901234567890123456789"] * 2_700) + "\n") * 2)
    assert read_table(path).shape == (2, 2_700)


def test_quoted_cell_in_first_data_row_may_span_lines(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_text('a,metal,y\n1.5,"steel\nrolled",2\n2.5,alu,3\n3.5,ti,4\n')
    table = read_table(path)
    assert table["metal"].tolist() == ["steel\nrolled", "alu", "ti"]
    assert table["y"].tolist() == [2, 3, 4]


def test_quote_is_rejected_as_delimiter(tmp_path):
    path = tmp_path / "runs.csv"
    path.write_text("a,y\n1,2\n")
    with pytest.raises(InputError, match="delimiter should be"):
        read_table(path, delimiter='"')


def test_output_parser_imports_no_large_library():
    script = "import sys, vitalfew.simulators.output_parsing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pandas", "pyarrow"} & set(modules)


IRREGULAR_LINES = [
    "",
    "# comment",
    "0,1,2",
    "1,0,2",
    "0,1,z",
    "1.5,2",
    "1.5,2,3,4",
    '"1.5",2,3',
    '1.5,2,"two\nlines"',
    "1.5,failed,3",
    ",2,3",
    " 1.5 , 2 , 3 ",
    "Mean,2,3",
    '"1.5,2,3',
]


@pytest.mark.parametrize("line", IRREGULAR_LINES)
@pytest.mark.parametrize("position", [399, 400, 750, 1_000])
def test_block_parser_agrees_with_row_parser(tmp_path, monkeypatch, line, position):
    def read_outcome():
        try:
            table = read_table(path, header=1)
        except InputError as error:
            return str(error)
        return table.to_csv(), table.attrs

    lines = [f"{row + 0.5},{row % 7 + 2},{-row}" for row in range(1_000)]
    lines.insert(position, line)
    path = tmp_path / "runs.csv"
    path.write_text("\n".join(["0,1,2", *lines]))
    monkeypatch.setattr(read, "BLOCK_CELLS", 1)
    outcome = read_outcome()
    monkeypatch.setattr(RecordReader, "read_block", lambda *arguments: None)
    assert read_outcome() == outcome


def test_block_is_left_to_iteration_unless_accepted():
    reader = RecordReader(["1,2\n", "3,4\n", "5,6\n"], ",")
    records = iter(reader)
    assert reader.read_block(2, 2, lambda columns: False) is None
    assert next(records) == ["1", "2"]
    assert [column.to_pylist() for column in reader.read_block(1, 2, lambda columns: True)] == [["3"], ["4"]]
    assert list(records) == [["5", "6"]]
