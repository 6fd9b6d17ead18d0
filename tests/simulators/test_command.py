"""Programs as black boxes, and how their output is read."""

import json

import numpy as np
import pytest

from tests.conftest import declare_variables, needs_program
from vitalfew import InputError, RunError
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.simulators.output_parsing import MissingOutputError, parse_output
from vitalfew.simulators.templates import Template

SOLVER = r"""#!/bin/sh
echo call >> "$1"
awk -v w="$(cat lib/w.txt)" '{ y = w * $1 + $2
  printf "y = %.15e\n", y
  printf "{\"r\": {\"twice\": %.17g}}", 2 * y > "out.json"
  printf "t,v\n0,0\n1,%.17g\n", $1 > "out.csv" }' deck.in | sed 's/e/D/'
exit 3
"""
Y_OUTPUT = r"y = { regex = '^y = (\S+)' }"


@pytest.fixture
def program_study(study):
    study.write("solve", SOLVER).chmod(0o755)
    study.write("lib/w.txt", "2")
    study.write("deck.tmpl", "{{ x1 }} {{x2}} {{ x3 }} {# ${not} {% a tag %}\n")
    entry = f"command = ['./solve', '{study.directory}/calls.log']"
    settings = "templates = { 'deck.in' = 'deck.tmpl' }\nfiles = ['lib']\nexit_codes = [0, 3]"
    return study.write_study(entry=entry, blackbox=settings, rest=f"[outputs]\n{Y_OUTPUT}")


def test_program_is_screened_and_added_outputs_cost_no_call(program_study):
    assert program_study.run().result.scores["y"].tolist() == pytest.approx([0.8, 0.2, 0], abs=0.01)
    added_outputs = "twice = { file = 'out.json', key = 'r.twice' }\nv = { file = 'out.csv', row = -1 }"
    program_study.edit_file("study.toml", Y_OUTPUT, f"{Y_OUTPUT}\n{added_outputs}")
    table = program_study.run().table("evaluations")
    assert len(program_study.calls) == 40 and table["v"].tolist() == table["x1"].tolist()
    assert table["twice"].tolist() == pytest.approx((2 * table["y"]).tolist())


@pytest.mark.parametrize("file", ["solve", "deck.tmpl", "lib/w.txt"])
@pytest.mark.thorough
def test_fingerprint_covers_executable_template_and_files(program_study, file):
    program_study.run()
    program_study.write(file, (program_study.directory / file).read_text().rstrip("\n") + " ")
    assert program_study.run().calls["reused"] == 0


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("deck.tmpl", "{{x2}}", "{{ x22 }} {{x2}}", "Did you mean 'x2'"),
        ("deck.tmpl", "{{x2}}", "0", "No template or argument uses x2"),
        ("deck.tmpl", "{{x2}}", "{{ x2 * 1e-12 : f }}", "Give it more digits"),
        ("study.toml", "./solve", "no-such-solver", "cannot find the program"),
        ("study.toml", "['lib']", "['libs']", "nothing matches 'libs'"),
        ("study.toml", "'deck.in'", "'../deck.in'", "inside a call's own directory"),
        ("study.toml", Y_OUTPUT, Y_OUTPUT + "\nz = { expression = 'yy' }", "Did you mean 'y'"),
    ],
)
def test_invalid_study_is_rejected_before_any_call(program_study, file, old, new, message):
    program_study.edit_file(file, old, new)
    with pytest.raises(InputError, match=message):
        program_study.run()
    assert not program_study.calls


def test_wrong_regex_stops_run_and_its_calls_are_reused(program_study):
    program_study.edit_file("study.toml", "^y =", "^z =")
    with pytest.raises(RunError, match="nothing in the output matches"):
        program_study.run()
    program_study.edit_file("study.toml", "^z =", "^y =")
    assert program_study.run().calls.items() >= {"new": 32, "reused": 8, "failed": 0}.items()


def test_unlisted_exit_code_fails_call(program_study):
    program_study.edit_file("study.toml", "[0, 3]", "[0]")
    with pytest.raises(RunError, match="exit code 3"):
        program_study.run()


def test_copied_input_file_is_not_read_as_result(program_study):
    program_study.write("old.json", '{"y": 1}')
    program_study.edit_file("study.toml", "['lib']", "['lib', 'old.json']")
    program_study.edit_file("study.toml", Y_OUTPUT, "y = { file = 'old.json' }")
    with pytest.raises(RunError, match=r"wrote no old\.json"):
        program_study.run()


