"""Fitting or restoring the surrogates of outputs. No other class in this package holds a fitted model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from vitalfew.data.scaling import standardize_column
from vitalfew.sensitivity.coverage import truncate_marginals
from vitalfew.sensitivity.output_dataset import OutputDataset, OutputGroup
from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.marginal import Marginal, unit_to_inputs
from vitalfew.surrogates.outlier_regions import OutlierRegionModel
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class TailSettings:
    # The random points on which a surrogate's variance is compared with and without the unsampled tails.
    point_count: int = 8_192
    # The tails matter if they multiply its standard deviation by more than this.
    min_std_ratio: float = 1.15


SETTINGS = TailSettings()


@dataclass(frozen=True)
class UnsampledTails:
    """Tails of a design's input distributions that no row reached, and that change a surrogate's variance."""

    truncated_marginals: tuple[Marginal, ...]
    # The variance with the tails, divided by that without them.
    variance_ratio: float


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedOutput(OutputDataset):
    """A dataset without failed rows, its surrogate, and diagnostics of where the surrogate is unreliable."""

    surrogate: Surrogate
    # The rows that the surrogate does not explain, indexed among these rows and then the excluded ones.
    outlier_models: list[OutlierRegionModel]
    # In a design: the inputs that may have a much larger effect between the rows than at them.
    suspected_singular_inputs: list[int]
    unsampled_tails: UnsampledTails | None


@dataclass(frozen=True, eq=False)
class FittedOutputGroup(OutputGroup):
    """An output group with a surrogate for each component."""

    components: tuple[FittedOutput, ...]

    @cached_property
    def rows(self) -> Vector:
        """The indices of the rows for which every component has a held-out prediction."""
        return reduce(np.intersect1d, (component.surrogate.held_out_rows for component in self.components))

    def map_surrogates(self, function: Callable[[Surrogate], Surrogate]) -> FittedOutputGroup:
        """Return a copy in which each component's surrogate is replaced by `function(surrogate)`."""
        components = [
            replace(component, surrogate=function(component.surrogate)) for component in self.components
        ]
        return replace(self, components=tuple(components))

    def predict_held_out(self, excluded_columns: Sequence[int] = ()) -> Matrix:
        """Return held-out predictions at `rows`, of shape (rows, outputs), without `excluded_columns`."""
        predictions = []
        for component in self.components:
            model = component.surrogate
            values = (
                model.predict_held_out_without(excluded_columns)
                if excluded_columns
                else model.held_out_predictions
            )
            order = np.argsort(model.held_out_rows)
            predictions.append(values[order[np.searchsorted(model.held_out_rows, self.rows, sorter=order)]])
        return self.combine_components(predictions)


def fit_output(dataset: OutputDataset, state: dict[str, Any] | None = None) -> FittedOutput:
    """Fit the default surrogate to `dataset`, or restore it from its stored `state`."""
    from vitalfew.surrogates.fit import SurrogateKind, fit_surrogate

    kind: SurrogateKind = "linear" if dataset.is_undersampled else "auto"
    model = fit_surrogate(
        dataset.x,
        dataset.y_raw,
        dataset.marginals,
        dataset.seed,
        state,
        kind=kind,
        perturbations=dataset.perturbations,
    )
    return attach_surrogate(dataset, model)


def fit_output_group(group: OutputGroup, states: Mapping[str, Any]) -> FittedOutputGroup:
    """Fit each component of `group`, or restore it if `states` has an entry under its name."""
    components = tuple(fit_output(component, states.get(component.output)) for component in group.components)
    return FittedOutputGroup(group.outputs, group.values, components, group.loadings, group.offsets)


def attach_surrogate(dataset: OutputDataset, model: Surrogate) -> FittedOutput:
    """Return `dataset` with the fitted `model` and its diagnostics, which an undersampled dataset skips."""
    from vitalfew.surrogates.diagnostics import find_residual_outliers, find_suspected_singular_inputs

    outlier_models, singular_inputs, tails = [], [], None
    if not dataset.is_undersampled:
        x, y, robust_model = dataset.x, dataset.y_raw, model.get_robust_model() or model
        outlier_models = find_residual_outliers(robust_model, x, y, dataset.excluded_rows)
        if not dataset.is_observational:
            singular_inputs = find_suspected_singular_inputs(
                robust_model, x, y, dataset.marginals, outlier_models
            )
        tails = _find_unsampled_tails(dataset, model)
    return FittedOutput(
        **{field.name: getattr(dataset, field.name) for field in fields(OutputDataset)},
        surrogate=model,
        outlier_models=outlier_models,
        suspected_singular_inputs=singular_inputs,
        unsampled_tails=tails,
    )


def _find_unsampled_tails(dataset: OutputDataset, model: Surrogate) -> UnsampledTails | None:
    if dataset.is_possibly_dependent:
        return None
    truncated = truncate_marginals(dataset.x, dataset.marginals)
    if truncated is None:
        return None
    unit = np.random.default_rng(dataset.seed).random((SETTINGS.point_count, len(truncated)))
    full_std = standardize_column(model.predict(unit_to_inputs(dataset.marginals, unit)))[2]
    truncated_std = standardize_column(model.predict(unit_to_inputs(truncated, unit)))[2]
    if full_std > SETTINGS.min_std_ratio * truncated_std:
        return UnsampledTails(truncated, (full_std / truncated_std) ** 2)
    return None
