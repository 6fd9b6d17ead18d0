"""Arrays, steps, listed values, conditional variables and derived inputs, through each interface."""

import ast
import json
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest

import vitalfew
from vitalfew.utils.errors import InputError

ARRAY = (
    'k = { range = [0, [1, 1, 2]], labels = ["H+O2", "CH4 <=> CH3 + H", "H+O2"], description = "<b>Rates" }'
)
NAMES = ["k[H+O2]", "k[CH4 <=> CH3 + H]", "k[H+O2 #2]"]
SWITCHED = """
stay = { choices = [false, true] }
wires = { range = [1, 4], integer = true, when = "stay", nominal = 2 }
gauge = { values = [2.5, 0.8, 1.0] }
"""


def test_stepped_and_listed_levels_are_exact_and_equally_likely():
    variables = {"salt": {"range": [0, 50], "step": 5}, "z": {"range": [0, 0.35], "step": 0.1}}
    points = vitalfew.sample(variables | {"gauge": {"values": [2.5, 0.8, 1.0, 1.5]}}, 220).points
    assert sorted(set(points["salt"])) == list(range(0, 51, 5))
    assert points["salt"].dtype == int
    assert sorted(set(points["z"])) == [0, 0.1, 0.2, 0.3]
    assert points["gauge"].value_counts().to_numpy() == pytest.approx([55] * 4, abs=6)


def test_array_is_passed_whole_and_reported_by_element(study):
    study.write_model("assert k.shape == (3,)\nreturn {'y': 2 * k[0] + k[2] / 2, 'k': k}", "k")
    rest = '[outputs]\ny = {}\nz = { expression = "sum(k) - k[1]" }\n[selection]\nkeep = ["k[0]"]'
    run = study.write_study(variables=ARRAY, rest=rest).run()
    assert run.result.scores["y"].to_dict() == pytest.approx(
        dict(zip(NAMES, [0.8, 0, 0.2], strict=True)), abs=0.01
    )
    assert run.result.scores["z"].to_numpy() == pytest.approx([0.2, 0, 0.8], abs=0.01)
    page = run.report.read_text()
    assert run.selection.frozen == {NAMES[1]: 0.5}
    assert "&lt;b&gt;Rates" in page
    assert "CH4 &lt;=&gt; CH3" in page
    assert study.run_command("verify", run.id)[0] == 0

    exported = study.run_command("export", run.id, "--as", "study")[1]
    assert tomllib.loads(exported)["variables"]["k"]["range"] == [[0, 0.5, 0], [1, 0.5, 2]]
    assert json.loads(study.run_command("export", run.id, "--as", "json")[1])["names"] == [NAMES[0], NAMES[2]]

    study.write("names.txt", "\ufeffa\r\n\r\nb \r\nc\r\n")
    study.edit_file("study.toml", '["H+O2", "CH4 <=> CH3 + H", "H+O2"]', '"names.txt"')
    relabelled = study.run()
    assert relabelled.calls["new"] == 0
    assert relabelled.selection.keep == ["k[a]", "k[c]"]


def test_template_accepts_elements_arrays_and_derived_inputs(study):
    variables = f'{ARRAY}\nwall = {{ range = [0.1, 0.2] }}\ninner = {{ expression = "k - wall" }}'
    study.write("deck.tmpl", "{{ k[2] }} | {{ inner : .6f }} | {{ max(k) }}")
    study.write("solve.py", "print('y =', open('deck').read().split()[0])")
    entry = f"command = [{sys.executable!r}, 'solve.py']\ntemplates = {{ deck = 'deck.tmpl' }}"
    study.write_study(variables=variables, entry=entry, rest="[outputs]\ny = { regex = 'y = (.*)' }")
    report = json.loads(study.run_command("check", study.path, "--json")[1])
    assert report["decks"]["deck"] == "1.0 | 0.350000 0.350000 0.850000 | 1.0"
    assert report["point"]["inner[2]"] == 0.85


