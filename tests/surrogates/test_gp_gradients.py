"""Every analytic gradient agrees with central differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from vitalfew.designs.hypercube import compute_discrepancy_gradient, compute_legendre_features
from vitalfew.optimize.models.local_gp import LocalGP
from vitalfew.optimize.models.posterior_means import PosteriorMeans
from vitalfew.optimize.models.shared_kernel_gp import SharedKernelGP
from vitalfew.surrogates.basis import Basis
from vitalfew.surrogates.gp.anova import differentiate_likelihood
from vitalfew.surrogates.gp.feature_model import FeaturePosterior, Hyperparameters
from vitalfew.surrogates.gp.input_warping import WarpedBasis
from vitalfew.surrogates.gp.kernels import AnovaKernel, MaternKernel
from vitalfew.surrogates.gp.priors import ANOVA_PRIOR, LOG_VARIANCE_COUNT, TAYLOR_PRIOR
from vitalfew.surrogates.gp.relevance import LOG_RELEVANCE_GRID, compute_likelihood_curves
from vitalfew.surrogates.gp.transforms import BoxCoxCandidates, LogTransform
from vitalfew.surrogates.gp.warped_ard import WarpedArdGP
from vitalfew.surrogates.marginal import Marginal


def compute_differences(function, point, step=1e-5):
    """Return the central difference by each entry of `point`. The axes of the function's value come last."""
    point = np.asarray(point, float)
    offsets = step * np.eye(point.size).reshape(point.size, *point.shape)
    differences = np.array([function(point + offset) - function(point - offset) for offset in offsets])
    return differences.reshape(point.shape + differences.shape[1:]) / (2 * step)


@pytest.mark.parametrize("kernel_class", [AnovaKernel, MaternKernel])
def test_kernel_gradient_terms_match_differences(kernel_class):
    rng = np.random.default_rng(0)
    features, input_indices = rng.normal(size=(6, 12)), np.array([0, 0, 1, 2, 2, 2])
    log_variances, alpha = rng.normal(-2, 0.5, 6), rng.normal(size=12)
    precision = np.cov(rng.normal(size=(12, 30)))

    def build_kernel(logs):
        return kernel_class(features, input_indices, np.exp(logs), 1.7)

    derivatives = compute_differences(lambda logs: build_kernel(logs).compute_gram(), log_variances)
    expected = [np.einsum("ij,kji->k", precision, derivatives), derivatives @ alpha @ alpha]
    assert_allclose(build_kernel(log_variances).compute_gradient_terms(precision, alpha), expected, rtol=1e-6)


@pytest.mark.parametrize("prior", [ANOVA_PRIOR, TAYLOR_PRIOR], ids=lambda prior: prior.name)
def test_anova_gradient_matches_differences(prior):
    rng = np.random.default_rng(1)
    x = np.c_[rng.normal(size=(30, 2)), rng.integers(3, size=30)]
    marginals = [Marginal.from_values(column, is_ordered=i < 2) for i, column in enumerate(x.T)]
    basis = Basis.from_marginals(marginals, x)
    features, y, (first, second) = basis.evaluate(x), rng.random(30), basis.offsets[:2]
    params = Hyperparameters(
        prior,
        basis,
        log_variances=rng.normal(-3, 1, (3, LOG_VARIANCE_COUNT)),
        is_interacting=np.ones(3, bool),
        terms=np.array([[first, second, 0, 0], [first + 1, second, 0, 0]]),
        term_variances=np.array([0.3, 0.05]),
        log_noise=-2.0,
        log_amplitude=0.4,
        warp=1.5,
    )

    def compute_likelihood(**changes):
        return FeaturePosterior(replace(params, **changes), features, y).log_marginal_likelihood

    derivatives = differentiate_likelihood(FeaturePosterior(params, features, y))
    expected = compute_differences(lambda logs: compute_likelihood(log_variances=logs), params.log_variances)
    assert_allclose(derivatives.gradient, expected, atol=1e-6)
    by_terms = compute_differences(
        lambda logs: compute_likelihood(term_variances=np.exp(logs)), np.log(params.term_variances)
    )
    by_noise = compute_differences(lambda log: compute_likelihood(log_noise=log), params.log_noise)
    by_amplitude = compute_differences(
        lambda log: compute_likelihood(log_amplitude=log), params.log_amplitude
    )
    trace_terms, data_fit_terms = np.column_stack([derivatives.explicit_terms, *derivatives.scale_terms])
    assert_allclose((data_fit_terms - trace_terms) / 2, [*by_terms, by_noise, by_amplitude], atol=1e-6)