def test_arguments_bypass_shell(study):
    study.write("echo.sh", 'echo "y = ${#1}.$2"')
    variables = (
        "c = { choices = ['a; touch x', '$(touch x) `touch x`'] }\nk = { range = [1, 9], integer = true }"
    )
    study.write_study(
        variables=variables,
        entry="command = ['sh', 'echo.sh', '{{ c }}', '{{ k }}']",
        rest=f"[outputs]\n{Y_OUTPUT}",
    )
    table = study.run().table("evaluations")
    assert table["y"].tolist() == pytest.approx((table["c"].str.len() + table["k"] / 10).tolist())


def test_check_shows_the_deck_the_matched_line_and_the_cost(program_study):
    status, out, _ = program_study.run_command("check", "study.toml")
    assert status == 0 and len(program_study.calls) == 1
    assert "0.5 0.5 0.5 {# ${not}" in out and "y = 1.500000000000000D+00" in out and "at most 40 calls" in out


def test_numbers_in_a_deck_read_back_exactly():
    template = Template("{{ a }}", "deck", declare_variables("a"))
    for value in (np.random.default_rng(0).normal(size=200) * 10.0 ** np.arange(-100, 100)).tolist():
        assert float(template.render_point({"a": value})) == value
    assert (
        Template("{{ 2 * k }} {{ a:8.3f }} {{{ k }}}", "deck", declare_variables("a", "k")).render_point(
            {"a": 1.5, "k": 2}
        )
        == "4    1.500 {2}"
    )


@pytest.mark.parametrize(
    ("spec", "text", "value"),
    [
        ({"regex": r"y =\s*(\S+)"}, "y = 1\r\ny = -1.5D+02\r\n", -150),
        ({"regex": r"y = (\S+)", "match": "first"}, "y = 1.0-100\ny = 2", 1e-100),
        ({"regex": r"y = (\S+)", "match": "all"}, "y = 1,\ny = 2;", [1, 2]),
        ({"file": "a.json", "key": "a[1].b"}, '{"a": [0, {"b": 3}]}', 3),
        ({"file": "a.csv"}, "x, y\n1, 2\n", 2),
        ({"file": "a.csv"}, "y,4\nx,5\n", 4),
        ({"file": "a.csv"}, "y;x\n1,5;0\n2,5;0\n", [1.5, 2.5]),
    ],
)
def test_parse_output_reads_regex_json_and_csv(spec, text, value):
    assert parse_output("y", OutputSpec(**spec), text).value == value


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ({"regex": r"y = ([\d.]+)"}, "y = 1.5e-07"),
        ({"regex": r"y.*?([\d.]+)"}, "y = -2"),
        ({"regex": r"y = (\S+)"}, "y = ******"),
        ({"file": "a.json"}, '{"y": null}'),
        ({"file": "a.json"}, '{"y": 1.'),
        ({"file": "a.csv"}, "x,y\n"),
    ],
)
def test_parse_output_rejects_partial_numbers(spec, text):
    with pytest.raises(MissingOutputError):
        parse_output("y", OutputSpec(**spec), text)


@needs_program("ngspice")
@pytest.mark.thorough
def test_amplifier_example_is_screened_despite_failures(study):
    run = study.copy_example("amplifier").run()
    table, scores = run.table("evaluations"), run.result.scores
    assert table["gain"].notna().all() and 0 < table["bw"].isna().sum() <= 20
    # Shares of the total indices, from 38,912 calls by pick and freeze.
    reference_scores = {"RE1A": 0.24, "RE2A": 0.16, "RC2": 0.14, "R3": 0.12}
    low, high = run.result.low["gain"], run.result.high["gain"]
    assert scores["gain"].idxmax() == "RE1A" and set(scores["gain"].nlargest(3).index) == {
        "RE1A",
        "RE2A",
        "RC2",
    }
    assert all(low[name] < share < high[name] for name, share in reference_scores.items())
    assert reference_scores.keys() <= set(run.selection.keep)
    assert scores["bw"].idxmax() == "CF"
    failures = json.loads(study.run_command("failures", run.id, "--json")[1])
    assert failures["failed"] == run.calls["failed"] and "gain_db" in failures["failures"][0]["stdout"]
