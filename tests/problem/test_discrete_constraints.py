"""Arithmetic on choices, and cardinality constraints on the variables in use."""

import ast
from itertools import combinations
from math import e

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import vitalfew
from vitalfew.problem.expressions import Expression
from vitalfew.problem.space import Space
from vitalfew.utils.errors import InputError

BOOLEAN = {"choices": [False, True]}
FRACTIONS = {"f": {"range": [0, 1], "size": 5}}
STEPPED_FRACTIONS = {"f": {"range": [0, 1], "step": 0.025, "size": 5}}
TARGET = np.array([0.07, 0.45, 0.03, 0.15, 0.3])
# The squared distance from TARGET with only its two largest elements in use, and with their sum 1.
SPARSE_DISTANCE = 0.15**2 + 0.07**2 + 0.03**2
MIXTURE_DISTANCE = SPARSE_DISTANCE + 2 * 0.125**2


def get_array(points, name):
    return points.filter(regex=rf"^{name}\[").to_numpy(float)


def is_sparse(points, threshold=0):
    return (get_array(points, "f") > threshold).sum(axis=1) <= 2


def is_sparse_mixture(points):
    return is_sparse(points) & np.isclose(get_array(points, "f").sum(axis=1), 1, rtol=0, atol=1e-9)


def compute_distance(points):
    return ((get_array(points, "f") - TARGET) ** 2).sum(axis=1)


def test_sum_of_booleans_leaves_equally_likely_combinations():
    points = vitalfew.sample(dict.fromkeys("abc", BOOLEAN), 70, require="a + b + c <= 2").points
    counts = points.value_counts()
    assert (True, True, True) not in counts
    assert counts.to_numpy() == pytest.approx([10] * 7, abs=4)


def test_product_with_numeric_choice_conditions_the_distribution():
    """The lengths of x that the choices leave are 1, 3/4 and 3/8."""
    variables = {"a": {"choices": [2, 4, 8]}, "x": (0, 1)}
    points = vitalfew.sample(variables, 170, require="a * x <= 3").points
    assert (points["a"] * points["x"] <= 3).all()
    assert points["a"].value_counts()[[2, 4, 8]].to_numpy() == pytest.approx([80, 60, 30], abs=12)


def test_constraint_on_single_levels_keeps_declared_probabilities():
    variables = {"n": {"range": [0, 19], "integer": True}}
    pool = Space.from_mapping(variables, "n == 0 or n >= 11").regions[0].pool["n"]
    assert (pool == 0).mean() == pytest.approx(1 / 10, abs=0.03)


def test_sparse_mixture_fills_every_edge_of_the_simplex():
    points = vitalfew.sample(FRACTIONS, 200, require=["sum(f > 0) <= 2", "sum(f) == 1"]).points
    fractions = get_array(points, "f")
    assert is_sparse_mixture(points).all()
    assert not points.duplicated().any()
    counts = [(fractions[:, pair] > 0).all(axis=1).sum() for pair in combinations(range(5), 2)]
    assert counts == pytest.approx([20] * 10, abs=10)
    assert stats.kstest(fractions.max(axis=1), stats.uniform(0.5, 0.5).cdf).statistic < 0.1


@pytest.mark.parametrize(
    ("variables", "constraint", "check"),
    [
        (FRACTIONS, "sum(f > 0) == 2", "(f > 0).sum() == 2"),
        (FRACTIONS, "sum(f == 0) >= 3", "(f == 0).sum() >= 3"),
        (FRACTIONS, "sum(f >= 1e-4) < 3", "(f >= 1e-4).sum() < 3"),
        (FRACTIONS, "f[0] * f[1] == 0", "f[0] * f[1] == 0"),
        ({"f": {"range": [-1, 2], "size": 4}}, "sum(f != 0) <= 1", "(f != 0).sum() <= 1"),
        ({"f": {"range": [0, 5000], "integer": True, "size": 5}}, "sum(f > 0) <= 2", "(f > 0).sum() <= 2"),
        ({"f[0]": {"choices": [2, 4.5]}, "f[1]": (0, 1)}, "f[0] * f[1] == 1", "abs(f.prod() - 1) < 1e-8"),
        ({"f[0]": BOOLEAN, "f[1]": (0, 1), "f[2]": (0, 1)}, "f[1] + f[2] <= f[0]", "f[1] + f[2] <= f[0]"),
    ],
)
@pytest.mark.thorough(quick_cases=4)
def test_sampled_and_projected_points_are_feasible(variables, constraint, check):
    space = Space.from_mapping(variables, constraint)
    drawn = pd.DataFrame(space.regions[0].pool)
    projected = space.project_to_feasible(
        space.unit_to_points(np.random.default_rng(0).random((50, len(space))))
    )
    for points in (drawn[:200], projected):
        assert all(eval(check, {"f": row}) for row in get_array(points, "f"))
    assert (drawn.nunique() > 1).all()


