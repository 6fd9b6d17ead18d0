"""Input constraints: designs fill the feasible region, no call violates one, and scores allow for them."""

import ast

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import minimize

import vitalfew
from vitalfew.problem.space import Space
from vitalfew.utils.errors import InputError

FRACTIONS = {"f": {"range": [0, 1], "size": 7}}
CUBE = {f"x{i}": (0, 1) for i in range(4)}


def read_called_points(study):
    return pd.DataFrame(map(ast.literal_eval, study.calls))


@pytest.mark.parametrize(
    ("constraint", "size", "others"), [("sum(f) <= 1", 7, 7), ("sum(f) == 1", 7, 6), ("sum(f) <= 1", 10, 10)]
)
def test_mixture_design_is_more_uniform_than_random(constraint, size, others):
    """Ten fractions leave 1/10! of the box. Each is Beta(1, n), and chance gives a distance of 0.087."""
    points = vitalfew.sample({"f": {"range": [0, 1], "size": size}}, 100, require=[constraint]).points
    assert (points.sum(axis=1) <= 1 + 1e-15).all()
    assert not points.duplicated().any()
    assert "<=" in constraint or points.sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-15)
    assert (
        np.mean([stats.kstest(column, stats.beta(1, others).cdf).statistic for _, column in points.items()])
        < 0.06
    )


def test_sampling_fills_tiny_and_disconnected_regions():
    ball = vitalfew.sample(CUBE, 200, require="(x0-0.3)**2 + (x1-0.7)**2 + (x2-0.5)**2 <= 0.006**2").points
    radius = np.linalg.norm(ball[["x0", "x1", "x2"]] - [0.3, 0.7, 0.5], axis=1) / 0.006
    assert radius.max() <= 1
    assert stats.kstest(radius**3, "uniform").pvalue > 0.01
    corners = vitalfew.sample(CUBE, 200, require="x0 + x1 < 0.002 or x0 + x1 > 1.996").points
    assert (corners["x0"] > 0.5).mean() == pytest.approx(0.8, abs=0.1)


def test_equality_conditions_declared_distributions():
    """With a and b log-uniform and a + b = 1, logit(a) is uniform."""
    variables = {name: {"range": [0.01, 0.99], "log": True} for name in "ab"}
    a = vitalfew.sample(variables, 300, require="a + b == 1").points["a"]
    assert stats.kstest(np.log(a / (1 - a)), stats.uniform(-np.log(99), 2 * np.log(99)).cdf).statistic < 0.06


def test_constraints_accept_integers_choices_and_steps():
    variables = {f"n{i}": {"range": [0, 10], "integer": True} for i in range(3)}
    variables |= {"metal": ["steel", "alu"], "stay": [False, True]}
    variables |= {name: {"range": [0, 0.3], "step": 0.1} for name in "ab"}
    constraint_texts = ["n0 + n1 + n2 == 10", "not (metal == 'alu' and stay)", "a + b <= 0.3"]
    points = vitalfew.sample(variables, 90, require=constraint_texts).points
    assert (points[["n0", "n1", "n2"]].sum(axis=1) == 10).all()
    assert points.groupby(["metal", "stay"]).size().to_numpy() == pytest.approx([30] * 3, abs=6)
    assert len(set(zip(points["a"], points["b"], strict=True))) == 10


def test_constrained_design_extends_smaller_design():
    small, large = (vitalfew.sample(CUBE, size, require="x0 <= x1").points for size in (30, 70))
    assert small.equals(large[:30])


@pytest.mark.parametrize("seed", range(6))
def test_projection_distance_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    normals, start = rng.normal(size=(3, 4)).round(2), rng.random((5, 4))
    limits = (normals.sum(axis=1) / 2 - [0, 0.05, 0.05]).round(3)
    constraint_texts = [
        f"{' + '.join(f'{a} * x{i}' for i, a in enumerate(row))} {sign} {limit}"
        for row, sign, limit in zip(normals, ["==", ">=", ">="], limits, strict=True)
    ]
    space = Space.from_mapping(CUBE, constraint_texts)
    projected = space.project_to_feasible(pd.DataFrame(start, columns=list(CUBE)))
    assert space.is_feasible(projected).all()
    constraints = [
        {"type": "eq", "fun": lambda x: normals[0] @ x - limits[0]},
        {"type": "ineq", "fun": lambda x: normals[1:] @ x - limits[1:]},
    ]
    for x, projection in zip(start, projected.to_numpy(), strict=True):
        best = minimize(lambda z, x=x: ((z - x) ** 2).sum(), x, bounds=[(0, 1)] * 4, constraints=constraints)
        assert np.linalg.norm(projection - x) == pytest.approx(best.fun**0.5, abs=0.02)


