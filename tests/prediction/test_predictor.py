"""Predictions from a run or a result: their values, intervals and flags, and the scikit-learn regressor."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import solve
from sklearn.base import clone
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import vitalfew
from tests.conftest import UNIT_VARIABLES
from vitalfew import InputError
from vitalfew.surrogates.fit import fit_surrogate
from vitalfew.surrogates.gp.feature_model import FeaturePosterior
from vitalfew.surrogates.gp.predictive import PredictiveDistribution
from vitalfew.surrogates.marginal import Marginal


def sample_uniform(row_count, names="abcd", seed=0):
    return pd.DataFrame(np.random.default_rng(seed).random((row_count, len(names))), columns=list(names))


def compute_coverage(prediction, truth):
    return np.mean((prediction.low.to_numpy() <= truth) & (truth <= prediction.high.to_numpy()))


def evaluate_rough_function(x):
    return (np.exp(x["a"] + x["b"] * x["c"]) + abs(x["d"] - 0.4) * np.sin(7 * x["a"])).to_numpy()


def test_predictive_distribution_matches_textbook_formula():
    x = np.random.default_rng(0).normal(size=(45, 3))
    y = np.sin(x[:, 0]) * x[:, 1] + abs(x[:, 2]) ** 1.5
    model = fit_surrogate(x[:40], y[:40], [Marginal.from_values(column) for column in x.T], 0)
    for component in model.components:
        posterior, params = component.posterior, component.posterior.params
        joint = FeaturePosterior(
            params, params.basis.evaluate(x), np.r_[posterior.y, posterior.y[:5]]
        ).covariance
        weights = solve(joint[:40, :40] + posterior.noise_variance * np.eye(40), joint[:40, 40:])
        mean, std = PredictiveDistribution(posterior).predict(x[40:])
        assert mean == pytest.approx(weights.T @ posterior.targets, abs=1e-5)
        expected = (joint[40:, 40:] - joint[40:, :40] @ weights).diagonal() + posterior.noise_variance
        assert std**2 == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.thorough
def test_intervals_cover_about_95_percent_of_new_calls(noise):
    shares = []
    for seed in range(3):
        x, test_x = sample_uniform(100, seed=seed), sample_uniform(1000, seed=9)
        errors = np.random.default_rng(seed).normal(0, noise, 1100)
        prediction = vitalfew.score(x, evaluate_rough_function(x) + errors[:100]).predict(test_x)
        shares.append(compute_coverage(prediction, (evaluate_rough_function(test_x) + errors[100:])[:, None]))
    assert 0.9 <= np.mean(shares) <= 0.99


def test_ridge_result_predicts_vector_and_constant_outputs():
    def outputs(x):
        time = np.linspace(0.1, 2, 30)
        decay = np.exp(-np.outer(1 + x["a"], time)) * np.cos(np.outer(2 + 2 * x["b"], time))
        return decay + 0.1 * abs(x[["c"]].to_numpy() - 0.5)

    x, test_x = sample_uniform(60), sample_uniform(300, seed=1)
    result = vitalfew.score(x, {"u": list(outputs(x)), "flat": np.full(60, 7.0)}, technique="ridge")
    prediction = result.predict(test_x)
    assert (prediction.mean["flat"] == 7).all()
    series = [
        table.filter(like="u[").to_numpy() for table in (prediction.low, prediction.mean, prediction.high)
    ]
    assert abs(series[1] - outputs(test_x)).mean() < 0.01
    assert 0.85 <= np.mean((series[0] <= outputs(test_x)) & (outputs(test_x) <= series[2])) <= 0.995
    assert result.surrogate("u").predict(test_x) == pytest.approx(series[1])


def test_run_predicts_without_its_simulator(study):
    variables = "r = { range = [1, 100], log = true }\nm = { choices = ['alu', 'steel'] }\n"
    variables += "k = { range = [0, 1], labels = ['p', 'q'] }"
    study.write_model("return {'y': r * (3 if m == 'steel' else 1) * 2 ** k[1]}", "r, m, k")
    study.write_study("budget = 50", variables, rest="[outputs]\ny = { transform = 'log', unit = 'N' }").run()
    study.path.unlink(), (study.directory / "model.py").unlink()
    status, out, _ = study.run_command("predict", "latest", "r=20, m=Steel,k[1]=1", "--json")
    document = json.loads(out)
    assert status == 0 and document["mean"]["y"] == pytest.approx([120], rel=0.01)
    assert document["low"]["y"] <= document["mean"]["y"] <= document["high"]["y"] and document["flags"] == [
        ""
    ]
    assert "y  " in study.run_command("predict", "r=20")[1]

    study.write("points.csv", "case;R;m;k[p];k[q]\nfirst;2,5;alu;0;0\nsecond;200;alu;0;1\n")
    status, _, err = study.run_command("predict", "latest", "points.csv", "--to", "out.csv")
    table = pd.read_csv("out.csv")
    assert table["y"][0] == pytest.approx(2.5, rel=0.01) and list(table)[-3:] == ["y low", "y high", "flags"]
    assert table["flags"][1] == "r is outside 1 to 100" and "1 of 2 points" in err
    for points, expected_message in {
        "rr=2": "Did you mean 'r'",
        "r=0": "above 0",
        "r=big": "not 'big'",
        "m=wood": "one of alu and steel",
        "r=2,r=3": "twice",
        "absent.csv": "no file",
    }.items():
        status, _, err = study.run_command("predict", "latest", points)
        assert status == 2 and expected_message in err
    assert study.run_command("predict", "latest", "r=2", "--to", "out.csv")[0] == 2


def test_extrapolation_is_linear_and_widens_interval():
    design = vitalfew.sample({"a": (0, 1), "b": (0, 1)}, budget=20)
    prediction = vitalfew.score(design, design.points @ [2, 1]).predict({"a": [-3, 1.1], "b": 0})
    assert prediction.mean["y"].tolist() == pytest.approx([-6, 2.2], abs=0.01)
    assert (prediction.high - prediction.mean)["y"].tolist() == pytest.approx([6, 0.2], abs=0.02)


def test_predict_rejects_misspelt_column_and_empty_cell():
    x = sample_uniform(30)
    result = vitalfew.score(x, x["a"].rename("y"))
    with pytest.raises(InputError, match="Unknown variable 'aa'"):
        result.predict(x.rename(columns={"a": "aa"}))
    with pytest.raises(InputError, match="Row 1 has no value for a"):
        result.predict({"a": [0.5, np.nan]})
    assert result.predict({"a": 0.5, "remark": "mine"}).points["b"][0] == pytest.approx(x["b"].median())
    assert result.predict(x[:0]).mean.shape == (0, 1)


def test_constraint_violations_and_failures_are_flagged(study):
    study.write_model("assert x1 + x2 < 1.4\nreturn x1 + x2 + x3").write_study(
        "budget = 90\nrequire = ['x3 <= 0.2 + x1']"
    )
    points = [[0.9, 0.9, 0.1], [0.1, 0.1, 0.9], [0.95, 0.1, 0.1], [0.3, 0.5, 0.2]]
    flags = study.run().predict(points).flags.tolist()
    assert flags == ["calls failed near here", "breaks x3 <= 0.2 + x1", "", ""]


def test_point_with_high_leverage_is_flagged():
    x = sample_uniform(80)
    x["b"] = x["a"] + 0.03 * x["b"]
    result = vitalfew.score(x, (x["a"] + x["c"]).rename("y"))
    assert result.predict({"a": [0.5, 0.2], "b": [0.51, 0.8]}).flags.tolist() == ["", "far from the rows"]


def test_prediction_after_optimization_is_accurate_or_flagged(study):
    study.write_model("return (x1 - 0.4) ** 2 + (x2 - 0.6) ** 2 + x1 * x3 + 9 * max(x2 + x3 - 1.5, 0)")
    run = study.write_study(variables=UNIT_VARIABLES, rest="[optimize]\nminimize = 'y'\ntotal = 14").run(
        "optimize"
    )
    prediction = run.predict([run.best["point"], {"x1": 0.9, "x2": 1, "x3": 1}])
    assert prediction.mean["y"][0] == pytest.approx(run.best["outputs"]["y"], abs=0.01)
    assert prediction.flags[1] or prediction.high["y"][1] > 5.8


def test_regressor_pickles_and_works_with_scikit_learn(study):
    model = pickle.dumps(study.write_study("budget = 30").run().surrogate())
    shutil.rmtree(study.store)
    model, x = pickle.loads(model), sample_uniform(40, ["x1", "x2", "x3"])
    y = 2 * x["x1"] + x["x2"]
    assert model.predict(x[["x3", "x1", "x2"]]) == pytest.approx(y, abs=1e-3)
    assert model.predict(x.to_numpy()) == pytest.approx(y, abs=1e-3)
    importances = permutation_importance(model, x, y, n_repeats=3, random_state=0).importances_mean
    assert importances[0] > importances[1] > 0.1 > 1e-4 > importances[2]
    curve = partial_dependence(model, x, ["x1"], grid_resolution=5)
    assert np.diff(curve["average"][0]) == pytest.approx(2 * np.diff(curve["grid_values"][0]), abs=1e-3)
    halved = make_pipeline(FunctionTransformer(lambda table: table / 2), model)
    assert halved.predict(x) == pytest.approx(y / 2, abs=1e-3)
    assert cross_val_score(clone(model), x, -y, cv=2).min() > 0.999


def test_result_pickles_after_predicting():
    design = vitalfew.sample({"a": (0, 1), "b": (0, 1)}, budget=20, require=["a <= b"])
    result = vitalfew.score(design, design.points @ [2, 1])
    before = result.predict({"a": 0.1, "b": 0.5})
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(result)).predict({"a": 0.1, "b": 0.5}).high, before.high
    )
