"""The posterior means of several local GPs and their gradients, evaluated together."""

from collections.abc import Sequence

import numpy as np

from vitalfew.optimize.models.local_gp import LocalPosterior
from vitalfew.surrogates.gp.local_kernels import compute_matern52
from vitalfew.surrogates.gp.transforms import BoxCoxTransform
from vitalfew.utils.arrays import Matrix, Vector


class PosteriorMeans:
    """The means of `posteriors`, which must have the same rows. Arrays have one row per output."""

    def __init__(self, posteriors: Sequence[LocalPosterior]) -> None:
        kernels, x = [posterior.kernel for posterior in posteriors], posteriors[0].x
        alphas = np.array([posterior.alpha for posterior in posteriors])
        # The additive terms of the kernel reduce to a polynomial with these coefficients.
        self._constants = alphas.sum(axis=1)
        self._linear = np.array([kernel.linear_variances for kernel in kernels]) * (alphas @ x)
        self._quadratic = np.array([kernel.quadratic_variances for kernel in kernels]) * (alphas @ x**2)
        self._x, self._metrics = x, np.array([kernel.metric for kernel in kernels])
        self._squared_norms = self._metrics @ (x**2).T
        product_variances, matern_variances, self._roughness = np.array(
            [[kernel.product_variance, kernel.matern_variance, kernel.roughness] for kernel in kernels]
        ).T[..., None]
        self._product_weights, self._matern_weights = product_variances * alphas, matern_variances * alphas
        transforms = [posterior.transform for posterior in posteriors]
        self._transform = BoxCoxTransform(
            *np.array([[transform.origin, transform.rate, transform.power] for transform in transforms]).T
        )

    def __call__(self, step: Vector) -> tuple[Vector, Matrix]:
        """Return the means at `step`, of shape (outputs,), and their Jacobian, of shape (outputs, inputs)."""
        scaled = self._metrics * step
        inner = scaled @ self._x.T
        squared_distances = self._squared_norms + (scaled @ step)[:, None] - 2 * inner
        correlations, derivatives = compute_matern52(squared_distances, self._roughness)
        products, derivatives = self._product_weights * inner, self._matern_weights * derivatives
        latent = self._constants + self._linear @ step + self._quadratic @ step**2
        latent += (products * inner + self._matern_weights * correlations).sum(axis=1)
        jacobian = self._linear + 2 * self._quadratic * step
        jacobian += self._metrics * ((2 * products + derivatives) @ self._x)
        jacobian -= scaled * derivatives.sum(axis=1)[:, None]
        values, output_derivatives = self._transform.inverse_transform(latent)
        return values, jacobian * output_derivatives[:, None]