@pytest.mark.thorough
def test_derived_input_is_passed_and_constrained_but_not_scored(study):
    variables = """
ri = { expression = "ro - wall" }
ro = { range = [1, 2] }
wall = { range = [0.1, 0.5] }
n = { range = [1, 3], integer = true }
twice = { expression = "2 * n" }"""
    study.write_model("return ro**2 - ri**2 + 0 * len(range(twice))", "ro, ri, twice")
    goal = '[optimize]\nminimize = "y - ri / 100"\nconstraints = ["ri >= 1.2"]\nbudget = 20'
    run = study.write_study(variables=variables, rest=goal).run("optimize")
    assert list(run.result.scores.index) == ["ro", "wall", "n"]
    assert run.calls["failed"] == 0
    assert list(run.best["point"].values())[:3] == pytest.approx([1.2, 1.3, 0.1], abs=1e-3)
    assert (run.table("evaluations")["ri"] >= 1.2).all()
    assert study.run_command("verify", run.id)[0] == 0


def test_inactive_variable_causes_no_extra_call(study):
    study.write_model("return stay * wires + gauge", "stay, wires, gauge").write_study(
        "budget = 80", SWITCHED
    )
    run = study.run()
    calls = pd.DataFrame(map(ast.literal_eval, study.calls))
    assert len(calls) == 3 + 4 * 3
    assert set(calls.loc[~calls["stay"], "wires"]) == {2}
    # Total effects: E[wires²] / 4, var(wires) / 2 and var(gauge).
    totals = np.array([7.5 / 4, 1.25 / 2, np.var([2.5, 0.8, 1.0])])
    assert run.result.scores["y"].to_numpy() == pytest.approx(totals / totals.sum(), abs=0.03)


@pytest.mark.parametrize("technique", ["auto", "sobol"])
def test_conditional_variable_is_scored_over_its_distribution(technique):
    variables = {"on": [False, True], "a": {"range": [0, 2], "when": "on"}, "b": (0, 1)}
    design = vitalfew.sample(variables, 60 if technique == "auto" else 3000, technique=technique)
    assert set(design.points.loc[~design.points["on"], "a"]) == {1}
    totals = np.array([1 / 3, 1 / 6, 1 / 12])
    result = vitalfew.score(design, design.points.eval("on * a + b"))
    assert result.scores["y"].to_numpy() == pytest.approx(totals / totals.sum(), abs=0.03)


def test_inactivity_propagates_through_nested_conditions():
    variables = {
        "size": {"range": [0, 1], "when": "kind == 'round'"},
        "kind": {"choices": ["round", "flat"], "when": "on"},
        "on": [False, True],
    }
    points = vitalfew.sample(variables, 40).points
    assert ((points["size"] != 0.5) == (points["on"] & (points["kind"] == "round"))).all()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"range": [0, 1], "size": 3, "labels": ["a", "b"]}, "3 elements, but 2 labels"),
        ({"range": [[0, 2], [1, 1]]}, "element 1: the range .* is reversed"),
        ({"range": [0, 1], "step": 0.25, "nominal": 0.3}, "not on a step"),
        ({"range": [0, 1], "step": 2}, "steps of 2"),
        ({"values": ["a", "b"]}, "write choices"),
        ({"values": [1, 2], "range": [0, 3]}, "cannot be combined"),
        ({"expression": "x + 1", "range": [0, 1]}, "has no range"),
        ({"expression": "v + 1"}, "in a cycle"),
        ({"expression": "log(x - 0.5)"}, "has no value at x = "),
        ({"range": [0, 1], "when": "xx > 0"}, "Did you mean 'x'"),
        ({"range": [0, 1], "when": "v > 0"}, "in a cycle"),
        ({"range": [0, 1], "size": 2000}, "past the limit"),
    ],
)
def test_invalid_variable_is_rejected_with_cause(spec, message):
    with pytest.raises(InputError, match=message):
        assert vitalfew.sample({"x": (0, 1), "v": spec}).points.empty