def test_warped_ard_gradient_matches_differences():
    x = np.random.default_rng(5).uniform(-1.7, 1.7, (40, 3))
    y = np.exp(x @ [0.5, 0.3, -0.2]) + np.sin(2 * x[:, 0] * x[:, 1]) / 4
    y, marginals = (y - y.min()) / np.ptp(y), [Marginal.from_values(column) for column in x.T]
    gp = WarpedArdGP(
        WarpedBasis.from_basis(Basis.from_marginals(marginals, x), marginals), x, y, np.empty(0, int)
    )
    gradient, basis, deviations = gp._compute_gradient(), gp._basis, gp._deviations

    def compute_likelihood(deviations=deviations, warps=basis.warps):
        gp._deviations, gp._basis = deviations, basis.replace_warps(warps)
        return gp._build_posterior(gp.build_params()).log_marginal_likelihood

    by_deviations = compute_differences(compute_likelihood, deviations, 1e-3)
    assert_allclose(gradient.component_gradient, by_deviations, atol=2e-3)
    by_warps = compute_differences(lambda warps: compute_likelihood(warps=warps), basis.warps, 1e-3)
    assert_allclose(gradient.warp_gradient, by_warps, atol=0.1)


def test_mean_gradient_moments_match_differences():
    rng = np.random.default_rng(6)
    features, variances, step = rng.normal(size=(2, 9)), np.array([0.8, 0.3]), 1e-4
    kernel = MaternKernel(features, np.arange(2), variances, 1.7)
    covariances, gradient_variances = kernel.compute_mean_gradient_moments(9)
    weights = np.r_[np.zeros(9), np.ones(9), -np.ones(9)] / (9 * 2 * step)
    for i, offset in enumerate(step * np.eye(2)[..., None]):
        shifted = np.hstack([features, features + offset, features - offset])
        gram = MaternKernel(shifted, np.arange(2), variances, 1.7).compute_gram()
        assert_allclose(covariances[i], (gram @ weights)[:9], atol=1e-5)
        assert gradient_variances[i] == pytest.approx(weights @ gram @ weights, rel=2e-3)


def test_likelihood_curve_is_exact_for_one_feature():
    feature, y = np.random.default_rng(7).normal(size=(2, 12))

    def build_covariance(log_relevance):
        return np.eye(12) + np.exp(log_relevance) * np.outer(feature, feature)

    solved = np.linalg.solve(build_covariance(-2), feature)
    dof, data_fit = np.exp(-2) * np.array([solved @ feature, (solved @ y) ** 2]).reshape(2, 1, 1)
    exact = np.array(
        [multivariate_normal(cov=build_covariance(s)).logpdf(y) for s in (*LOG_RELEVANCE_GRID, -2)]
    )
    curves = compute_likelihood_curves(np.array([-2.0]), dof, data_fit, np.ones((1, 1)))
    assert_allclose(curves[0, 0], exact[:-1] - exact[-1], atol=1e-8)


@pytest.mark.parametrize("warp", [-4.0, 0.0, 2.5])
def test_log_transform_jacobian_matches_differences(warp):
    y = np.random.default_rng(2).random(15)
    transform = LogTransform.from_outputs(y, warp)
    expected = np.linalg.slogdet(compute_differences(transform.transform, y)).logabsdet
    assert transform.compute_log_jacobian(y) == pytest.approx(expected, abs=1e-5)
    assert_allclose(transform.inverse_transform(transform.transform(y)), y)


