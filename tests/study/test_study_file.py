"""Reading and writing study files, and the errors for invalid ones."""

import tomllib

import numpy as np
import pytest

from vitalfew import InputError
from vitalfew.problem.expressions import Expression
from vitalfew.study.file import format_study_toml, read_study


@pytest.mark.parametrize(
    ("parts", "expected_message"),
    [
        ({"top": "budjet = 50"}, "Did you mean 'budget'"),
        ({"top": "budget = 3"}, "budget"),
        ({"top": "technique = 'moris'"}, "Did you mean 'morris'"),
        ({"top": "technique = 'kraskov'", "rest": "[options]\nneighbours = 3"}, "Did you mean 'neighbors'"),
        ({"top": "name = “quoted”"}, "straight quotes"),
        ({"variables": "x1 = { rnage = [0, 1] }"}, "Did you mean 'range'"),
        ({"variables": "x1 = { range = [0, 1], nominal = 2 }"}, "x1: nominal 2 is outside"),
        ({"variables": "x1 = { range = [0.5, 3], integer = true }"}, "whole bounds"),
        ({"variables": "x1 = { range = [0, inf] }"}, "x1"),
        ({"variables": "x1 = { choices = ['a', 'a'] }"}, "choices repeat"),
        ({"variables": "x1 = { distribution = { name = 'nrom' } }"}, "Did you mean 'norm'"),
        ({"variables": "x1 = { distribution = { name = 'norm', scale = -1 } }"}, "x1"),
        ({"blackbox": "workers = 0"}, "blackbox.workers"),
        ({"blackbox": "files = ['absent.csv']"}, "absent.csv"),
        ({"entry": "python = 'absent.py:f'"}, "absent.py"),
        ({"entry": "command = 'solver -i deck'"}, "as a list"),
        ({"rest": "[outputs]\nz = { expression = 'y ^ 2' }"}, "power as **"),
        ({"rest": "[selection]\nkeep = ['x4']"}, "Unknown variable 'x4'"),
        ({"rest": "[selection]\ntolerance = 5"}, "selection.tolerance"),
        ({"rest": "[optimize]\nminimize = 'y'\nconstraints = ['y != 1']"}, "y != 1"),
        ({"rest": "[table]\npath = 'a.csv'\noutputs = ['y']"}, "not both"),
    ],
)
def test_check_reports_error_before_any_call(study, parts, expected_message):
    status, out, error = study.write_study(**parts).run_command("check", "study.toml")
    assert (status, out, study.calls) == (2, "", []) and expected_message in error


def test_read_study_accepts_bom_and_crlf(study):
    clean = read_study(study.path).study
    study.path.write_bytes(b"\xef\xbb\xbf" + study.path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_study(study.path).study == clean


@pytest.mark.parametrize(
    "text",
    ["__import__('os')", "a.real", "(lambda: 1)()", "[a for a in b]", "a if b else 1", "open('f')", "f'{a}'"],
)
def test_expression_rejects_python_code(text):
    with pytest.raises(InputError):
        Expression(text)


@pytest.mark.parametrize("seed", range(5))
def test_random_arithmetic_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    columns = {"a": rng.normal(size=9), "lift (N)": rng.normal(size=9)}
    operators = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}

    def build_expression(depth):
        if not depth:
            name = rng.choice(list(columns))
            return f"`{name}`", columns[name]
        (left, a), (right, b), sign = (
            build_expression(depth - 1),
            build_expression(depth - 1),
            rng.choice(list(operators)),
        )
        return f"tanh({left}) {sign} exp({right} / 100)", operators[sign](np.tanh(a), np.exp(b / 100))

    text, expected = build_expression(1)
    for _ in range(3):
        other, values = build_expression(1)
        text, expected = f"max({text}, -({other}))", np.maximum(expected, -values)
    assert Expression(text).evaluate(columns) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_format_study_toml_round_trips_any_name(seed):
    rng = np.random.default_rng(seed)
    names = ["".join(rng.choice(list("ab .\"'\\=[]#\t\né翼😀"), 6)) for _ in range(5)]
    data = {"name": names[0], "variables": {name: {"choices": [name, rng.normal(), True]} for name in names}}
    assert tomllib.loads(format_study_toml(data)) == data
