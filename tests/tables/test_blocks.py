"""Files with more than one table: instruments' exports with settings, and logs of stepped simulations."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.table_scoring import approx_shares, score_table
from vitalfew import InputError, read_table
from vitalfew.tables.load import load_table
from vitalfew.tables.measurements import MeasurementFileSpec, read_measurements
from vitalfew.tables.read import read_columns
from vitalfew.tables.spec import TableSpec

FREQUENCIES = np.geomspace(1e4, 2, 12).round(2).tolist()
REAL = [round(0.04 * frequency**0.5, 4) for frequency in FREQUENCIES]


def format_rows(delimiter, indent="", values=REAL):
    rows = enumerate(zip(FREQUENCIES, values, strict=True))
    return [indent + delimiter.join(map(str, (i, frequency, value, -0.5))) for i, (frequency, value) in rows]


def format_rest_curve(row_count):
    rows = [f"\t{i}\t{i / 4}\t-0.3{i % 7}" for i in range(row_count)]
    return [f"REST\tTABLE\t{row_count}", "\tPt\tT\tVf", "\t#\ts\tV", *rows]


SWEEP = ["SWEEP\tTABLE", "\tPt\tFreq\tZ'(a)\tZimag", "\t#\tHz\tohm\tohm", *format_rows("\t", "\t")]
PLAIN = ["Pt,Freq,Z'(a),Zimag", *format_rows(",")]
SETTINGS = [f"set{i} (V)       {i / 2:.3f}      " for i in range(300)]
# Each has the column Z'(a), in the first row that holds that name.
EXPORTS = {
    "second table": [
        "EXPLAIN",
        "TAG\tTEST",
        "AREA\tQUANT\t1.0\tArea (cm^2)",
        *format_rest_curve(400),
        *SWEEP,
    ],
    "after a short table": [*format_rest_curve(3), *SWEEP],
    "after a long table": [*format_rest_curve(20_000), *SWEEP],
    "between tables": [*format_rest_curve(30), *SWEEP, *format_rest_curve(300)],
    "settings above": ["Nb header lines : 305", "", "Mode       Single tone", *SETTINGS, "", *SWEEP[1:]],
    "settings below": [*PLAIN, "", "Aborted: no", "Duration 35 s", "25.0"],
    "settings in rows of numbers": ["Version 1", "0,3,0,1", "0.5,2,7,20000", "12", *PLAIN],
    "names in one cell": [
        '"Data File: Version 1"',
        '""',
        "0,3,0.5",
        "12",
        '''"  Pt  Freq (Hz)   Z'(a)    Z''(b)"''',
        *format_rows(","),
    ],
    "names in one cell, and an empty column": [
        "0,3",
        """Pt   Freq   Z'(a)   Z''(b)   Range""",
        *(f"{row}," for row in format_rows(",")),
    ],
    "a name that starts with a digit": [*SETTINGS[:9], "7,8", "2theta,Freq,Z'(a),Zimag", *PLAIN[1:]],
    "other delimiters": ["t;U", *["0,5;1,25"] * 40, "", "Pt Freq Z'(a) Z''(b)", *format_rows("  ")],
    "decimal commas": [
        "Fläche: 0,25",
        *SETTINGS[:20],
        "Pt;Freq;Z'(a);Zimag",
        *(row.replace(".", ",") for row in format_rows(";")),
    ],
    "unrelated names": ["time,volts", *["0.5,1.25"] * 40, *PLAIN, "mean,std", "1.5,0.1"],
    "a note among the rows": [
        "a,b",
        "1,2",
        *PLAIN[:5],
        "paused",
        "# gain changed, by hand, at, noon",
        *PLAIN[5:],
    ],
    "a title of two lines": ['"Cell 4', 'second day",', "7,8", *PLAIN],
}


def read_column(study, lines, column="Z'(a)", **keys):
    study.write("rig.txt", "\n".join(lines) + "\n")
    return list(
        read_measurements(
            MeasurementFileSpec(file="rig.txt", column=column, **keys), study.directory, "impedance"
        )
    )


@pytest.mark.parametrize("name", EXPORTS)
def test_measurements_come_from_table_with_column(study, name):
    lines = EXPORTS[name]
    header = next(row for row, line in enumerate(lines, 1) if "Z'(a)" in line) - (
        name == "a title of two lines"
    )
    assert read_column(study, lines) == read_column(study, lines, header=header) == REAL
    assert read_table("rig.txt", header=header, expected=["Z'(a)"])["Z'(a)"].tolist()[:12] == REAL


def test_workbook_sheet_may_hold_several_tables(study):
    rows = [dict(enumerate(line.split("\t"))) for line in EXPORTS["between tables"]]
    pd.DataFrame(rows).to_excel("rig.xlsx", header=False, index=False)
    assert (
        list(read_measurements(MeasurementFileSpec(file="rig.xlsx", column="Z'(a)"), study.directory, "z"))
        == REAL
    )


