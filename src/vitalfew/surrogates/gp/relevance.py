"""The posterior of each input's log relevance, on a grid, under a normal prior that the inputs share.

An input's log relevance s is the log variance that its components have in common. Let a component of rank r
have the trace term γ and the data-fit term f at the current s₀, and let x = exp(s - s₀) - 1. With all else
fixed, the component adds

    -r/2 log(1 + xγ/r) + f/2 · x / (1 + xγ/r)

to the log marginal likelihood, which is exact at rank 1. The fit continues with the s at which the input uses
its posterior mean degrees of freedom. The mode would instead prune every input that the rows do not resolve.
Minka, "Expectation propagation for approximate Bayesian inference", UAI 2001.
"""

from dataclasses import dataclass

import numpy as np

from vitalfew.surrogates.gp.likelihood import Normal
from vitalfew.utils.arrays import Matrix, Vector

LOG_RELEVANCE_GRID = np.arange(-30, 3, 0.5)


@dataclass(frozen=True)
class RelevanceSettings:
    # The hyperprior's median of the prior's standard deviation.
    median_prior_std: float = 2.5
    # The hyperprior's standard deviation of the logarithm of the prior's standard deviation.
    log_std_scale: float = 0.5
    # The hyperprior's standard deviation of the prior's mean.
    mean_scale: float = 8.0
    # The changes of the prior's mean that one update tries.
    mean_steps: tuple[float, ...] = (-1, -0.3, 0, 0.3, 1)
    # The factors of the prior's standard deviation that one update tries.
    std_factors: tuple[float, ...] = (0.85, 0.95, 1, 1.05, 1.18)


SETTINGS = RelevanceSettings()


def compute_uniform_log_relevance(input_count: int) -> float:
    """Return the log relevance at which `input_count` inputs share a variance of 1/e equally."""
    return -np.log(input_count) - 1


def build_initial_prior(input_count: int) -> Normal:
    std = SETTINGS.median_prior_std
    return Normal(compute_uniform_log_relevance(input_count) - std**2 / 4, std)


def compute_likelihood_curves(current: Vector, dof: Matrix, data_fit: Matrix, ranks: Matrix) -> Matrix:
    """Return each input's log likelihood and its degrees of freedom, of shape (2, inputs, grid).

    `current` is s₀. `dof`, `data_fit` and `ranks` are γ, f and r, each of shape (inputs, components).
    """
    # A kernel component's trace term may be negative. Only `data_fit - dof` is then preserved.
    positive_dof = dof.clip(1e-12)[..., None]
    adjusted_fit, ranks = (positive_dof + (data_fit - dof)[..., None]).clip(0), ranks[..., None]
    x = np.expm1(LOG_RELEVANCE_GRID - current[:, None, None])
    dof_per_rank = np.minimum(positive_dof / ranks, 1 - 1e-9)
    growth = 1 + x * dof_per_rank
    log_likelihoods = (adjusted_fit * x / growth - ranks * np.log(growth)) / 2
    return np.array([log_likelihoods, ranks * dof_per_rank * (1 + x) / growth]).sum(axis=2)


def compute_share_curves(
    current: Vector, dof: Matrix, data_fit: Matrix, ranks: Matrix, variances: Matrix
) -> Matrix:
    """Return each input's expected share of the output's variance, of shape (inputs, grid).

    `variances` are the components' prior variances at `current`. The last component is the kernel's. It has
    far more directions than the rows can determine, so it keeps its prior variance.
    """
    scale = np.exp(LOG_RELEVANCE_GRID - current[:, None, None])
    dof_per_rank = (dof / ranks).clip(1e-12, 1 - 1e-9)[..., None]
    growth = 1 + (scale - 1) * dof_per_rank
    # The posterior expectation of each component's variance, over its prior variance.
    ratios = 1 - dof_per_rank * scale / growth + (data_fit / ranks).clip(0)[..., None] * scale / growth**2
    ratios[:, -1] = 1
    return (variances.clip(0)[..., None] * scale * ratios).sum(axis=1).clip(1e-12, 1)


@dataclass(frozen=True, eq=False)
class RelevancePosterior:
    prior: Normal
    # Of shape (inputs, grid).
    probabilities: Matrix
    # The Kullback-Leibler divergence from the prior, which is the relevances' penalty in log evidence.
    divergence: float

    @classmethod
    def from_likelihoods(cls, log_likelihoods: Matrix, previous_prior: Normal) -> RelevancePosterior:
        """Return the posterior under the most probable prior near `previous_prior`."""
        likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
        mean_grid, std_grid = np.meshgrid(
            previous_prior.mean + np.array(SETTINGS.mean_steps),
            previous_prior.std * np.array(SETTINGS.std_factors),
        )
        means, stds = mean_grid.ravel(), std_grid.ravel()
        priors = np.exp(-(((LOG_RELEVANCE_GRID - means[:, None]) / stds[:, None]) ** 2) / 2) + 1e-100
        priors /= priors.sum(axis=1, keepdims=True)
        squared_z = (np.log(stds / SETTINGS.median_prior_std) / SETTINGS.log_std_scale) ** 2
        squared_z += ((means - compute_uniform_log_relevance(len(likelihoods))) / SETTINGS.mean_scale) ** 2
        best = (np.log(likelihoods @ priors.T).sum(axis=0) - squared_z / 2).argmax()
        probabilities = likelihoods * priors[best] + 1e-300
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        divergence = np.vdot(probabilities, np.log(probabilities / priors[best]))
        return cls(Normal(means[best], stds[best]), probabilities, float(divergence))

    def match_moments(self, curves: Matrix) -> Vector:
        """Return the log relevance at which each increasing row of `curves` equals its posterior mean."""
        grid = LOG_RELEVANCE_GRID
        means = (self.probabilities * curves).sum(axis=1, keepdims=True)
        upper = (curves < means).sum(axis=1, keepdims=True).clip(1, len(grid) - 1)
        low, high = (np.take_along_axis(curves, indices, axis=1) for indices in (upper - 1, upper))
        fractions = ((means - low) / (high - low + 1e-300)).clip(0, 1)
        return (grid[upper - 1] + fractions * (grid[1] - grid[0]))[:, 0]


@dataclass(frozen=True, eq=False)
class SharePosterior:
    """The posterior of each input's share of the output's variance."""

    relevance: RelevancePosterior
    # From `compute_share_curves`.
    curves: Matrix
    # The point estimates that the GP uses.
    log_relevances: Vector

    def sample_shares(self, count: int, rng: np.random.Generator) -> Matrix:
        """Return a Latin hypercube sample at equally spaced quantiles, of shape (count, inputs)."""
        levels = (np.arange(count) + 0.5) / count
        cdfs = self.relevance.probabilities.cumsum(axis=1)
        indices = np.array([np.searchsorted(cdf[:-1], levels) for cdf in cdfs])
        return rng.permuted(np.take_along_axis(self.curves, indices, axis=1).T, axis=0)

    @property
    def excess_variances(self) -> Vector:
        """Each input's posterior mean share, in excess of its share at the point estimate."""
        plug_in_shares = [
            np.interp(log_relevance, LOG_RELEVANCE_GRID, curve)
            for log_relevance, curve in zip(self.log_relevances, self.curves, strict=True)
        ]
        return ((self.relevance.probabilities * self.curves).sum(axis=1) - plug_in_shares).clip(0)
