"""Predicting every output with intervals and flags, from the training rows and the surrogates' states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset
from vitalfew.prediction.flags import PointChecker
from vitalfew.prediction.intervals import predict_outputs
from vitalfew.prediction.points import complete_points, convert_to_table
from vitalfew.prediction.residuals import ResidualModel, StoredCalls
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.problem.outputs import transform_output
from vitalfew.selection.models import OutputModel, fit_models
from vitalfew.sensitivity.preprocessed_dataset import MIN_COVERAGE_FRACTION, PreprocessedDataset
from vitalfew.study.schema import BOOKKEEPING_COLUMNS
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.errors import format_count, format_list


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """What `predict` returns. Each table has the index of the points that were given.

    Attributes
    ----------
    mean, low, high : DataFrame
        One column per output, in its own units: the prediction, and an interval for 95% of calls.
    flags : Series
        For each point, why the prediction is not to be trusted, or an empty string.
    points : DataFrame
        Every variable's value, those left at nominal included.
    warnings : list of str
        The flags in one sentence, if there are any.

    Examples
    --------
    >>> design = vitalfew.sample({"a": (0, 1), "b": (0, 1)}, budget=20)
    >>> prediction = vitalfew.score(design, {"y": design.points @ [2, 1]}).predict({"a": [0.5, 2], "b": 0.5})
    >>> prediction.flags.tolist()
    ['', 'a is outside 0 to 1']
    """

    mean: pd.DataFrame
    low: pd.DataFrame
    high: pd.DataFrame
    flags: pd.Series
    points: pd.DataFrame

    @property
    def warnings(self) -> list[str]:
        if not len(flagged := self.flags[self.flags != ""]):
            return []
        reasons = format_list(flagged.str.split("; ").explode().value_counts().index, 4)
        return [
            f"Not to be trusted at {len(flagged):,} of {format_count(len(self.flags), 'point')}: {reasons}."
        ]

    def to_frame(self) -> pd.DataFrame:
        """One table: the points, each output with its `low` and `high`, and the flags."""
        tables = {"": self.mean, " low": self.low, " high": self.high}
        outputs = {f"{name}{suffix}": table[name] for name in self.mean for suffix, table in tables.items()}
        flags = self.flags.rename("vitalfew flags" if "flags" in {*self.points, *outputs} else "flags")
        return pd.concat([self.points, pd.DataFrame(outputs), flags], axis=1)

    def __repr__(self) -> str:
        table = self.to_frame().iloc[:, self.points.shape[1] : None if self.warnings else -1]
        return "\n".join([str(table), *(f"Warning: {warning}" for warning in self.warnings)])


@dataclass(frozen=True, eq=False)
class Predictor:
    """Surrogates are restored from their `states` when first needed, and those without one are fitted."""

    prepared: PreprocessedDataset
    states: dict[str, Any]
    specs: Mapping[str, OutputSpec]
    # The variables, in the order of an array's columns.
    names: list[str]
    # All the calls of a run, where the surrogates were fitted to only some.
    calls: StoredCalls | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.prepared, self.states, self.specs, self.names, self.calls)

    def condition_on_dataset(
        self, calls: Dataset, fitted_count: int, unfitted_rows: Sequence[int] = ()
    ) -> Predictor:
        """Return a copy that also interpolates the `calls` that the surrogates were not fitted to.

        They were fitted to the first `fitted_count` rows, except `unfitted_rows`.
        """
        prepared, outputs = self.prepared, calls.outputs.reindex(columns=list(self.prepared.outputs))
        values = np.column_stack(
            [transform_output(self.specs, name, outputs[name].to_numpy(float)) for name in outputs]
        )
        values[~np.isfinite(values) | calls.is_imported[:, None]] = np.nan
        is_fitted = np.arange(len(calls)) < fitted_count
        is_fitted[list(unfitted_rows)] = False
        x = prepared.encode_points(calls.points, prepared.varying.names)
        return replace(self, calls=StoredCalls(x, values, is_fitted))

    def fit(self) -> list[OutputModel]:
        """Fit or restore the surrogates now, and return their models."""
        return self._models

    @cached_property
    def _models(self) -> list[OutputModel]:
        prepared, states = self.prepared, self.states
        if prepared.coverage_fraction is not None and prepared.coverage_fraction < MIN_COVERAGE_FRACTION:
            # Scores use a linear model here. A GP predicts better near the rows, and reports its uncertainty.
            prepared, states = replace(prepared, coverage_fraction=1.0), {}
        models = fit_models(prepared, states, self.specs)
        if states is self.states:
            states |= {
                component.output: component.surrogate.get_state()
                for model in models
                for component in model.output_group.components
            }
        return models

    @cached_property
    def _residuals(self) -> ResidualModel:
        assert self.calls
        is_choice = np.array([bool(variable.choices) for variable in self.prepared.varying])
        outputs = list(self.prepared.outputs)
        return ResidualModel(
            self.calls, is_choice, lambda x: self._predict_transformed(x, outputs, with_intervals=False)[0]
        )

    @cached_property
    def _checker(self) -> PointChecker:
        return PointChecker(self.prepared)

    @cached_property
    def _nominal(self) -> dict[str, Any]:
        """The default values. A table's column takes its median, as its midrange may be far from any row."""
        prepared, nominal = self.prepared, self.prepared.space.nominal
        for name, column in zip(prepared.scaling, prepared.x.T, strict=True):
            variable = prepared.space[name]
            if prepared.is_observational and variable.spec.nominal is None:
                typical = pd.Series(column).mode()[0] if variable.choices else np.median(column)
                nominal[name] = prepared.decode_column(name, np.array([typical]))[0]
        return nominal

    @cached_property
    def _bounds(self) -> Matrix:
        """The lower and upper bounds of the region that the surrogates describe, in encoded coordinates."""
        prepared, space = self.prepared, self.prepared.varying
        if prepared.is_observational:
            return np.array([prepared.x.min(axis=0), prepared.x.max(axis=0)])
        bounds = {
            variable.name: variable.from_coordinates(np.array(variable.bounds))
            if variable.choices
            else variable.bounds
            for variable in space
        }
        return prepared.encode_points(bounds, space.names)

    def build_points(self, points: Any) -> pd.DataFrame:
        """Return the user's `points` as a table with every variable."""
        space = self.prepared.space
        ignored_names = {
            *self.prepared.outputs,
            *space.declarations.derived,
            *BOOKKEEPING_COLUMNS,
            *self.names,
        }
        return complete_points(convert_to_table(points, self.names), space, self._nominal, ignored_names)

    def predict(self, points: Any) -> Prediction:
        points = self.build_points(points)
        x = self.prepared.encode_points(points, self.prepared.varying.names)
        mean, low, high = (
            pd.DataFrame(values, points.index, self.prepared.outputs, copy=False)
            for values in self.predict_encoded(x, list(self.prepared.outputs), with_intervals=True)
        )
        return Prediction(mean, low, high, self._checker.compute_flags(points, x), points.filter(self.names))

    def predict_encoded(self, x: Matrix, outputs: list[str], *, with_intervals: bool) -> Matrix:
        """Return the prediction and, `with_intervals`, both ends, of shape (1 or 3, points, outputs)."""
        values = self._predict_transformed(x, outputs, with_intervals=with_intervals)
        if self.calls and len(x):
            self._residuals.condition_predictions(
                x, values, [self.prepared.outputs.index(name) for name in outputs]
            )
        if not any(spec.transform for spec in self.specs.values()):
            return values
        for i, name in enumerate(outputs):
            values[..., i] = transform_output(self.specs, name, values[..., i], inverse=True)
            if with_intervals:
                # The round trip through a logarithm must not put a stored call outside its interval.
                values[1:, :, i] += np.multiply.outer([-1e-14, 1e-14], abs(values[0, :, i]))
        return values

    def _predict_transformed(self, x: Matrix, outputs: list[str], *, with_intervals: bool) -> Matrix:
        """As `predict_encoded`, by the surrogates alone and on the outputs' transformed scales."""
        prepared, positions = self.prepared, {name: i for i, name in enumerate(outputs)}
        values = np.empty((3 if with_intervals else 1, len(x), len(outputs)))
        for name, i in positions.items():
            # An output without a model is constant or unknown.
            observed = prepared.values[:, prepared.outputs.index(name)]
            values[..., i] = np.nan if name in prepared.output_datasets else np.fmax.reduce(observed)
        for model in self._models:
            if not len(x) or positions.keys().isdisjoint(model.outputs):
                continue
            input_indices = pd.Index(prepared.varying.names).get_indexer(model.names)
            inputs = x if len(input_indices) == x.shape[1] else x[:, input_indices]
            predictions = predict_outputs(
                model, inputs, self._bounds[:, input_indices], with_intervals=with_intervals
            )
            requested = [i for i, name in enumerate(model.outputs) if name in positions]
            values[..., [positions[model.outputs[i]] for i in requested]] = predictions[..., requested]
        return values
