"""scikit-learn's estimator contract."""

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import estimator_checks_generator

import vitalfew
from vitalfew import Regressor

# Those of `check_estimator`.
CHECKS = [check for _, check in estimator_checks_generator(Regressor())]


def is_slow_check(check):
    return check.func.__name__ in ("check_regressors_train", "check_regressor_data_not_an_array")


@pytest.fixture(scope="module")
def features():
    return pd.DataFrame(np.random.default_rng(0).random((30, 3)), columns=["a", "b", "c"])


@pytest.mark.thorough(quick_cases=sum(not is_slow_check(check) for check in CHECKS))
@pytest.mark.parametrize("check", sorted(CHECKS, key=is_slow_check), ids=lambda check: check.func.__name__)
def test_regressor_passes_estimator_check(check):
    check(Regressor())


@pytest.mark.parametrize("source", ["fit", "score"])
def test_predict_requires_every_feature(features, source):
    y = features @ [2, 1, 0]
    model = Regressor().fit(features, y) if source == "fit" else vitalfew.score(features, y).surrogate()
    assert model.predict(features[["c", "b", "a"]].assign(other=1)) == pytest.approx(y, abs=1e-3)
    assert model.predict({"a": 0.5, "b": [0.25], "c": 0.5}) == pytest.approx([1.25], abs=1e-3)
    for incomplete in (features[["a", "c"]], {"a": 0.5, "c": 0.5}, [{"a": 0.5, "c": 0.5}]):
        with pytest.raises(ValueError, match="X lacks b,"):
            model.predict(incomplete)


def test_column_that_scoring_left_out_may_be_empty(features):
    table, y = features.assign(note=np.nan), features @ [2, 1, 0]
    model = vitalfew.score(table, y).surrogate()
    assert model.predict(table) == pytest.approx(y, abs=1e-3)
    with pytest.raises(ValueError, match="no value for a"):
        model.predict(table.assign(a=np.nan))


@pytest.mark.parametrize("index", [range(29, -1, -1), range(100, 130), [0] * 30])
def test_rows_are_paired_by_position(features, index):
    y = (features @ [2, 1, 0]).set_axis(index).rename("lift")
    model = Regressor().fit(features, y)
    assert model.score(features, y) == pytest.approx(1, abs=1e-6) and model.outputs_ == ["lift"]


def test_refit_to_an_array_drops_feature_names(features):
    model = Regressor().fit(features, features["a"]).fit(features.to_numpy()[:, :2], features["b"])
    assert not hasattr(model, "feature_names_in_")
    assert model.predict(features[["a", "b"]]) == pytest.approx(features["b"], abs=1e-3)


def test_every_column_is_a_feature_whatever_its_name_or_type(features):
    table = pd.DataFrame(
        {
            "StdOrder": range(1, 31),
            "metal": np.where(features["a"] > 0.5, "steel", "alu"),
            "grade": pd.Categorical(np.where(features["b"] > 0.5, 10, 20)),
            "is_coated": features["c"] > 0.5,
            "constant": 1.0,
        }
    )
    y = table["StdOrder"] / 10 + (features > 0.5) @ [1, 2, 3]
    assert Regressor().fit(table, y).predict(table) == pytest.approx(y, abs=0.01)


def test_repeated_zero_is_a_target_value_and_nan_is_a_failed_call(features):
    y = np.where(features["a"] < 0.3, 0, 10 + features["b"])
    model = Regressor().fit(features, np.r_[np.nan, y[1:]])
    assert model.predict(features[y == 0]) == pytest.approx(0, abs=1)
