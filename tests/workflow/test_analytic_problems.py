"""Complete studies of small problems with analytic answers. Inputs are uniform on [0, 1]."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

import vitalfew
from vitalfew import InputError, RunError

BASE_SCORES = [0.8, 0.2, 0]


def get_scores(run, output="y"):
    return run.result.scores[output].tolist()


def approx_values(expected, tolerance=0.01):
    return pytest.approx(expected, abs=tolerance, nan_ok=True)


def test_screening_freezes_unused_variable(study):
    run = study.run()
    assert get_scores(run) == approx_values(BASE_SCORES)
    assert (run.selection.verdict, run.selection.keep, run.selection.frozen) == (
        "reduce",
        ["x1", "x2"],
        {"x3": 0.5},
    )
    assert run.calls == {"new": 40, "reused": 0, "failed": 0}
    assert study.distinct_call_count == len(study.calls) == 40
    assert run.error_ratio["y"]["x3"] == approx_values(1, 0.1)
    assert run.error_ratio["y"]["x1"] / run.error_ratio["y"]["x2"] == approx_values(2, 0.4)


@pytest.mark.parametrize("failure", ["return float('nan')", "return None", "raise ValueError('diverged')"])
def test_failed_evaluation_is_reported_and_not_scored(study, failure):
    run = study.write_model(
        f"if len(open('calls.log').readlines()) == 7: {failure}\nreturn 2 * x1 + x2"
    ).run()
    assert get_scores(run) == approx_values(BASE_SCORES)
    assert run.calls["failed"] == 1
    assert any("1 of 36 calls failed" in warning for warning in run.result_document["warnings"])


@pytest.mark.parametrize(
    ("technique", "budget"), [("morris", 120), ("sobol", 700), ("fast", 900), ("ridge", 60)]
)
@pytest.mark.thorough
def test_other_techniques_tolerate_failed_evaluation(study, technique, budget):
    study.write_model("return None if len(open('calls.log').readlines()) == 7 else 2 * x1 + x2")
    run = study.write_study(f"technique = '{technique}'\nbudget = {budget}").run()
    assert run.result.technique == technique
    assert get_scores(run) == approx_values(BASE_SCORES, 0.05)
    assert run.calls["failed"] == 1 and len(study.calls) <= budget
    assert run.error_ratio["y"]["x3"] == approx_values(1, 0.1) and run.selection.frozen == {"x3": 0.5}
    assert study.run().summary()["cached"] == list(run.manifest["stages"])


def test_scores_cover_only_successful_region(study):
    run = study.write_model("assert x1 <= 0.8\nreturn 2 * x1 + x2").write_study("budget = 110").run()
    assert get_scores(run) == approx_values([0.72, 0.28, 0], 0.02)
    assert run.calls["failed"] == approx_values(20, 3)
    assert any(
        re.search(r"x1 > 0\.(79|8).*surviving region", warning) for warning in run.result_document["warnings"]
    )


def test_variable_that_causes_failure_is_kept(study):
    run = study.write_model("assert x3 <= 0.7\nreturn 2 * x1 + x2").run()
    assert get_scores(run) == approx_values(BASE_SCORES)
    assert "x3" in run.selection.keep
    assert "decides failure" in run.result_document["decisions"]["x3"]["reason"]


def test_failing_simulator_stops_early_and_is_retried(study):
    study.write_model(
        "if not pathlib.Path('licence').exists(): raise OSError('no licence')\nreturn 2 * x1 + x2"
    )
    with pytest.raises(RunError, match="OSError: no licence"):
        study.run()
    assert len(study.calls) == 8
    study.write("licence", "")
    assert study.run().calls == {"new": 40, "reused": 0, "failed": 0}


def test_integer_variable_is_passed_as_int_and_balanced(study):
    variables = "k = { range = [1, 3], integer = true }\nx2 = { range = [0, 1] }"
    run = (
        study.write_model("assert type(k) is int\nreturn k + x2", "k, x2")
        .write_study("budget = 100", variables)
        .run()
    )
    assert get_scores(run) == approx_values([8 / 9, 1 / 9])
    assert run.table("design")["k"].value_counts().tolist() == approx_values([30] * 3, 2)
    assert run.selection.verdict == "keep_all"


@pytest.mark.parametrize("labels", [["steel", "alu", "ti"], ["ti", "steel", "alu"], [1, "alu", 2.5]])
def test_choice_order_does_not_change_scores(study, labels):
    study.write_model(f"assert c in {labels}\nreturn (c == 'alu') + x2", "c, x2")
    run = study.write_study(variables=f"c = {{ choices = {labels} }}\nx2 = {{ range = [0, 1] }}").run()
    assert get_scores(run) == approx_values([8 / 11, 3 / 11])
    assert run.calls["failed"] == 0


def test_identical_points_are_evaluated_once(study):
    variables = "c = { choices = ['steel', 'alu', 'ti'] }\nk = { range = [0, 1], integer = true }"
    run = study.write_model("return (c == 'alu') + k", "c, k").write_study(variables=variables).run()
    assert len(study.calls) == run.calls["new"] == 6
    assert get_scores(run) == approx_values([8 / 17, 9 / 17], 0.03)


def test_pure_interaction_keeps_both_variables(study):
    study.write_model("return (2 * x1 - 1) * (2 * x2 - 1)")
    run = study.run()
    assert run.result.indices["y"].tolist() == approx_values([1, 1, 0], 0.03)
    assert run.selection.keep == ["x1", "x2"]
    main = study.write_study(rest="[options]\nindex = 'main'").run()
    assert main.result.indices["y"].tolist() == approx_values([0, 0, 0], 0.03)
    assert (main.selection.keep, main.calls["new"]) == (["x1", "x2"], 0)


@pytest.mark.parametrize(
    ("technique", "budget"), [("auto", 40), ("morris", 300), ("fast", 800), ("sobol", 2048)]
)
def test_normal_distribution_gives_finite_points(technique, budget):
    variables = {"x1": {"distribution": {"name": "norm", "loc": 10, "scale": 2}}, "x2": (0, 12)}
    design = vitalfew.sample(variables, budget=budget, technique=technique)
    assert np.isfinite(design.points).all(axis=None)
    assert vitalfew.score(design, design.points.sum(axis=1)).scores["y"].tolist() == approx_values(
        [0.25, 0.75], 0.04
    )


@pytest.mark.parametrize("spec", ["{ range = [0, 1], log = true }", "{ range = [3, 1] }"])
def test_invalid_range_is_rejected_before_any_evaluation(study, spec):
    study.edit_file("study.toml", "x2 = { range = [0, 1] }", f"x2 = {spec}")
    with pytest.raises(InputError, match="x2"):
        study.run()
    assert not study.calls


def test_constant_variable_is_passed_and_not_scored(study):
    study.edit_file("study.toml", "x3 = { range = [0, 1] }", "x3 = { range = [7, 7] }")
    run = study.run()
    assert {ast.literal_eval(call)["x3"] for call in study.calls} == {7}
    assert get_scores(run) == approx_values([0.8, 0.2, np.nan])
    assert run.summary()["std"]["y"]["x3"] is None and run.selection.frozen == {"x3": 7}


def test_output_scale_does_not_change_scores(study):
    run = study.write_model(
        "y = 2 * x1 + x2\nreturn {'flat': 737.37, 'tiny': 1e-15 * y, 'offset': 1e9 + y}"
    ).run()
    assert get_scores(run, "flat") == [0, 0, 0]
    assert any("flat" in warning for warning in run.result_document["warnings"])
    assert get_scores(run, "tiny") == approx_values(BASE_SCORES) and get_scores(
        run, "offset"
    ) == approx_values(BASE_SCORES)
    assert run.selection.frozen == {"x3": 0.5}


def test_constant_output_is_inconclusive(study):
    selection = study.write_model("return 737.37").run().selection
    assert (selection.verdict, selection.frozen) == ("inconclusive", {})


def test_vector_output_is_scored_per_element(study):
    run = study.write_model("return [t * x1 + t * t * x2 for t in (0, 0.5, 1, 2)]").run()
    expected = np.array([[0, 0, 0], [0.8, 0.2, 0], [0.5, 0.5, 0], [0.2, 0.8, 0]])
    assert run.result.scores.T.to_numpy() == approx_values(expected)
    assert run.result_document["aggregate"]["y"]["x1"] == approx_values(5.25 / (5.25 + 17.0625))


def test_long_series_shares_few_surrogates(study):
    run = study.write_model("return [t / 20 * x1 + (t / 20) ** 2 * x2 for t in range(1, 41)]").run()
    assert len(run.table("surrogate")) <= 3
    assert get_scores(run, "y[19]") == approx_values([0.5, 0.5, 0]) and run.selection.frozen == {"x3": 0.5}


def test_group_is_scored_and_selected_as_unit(study):
    variables = "\n".join(
        f"x{i} = {{ range = [0, 1], group = '{group}' }}" for i, group in enumerate("ZAZ", 1)
    )
    run = study.write_model("return x1 + 3 * x2 + x3").write_study(variables=variables).run()
    assert run.result.scores["y"].to_dict() == approx_values({"Z": 2 / 11, "A": 9 / 11})
    assert study.write_model("return x1 + 3 * x2").run().selection.keep == ["x1", "x2", "x3"]


NOISE_SOURCE = "import random\nnoise = random.Random(len(open('calls.log').readlines())).gauss(0, 1)\n"


def test_noise_does_not_reject_proposal(study):
    run = (
        study.write_model(NOISE_SOURCE + "return 2 * x1 + x2 + 0.1 * noise").write_study("budget = 150").run()
    )
    assert run.selection.frozen == {"x3": 0.5}


def test_pure_noise_is_inconclusive(study):
    selection = study.write_model(NOISE_SOURCE + "return noise").run().selection
    assert (selection.verdict, selection.frozen) == ("inconclusive", {})


def run_table_study(study, table):
    table.to_csv("runs.csv", index=False)
    study.write("study.toml", "[table]\npath = 'runs.csv'\noutputs = ['y']")
    return study.run()


def test_duplicate_columns_are_reported_and_kept(study):
    x1, x3, x4 = np.random.default_rng(0).random((3, 150))
    run = run_table_study(study, pd.DataFrame({"x1": x1, "x2": x1, "x3": x3, "x4": x4, "y": x1 + x3}))
    assert run.selection.keep == ["x1", "x2", "x3"]
    assert any("x1" in warning and "x2" in warning for warning in run.result_document["warnings"])


def test_correlated_proxy_does_not_replace_cause(study):
    x = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 200)
    assert (
        "x1"
        in run_table_study(study, pd.DataFrame({"x1": x[:, 0], "x2": x[:, 1], "y": x[:, 0]})).selection.keep
    )


def test_gross_outlier_does_not_decide_verdict(study):
    table = pd.DataFrame(np.random.default_rng(0).random((200, 3)), columns=["x1", "x2", "x3"])
    table["y"] = (2 * table.x1 + table.x2).mask(table.index == 50, 1e30)
    run = run_table_study(study, table)
    assert any("row 52" in warning for warning in run.result_document["warnings"])
    assert {"x1", "x2"} <= set(run.selection.keep) and get_scores(run) == approx_values(BASE_SCORES, 0.05)


def test_worker_count_does_not_change_scores(study):
    one = study.run(store="one")
    two = study.write_study(blackbox="workers = 2").run(store="two")
    assert two.calls["new"] == 40 and get_scores(one) == get_scores(two)
