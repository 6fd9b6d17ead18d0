"""The outputs' surrogates, as validation, selection and the report use them."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vitalfew.problem.output_spec import OutputSpec
from vitalfew.sensitivity.composite import compose_derived_outputs
from vitalfew.sensitivity.conditional_sampler import ConditionalSampler
from vitalfew.sensitivity.dependence import find_dependent_sets
from vitalfew.sensitivity.fitting import FittedOutputGroup, fit_output_group
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.surrogates.marginal import Marginal, unit_to_inputs
from vitalfew.surrogates.outlier_regions import OutlierRegionModel
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.progress import ComputationProgress
from vitalfew.utils.sets import merge_overlapping_sets

MIN_ROWS = 3
BASE_POINT_COUNT = 1024


class OutputModel:
    """The surrogates of one output group. Predictions have the group's outputs on their last axis.

    Points `x` are encoded as in `dataset`, with one column for each of `names`.
    """

    def __init__(self, group: FittedOutputGroup, dataset: PreprocessedDataset) -> None:
        self.output_group, self.dataset, self.outputs = group, dataset, group.outputs
        self.first_component = group.components[0]
        self.rows = group.rows
        self.names = self.first_component.names
        self.groups = dict(zip(self.first_component.group_names, self.first_component.groups, strict=True))
        self.surrogates = [component.surrogate for component in group.components]
        # Errors are divided by this before they are squared, so that no unit overflows.
        ranges = np.ptp(group.values, axis=0)
        self.output_stds = ranges * (group.values / ranges).std(axis=0)

    @cached_property
    def base_points(self) -> Matrix:
        """A sample of the inputs' distribution. Any prefix of it is one too."""
        if self.first_component.is_observational:
            return np.array(self.first_component.x[:BASE_POINT_COUNT])
        if self.first_component.constrained_inputs:
            return self.sample_inputs(BASE_POINT_COUNT)
        return self.sample_marginals(self.first_component.marginals, BASE_POINT_COUNT)

    def sample_inputs(self, count: int) -> Matrix:
        """Return `count` points, which may exceed a table's rows, by recombining its independent inputs."""
        blocks = merge_overlapping_sets(
            [dependent.columns for dependent in find_dependent_sets(self.first_component)]
        )
        return ConditionalSampler(self.first_component, blocks, count).base

    def sample_marginals(self, marginals: Sequence[Marginal], count: int) -> Matrix:
        from scipy.stats import qmc

        return unit_to_inputs(
            marginals, qmc.Sobol(len(self.names), rng=self.first_component.seed).random(count)
        )

    def encode_points(self, points: Any) -> Matrix:
        return self.dataset.encode_points(points, self.names)

    def freeze_inputs(self, x: Matrix, frozen: Mapping[str, Any]) -> Matrix:
        """Return `x` with the physical values `frozen`, and the rest projected onto the constraints."""
        dataset, x = self.dataset, np.array(x, float)
        if names := [name for name in self.names if name in frozen]:
            values = dataset.encode_points({name: [frozen[name]] for name in names}, names)[0]
            indices = [index for index, name in enumerate(self.names) if name in frozen]
            x[:, indices] = np.where(np.isnan(values), x[:, indices], values)
        for region in dataset.space.regions:
            names = [name for name in region.names if name in self.names]
            if not (names and frozen.keys() & region.names):
                continue
            indices = [self.names.index(name) for name in names]
            columns = {name: np.full(len(x), value) for name, value in region.nominal.items()}
            for name, index in zip(names, indices, strict=True):
                columns[name] = dataset.decode_column(name, x[:, index])
            x[:, indices] = dataset.encode_points(region.project_to_feasible(columns, frozen), names)
        return x

    def predict(self, x: Matrix) -> Matrix:
        return self.output_group.combine_components([surrogate.predict(x) for surrogate in self.surrogates])

    def get_freezing_model(self, *, is_testable: bool) -> OutputModel:
        """Return the model without outliers, which a fit through them attributes to inputs by chance."""
        if is_testable:
            group = self.output_group.map_surrogates(lambda surrogate: surrogate.get_confirmation_model())
        else:
            group = self.output_group.map_surrogates(
                lambda surrogate: surrogate.get_robust_model() or surrogate
            )
        return OutputModel(group, self.dataset)

    def sample_components(self, x: Matrix, count: int) -> list[Matrix]:
        return [surrogate.sample_posterior(x, count) for surrogate in self.surrogates]

    @property
    def observed(self) -> Matrix:
        return self.output_group.values[self.rows]

    def predict_held_out(self, excluded: Collection[str] = ()) -> Matrix:
        columns = [index for index, name in enumerate(self.names) if name in excluded]
        if len(columns) == len(self.names):
            return np.broadcast_to(self.output_group.values.mean(axis=0), self.observed.shape)
        return self.output_group.predict_held_out(columns)

    def compute_squared_errors(self, excluded: Collection[str] = ()) -> Matrix:
        """Return the squared held-out errors without the inputs `excluded`, over each output's variance."""
        return ((self.observed - self.predict_held_out(excluded)) / self.output_stds) ** 2

    @cached_property
    def unexplained_variance(self) -> Vector:
        return self.compute_squared_errors().mean(axis=0)

    @cached_property
    def component_shares(self) -> Vector:
        """Each component's largest share of any output's variance."""
        stds = np.array([component.y_std for component in self.output_group.components])
        return np.square(self.output_group.loadings / self.output_stds * stds[:, None]).max(axis=1)

    def find_outlier_rows(self, tolerance: float) -> dict[int, float]:
        """Return the variance that each notable outlier holds, by its row in the original table."""
        variances: dict[int, float] = {}
        for component, weight in zip(self.output_group.components, self.component_shares, strict=True):
            for outliers in component.outlier_models:
                if not (outliers.is_extreme or weight * outliers.variance_share > tolerance):
                    continue
                for row, residual in self._get_outlier_residuals(outliers).items():
                    variances[row] = (
                        variances.get(row, 0) + weight * (1 - outliers.variance_share) * residual**2
                    )
        return variances

    def get_extreme_residuals(self, rows: Sequence[int]) -> Matrix:
        """Return shape (rows, outputs): an extreme outlier's residual in standard deviations, or 0."""
        residuals = np.zeros((len(rows), len(self.surrogates)))
        for index, component in enumerate(self.output_group.components):
            for outliers in component.outlier_models:
                if outliers.is_extreme:
                    by_row = self._get_outlier_residuals(outliers)
                    residuals[:, index] += outliers.inlier_std * np.array(
                        [by_row.get(row, 0.0) for row in rows]
                    )
        return residuals @ self.output_group.loadings / self.output_stds

    def _get_outlier_residuals(self, outliers: OutlierRegionModel) -> dict[int, float]:
        """Return the residuals of `outliers`, by their rows in the original table."""
        values = self.dataset.values[:, self.dataset.outputs.index(self.outputs[0])]
        original_rows = self.dataset.row_indices[np.isfinite(values)]
        pairs = zip(outliers.rows, outliers.residuals.tolist(), strict=True)
        return {int(original_rows[row]): residual for row, residual in pairs if row < len(original_rows)}


def fit_models(
    dataset: PreprocessedDataset,
    states: Mapping[str, Any] | None = None,
    specs: Mapping[str, OutputSpec] | None = None,
) -> list[OutputModel]:
    """Fit every output group that has enough rows, or restore it from its components' `states`."""
    groups = [group for group in dataset.output_groups if len(group.values) >= MIN_ROWS]
    with ComputationProgress("Fitting the surrogates", "outputs", len(groups)) as progress:
        fitted = [fit_output_group(group, states or {}) for group in progress.track_items(groups)]
    return [OutputModel(group, dataset) for group in compose_derived_outputs(fitted, dataset, specs or {})]


def predict_columns(models: list[OutputModel], points: Any, draw_count: int = 0) -> dict[str, Matrix]:
    """Return each output at the physical `points`: its mean, or `draw_count` draws on a first axis."""
    columns: dict[str, Matrix] = {}
    for model in models:
        x = model.encode_points(points)
        values = (
            model.output_group.combine_components(model.sample_components(x, draw_count))
            if draw_count
            else model.predict(x)
        )
        columns |= {name: values[..., index] for index, name in enumerate(model.outputs)}
    return columns
