"""Derived outputs that are scored through the surrogates of their operands."""

import numpy as np
import pytest

NAMES = [f"x{i}" for i in range(8)]
VARIABLES = "\n".join(f"{name} = {{ range = [0, 1] }}" for name in NAMES)
SLOPES = np.random.default_rng(0).normal(size=(4, 8)) * [3, 3, 2, 2, 1, 1, 0, 0]


def compute_total_shares(function):
    """Return normalized total indices by Jansen's estimator on `function` itself."""
    a, b = np.random.default_rng(1).random((2, 100_000, 8))
    totals = np.array(
        [np.mean((function(a) - function(np.where(np.arange(8) == i, b, a))) ** 2) for i in range(8)]
    )
    return totals / totals.sum()


def run_screening(study, outputs):
    body = f"return {{'stress': 9 + np.array({SLOPES.tolist()}) @ (np.array([{', '.join(NAMES)}]) - 0.5)}}"
    study.write_model(body, ", ".join(NAMES), before="import numpy as np")
    rest = f"[outputs]\n{outputs}\n[selection]\noutputs = ['worst']"
    return study.write_study("budget = 40", VARIABLES, rest=rest).run()


def compute_stress(x):
    return 9 + (x - 0.5) @ SLOPES.T


@pytest.mark.parametrize(
    ("outputs", "true_function"),
    [
        ("stress = {}\nworst = { expression = 'max(stress)' }", lambda x: compute_stress(x).max(axis=1)),
        (
            "stress = {}\nworst = { expression = 'max(stress) / (1 + x0)', transform = 'log' }",
            lambda x: np.log(compute_stress(x).max(axis=1) / (1 + x[:, 0])),
        ),
    ],
)
@pytest.mark.thorough
def test_composite_scores_maximum_of_linear_outputs_accurately(study, outputs, true_function):
    run = run_screening(study, outputs)
    assert run.result.scores["worst"][NAMES].to_numpy() == pytest.approx(
        compute_total_shares(true_function), abs=0.015
    )
    assert run.result.unexplained["worst"] < 1e-3
    assert {"x6", "x7"} <= set(run.selection.frozen)
    assert study.run_command("verify")[0] == 0
