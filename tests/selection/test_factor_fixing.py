"""Which variables are frozen, at which values, and what rejects a proposal."""

import numpy as np
import pytest

from vitalfew import InputError

NAMES = ["x1", "x2", "x3", "x4", "x5"]
FIVE_VARIABLES = "\n".join(f"{name} = {{ range = [0, 1] }}" for name in NAMES)


def screen_linear_model(study, shares, rest="", top="budget = 60", variables=FIVE_VARIABLES):
    """Freezing a variable at its middle loses exactly its share."""
    terms = " + ".join(f"{share**0.5} * {name}" for name, share in zip(NAMES, shares, strict=True))
    return study.write_model(f"return {terms}", ", ".join(NAMES)).write_study(top, variables, rest=rest).run()


def test_largest_set_within_joint_loss_tolerance_is_frozen(study):
    selection = screen_linear_model(study, [0.983, 0.008, 0.005, 0.003, 0.001]).selection
    assert list(selection.frozen) == ["x3", "x4", "x5"]
    expected_loss = 0.005 + 0.003 + 0.001
    assert selection.loss["y"]["mean"] == pytest.approx(expected_loss, rel=0.05)
    assert selection.evidence["y"]["loss"] == pytest.approx(expected_loss, rel=0.1)
    assert selection.decisions["reason"].str.len().min() > 10


def test_nominal_value_at_a_bound_quadruples_the_loss(study):
    shares = [0.497, 0.2, 0.2, 0.098, 0.005]
    assert screen_linear_model(study, shares).selection.frozen == {"x5": 0.5}
    run_at_bound = screen_linear_model(
        study, shares, variables=FIVE_VARIABLES.removesuffix(" }") + ", nominal = 1 }"
    )
    assert (run_at_bound.selection.verdict, run_at_bound.selection.frozen) == ("keep_all", {})


def test_forced_variables_are_applied_and_their_loss_is_reported(study):
    shares = [0.5, 0.3, 0.2, 0, 0]
    forced = screen_linear_model(study, shares, "[selection]\nkeep = ['x5']\nfreeze = ['x3']").selection
    assert forced.keep == ["x1", "x2", "x4", "x5"]
    assert "not shown to be safe" in forced.headline
    capped = screen_linear_model(study, shares, "[selection]\nmax_keep = 1").selection
    assert capped.keep == ["x1"]
    assert capped.loss["y"]["mean"] == pytest.approx(0.5, abs=0.02)
    assert capped.warnings
    with pytest.raises(InputError, match="Did you mean 'x5'"):
        screen_linear_model(study, shares, "[selection]\nkeep = ['X5']")


def test_only_outputs_of_the_goal_are_relevant(study):
    study.write_model("return {'cost': x1, 'stress': x2, 'colour': x3}")
    assert study.run().selection.verdict == "keep_all"
    goal = "[optimize]\nminimize = 'cost'\nconstraints = ['stress >= 0.5']"
    assert study.write_study(rest=goal).run().selection.keep == ["x1", "x2"]
    assert study.write_study(rest=goal.replace("0.5", "x3")).run().selection.verdict == "keep_all"


@pytest.mark.parametrize(("freeze_at", "value"), [("nominal", 0.5), ("surrogate", 0), ("auto", 0)])
@pytest.mark.thorough
def test_freeze_values_follow_freeze_at_and_the_evidence(study, freeze_at, value):
    rest = f"[selection]\nfreeze_at = '{freeze_at}'\n[optimize]\nminimize = 'y'"
    frozen = screen_linear_model(study, [0.5, 0.3, 0.199, 0.001, 0], rest).selection.frozen
    assert frozen["x4"] == pytest.approx(value, abs=0.01)
    assert freeze_at == "surrogate" or frozen["x5"] == 0.5


def test_freeze_at_best_uses_the_best_row(study):
    run = screen_linear_model(
        study, [0.5, 0.3, 0.2, 0, 0], "[selection]\nfreeze_at = 'best'\n[optimize]\nminimize = 'y'"
    )
    best = run.table("evaluations").sort_values("y").iloc[0]
    assert run.selection.frozen == pytest.approx({"x4": best["x4"], "x5": best["x5"]})


@pytest.mark.parametrize(
    ("spike", "message"), [("1.0", "paired calls measured"), ("float('nan')", "gave no y")]
)
def test_paired_calls_reject_a_wrong_surrogate(study, spike, message):
    """A resonance at the nominal value, too narrow for the design to meet."""
    selection = (
        study.write_model(f"return 2 * x1 + x2 + ({spike} if abs(x3 - 0.5) < 1e-6 else 0)").run().selection
    )
    assert (selection.verdict, selection.frozen) == ("inconclusive", {})
    assert message in selection.headline


def test_variability_index_matches_its_formula(study):
    run = study.run()
    curves = run.table("variability")
    # RMS of 2 x1 + x2 about its mean, of x2 alone, and of 2 x1 alone, over a range of 3.
    total, second, first = 100 * np.sqrt(np.array([5, 1, 4]) / 12) / 3
    assert curves["best_first"].tolist() == pytest.approx([total, second, 0, 0], rel=0.08, abs=0.1)
    assert curves["worst_first"].tolist() == pytest.approx([total, total, first, 0], rel=0.08, abs=0.1)


def test_early_stop_saves_calls_and_keeps_the_selection(study):
    run = screen_linear_model(study, [0.5, 0.3, 0.2, 0, 0], top="budget = 200\nearly_stop = true")
    assert run.selection.keep == ["x1", "x2", "x3"]
    assert run.calls["new"] == len(study.calls) < 70
    assert study.run().calls["new"] == 0


def test_possible_causes_of_outliers_are_not_frozen(study):
    variables = "\n".join(f"x{i} = {{ range = [0, 1] }}" for i in range(10))
    smooth = "2 * x[0] + x[1] ** 2 + 0.05 * x[2:6].sum()"
    study.write_model(f"return {smooth} - 2 * (x[2] + x[3] - x[4] + x[5] > 2.1)", "x")
    run = study.write_study("budget = 100", variables, "takes = 'vector'").run()
    assert {"x0", "x1", "x2", "x3", "x4", "x5"} <= set(run.selection.keep)
    assert run.selection.decisions["decision"][0] == "kept"
    assert any("far off the trend" in warning for warning in run.result.warnings)
