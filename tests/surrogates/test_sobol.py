"""The Sobol' integrator against closed forms, with each sampler."""

from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import qmc

from vitalfew.sensitivity.conditional_sampler import ConditionalSampler
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.sobol import (
    IndependentSampler,
    Integrand,
    SobolIntegrator,
    build_pick_freeze_function,
    integrate_sobol_indices,
    is_heavy_tailed,
)

GROUPS = ((0,), (1,), (2,))
UNIFORM = Marginal(lambda probabilities: np.sqrt(3) * (2 * probabilities - 1))
POINT_COUNT = 2**12


def compute_components(x):
    """Return two components, of shape (1, 2, points). Every term of the first has variance 1."""
    return np.array([[x[:, 0] + x[:, 0] * x[:, 1] + x[:, 2], x[:, 2]]])


def build_independent_sampler():
    base, other = np.hsplit(UNIFORM.quantile(qmc.Sobol(6, rng=0).random(POINT_COUNT)), 2)
    return IndependentSampler(base, other)


def build_conditional_sampler(x=None, blocks=()):
    x = np.zeros((2, 3)) if x is None else x
    names = ("a", "b", "c")
    dataset = OutputDataset("y", names, x, x[:, 0], (UNIFORM,) * 3, GROUPS, names, seed=0)
    return ConditionalSampler(dataset, list(blocks), POINT_COUNT)


@pytest.mark.parametrize("build_sampler", [build_independent_sampler, build_conditional_sampler])
def test_integrator_matches_closed_form_for_each_output(build_sampler):
    # The second output is the first component minus the second, which cancels the third input.
    loadings = np.array([[1.0, 1.0], [0.0, -1.0]])
    integrator = SobolIntegrator(build_pick_freeze_function(compute_components), build_sampler(), loadings)
    orders = [np.array(order) for order in permutations(range(3))]
    total = integrator.integrate_total(GROUPS)
    assert_allclose(total.variance[0], [3, 2], atol=0.03)
    assert_allclose(total.partial_variances[0], [[2, 1, 1], [2, 1, 0]], atol=0.03)
    assert_allclose(integrator.integrate_main(GROUPS).partial_variances[0], [[1, 0, 1], [1, 0, 0]], atol=0.03)
    interactions = integrator.integrate_interactions(GROUPS, [(0, 1), (0, 2)])
    assert_allclose(interactions.partial_variances[0], [[1, 0], [1, 0]], atol=0.03)
    shapley = integrator.integrate_shapley(GROUPS, orders)
    assert_allclose(shapley.partial_variances[0], [[1.5, 0.5, 1], [1.5, 0.5, 0]], atol=0.06)


def test_conditional_sampler_gives_conditional_variance():
    covariance = [[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]]
    x = np.random.default_rng(0).multivariate_normal(np.zeros(3), covariance, 2000)
    sampler = build_conditional_sampler(x, [(0, 1)])
    integrator = SobolIntegrator(build_pick_freeze_function(lambda points: points[:, 0]), sampler)
    assert_allclose(integrator.integrate_total(GROUPS).indices[0], [1 - 0.8**2, 0, 0], atol=0.04)
    assert sampler.get_conditional_variance([0]) == pytest.approx(1 - 0.8**2, abs=0.04)


def test_importance_sampling_matches_closed_form_for_heavy_tail():
    rates = np.array([1.5, 1.0, 0.5])
    assert is_heavy_tailed(np.exp(build_independent_sampler().base @ rates))
    function = build_pick_freeze_function(lambda x: np.exp(x @ rates))
    integrand = Integrand(1.0, function, function, rates, np.inf)
    posterior = integrate_sobol_indices([integrand], [UNIFORM] * 3, GROUPS, main=False, seed=0, row_count=0)
    # For a product of independent factors with squared-mean to mean-square ratios rᵢ: (1 - rᵢ) / (1 - Π r).
    ratios = np.tanh(np.sqrt(3) * rates) / (np.sqrt(3) * rates)
    assert_allclose(posterior.indices, (1 - ratios) / (1 - ratios.prod()), atol=0.02)