def test_missing_measurements_keep_their_positions(study):
    values = ["", *REAL[1:5], "overload", *REAL[6:11], "NaN"]
    lines = [*format_rest_curve(9), PLAIN[0], *format_rows(",", values=values), *format_rest_curve(9)]
    assert read_column(study, lines) == [value if value in REAL else None for value in values]


def test_column_in_several_tables_requires_header(study):
    lines = [*format_rest_curve(5), *SWEEP]
    with pytest.raises(InputError, match="Several tables have the column, with their names in row 2 and 10"):
        read_column(study, lines, "Pt")
    assert read_column(study, lines, "Pt", header=2) == list(range(5))


def test_possible_continuation_rows_are_skipped_with_warning(study):
    path = study.write("rig.txt", "t,y\n0,1\n1,2\npaused, then resumed\n2,3\n3,4\n")
    table = read_columns(Path(path), expected=["y"], single_table=True)
    assert table.diagnostics.warnings == ["Skipped what follows the table, which ends in row 3."]
    assert read_column(study, ["t,y", "0,1", "1,2", "t,y,z", "2,3,0", "3,4,0"], "y") == [1, 2, 3, 4]


def test_header_selects_one_cycle_and_spans_pages(study):
    assert read_column(study, SWEEP + SWEEP, header=2) == REAL
    assert read_column(study, SWEEP + SWEEP) == read_column(study, PLAIN + PLAIN, header=1) == REAL + REAL


@pytest.mark.parametrize("name", ["settings above", "names in one cell"])
def test_settings_are_skipped_without_expected_names(study, name):
    assert read_table(study.write("rig.txt", "\n".join(EXPORTS[name])))["Z'(a)"].tolist() == REAL


def test_setting_that_changes_between_blocks_is_reported(study):
    lines = [PLAIN[0], "Step Information: R=1K  (Run: 1/2)", *PLAIN[1:], "Step Information: R=2K  (Run: 2/2)"]
    with pytest.raises(InputError, match="Row 15 changes R from 1K to 2K, but no column holds R"):
        read_table(study.write("rig.txt", "\n".join(lines + PLAIN[1:])))
    commented = [f"# {line}" if line.startswith("Step") else line for line in lines + PLAIN[1:]]
    assert "changes R" in read_table(study.write("rig.txt", "\n".join(commented))).attrs["warnings"][0]


STEPS = list(product((1, 2, 3, 4), (1000, 2000, 3000)))
# Variances of 1.25 from vs and 2/3 from ra.
PEAKS = [vs + ra / 1000 for vs, ra in STEPS]


def format_log(settings=None, **measurements):
    lines = ["Circuit: * rc.net", "", "Direct Newton iteration for .op point succeeded."]
    lines += [f".step vs={vs} ra={ra}" for vs, ra in STEPS] if settings is None else settings
    for name, values in measurements.items():
        lines += ["", f"Measurement: {name}", "  step\tMAX(v(o))\tFROM\tTO"]
        lines += [f"{step:6}\t{value}\t0\t0.01" for step, value in enumerate(values, 1)]
    return "\n".join([*lines, "", "Date: Mon Mar 04 10:15:00 2024", "tnom = 27", "matrix size = 3", ""])


@pytest.mark.parametrize("interface", ["command", "study"])
def test_stepped_log_is_scored_by_its_settings(study, interface):
    result = score_table(
        study, interface, format_log(early=np.sqrt(PEAKS), peak=PEAKS, count=[1, 2] * 6), "peak"
    )
    assert (result.rows, result.scores) == (12, approx_shares(vs=1.25, ra=2 / 3))


def test_measurement_is_selected_by_expression(study):
    spec = TableSpec(path="rc.log", outputs="max(v(o))")
    study.write("rc.log", format_log(peak=PEAKS))
    assert load_table(spec, study.directory).outputs["peak"].tolist() == PEAKS
    study.write("rc.log", format_log(peak=PEAKS, late=PEAKS))
    with pytest.raises(InputError, match=r"could be 'peak' and 'late'.*each measurement a column"):
        load_table(spec, study.directory)


def test_failed_and_polar_measurements_are_parsed(study):
    settings = [f".step temp={temperature}°C" for temperature in (-40, 27, 85)]
    text = format_log(
        settings, gain=["(-3.5dB,-45°)", "(2dB,10.5°)", "(1e-1dB,0°)"], delay=[1e-9, "failed", 2e-9]
    )
    table = read_table(study.write("rc.log", text))
    assert list(table) == ["temp", "gain", "gain_phase", "delay"]
    np.testing.assert_array_equal(table, [[-40, -3.5, -45, 1e-9], [27, 2, 10.5, np.nan], [85, 0.1, 0, 2e-9]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_log([], peak=PEAKS), "has peak for step 1, but the log has 0 .step lines"),
        (format_log(), "It steps vs and ra, but has no 'Measurement:' block"),
        (format_log(vs=PEAKS), "a second column named vs"),
    ],
    ids=["no settings", "no measurement", "name in use"],
)
def test_invalid_log_is_rejected_with_cause(study, text, message):
    with pytest.raises(InputError, match=message):
        read_table(study.write("rc.log", text))
