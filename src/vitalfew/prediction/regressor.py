"""A surrogate as a scikit-learn estimator."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from vitalfew.prediction.points import convert_to_table
from vitalfew.prediction.predictor import Predictor
from vitalfew.prediction.schemas import dump_predictor, load_predictor
from vitalfew.problem.outputs import find_matching_columns
from vitalfew.selection.models import MIN_ROWS
from vitalfew.sensitivity.arguments import TableLike, build_table
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.store.archive import Document, write_archive
from vitalfew.tables.names import rename_to_expected
from vitalfew.tables.space import infer_space
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.config import DEFAULT_SEED
from vitalfew.utils.errors import InputError, format_count, format_list, format_unknown_name


class Regressor(RegressorMixin, BaseEstimator):
    """The default surrogate, for scikit-learn. `run.surrogate` returns one that is already fitted.

    Parameters
    ----------
    seed : int
        For the random choices of `fit`.

    Attributes
    ----------
    feature_names_in_ : array of str
        The variables, in the order in which an array's columns are taken. A table's go by name.
        Not set after a fit to an array.
    outputs_ : list of str

    Examples
    --------
    >>> x = numpy.random.default_rng(0).random((30, 2))
    >>> vitalfew.Regressor().fit(x, x @ [2, 1]).predict([[0.5, 0.5]]).round(2)
    array([1.5])
    """

    def __init__(self, seed: int = DEFAULT_SEED) -> None:
        self.seed = seed

    @classmethod
    def from_predictor(cls, predictor: Predictor, output: str | None) -> Self:
        output_names = predictor.prepared.outputs
        if output is None and len(output_names) > 1:
            raise InputError(f"Name one of the outputs: {format_list(output_names)}.")
        if not (outputs := find_matching_columns([output or output_names[0]], output_names)):
            raise InputError(format_unknown_name("output", output, output_names))
        regressor = cls(predictor.prepared.seed)._set_predictor(predictor, outputs)
        regressor.feature_names_in_ = np.array(predictor.names, object)
        return regressor

    def _set_predictor(self, predictor: Predictor, outputs: list[str]) -> Self:
        predictor.fit()
        self.predictor_, self.outputs_, self.n_features_in_ = predictor, outputs, len(predictor.names)
        return self

    def fit(self, X: TableLike, y: TableLike) -> Self:
        """Fit afresh, to these rows alone. scikit-learn's ``FrozenEstimator`` keeps a fitted one as it is.

        Rows of `X` and `y` are paired by position, and every column of `X` is a feature. NaN in `y` marks a
        failed call.
        """
        X = build_table(X, "x", "inputs") if _is_by_name(X) else X
        y = build_table(y, "y", "outputs") if _is_by_name(y) else y
        features, targets = validate_data(
            self,
            X,
            y,
            validate_separately=(
                {"dtype": None, "ensure_min_samples": 2},
                {"dtype": float, "ensure_2d": False, "ensure_all_finite": "allow-nan"},
            ),
        )
        check_consistent_length(features, targets)
        inputs = _convert_features(X if isinstance(X, pd.DataFrame) else pd.DataFrame(features))
        inputs.columns = getattr(self, "feature_names_in_", [f"x{i + 1}" for i in range(inputs.shape[1])])
        outputs = build_table(y if isinstance(y, pd.DataFrame | pd.Series) else targets, "y", "outputs")
        outputs = pd.DataFrame(targets, columns=outputs.columns)
        # Otherwise a value that many rows share, such as 0, would be taken for a failure.
        prepared = preprocess_dataset(
            infer_space(inputs),
            inputs,
            outputs,
            seed=self.seed,
            is_observational=True,
            has_failure_condition=True,
        )
        for name, count in zip(prepared.outputs, np.isfinite(prepared.values).sum(axis=0), strict=True):
            if count < MIN_ROWS:
                raise InputError(
                    f"{name} has {format_count(count, 'usable row')}, and a fit needs {MIN_ROWS}."
                )
        return self._set_predictor(Predictor(prepared, {}, {}, list(inputs)), list(prepared.outputs))

    def predict(self, X: TableLike) -> Matrix:
        """Return one value per row, or a row of them for a vector output. `run.predict` adds intervals."""
        check_is_fitted(self)
        predictor = self.predictor_
        points = predictor.build_points(self._select_features(X))
        x = predictor.prepared.encode_points(points, predictor.prepared.varying.names)
        (values,) = predictor.predict_encoded(x, self.outputs_, with_intervals=False)
        return values[:, 0] if len(self.outputs_) == 1 else values

    def save(self, path: str | Path) -> None:
        """Write a versioned file with no pickle in it, which `vitalfew.load` reads in any later version."""
        document: Document = {"type": "regressor", "seed": self.seed}
        if hasattr(self, "predictor_"):
            document["predictor"], document["outputs"] = dump_predictor(self.predictor_), self.outputs_
            document["has_feature_names"] = hasattr(self, "feature_names_in_")
        write_archive(path, document)

    @classmethod
    def from_document(cls, document: Document) -> Self:
        regressor = cls(document["seed"])
        if "predictor" in document:
            regressor._set_predictor(load_predictor(document["predictor"]), document["outputs"])
            if document["has_feature_names"]:
                regressor.feature_names_in_ = np.array(regressor.predictor_.names, object)
        return regressor

    def _select_features(self, X: Any) -> pd.DataFrame:
        """A table's features by name, and an array's by position."""
        names, space = self.predictor_.names, self.predictor_.prepared.space
        if hasattr(X, "to_pandas"):
            X = X.to_pandas()
        if _is_by_name(X) or (isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X)):
            table = convert_to_table(X, names)
            columns = rename_to_expected(dict(table.items()), names, space.declarations.resolve_name)
            missing = [name for name in names if name not in columns]
            if missing and hasattr(self, "feature_names_in_"):
                raise InputError(
                    f"X lacks {format_list(missing)}, of the features seen in fit: {format_list(names)}."
                )
            X = table if missing else pd.DataFrame({name: columns[name] for name in names})
        # Inactive variables and unscored columns need no value. `build_points` then checks the others.
        allows_nan = bool(space.declarations.activation_conditions or set(names) - set(space.names))
        array = check_array(X, dtype=None, ensure_all_finite=not allows_nan, input_name="X", estimator=self)
        if array.shape[1] != len(names):
            raise InputError(
                f"X has {array.shape[1]} features, but {type(self).__name__} is expecting {len(names)} "
                "features as input."
            )
        return X.set_axis(names, axis=1) if isinstance(X, pd.DataFrame) else convert_to_table(X, names)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.target_tags.multi_output = True
        return tags


def _is_by_name(data: Any) -> bool:
    """Whether `data` is columns by name or a list of rows by name, which scikit-learn does not read."""
    rows = data if isinstance(data, list) else [data]
    return any(isinstance(row, Mapping) and not issparse(row) for row in rows)


def _convert_features(table: pd.DataFrame) -> pd.DataFrame:
    """Each column as booleans, floats or text, on a default index."""

    def convert_column(column: pd.Series) -> pd.Series:
        if is_bool_dtype(column):
            return column.astype(bool)
        if column.dtype != "category":
            with suppress(TypeError, ValueError):
                return column.astype(float)
        return column.astype(str)

    return table.reset_index(drop=True).infer_objects().apply(convert_column)
