"""What `score` accepts, and what is done to rows before any technique sees them."""

import numpy as np
import pandas as pd
import pytest

import vitalfew
from vitalfew import InputError
from vitalfew.data import large_tables
from vitalfew.data.scores import Scores
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.tables.space import infer_space
from vitalfew.utils import limits


def build_linear_problem(rows):
    """y = 2·x1 + x2 on columns made exactly uncorrelated and alike, so its scores are 0.8, 0.2 and 0."""
    x = np.random.default_rng(0).random((rows, 3))
    x = np.linalg.qr(x - x.mean(axis=0))[0] * np.sqrt(rows / 12) + 0.5
    return x, 2 * x[:, 0] + x[:, 1]


def preprocess_arrays(x, y):
    inputs = pd.DataFrame(x, copy=False).rename(columns=str)
    return preprocess_dataset(
        infer_space(inputs), inputs, pd.DataFrame({"y": y}), seed=1, is_observational=True
    )


def score_with_ridge(x, y, **options):
    return vitalfew.score(x, y, technique="ridge", std=False, **options)


def test_gross_outlier_is_reported_and_excluded():
    x, y = build_linear_problem(1000)
    y[123] = 1e30
    result = vitalfew.score(x, y)
    assert "Left out as a gross outlier of y: row 123 (1e+30)." in result.warnings
    np.testing.assert_allclose(result.scores["y"], [0.8, 0.2, 0], atol=0.02)


def test_outlier_is_inconclusive_only_if_plausible():
    x, y = build_linear_problem(200)
    assert (
        "may be a real peak"
        in preprocess_arrays(x, np.where(np.arange(200) == 7, 5e3, y)).inconclusive_reasons[0]
    )
    many = preprocess_arrays(x, np.where(np.arange(200) < 30, 1e30, y))
    assert (np.isnan(many.values).sum(), many.inconclusive_reasons) == (30, [])


def test_outlier_detection_keeps_heavy_tails_and_rare_events():
    x, y = build_linear_problem(400)
    for column in (np.exp(6 * y), np.where(x[:, 0] > 0.9, y, 0), np.where(x[:, 0] > 0.9, y, 1e-14 * y)):
        assert not np.isnan(preprocess_arrays(x, column).values).any()


@pytest.mark.parametrize("placeholder", [-1, -999, 9999])
def test_repeated_placeholder_is_reported_and_excluded(placeholder):
    x, y = build_linear_problem(100)
    y[:10] = placeholder
    dataset = preprocess_arrays(x, y)
    assert f"y is exactly {placeholder} in 10 rows" in dataset.warnings[0]
    assert sorted(dataset.row_indices[np.isnan(dataset.values[:, 0])]) == list(range(10))


def test_sentinel_detection_keeps_floors_levels_and_replicates():
    x, y = build_linear_problem(200)
    corners = np.array(list(np.ndindex(*[2] * 6)), float)
    peaked = corners[:, :5] @ 1.7 ** np.arange(5) + 90 * corners[:, :5].prod(axis=1)
    for rows, column in ((x, np.maximum(y, 1)), (x, np.round(y) ** 5), (corners, peaked)):
        assert not np.isnan(preprocess_arrays(rows, column).values).any()


def test_noise_is_reported_as_unexplained_and_credited_to_no_input():
    x, y = build_linear_problem(400)
    result = vitalfew.score(x, y + np.random.default_rng(1).normal(0, np.sqrt(5 / 12), 400))
    np.testing.assert_allclose(result.scores["y"], [0.8, 0.2, 0], atol=0.07)
    assert result.scores.loc["x3", "y"] < 0.02
    assert result.unexplained["y"] == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("seed", range(8))
def test_rows_are_distinct_and_ordered_by_content(seed):
    rng = np.random.default_rng(seed)
    table = rng.integers(0, 2 + seed, (200, 4)).astype(float)
    table[rng.random(200) < 0.1, 3] = np.nan
    first, second = (preprocess_arrays(rows[:, :3], rows[:, 3]) for rows in (table, rng.permutation(table)))
    assert sorted(first.row_indices) == pd.DataFrame(table).drop_duplicates().index.tolist()
    np.testing.assert_array_equal(first.x, second.x)
    np.testing.assert_array_equal(first.values, second.values)


def test_large_table_result_ignores_memory_layout(monkeypatch):
    x, y = build_linear_problem(6000)
    x[5, 0], x[9, 1] = np.nan, 1e9
    plain = preprocess_arrays(np.asfortranarray(x), y)
    settings = large_tables.LargeTableSettings(min_parallel_cells=1, tile_cells=1000)
    monkeypatch.setattr(large_tables, "SETTINGS", settings)
    tiled = preprocess_arrays(np.ascontiguousarray(x), y)
    np.testing.assert_array_equal(plain.x, tiled.x)
    assert tiled.warnings == [
        "Left out 1 row where 0 has no usable value: row 5.",
        "Left out 1 row where 1 is a gross outlier: row 9.",
    ]
    np.testing.assert_allclose([tiled.x.mean(axis=0), tiled.x.std(axis=0)], [[0] * 3, [1] * 3], atol=1e-12)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_scores_ignore_units_and_are_nan_for_constants(scale):
    x, y = build_linear_problem(50)
    inputs = np.column_stack([np.full(50, 7.0), x * scale])
    before = inputs.copy()
    np.testing.assert_allclose(score_with_ridge(inputs, y).scores["y"], [np.nan, 0.8, 0.2, 0], atol=1e-3)
    np.testing.assert_array_equal(inputs, before)