def test_unreachable_sparse_mixture_is_refused():
    with pytest.raises(InputError, match=r"'sum\(f > 0\) <= 2' and 'sum\(f\) == 1' together"):
        vitalfew.sample({"f": {"range": [0, 0.4], "size": 4}}, require=["sum(f > 0) <= 2", "sum(f) == 1"])


PROBLEMS = {
    "sparse mixture": (
        FRACTIONS,
        ["sum(f > 0) <= 2", "sum(f) == 1"],
        is_sparse_mixture,
        compute_distance,
        MIXTURE_DISTANCE,
    ),
    "booleans": (
        {"b": BOOLEAN | {"size": 5}, "x": (0, 1)},
        ["sum(b) == 2"],
        lambda points: get_array(points, "b").sum(axis=1) == 2,
        lambda points: (points["x"] - 0.3) ** 2 - get_array(points, "b") @ TARGET,
        -0.75,
    ),
    "product": (
        {"a": {"choices": [2, 4, 8]}, "x": (0, 2)},
        ["a * x <= 3"],
        lambda points: points["a"] * points["x"] <= 3,
        lambda points: -(points["a"] * points["x"] + 0.1 * points["a"] + 0.2 * points["x"]),
        -3.875,
    ),
    "sparse": (FRACTIONS, ["sum(f > 0) <= 2"], is_sparse, compute_distance, SPARSE_DISTANCE),
    "threshold": (
        FRACTIONS,
        ["sum(f > 0.01) <= 2"],
        lambda points: is_sparse(points, 0.01),
        compute_distance,
        0.14**2 + 0.06**2 + 0.02**2,
    ),
    "steps": (
        STEPPED_FRACTIONS,
        ["sum(f > 0) <= 2", "sum(f) == 1"],
        is_sparse_mixture,
        compute_distance,
        MIXTURE_DISTANCE,
    ),
    "indicators": (
        FRACTIONS | {"on": BOOLEAN | {"size": 5}},
        ["f <= on", "sum(on) <= 2", "sum(f) == 1"],
        is_sparse_mixture,
        compute_distance,
        MIXTURE_DISTANCE,
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.thorough(quick_cases=2)
def test_optimizer_stays_feasible_and_finds_optimum(name):
    variables, constraint_texts, is_feasible, objective, optimum = PROBLEMS[name]
    optimizer = vitalfew.Optimizer(variables, minimize="y", constraints=constraint_texts)
    while len(points := optimizer.ask(2)):
        assert is_feasible(points).all()
        optimizer.tell(points, {"y": objective(points)})
    assert optimizer.best["objective"] == pytest.approx(optimum, abs=1e-4)


@pytest.mark.parametrize("optimizer", ["auto", "cobyqa", "evolution"])
@pytest.mark.thorough
def test_flow_optimizes_a_sparse_mixture(study, optimizer):
    body = (
        f"assert (f > 0).sum() <= 2 and abs(sum(f) - 1) < 1e-9\nreturn ((f - {TARGET.tolist()}) ** 2).sum()"
    )
    goal = '[optimize]\nminimize = "y"\nconstraints = ["sum(f > 0) <= 2"]\nbudget = 35\n'
    goal += f'optimizer = "{optimizer}"'
    study.write_model(body, "f").write_study(
        'require = ["sum(f) == 1"]', "f = { range = [0, 1], size = 5 }", rest=goal
    )
    assert study.run_command("check", study.path)[0] == 0
    run = study.run("optimize")
    assert run.calls["failed"] == 0
    assert run.best["objective"] == pytest.approx(MIXTURE_DISTANCE, abs=1e-6 if optimizer == "auto" else 0.02)


CHOICES = """
a = { choices = [false, true] }
b = { choices = [false, true] }
n = { choices = [1, 2.5, 4] }
count = { expression = "a + b + sqrt(n * n)" }
x = { range = [0, 2], when = "a + b >= 1" }
"""


def test_flow_does_arithmetic_on_choices_in_every_expression(study):
    """Under the constraints, z - n / 4 is greatest with only b, n = 4 and x = 3/4."""
    tables = """
[outputs]
y = {}
z = { expression = "y + 2 * b - a + log2(n)" }
[optimize]
maximize = "z - n / 4"
budget = 20
constraints = ["n * x <= 3", "y + a + n <= 100"]
"""
    study.write_model("assert count == a + b + n\nreturn n * x", "a, b, n, count, x")
    study.write_study(
        'require = ["a + b <= 1"]\nbudget = 24', CHOICES, 'failed_when = "y > 9 * n + a"', tables
    )
    assert study.run_command("check", study.path)[0] == 0
    run = study.run("optimize")
    calls = pd.DataFrame(map(ast.literal_eval, study.calls))
    assert run.calls["failed"] == 0
    assert not (calls["a"] & calls["b"]).any()
    assert (calls["n"] * calls["x"] <= 3).all()
    assert run.best["objective"] == pytest.approx(3 + 2 + 2 - 1, abs=1e-4)


def test_placeholder_does_arithmetic_on_choices(study):
    command = "command = ['echo', 'y = {{ (a + b + exp(a)) * n + 0 * x }}']"
    variables = CHOICES.replace("true] }", "true], nominal = true }").replace("4] }", "4], nominal = 2.5 }")
    study.write_study("", variables, "", "[outputs]\ny = { regex = 'y = (\\S+)' }", command)
    status, output, _ = study.run_command("check", study.path, "--json")
    assert status == 0
    assert f"{(2 + e) * 2.5:.10f}"[:-1] in output


def test_functions_take_booleans_and_numbers_held_as_objects():
    columns = {"a": np.array([True, False], object), "n": np.array([1, 2.25], object)}
    assert Expression("exp(a) + sign(a) + sqrt(n)").evaluate(columns) == pytest.approx([e + 2, 2.5])
    assert Expression("n == 'none' or n == 1").evaluate(columns).tolist() == [True, False]


def test_constraint_compares_two_string_choices():
    points = vitalfew.sample({"m": ["steel", "alu"], "n": ["alu", "steel"]}, 10, require="m == n").points
    assert (points["m"] == points["n"]).all()
    assert points["m"].nunique() == 2


@pytest.mark.parametrize(
    "parts",
    [
        {"top": 'require = ["metal * x1 <= 3"]'},
        {"variables": 'd = { expression = "2 * metal" }'},
        {"variables": 'x2 = { range = [0, 1], when = "metal > 1" }'},
        {"blackbox": 'failed_when = "y > abs(metal)"'},
        {"rest": '[outputs]\nz = { expression = "y / metal" }'},
        {"rest": '[optimize]\nminimize = "metal"'},
        {"rest": '[optimize]\nminimize = "y"\nconstraints = ["y == metal"]'},
        {"entry": "command = ['echo', '{{ x1 + metal }}']", "rest": "[outputs]\ny = { regex = '(.+)' }"},
    ],
)
def test_arithmetic_on_strings_is_rejected_before_any_call(study, parts):
    variables = 'x1 = { range = [0, 1] }\nmetal = { choices = ["steel", "alu"] }\n' + parts.get(
        "variables", ""
    )
    study.write_model("return x1", "x1, **others").write_study(**parts | {"variables": variables})
    status, _, error = study.run_command("check", study.path)
    assert status == 2
    assert not study.calls
    assert "arithmetic on metal, but its value 'steel' is not a number" in " ".join(error.split())
