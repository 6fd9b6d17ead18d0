"""The kernels of the optimizer's GPs, on steps x from a center.

With the metric ⟨x, x'⟩ = Σ qᵢ xᵢ x'ᵢ, `QuadraticKernel` is the prior of a second-order Taylor series,

    k(x, x') = 1 + Σ aᵢ xᵢ x'ᵢ + Σ bᵢ xᵢ² x'ᵢ² + c ⟨x, x'⟩²,

and `QuadraticMaternKernel` adds d · Matérn₅⸝₂(‖x - x'‖ / length scale) in the same metric.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vitalfew.surrogates.gp.posterior import dot_columns
from vitalfew.utils.arrays import Matrix, Vector


def compute_matern52(squared_distances: Any, roughness: Any) -> tuple[Any, Any]:
    """Return the Matérn 5/2 correlation, and -2 times its derivative by the squared distance.

    `roughness` is 5 / length scale².
    """
    r = np.sqrt(np.maximum(squared_distances, 0) * roughness)
    decay = np.exp(-r)
    first_order = (1 + r) * decay
    return first_order + r * r / 3 * decay, first_order * (roughness / 3)


@dataclass(frozen=True, eq=False)
class QuadraticKernel:
    # a, b and q, each of shape (inputs,).
    linear_variances: Vector
    quadratic_variances: Vector
    metric: Vector
    # c.
    product_variance: float

    def compute_covariance(self, first: Matrix, second: Matrix) -> Matrix:
        """Return k between the rows of `first` and the rows of `second`."""
        inner = (first * self.metric) @ second.T
        linear = (first * self.linear_variances) @ second.T
        quadratic = (first**2 * self.quadratic_variances) @ (second**2).T
        return 1 + (linear + quadratic) + self.product_variance * inner**2

    def compute_covariance_vector(self, x: Matrix, step: Vector) -> Vector:
        """Return the polynomial part of k between each row of `x` and `step`."""
        additive = x @ (self.linear_variances * step) + x**2 @ (self.quadratic_variances * step**2)
        return 1 + additive + self.product_variance * (x @ (self.metric * step)) ** 2

    def compute_covariance_jacobian(self, x: Matrix, step: Vector) -> Matrix:
        """Return the Jacobian of `compute_covariance_vector` by `step`, of shape (rows, inputs)."""
        products = (x @ (self.metric * step))[:, None] * (2 * self.product_variance * self.metric)
        return x * (self.linear_variances + x * (2 * self.quadratic_variances * step) + products)


@dataclass(frozen=True, eq=False)
class QuadraticMaternKernel(QuadraticKernel):
    # d.
    matern_variance: float
    # 5 / length scale².
    roughness: float

    def compute_covariance(self, first: Matrix, second: Matrix) -> Matrix:
        inner = (first * self.metric) @ second.T
        squared_distances = (first**2 @ self.metric)[:, None] + second**2 @ self.metric - 2 * inner
        correlations = compute_matern52(squared_distances, self.roughness)[0]
        return super().compute_covariance(first, second) + self.matern_variance * correlations

    def compute_conditional_variance(
        self, x: Matrix, precision: Matrix, step: Vector
    ) -> tuple[float, Vector]:
        """Return k(step, step) - kᵀK⁻¹k for the rows `x` with K⁻¹ = `precision`, and half its gradient."""
        scaled = step * self.metric
        inner, squared_norm, squares = x @ scaled, step @ scaled, x * x
        squared_distances = squares @ self.metric + squared_norm - 2 * inner
        correlations, derivatives = compute_matern52(squared_distances, self.roughness)
        linear, quadratic = self.linear_variances * step, self.quadratic_variances * step**2
        c, d = self.product_variance, self.matern_variance
        covariances = 1 + x @ linear + squares @ quadratic + c * inner**2 + d * correlations
        prior_variance = 1 + linear @ step + quadratic @ step**2 + c * squared_norm**2 + d

        weights = precision @ covariances
        derivatives = d * derivatives * weights
        reduction = self.linear_variances * (weights @ x)
        reduction += 2 * self.quadratic_variances * step * (weights @ squares)
        reduction += self.metric * ((2 * c * inner * weights + derivatives) @ x) - scaled * derivatives.sum()
        prior_gradient = linear + 2 * quadratic * step + 2 * c * squared_norm * scaled
        return prior_variance - covariances @ weights, prior_gradient - reduction


class LocalGradientTerms(NamedTuple):
    """The gradient terms of a `QuadraticMaternKernel`'s log parameters. See `likelihood`."""

    # Of each aᵢ, bᵢ and qᵢ, with the shape (2, inputs).
    linear: Matrix
    quadratic: Matrix
    metric: Matrix
    # Of c and of d, with the shape (2,).
    product: Vector
    matern: Vector


class LocalGram:
    """The covariance `matrix` of the rows `x` under `kernel`, with the components that its gradient needs."""

    def __init__(self, kernel: QuadraticMaternKernel, x: Matrix) -> None:
        self._kernel, self._scaled = kernel, x * np.sqrt(kernel.metric)
        self._inner = inner = self._scaled @ self._scaled.T
        self.squared_norms = norms = inner.diagonal()
        self._correlations, self._derivatives = compute_matern52(
            norms[:, None] + norms - 2 * inner, kernel.roughness
        )
        self._features = features = np.hstack(
            [x * np.sqrt(kernel.linear_variances), x * x * np.sqrt(kernel.quadratic_variances)]
        )
        self._products = kernel.product_variance * inner * inner
        self.matrix = features @ features.T + self._products + kernel.matern_variance * self._correlations + 1

    def compute_gradient_terms(self, precision: Matrix, alpha: Vector) -> LocalGradientTerms:
        features, scaled, d = self._features, self._scaled, self._kernel.matern_variance
        by_feature = np.array([dot_columns(features, precision @ features), (alpha @ features) ** 2])
        # With G the Matérn term's `derivatives` and H = 2c ⟨x, x'⟩ + G,
        # ∂K/∂log qᵢ = qᵢ (H ∘ xᵢxᵢᵀ - G ∘ (xᵢ² + xᵢ'²) / 2).
        derivatives = self._derivatives * d
        combined = 2 * self._kernel.product_variance * self._inner + derivatives
        weighted, squares = alpha[:, None] * scaled, scaled**2
        metric_trace = dot_columns(scaled, (precision * combined) @ scaled)
        metric_trace -= dot_columns(precision, derivatives) @ squares
        metric_fit = dot_columns(weighted, combined @ weighted) - (alpha * (derivatives @ alpha)) @ squares
        input_count = scaled.shape[1]
        return LocalGradientTerms(
            linear=by_feature[:, :input_count],
            quadratic=by_feature[:, input_count:],
            metric=np.array([metric_trace, metric_fit]),
            product=np.array([np.vdot(precision, self._products), alpha @ self._products @ alpha]),
            matern=np.array(
                [d * np.vdot(precision, self._correlations), d * alpha @ self._correlations @ alpha]
            ),
        )