def test_score_accepts_every_column_type():
    rng, rows = np.random.default_rng(0), 90
    table = pd.DataFrame(
        {
            "metal": rng.choice(["steel", "alu", "ti"], rows),
            "code": pd.Categorical(rng.integers(0, 3, rows)),
            "flag": rng.random(rows) < 0.5,
            "nullable": pd.array(rng.integers(0, 50, rows), "Int64"),
            "boxed": pd.Series(rng.random(rows), dtype=object),
            "spelled": [f"{value:.4f}" for value in rng.random(rows)],
            "when": pd.date_range("2024-01-01", periods=rows),
            "name": [f"run {i}" for i in range(rows)],
        }
    )
    y = (table["metal"] == "alu") + 0.0
    table.loc[3, "nullable"], table.loc[4, "spelled"] = pd.NA, "oops"
    result = vitalfew.score(table, y.rename("y"))
    assert list(result.scores.index) == list(table)
    assert result.scores["y"].isna().tolist() == [False] * 6 + [True] * 2
    assert result.scores.loc["metal", "y"] > 0.99
    assert result.rows == rows - 2
    for warning in ("'oops' in row 4", "when, which holds dates", "name, which holds labels"):
        assert warning in " ".join(result.warnings)


FORMS = {
    "list with None": (lambda y: [None, *y[1:]], ["y"]),
    "generator": (lambda y: (value if i else None for i, value in enumerate(y)), ["y"]),
    "masked array": (lambda y: np.ma.masked_equal(y, y[0]), ["y"]),
    "dicts": (lambda y: [None] + [{"f": value, "g": -value} for value in y[1:]], ["f", "g"]),
    "dicts with a vector": (lambda y: [None] + [{"f": [value, -value]} for value in y[1:]], ["f[0]", "f[1]"]),
    "tuples": (lambda y: [np.nan] + [(value, -value) for value in y[1:]], ["y1", "y2"]),
    "dict of columns": (lambda y: {"f": [None, *y[1:]]}, ["f"]),
    "Series of dicts": (lambda y: pd.Series([None] + [{"f": value} for value in y[1:]]), ["f"]),
    "nullable Series": (lambda y: pd.Series([pd.NA, *y[1:]], dtype="Float64", name="f"), ["f"]),
}


@pytest.mark.parametrize(("form", "names"), FORMS.values(), ids=FORMS)
def test_score_accepts_every_output_form_with_first_call_failed(form, names):
    x, y = build_linear_problem(200)
    result = score_with_ridge(x, form(y))
    assert (list(result.scores), result.failed) == (names, 1)
    np.testing.assert_allclose(result.scores.T, [[0.8, 0.2, 0]] * len(names), atol=0.01)


def test_pandas_objects_are_matched_by_index():
    x, y = build_linear_problem(50)
    np.testing.assert_allclose(
        score_with_ridge(pd.DataFrame(x), pd.Series(y)[::-1]).scores["y"], [0.8, 0.2, 0], atol=1e-3
    )


X, Y = build_linear_problem(20)


def test_output_among_inputs_gives_warning():
    table = pd.DataFrame(X).assign(y=Y**2)
    assert "y is among both the inputs and the outputs" in score_with_ridge(table, table["y"]).warnings[0]


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, Y[1:], {}, "20 rows of inputs but 19 of outputs"),
        (X, np.vstack([Y, Y]), {}, "Transpose the outputs"),
        (pd.DataFrame(X), pd.Series(Y, range(1, 21)), {}, "matched by index, but only one has"),
        (X, Y, {"groups": {"g": ["x1", "x9"]}}, "Group 'g': Unknown input 'x9'"),
        (X, Y, {"groups": {"x3": ["x1", "x2"]}}, "names both a group and a variable"),
        (X, Y, {"groups": ["x1"]}, "Give groups as a mapping"),
        (X, ["high"] * 20, {}, "must hold numbers"),
        (X, Y + 1j, {}, "is complex"),
        (X, [None] * 20, {}, "Too few rows"),
        (X, [[1], [1, 2]] * 10, {}, "rows differ in length"),
        (X[:3], Y[:3], {}, "needs at least 4"),
        (X[:1], Y[:1], {}, "needs at least 5"),
        (X[:0], Y[:0], {}, "empty"),
        (X[None], Y, {}, "1 or 2 dimensions"),
        ("runs.csv", Y, {}, "read_table reads a file"),
        (np.zeros((20, limits.LIMITS["variables"] + 1)), Y, {}, "2,001 variables is past the limit of 2,000"),
    ],
)
def test_score_rejects_invalid_arguments(x, y, options, message):
    with pytest.raises(InputError, match=message):
        score_with_ridge(x, y, **options)


def test_empirical_marginal_uses_all_rows():
    x, y = build_linear_problem(60_000)
    sample, probabilities = preprocess_arrays(x, y).output_datasets["y"], np.linspace(0.1, 0.9, 9)
    expected = np.quantile(sample.x[:, 0], probabilities)
    np.testing.assert_allclose(sample.marginals[0].quantile(probabilities), expected, atol=1e-3)


def test_structured_design_skips_row_count_check():
    variables = {
        name: {"range": (0, 1), "group": group} for name, group in zip("abcde", "GGGGH", strict=True)
    }
    design = vitalfew.sample(variables, 8, technique="morris", std=False)
    assert vitalfew.score(design, design.points["e"]).scores["e"].to_dict() == {"G": 0, "H": 1}


def test_scores_round_trip_through_table():
    result = vitalfew.score(X, {"f": Y, "g": X[:, 0] * X[:, 1]})
    restored = Scores.from_table(*result.to_table())
    for name in ("scores", "indices", "std", "low", "high"):
        pd.testing.assert_frame_equal(getattr(restored, name), getattr(result, name))
    pd.testing.assert_series_equal(restored.aggregate, result.aggregate)
