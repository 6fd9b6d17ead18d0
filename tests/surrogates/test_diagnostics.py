"""Results allow for residual outliers, sentinel values and regions that the rows do not cover."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.stats import sobol_indices, uniform

import vitalfew
from benchmarks.interval_coverage.cases import KINDS
from benchmarks.interval_coverage.functions import draw_metafunction
from benchmarks.interval_coverage.measure import measure_case


def format_unit_variables(names):
    return "\n".join(f"{name} = {{ range = [0, 1] }}" for name in names)


def write_study(study, body, names, top="", rest="", variables=None, blackbox=""):
    study.write_model(f"return {body}", ", ".join(names), before="from math import exp")
    return study.write_study(top, variables or format_unit_variables(names), blackbox, rest)


def sample_table(row_count, names="abcd", seed=0):
    return pd.DataFrame(np.random.default_rng(seed).random((row_count, len(names))), columns=list(names))


def compute_true_scores(function, input_count):
    indices = sobol_indices(func=lambda x: function(x.T), n=2**14, dists=[uniform()] * input_count, rng=0)
    return indices.total_order / indices.total_order.sum()


def compute_interval_miss(result, truth):
    """Return the largest distance of a true score outside its interval."""
    return np.maximum(result.low["y"] - truth, truth - result.high["y"]).max()


@pytest.mark.parametrize("number", range(2 * len(KINDS)))
@pytest.mark.thorough(quick_cases=2)
def test_benchmark_case_has_no_gross_miss(number):
    assert not measure_case(number).is_gross_miss


@pytest.mark.thorough
def test_adjacent_jump_terms_stay_bounded_between_rows():
    function = draw_metafunction(25, 10, np.random.default_rng(9312))
    design = vitalfew.sample({f"x{i}": (0, 1) for i in range(25)}, 250, seed=3)
    result = vitalfew.score(design, function(design.points.to_numpy()))
    assert compute_interval_miss(result, compute_true_scores(function, 25)) < 0.02


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.thorough
def test_scores_of_power_law_over_decades_match_exact_indices(seed):
    powers = np.array([1.5, -1, 0.5, 0.02, 0])
    x = 10 ** (2.5 * sample_table(150, "abcde", seed))
    result = vitalfew.score(x, (x**powers).prod(axis=1).rename("y"))
    # The total indices of a product of independent factors.
    totals = (x**powers).var(ddof=0) / (x ** (2 * powers)).mean()
    assert result.scores["y"].tolist() == pytest.approx(totals / totals.sum(), abs=0.06)
    assert (
        compute_interval_miss(result, totals / totals.sum()) < 0.03
        and result.interactions["strength"].max() <= 1
    )


@pytest.mark.thorough
def test_selection_keeps_cause_of_rare_outliers_in_large_table():
    x = sample_table(200_000, "abcde")
    assessment = vitalfew.assess(x, (x.a + x.b + x.c + 50 * (x.d >= x.d.nlargest(20).min())).rename("y"))
    # 50² · 20 / 200,000 is as much variance as a, b and c have together.
    assert assessment.result.scores["y"].tolist() == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2, 0], abs=0.05)
    assert assessment.selection.keep == list("abcd") and "values of d" in assessment.result.warnings[0]


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.thorough
def test_selection_keeps_cause_of_single_outlier(seed):
    design = vitalfew.sample(dict.fromkeys("abcd", (0, 1)), 2400, seed=seed)
    x = design.points
    y = x.a + x.b + x.c + 20 * (x.d > 0.9995)
    assessment = vitalfew.assess(design, y.rename("y"))
    assert y.max() > 20 and "d" in assessment.selection.keep
    assert compute_interval_miss(assessment.result, np.array([1, 1, 1, 2.4]) / 5.4) < 0.02


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.thorough
def test_selection_keeps_input_with_narrow_peak(study, seed):
    body = "a + b + c + 4 * exp(-(((d - 0.3) / 0.01) ** 2))"
    run = write_study(study, body, "abcdefgh", f"seed = {seed}").run()
    assert (
        "d" in run.selection.keep
        and compute_interval_miss(run.result, np.r_[[0.187] * 3, 0.439, [0] * 4]) < 0.1
    )


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.thorough
def test_selection_keeps_input_with_boundary_singularity(study, seed):
    variables = format_unit_variables("abc") + "\nn = { range = [0.001, 1] }"
    run = write_study(study, "a + b + 1e-5 / n**2", "abcn", f"seed = {seed}", variables=variables).run()
    assert "n" in run.selection.keep and compute_interval_miss(run.result, [5 / 12, 5 / 12, 0, 1 / 6]) < 0.1


@pytest.mark.parametrize("seed", range(1, 13))
@pytest.mark.thorough(quick_cases=3)
def test_assess_detects_boundary_singularity_from_design_alone(seed):
    design = vitalfew.sample({"a": (0, 1), "b": (0, 1), "c": (0, 1), "n": (0.001, 1)}, 36, seed=seed)
    x = design.points
    assessment = vitalfew.assess(design, (x.a + x.b + 1e-5 / x.n**2).rename("y"))
    assert "n" in assessment.selection.keep and assessment.result.high["y"]["n"] > 1 / 6


def test_confirmation_starts_from_outlier_row(study):
    run = write_study(study, "a + b + 3 * (a + b > 1.85)", "abcd", "budget = 90").run()
    rows, pairs = run.table("evaluations"), run.table("confirmation")
    assert run.selection.keep == ["a", "b"] and pairs["y"].max() == rows["y"].max() > 3


@pytest.mark.parametrize(("index", "dependent"), [("main", False), ("shapley", False), ("total", True)])
@pytest.mark.thorough
def test_intervals_of_every_index_allow_for_outliers(index, dependent):
    x = sample_table(120, "abcdef", seed=1)
    x["f"] = x.e + 0.2 * x.f if dependent else x.f
    # Three rows hold about half of the variance, through d alone.
    y = x.a + x.b + 2.6 * (abs(x.d - x.d.median()).rank() <= 3)
    result = vitalfew.score(x, y.rename("y"), index=index)
    assert compute_interval_miss(result, [0.25, 0.25, 0, 0.5, 0, 0]) < 0.05


def test_intervals_allow_for_excluded_gross_outlier():
    x = sample_table(100)
    result = vitalfew.score(x, (x.a + x.b + 1e3 * (x.d == x.d.min())).rename("y"))
    assert result.high["y"]["d"] > 0.9 and result.scores["y"]["d"] < 0.01


def test_selection_keeps_input_with_unsampled_category():
    design = vitalfew.sample({"a": (0, 1), "part": [f"p{i}" for i in range(24)]}, 20)
    assessment = vitalfew.assess(design, design.points["a"].to_numpy())
    assert design.points["part"].nunique() < 24 and assessment.result.high["y"]["part"] > 0.5
    assert not assessment.selection.frozen and "no call" in assessment.selection.decisions["reason"][1]


@pytest.mark.parametrize("replacement", [np.nan, 1e6])
@pytest.mark.thorough
def test_selection_checks_rows_excluded_for_invalid_input(replacement):
    x = sample_table(200, "abcde")
    is_missing = x.d >= x.d.nlargest(4).min()
    y = (x.a + x.b + 3 * is_missing).rename("y")
    assert vitalfew.assess(x.assign(d=x.d.mask(is_missing, replacement)), y).selection.keep == ["a", "b", "d"]
    assert vitalfew.assess(x.assign(d=x.d.mask(is_missing, replacement)), y - 3 * is_missing).selection.keep[
        2:
    ] == ["d"] * (replacement > 1)


def test_selection_keeps_input_with_undersampled_range(study):
    x = sample_table(60)
    x.assign(y=x.a + x.b).to_csv("runs.csv", index=False)
    study.write(
        "study.toml", "[table]\npath = 'runs.csv'\noutputs = ['y']\n[variables]\nd = { range = [0, 5] }"
    )
    run = study.run()
    assert (
        run.selection.keep == ["a", "b", "d"]
        and "span only 20%" in run.result_document["decisions"]["d"]["reason"]
    )


def test_selection_checks_optimizer_history_over_full_ranges():
    # The search converges in every variable but a, so the others have little of the rows' variance.
    x = 0.5 + (sample_table(200, "abcde") - 0.5).mul(0.5 ** (np.arange(200) / 6), axis=0).assign(
        a=sample_table(200).a - 0.5
    )
    assessment = vitalfew.assess(x, (x.a + 0.3 * x.b).rename("y"))
    assert assessment.result.scores["y"]["b"] < 0.01 and assessment.selection.keep == ["a", "b"]


def test_selection_keeps_collinear_inputs_of_optimizer_history():
    # The rows cannot tell y = a from y = a + max(b - a - 0.2, 0), in which b matters.
    start = np.full(4, 0.1)
    path = np.linspace(0.1, 0.9, 40)[:, None] + 0.01 * sample_table(40, "abcd").to_numpy()
    path[:, 2:] = sample_table(40, "cd")
    x = pd.DataFrame(np.vstack([start, start + 0.05 * np.eye(4), path]), columns=list("abcd"))
    assessment = vitalfew.assess(x, (x.a + x.c).rename("y"))
    assert assessment.selection.keep == ["a", "b", "c"]


@pytest.mark.parametrize(("sentinel", "offset"), [(1e6, 0), (0.0, 100), (-999, 0), (-1, 0)])
@pytest.mark.thorough
def test_sentinel_is_excluded_from_scores_and_best_design(study, sentinel, offset):
    body, goal = (
        f"{sentinel} if d > 0.85 else {offset} + 3 * a + 2 * b + c",
        "[optimize]\nminimize = 'y'\nbudget = 12",
    )
    run = write_study(study, body, "abcde", "budget = 90", goal).run("optimize")
    assert run.result.scores["y"].tolist() == pytest.approx([9 / 14, 4 / 14, 1 / 14, 0, 0], abs=0.03)
    assert run.selection.keep == list("abcd") and offset <= run.best["objective"] < offset + 0.5
    assert run.best["point"]["d"] <= 0.85
    with run.reduced_problem() as problem:
        assert problem([0.5, 0.5, 0.5, 0.99]) == np.inf


def test_sentinel_first_seen_by_optimizer_is_not_best_design(study):
    body, goal = "-999 if a + b < 0.01 else 3 * a + 2 * b", "[optimize]\nminimize = 'y'\nbudget = 10"
    run = write_study(study, body, "abc", rest=goal).run("optimize")
    assert run.table("optimization")["y"].min() == -999 and run.best["objective"] > 0


def test_plateau_is_scored_when_failed_when_is_set(study):
    run = write_study(study, "0.0 if c > 0.5 else 100 + a", "abc", blackbox="failed_when = 'y < 0'").run()
    assert run.result.failed == 0 and run.result.scores["y"]["c"] > 0.9


@pytest.mark.parametrize(("slope", "limit"), [(2.5, 3), (0.5, 1.2)])
@pytest.mark.thorough
def test_selection_keeps_low_variance_inputs_that_decide_feasibility(study, slope, limit):
    body = f"{{'f': a + 0.2 * b, 'g': 1 / (0.1 + a) ** 3 + {slope} * (c + d)}}"
    run = write_study(
        study, body, "abcde", rest=f"[optimize]\nminimize = 'f'\nconstraints = ['g <= {limit}']"
    ).run()
    assert run.result.scores["g"][["c", "d"]].sum() < 0.001 and run.selection.keep == list("abcd")


def test_selection_keeps_input_that_matters_only_near_optimum(study):
    run = write_study(study, "exp(12 * a) + 20 * b", "abc", "budget = 60", "[optimize]\nminimize = 'y'").run()
    assert run.result.scores["y"]["b"] < 0.001 and "b" in run.selection.keep


def test_headline_reports_measured_loss_and_upper_bound(study):
    selection = study.copy_example("wing").run().selection
    (test,), (loss,) = selection.evidence.values(), selection.loss.values()
    measured, bound = (
        float(percentage) / 100 for percentage in re.findall(r"([\d.]+)%", selection.headline)[:2]
    )
    assert selection.verdict == "reduce" and test["loss"] <= loss["high"]
    assert measured == pytest.approx(test["loss"], rel=0.05) and measured <= bound <= 0.01


@pytest.mark.parametrize(
    ("loss", "verdict"), [(0.007, "reduce"), (0.011, "inconclusive"), (0.3, "inconclusive")]
)
@pytest.mark.thorough
def test_confirmation_rejects_measured_loss_over_tolerance(study, loss, verdict):
    # A spike at the nominal value alone, of this share of the variance of 2 a + b.
    run = write_study(
        study, f"2 * a + b + {(loss * 5 / 12) ** 0.5} * (c == 0.5)", "abc", "budget = 100"
    ).run()
    assert run.selection.verdict == verdict and run.selection.evidence["y"]["loss"] == pytest.approx(
        loss, rel=0.1
    )
    assert verdict == "reduce" or run.result.high["y"]["c"] > 0.7 * loss


def test_proposal_of_older_version_is_rechecked_without_new_calls(study, monkeypatch):
    from vitalfew.selection import factor_fixing as proposal
    from vitalfew.workflow import cache_keys as study_keys
    from vitalfew.workflow.stages import screening as deciding

    write_study(study, "exp(12 * a) + 20 * b", "abc", "budget = 60", "[optimize]\nminimize = 'y'")
    with monkeypatch.context() as patch:
        patch.setattr(proposal, "RegionsOfInterest", lambda values: None)
        for module in (deciding, study_keys):
            patch.setattr(module, "get_versions", lambda: {"code": "older"})
        assert list(study.run().selection.frozen) == ["b", "c"]
    run = study.run()
    assert (list(run.selection.frozen), run.calls["new"]) == (["c"], 0)
