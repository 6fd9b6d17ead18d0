"""The marginal likelihood, and the hyperparameter updates that every GP family derives from it.

For n targets t with the covariance K, and α = K⁻¹t, up to a constant,

    log marginal likelihood = -(log det K + tᵀα) / 2.

For a log variance θ with D = ∂K/∂θ, its gradient is (data-fit term - trace term) / 2, where

    trace term = tr(K⁻¹D),    data-fit term = αᵀDα,

and its curvature is about their sum over 4. The trace term is also the degrees of freedom that θ uses.
Throughout this package, an array of "gradient terms" holds these two on its first axis, in this order.

MacKay, "Bayesian interpolation", Neural Computation 4, 1992.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vitalfew.surrogates.gp.posterior import Posterior
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class NewtonSettings:
    # The largest change of a log variance in one step.
    max_step: float = 1.5
    # Added to the curvature of a scalar hyperparameter, for where the rows carry no information on it.
    damping: float = 0.3


SETTINGS = NewtonSettings()


class Normal(NamedTuple):
    mean: float
    std: float


class ProfileFit(NamedTuple):
    """The most probable of several target vectors t."""

    candidate_index: int
    alpha: Vector
    # The maximum-likelihood scale of K: tᵀK⁻¹t / n.
    signal_variance: float


def compute_newton_step(
    gradient_terms: Any, prior_gradient: Any, prior_curvature: Any, *, rate: float = 1, damping: float = 0
) -> Any:
    """Return `rate` times Newton's step towards the posterior mode of log variances, clipped.

    `prior_gradient` and `prior_curvature` are the derivatives of the negative log prior.
    """
    trace_term, data_fit_term = gradient_terms[0], gradient_terms[1]
    gradient = (data_fit_term - trace_term) / 2 - prior_gradient
    curvature = (abs(data_fit_term) + abs(trace_term)) / 4 + prior_curvature + damping
    return np.minimum(np.maximum(rate * gradient / curvature, -SETTINGS.max_step), SETTINGS.max_step)


def update_log_variance(value: float, gradient_terms: Vector, prior: Normal, rate: float) -> float:
    """Return the log variance `value` after one damped Newton step under its normal `prior`."""
    prior_gradient = (value - prior.mean) / prior.std**2
    step = compute_newton_step(
        gradient_terms, prior_gradient, prior.std**-2, rate=rate, damping=SETTINGS.damping
    )
    return value + float(step)


def select_targets(posterior: Posterior, candidates: Matrix, log_weights: Vector) -> ProfileFit:
    """Select the row t of `candidates` that maximizes log weight - n log(tᵀK⁻¹t) / 2.

    That is the likelihood with the scale of K profiled out. For transforms of one output, `log_weights`
    holds each one's log Jacobian and log prior.
    """
    alphas, row_count = candidates @ posterior.precision, candidates.shape[1]
    variances = np.maximum(abs((alphas * candidates).sum(axis=1)) / row_count, 1e-300)
    best = int(np.argmax(log_weights - row_count / 2 * np.log(variances)))
    return ProfileFit(best, alphas[best], float(variances[best]))


def compute_evidence_gain(squared_z: Vector) -> Vector:
    """Return (z² - 1 - log z²) / 2: a regressor's gain in log marginal likelihood at its best variance."""
    squared_z = np.maximum(squared_z, 1)
    return (squared_z - 1 - np.log(squared_z)) / 2