@pytest.fixture
def local_fit():
    """A local GP whose hyperparameters have left their initial values, its posterior, and its rows."""
    x = np.random.default_rng(3).normal(0, 0.3, (25, 3))
    y, gp = np.exp(np.sin(3 * x).sum(axis=1) + x.prod(axis=1)), LocalGP(3)
    return gp, gp.fit(x, y, len(y)), x, y


def test_local_mean_and_std_gradients_match_differences(local_fit):
    _, posterior, x, y = local_fit
    means, step = PosteriorMeans([posterior]), np.array([0.2, -0.1, 0.3])
    assert_allclose(means(step)[1][0], compute_differences(lambda point: means(point)[0][0], step), rtol=1e-5)
    nearest = abs(x).sum(axis=1).argmin()
    assert means(x[nearest])[0][0] == pytest.approx(y[nearest], rel=1e-3)
    for model in (posterior, posterior.condition_on_pending(step[None] + 0.05)):
        expected = compute_differences(lambda point, model=model: model.predict_std(point)[0], step, 1e-4)
        assert_allclose(model.predict_std(step)[1], expected, rtol=1e-3)
    assert (
        posterior.condition_on_pending(step[None]).predict_std(step)[0]
        < 0.05 * posterior.predict_std(step)[0]
    )


def test_local_relevance_gradient_matches_scipy_log_density(local_fit, monkeypatch):
    gp, _, x, y = local_fit
    candidates, gradient_terms = BoxCoxCandidates(y, is_linear=True), []
    monkeypatch.setattr(gp, "_update_relevances", lambda *terms: gradient_terms.extend(terms))
    posterior = gp._run_iteration(x, candidates, 0.0)
    kernel = posterior.kernel
    errors = np.linalg.inv(posterior.precision) - kernel.compute_covariance(x, x)

    def compute_log_density(log_factors):
        p, q = np.exp(log_factors)
        scaled = replace(
            kernel,
            linear_variances=kernel.linear_variances * p,
            quadratic_variances=kernel.quadratic_variances * q,
            metric=kernel.metric * q,
        )
        covariance = posterior.signal_variance * (
            scaled.compute_covariance(x, x) + np.diag(errors.diagonal())
        )
        return multivariate_normal(cov=covariance).logpdf(candidates.targets[0])

    gradients = [(data_fit_term - trace_term) / 2 for trace_term, data_fit_term in gradient_terms]
    assert_allclose(gradients, compute_differences(compute_log_density, np.zeros((2, 3)), 1e-3), atol=2e-3)


@pytest.mark.parametrize("fixed_count", [0, 7])
def test_discrepancy_gradient_matches_differences(fixed_count):
    rng = np.random.default_rng(4)
    block, fixed = rng.random((6, 3)), compute_legendre_features(rng.random((fixed_count, 3)))[0]

    def compute_discrepancy(centered):
        features = np.vstack([compute_legendre_features((centered + 1) / 2)[0], fixed])
        products = features @ features.T
        return np.triu(np.exp(products) - products, 1).sum()

    expected = compute_differences(compute_discrepancy, 2 * block - 1)
    assert_allclose(compute_discrepancy_gradient(block, fixed), expected, atol=1e-7)


def test_shared_kernel_jacobian_matches_differences():
    rng = np.random.default_rng(8)
    x = np.vstack([np.zeros(3), rng.normal(0, 0.2, (29, 3))])
    gp = SharedKernelGP(x, np.c_[np.exp(x @ [1, 0.5, 0.1]), x[:, 0] * x[:, 1] + x[:, 2] ** 2], 1e-3)
    step = np.array([0.1, -0.05, 0.2])
    assert_allclose(gp.predict_jacobian(step), compute_differences(gp, step, 1e-3).T, atol=1e-6)
    assert_allclose(gp(step), [np.exp(0.095), 0.035], atol=5e-3)