@pytest.mark.parametrize(
    ("constraint_texts", "message"),
    [
        (
            ["x0 + x1 <= 0.5", "x2 > x1", "x0 >= 0.6"],
            "constraints 'x0 \\+ x1 <= 0.5' and 'x0 >= 0.6' together",
        ),
        (["x0 + x1 == 0.5", "x0 + x1 == 0.7"], "'x0 \\+ x1 == 0.5' and 'x0 \\+ x1 == 0.7'"),
        (["x0 * x1 >= 2"], "ranges of x0 and x1 satisfies the constraint 'x0 \\* x1 >= 2'"),
        (["x0 * x1 == 0.5"], "not linear"),
        (["x0 + x1"], "should be a comparison"),
        (["x0 + y <= 1"], "Unknown input 'y'"),
        (["1 < 2"], "names no variable"),
    ],
)
def test_invalid_constraints_are_rejected_by_name(constraint_texts, message):
    with pytest.raises(InputError, match=message):
        vitalfew.sample(CUBE, require=constraint_texts)


@pytest.mark.parametrize(
    ("top", "nominal", "message"),
    [
        ('require = ["x1 + x2 >= 2.5"]', "", "x1 + x2 >= 2.5"),
        ('require = ["x1 <= 0.5"]', ", nominal = 0.9", "nominal values of x1 violate"),
        ('require = ["x1 <= x2"]\ntechnique = "morris"', "", "would violate 'x1 <= x2'"),
    ],
)
def test_infeasible_study_is_rejected_before_any_call(study, top, nominal, message):
    study.write_study(top).edit_file(
        "study.toml", "x1 = { range = [0, 1]", f"x1 = {{ range = [0, 1]{nominal}"
    )
    for command in ("check", "run"):
        status, _, error = study.run_command(command, study.path)
        assert status == 2
        assert message in error
        assert not study.calls


def test_scores_use_variance_within_feasible_region():
    """Under x0 <= x1, x0 has the variance 1/18 and not 1/12."""
    design = vitalfew.sample(CUBE, 60, require="x0 <= x1")
    scores = vitalfew.score(design, design.points["x0"] + design.points["x2"]).scores["y"]
    assert scores.to_numpy() == pytest.approx([0.4, 0, 0.6, 0], abs=0.03)


def test_mixture_scores_follow_sparsest_explanation():
    design = vitalfew.sample(FRACTIONS, 70, require="sum(f) == 1")
    result = vitalfew.score(design, design.points @ [7, 2, 2, 2, 2, 2, 2])
    assert result.scores.at["f[0]", "y"] > 0.97
    assert result.high.at["f[3]", "y"] > 0.5
    assert any("None of f[0]" in warning for warning in result.warnings)


@pytest.mark.thorough
def test_unused_variable_stays_free_if_freezing_restricts_another(study):
    study.write_model("return x1").write_study('require = ["x1 <= x2"]')
    run = study.run()
    assert list(run.selection.frozen) == ["x3"]
    study.edit_file("study.toml", "x2 = { range = [0, 1]", "x2 = { range = [0, 1], nominal = 1")
    assert study.run().selection.frozen == {"x2": 1, "x3": 0.5}
    assert read_called_points(study).eval("x1 <= x2").all()


@pytest.mark.parametrize("optimizer", ["auto", "cobyqa", "evolution"])
@pytest.mark.parametrize("sign", ["<=", "=="])
@pytest.mark.thorough
def test_mixture_is_optimized_without_failed_calls(study, sign, optimizer):
    """The greatest of Σ wᵢ √fᵢ with Σ fᵢ = 1 is the length of w."""
    check = "sum(f) <= 1" if sign == "<=" else "abs(sum(f) - 1) < 1e-12"
    study.write_model(f"assert {check} and min(f) >= 0\nreturn (f**0.5) @ [6, 3, 2, 0, 0, 0, 0]", "f")
    goal = f'[optimize]\nmaximize = "y"\nbudget = 60\noptimizer = "{optimizer}"'
    run = study.write_study(
        f'require = ["sum(f) {sign} 1"]', "f = { range = [0, 1], size = 7 }", rest=goal
    ).run("optimize")
    assert run.calls["failed"] == 0
    assert run.result.scores["y"].idxmax() == "f[0]"
    assert run.best["objective"] > (6.9 if optimizer == "auto" else 6)


@pytest.mark.thorough
def test_input_only_constraint_is_enforced_in_reduced_problem(study):
    study.write_study(rest='[optimize]\nmaximize = "y"\nconstraints = ["x1 + x2 <= 1"]\nbudget = 15')
    run = study.run("optimize")
    assert run.best["objective"] == pytest.approx(2, abs=1e-4)
    assert study.run_command("verify", run.id)[0] == 0
    with run.reduced_problem() as problem:
        point = dict.fromkeys(problem.names, 0.9)
        assert problem(point) == pytest.approx(-1.5)
        assert problem.margins(point).min() < 0
    assert read_called_points(study).eval("x1 + x2 <= 1").all()
