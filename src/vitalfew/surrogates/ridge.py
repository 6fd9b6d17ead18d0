"""Ridge regression with a free intercept, at the penalty that generalized cross-validation prefers.

On n rows it minimizes (RSS / n) / (1 - tr H / n)², for H the hat matrix. Golub, Heath and Wahba, "Generalized
cross-validation as a method for choosing a good ridge parameter", Technometrics 21, 1979.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vitalfew.surrogates.marginal import Marginal
from vitalfew.utils.arrays import Matrix, Vector

# A grid, relative to the number of rows, which is a standardized term's sum of squares.
PENALTIES = np.logspace(-11, 3, 57)


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """Only the terms' Gram matrix is decomposed, so the rows are read once."""

    row_count: int
    term_means: Vector
    intercept: float
    coefficients: Vector
    # The covariance of the terms.
    covariance: Matrix
    # inverse_root @ inverse_root.T is the inverse of the penalized Gram matrix.
    inverse_root: Matrix
    # The number of linearly independent terms.
    rank: int
    # The share of the variance in the residuals of ordinary least squares.
    unpenalized_residual_share: float
    # The share of the variance that predictions of new rows would miss.
    unexplained_share: float

    @classmethod
    def from_terms(cls, terms: Matrix, y: Vector) -> RidgeFit:
        """Fit `y` to `terms`, which has the shape (rows, terms)."""
        row_count, centered = len(y), y - y.mean()
        means, cross_products = np.array([np.full(row_count, 1 / row_count), centered]) @ terms
        gram = terms.T @ terms - row_count * np.outer(means, means)
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        is_nonzero = eigenvalues > 1e-11 * max(eigenvalues.max(initial=0), 1)
        eigenvalues, projections = np.maximum(eigenvalues, 0), eigenvectors.T @ cross_products * is_nonzero
        total_squares = float(centered @ centered) or 1.0

        penalties = row_count * PENALTIES[:, None]
        penalized: Matrix = eigenvalues + penalties
        explained_squares = (projections**2 * (eigenvalues + 2 * penalties) / penalized**2).sum(axis=1)
        residual_dof = row_count - 1 - (is_nonzero * eigenvalues / penalized).sum(axis=1)
        residual_shares = np.maximum(1 - explained_squares / total_squares, 1e-15)
        gcv_scores = residual_shares * (row_count / np.maximum(residual_dof, 1e-12)) ** 2
        best = int(gcv_scores.argmin())
        coefficients = eigenvectors @ (projections / penalized[best])
        unpenalized_squares = float((projections[is_nonzero] ** 2 / eigenvalues[is_nonzero]).sum())
        return cls(
            row_count=row_count,
            term_means=means,
            intercept=float(y.mean() - means @ coefficients),
            coefficients=coefficients,
            covariance=gram / row_count,
            inverse_root=eigenvectors * is_nonzero / np.sqrt(penalized[best]),
            rank=int(is_nonzero.sum()),
            unpenalized_residual_share=max(1 - unpenalized_squares / total_squares, 1e-15),
            unexplained_share=float(gcv_scores[best] * (row_count - 1) / row_count),
        )

    def predict(self, terms: Matrix) -> Vector:
        return self.intercept + terms @ self.coefficients

    def compute_leave_one_out(self, terms: Matrix, y: Vector) -> tuple[Vector, Matrix]:
        """Return each training row's residual e / (1 - leverage), and its influence on the coefficients."""
        whitened = (terms - self.term_means) @ self.inverse_root
        leverages = 1 / self.row_count + np.einsum("ij,ij->i", whitened, whitened)
        residuals = (y - self.predict(terms)) / np.maximum(1 - leverages, 1e-9)
        return residuals, (whitened * residuals[:, None]) @ self.inverse_root.T


def build_linear_terms(x: Matrix, marginals: Sequence[Marginal]) -> tuple[Matrix, Vector]:
    """Return the terms of `x`, and each term's input. Every category gets a centered indicator column."""
    if all(marginal.is_ordered for marginal in marginals):
        return x, np.arange(len(marginals))
    blocks = [
        column[:, None] if marginal.is_ordered else (column[:, None] == marginal.levels) - marginal.weights
        for column, marginal in zip(x.T, marginals, strict=True)
    ]
    return np.hstack(blocks), np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
