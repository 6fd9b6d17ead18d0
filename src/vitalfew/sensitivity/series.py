"""Grouping of correlated outputs, such as the elements of a time series, by their principal components.

Gavish, M. and Donoho, D. L. (2014). The optimal hard threshold for singular values is 4/√3. IEEE Transactions
    on Information Theory 60, 5040-5053.
"""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress

import numpy as np
from scipy.special import chdtrc

from vitalfew.data.scaling import standardize_column
from vitalfew.sensitivity.dependence import build_marginal_features
from vitalfew.sensitivity.output_dataset import OutputDataset, OutputGroup
from vitalfew.sensitivity.uncertainty import FALSE_ALARM_RATE
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class SeriesSettings:
    # Up to this many outputs, each has its own model.
    max_ungrouped_outputs: int = 8
    max_components: int = 24
    min_outputs_per_component: int = 3
    # The rows on which the components are computed.
    max_rows: int = 2_000
    # Components are added until they miss at most this fraction of any output's variance.
    target_residual: float = 1e-3
    # An output with a larger residual has its own model, unless the residual is noise.
    max_residual: float = 1e-2
    # An output with a larger residual always has its own model.
    max_noise_residual: float = 0.5
    # Components below this multiple of the median singular value are noise (Gavish and Donoho).
    noise_threshold: float = 2.9
    # The degree of the polynomials of each input against which a residual is tested.
    noise_test_degree: int = 3


SETTINGS = SeriesSettings()


def group_outputs(datasets: list[OutputDataset]) -> list[OutputGroup]:
    """Partition `datasets` into groups that share models, ordered by their first outputs."""
    datasets_by_inputs: dict[int, list[OutputDataset]] = {}
    for dataset in datasets:
        # Outputs with the same usable rows share one array of inputs. A structured design is never grouped.
        if dataset.layout is None:
            datasets_by_inputs.setdefault(id(dataset.x), []).append(dataset)
    group_by_output: dict[str, OutputGroup] = {}
    for candidates in datasets_by_inputs.values():
        if len(candidates) > SETTINGS.max_ungrouped_outputs and (group := _build_group(candidates)):
            group_by_output |= dict.fromkeys(group.outputs, group)
    groups = (
        group_by_output.get(dataset.output) or OutputGroup.from_dataset(dataset.without_failures)
        for dataset in datasets
    )
    return list(dict.fromkeys(groups))


def _build_group(datasets: list[OutputDataset]) -> OutputGroup | None:
    """Group the outputs that a few principal components describe. Return None if those are too few."""
    first = datasets[0]
    standardized = (standardize_column(dataset.y_raw) for dataset in datasets)
    # `y` has shape (outputs, rows).
    y, means, stds = map(np.array, zip(*standardized, strict=True))
    subsample = y[:, : SETTINGS.max_rows].T
    axes, residuals = _compute_principal_axes(subsample)
    is_member = residuals <= SETTINGS.max_residual
    candidates = np.flatnonzero(~is_member & (residuals < SETTINGS.max_noise_residual))
    if len(candidates):
        is_member[candidates] = _is_noise(
            subsample[:, candidates] - subsample @ axes.T @ axes[:, candidates], first
        )
    # An output may have a rare outlier outside the subsample.
    is_member &= np.square(y - axes.T @ (axes @ y)).mean(axis=1) < 2 * residuals + SETTINGS.max_residual
    if is_member.sum() <= max(SETTINGS.max_ungrouped_outputs, 2 * len(axes)):
        return None
    members = list(compress(datasets, is_member))

    # A component has the perturbations at which every output succeeded.
    all_perturbations = [dataset.perturbations for dataset in datasets]
    common = reduce(np.intersect1d, (perturbations.study_indices for perturbations in all_perturbations))
    template = first.perturbations[np.isin(first.perturbations.study_indices, common)]
    perturbed_y = np.array(
        [perturbations.y[np.isin(perturbations.study_indices, common)] for perturbations in all_perturbations]
    )
    perturbed_y = (perturbed_y - means[:, None]) / stds[:, None]
    components = tuple(
        replace(
            first,
            # This name is the key of the component's stored surrogate.
            output=f"{members[0].output} to {members[-1].output}, component {index + 1}",
            y_raw=axis @ y,
            excluded_rows=None,
            perturbations=replace(template, y=axis @ perturbed_y),
        )
        for index, axis in enumerate(axes)
    )
    return OutputGroup(
        outputs=tuple(member.output for member in members),
        values=np.column_stack([member.y_raw for member in members]),
        components=components,
        loadings=(axes * stds)[:, is_member],
        offsets=means[is_member],
    )


def _compute_principal_axes(y: Matrix) -> tuple[Matrix, Vector]:
    """Return the leading axes of `y`, of shape (components, outputs), and each output's residual fraction."""
    _, singular_values, axes = np.linalg.svd(y, full_matrices=False)
    # A singular vector's sign is arbitrary, and a stored model needs it fixed.
    axes *= np.sign(axes[np.arange(len(axes)), abs(axes).argmax(axis=1)])[:, None]
    max_count = min(SETTINGS.max_components, y.shape[1] // SETTINGS.min_outputs_per_component, len(axes))
    sums_of_squares = np.maximum(np.square(y).sum(axis=0), 1e-300)
    explained = np.cumsum((singular_values[:max_count, None] * axes[:max_count]) ** 2, axis=0)
    residuals = 1 - explained / sums_of_squares
    is_sufficient = residuals.max(axis=1) <= SETTINGS.target_residual
    if is_sufficient.any():
        count = int(is_sufficient.argmax()) + 1
    else:
        signal_count = (singular_values > SETTINGS.noise_threshold * np.median(singular_values)).sum()
        count = int(min(max(signal_count, 1), max_count))
    return axes[:count], residuals[count - 1]


def _is_noise(residuals: Matrix, dataset: OutputDataset) -> Vector:
    """Return, for each column of `residuals`, whether it has no significant dependence on any input."""
    normalized = residuals / np.linalg.norm(residuals, axis=0)
    row_count, output_count = normalized.shape
    p_values = np.ones(output_count)
    for column, marginal in zip(dataset.x[:row_count].T, dataset.marginals, strict=True):
        features = build_marginal_features(column, marginal.is_ordered, SETTINGS.noise_test_degree)
        chi_squared = row_count * np.square(features.T @ normalized).sum(axis=0)
        p_values = np.minimum(p_values, chdtrc(max(features.shape[1], 1), chi_squared))
    return p_values * len(dataset.names) * output_count > FALSE_ALARM_RATE
