"""The variance of each input's term in a ridge regression with coefficients b: bᵢ² var(xᵢ) / var(y).

The penalty is chosen as in Golub, G. H., Heath, M. and Wahba, G. (1979). Generalized cross-validation as a
method for choosing a good ridge parameter. Technometrics 21, 215-223.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np
from scipy.linalg import block_diag
from scipy.special import fdtrc

from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.registry import get_default_technique
from vitalfew.sensitivity.technique import Estimate, Options, Technique
from vitalfew.sensitivity.uncertainty import FALSE_ALARM_RATE, compute_batch_errors, draw_indices
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.ridge import RidgeFit, build_linear_terms
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class RidgeIndexSettings:
    # The rows whose influence is computed for the std.
    max_std_rows: int = 30_000
    # A fit that misses at least this fraction of the variance gets a warning.
    min_unexplained_for_warning: float = 0.3


SETTINGS = RidgeIndexSettings()


def estimate_indices(dataset: OutputDataset, options: Options, with_std: bool) -> Estimate:
    terms, term_columns = build_linear_terms(dataset.x, dataset.marginals)
    fit = RidgeFit.from_terms(terms, dataset.y)
    membership = np.column_stack([np.isin(term_columns, group) for group in dataset.groups])
    group_coefficients = membership * fit.coefficients[:, None]
    if dataset.is_possibly_dependent:
        covariance = fit.covariance
    else:
        # A design's inputs are known to be independent, whatever its sample covariance.
        covariance = block_diag(*map(_compute_term_covariance, dataset.marginals))
    # Half the gradient of each group's index with respect to the coefficients.
    half_gradient = membership * (covariance @ group_coefficients)
    indices = fit.coefficients @ half_gradient

    draws = None
    if with_std:
        stride = ceil(fit.row_count / SETTINGS.max_std_rows)
        subsample, y = np.ascontiguousarray(terms[::stride]), dataset.y[::stride]
        influence = 2 * fit.row_count * fit.compute_leave_one_out(subsample, y)[1] @ half_gradient
        if dataset.is_possibly_dependent:
            influence += ((subsample - fit.term_means) @ group_coefficients) ** 2
        errors = np.column_stack([compute_batch_errors(column) for column in influence.T])
        draws = _draw_squared_indices(indices, errors * np.sqrt(len(y) / fit.row_count), dataset.seed)
    is_detected, warnings = _run_f_test(fit)
    return Estimate(indices, draws, is_detected, warnings, min(fit.unexplained_share, 1.0))


def _compute_term_covariance(marginal: Marginal) -> Matrix:
    """Return the covariance of one input's terms: the input itself, or its one-hot encoding."""
    if marginal.is_ordered:
        return np.array([[marginal.compute_variance()]])
    assert marginal.weights is not None
    return np.diag(marginal.weights) - np.outer(marginal.weights, marginal.weights)


def _draw_squared_indices(indices: Vector, errors: Matrix, seed: int) -> Matrix:
    """Draw the roots of `indices` and square them, since a root's error is normal even near zero."""
    root_errors = errors / (2 * np.sqrt(np.maximum(indices, 1e-300)))
    unbiased_roots = np.sqrt(np.maximum(indices - np.square(root_errors).sum(axis=0), 0))
    return draw_indices(unbiased_roots, root_errors, seed) ** 2


def _run_f_test(fit: RidgeFit) -> tuple[bool, tuple[str, ...]]:
    """Return whether the regression is significant, and a warning if it is poor or cannot be tested."""
    degrees_of_freedom = fit.row_count - 1 - fit.rank
    if degrees_of_freedom < 1:
        return True, (
            "A linear model fits this few rows whatever they hold, so nothing checks these scores.",
        )
    f_statistic = (1 / fit.unpenalized_residual_share - 1) * degrees_of_freedom / fit.rank
    is_detected = bool(fdtrc(fit.rank, degrees_of_freedom, f_statistic) < FALSE_ALARM_RATE)
    if is_detected and fit.unexplained_share < SETTINGS.min_unexplained_for_warning:
        return True, ()
    return is_detected, (
        f"A linear model misses {min(fit.unexplained_share, 1):.0%} of the variance. ridge cannot see curved "
        f"effects or interactions; {get_default_technique().name} can.",
    )


TECHNIQUE = Technique(
    name="ridge",
    summary="Squared coefficients of a linear model: quick, but misses nonlinear effects",
    estimate=estimate_indices,
    min_rows=lambda input_count, options, with_std: input_count + (2 if with_std else 1),
    min_rows_text="p + 2; p + 1 without std",
    index_name="squared slope",
    is_joint=True,
    classic_case="tiny table",
)
