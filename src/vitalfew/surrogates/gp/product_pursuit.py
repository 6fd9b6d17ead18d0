"""An initialization of the ANOVA GP for sums of many similar products, which greedy selection cannot find.

All low-order terms and products φ are fitted at once, by iterating variance ← |coefficient| / √(φᵀK⁻¹φ).
Wipf and Nagarajan, "Iterative reweighted ℓ1 and ℓ2 methods for finding sparse solutions", IEEE Journal of
Selected Topics in Signal Processing 4, 2010.
"""

from dataclasses import dataclass, replace

import numpy as np

from vitalfew.surrogates.basis import FEATURE_GROUP_COUNT
from vitalfew.surrogates.gp.feature_model import MAX_TERM_ORDER, FeaturePosterior, Hyperparameters
from vitalfew.surrogates.gp.posterior import Posterior
from vitalfew.surrogates.gp.priors import LOG_VARIANCE_COUNT
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class ProductPursuitSettings:
    # With more candidate products per row, no number of iterations recovers the terms.
    max_candidates_per_row: int = 8
    # The reweighting iterations.
    iteration_count: int = 30
    # The noise variance in the first and the last of them.
    noise_schedule: tuple[float, float] = (0.1, 1e-3)
    # The share of the output's variance that a term needs in order to be selected.
    min_term_share: float = 0.005
    # A solution with more terms per row is rejected.
    max_terms_per_row: float = 0.45
    # A solution that leaves a larger share of the output's variance is rejected.
    max_residual_share: float = 0.06


SETTINGS = ProductPursuitSettings()


def find_product_terms(posterior: FeaturePosterior) -> tuple[Hyperparameters, float] | None:
    """Return hyperparameters with product terms and their penalty, or None if no sparse set fits closely."""
    basis = posterior.params.basis
    groups, inputs = basis.feature_groups, basis.input_indices
    linear, quadratic = basis.offsets[:-1], np.flatnonzero(groups == 1)
    if len(linear) * (len(linear) - 1) / 2 > SETTINGS.max_candidates_per_row * len(posterior.y):
        return None
    bilinear_pairs = linear[np.column_stack(np.triu_indices(len(linear), 1))]
    if start := _fit_sparse_products(posterior, np.flatnonzero(groups < 2), bilinear_pairs):
        return start
    cubic_pairs = [sorted((i, j)) for i in linear for j in quadratic if inputs[i] != inputs[j]]
    return _fit_sparse_products(
        posterior, np.flatnonzero(groups < 4), np.vstack([bilinear_pairs, *cubic_pairs])
    )


def _fit_sparse_products(
    posterior: FeaturePosterior, main_indices: Vector, pairs: Matrix
) -> tuple[Hyperparameters, float] | None:
    """As `find_product_terms`, among the features `main_indices` and the products of the feature `pairs`."""
    params, features, targets = posterior.params, posterior.features, posterior.targets
    row_count = len(targets)
    if not 0 < len(pairs) <= SETTINGS.max_candidates_per_row * row_count:
        return None
    regressors = np.vstack([features[main_indices], features[pairs].prod(axis=1)])
    regressors -= regressors.mean(axis=1, keepdims=True)
    variances = _reweight_variances(regressors, targets)
    is_selected = variances > SETTINGS.min_term_share
    products = pairs[is_selected[len(main_indices) :]]
    if len(products) < 2 or is_selected.sum() > SETTINGS.max_terms_per_row * row_count:
        return None
    selected = regressors[is_selected]
    residual_variance = np.mean((targets - np.linalg.lstsq(selected.T, targets)[0] @ selected) ** 2)
    if residual_variance > SETTINGS.max_residual_share:
        return None
    main_variances = np.zeros(len(features))
    main_variances[main_indices] = np.where(is_selected, variances, 0)[: len(main_indices)]
    mode_count = LOG_VARIANCE_COUNT - FEATURE_GROUP_COUNT
    group_variances = np.pad(params.basis.sum_by_group(main_variances), [(0, 0), (0, mode_count)])
    start = replace(
        params,
        log_variances=np.log(group_variances + residual_variance / row_count + 1e-8),
        terms=np.pad(products, [(0, 0), (0, MAX_TERM_ORDER - 2)]),
        term_variances=variances[is_selected][-len(products) :],
        log_noise=float(np.log(residual_variance + 1e-6)),
    )
    # The log of the number of ways to choose k of n pairs is at most k log(e n / k).
    return start, len(products) * float(1 + np.log(len(pairs) / len(products)))


def _reweight_variances(regressors: Matrix, targets: Vector) -> Vector:
    variances = np.full(len(regressors), 1 / len(regressors))
    for noise_variance in np.geomspace(*SETTINGS.noise_schedule, SETTINGS.iteration_count):
        is_active = variances > 1e-7
        active = regressors[is_active]
        weighted = active * variances[is_active, None]
        precision = Posterior(active.T @ weighted, noise_variance).precision
        information = ((active @ precision) * active).sum(axis=1)
        variances[is_active] = abs(weighted @ (precision @ targets)) / np.sqrt(information + 1e-12)
    return variances
