"""Fitting and restoring surrogates, and factorizing a nearly singular covariance."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from vitalfew.surrogates.fit import fit_surrogate
from vitalfew.surrogates.gp.posterior import Posterior
from vitalfew.surrogates.marginal import Marginal
from vitalfew.utils.errors import RunError


@pytest.mark.parametrize("kind", ["linear", "quadratic", "trees"])
def test_state_restores_requested_kind(kind):
    x = np.random.default_rng(0).normal(size=(60, 2))
    y, marginals = x[:, 0] + x.prod(axis=1), [Marginal.from_values(column) for column in x.T]
    fitted = fit_surrogate(x, y, marginals, 0, kind=kind)
    restored = fit_surrogate(x, y, marginals, 0, json.loads(json.dumps(fitted.get_state())))
    assert_allclose(restored.predict(x), fitted.predict(x))
    assert (np.std(y - fitted.predict(x)) > 0.5) == (kind == "linear")


def test_jitter_increases_until_covariance_is_positive_definite():
    covariance = np.ones((4, 4)) - 3e-7 * np.eye(4)
    posterior = Posterior(covariance, 1e-8)
    assert posterior.noise_variance == pytest.approx(1e-6)
    jittered = covariance + posterior.noise_variance * np.eye(4)
    assert_allclose(posterior.precision @ jittered, np.eye(4), atol=1e-7)
    assert posterior.log_determinant == pytest.approx(np.linalg.slogdet(jittered).logabsdet)


def test_indefinite_covariance_raises_run_error():
    with pytest.raises(RunError, match="not positive definite"):
        Posterior(np.array([[1, 1e9], [1e9, 1]]), 1e-8)
