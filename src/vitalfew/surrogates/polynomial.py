"""Linear and quadratic models, by ridge regression."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.ridge import RidgeFit, build_linear_terms
from vitalfew.utils.arrays import Matrix, Vector

MAX_CHUNK_CELLS = 2**22


class PolynomialRegression(Surrogate):
    """A polynomial of `degree` 1 or 2.

    `pairs`, of shape (2, products), limits the second degree to the products of those pairs of linear terms.
    """

    def __init__(
        self,
        x: Matrix,
        y: Vector,
        marginals: Sequence[Marginal],
        seed: int,
        *,
        degree: int,
        pairs: Matrix | None = None,
    ) -> None:
        self._x, self._y, self._marginals, self._seed, self._degree = x, y, marginals, seed, degree
        input_indices = build_linear_terms(x[:1], marginals)[1]
        if pairs is None:
            pairs = np.array(np.triu_indices(len(input_indices))) if degree == 2 else np.empty((2, 0), int)
        self._pairs = pairs
        # Of shape (2, terms): the inputs of each term's two factors. A linear term repeats its input.
        self._term_inputs = np.hstack([[input_indices, input_indices], input_indices[pairs]])
        self._fit = RidgeFit.from_terms(self._build_terms(x), y)
        self.held_out_rows = np.arange(len(y))

    def _build_terms(self, x: Matrix) -> Matrix:
        linear = build_linear_terms(x, self._marginals)[0]
        first, second = self._pairs
        return np.hstack([linear, linear[:, first] * linear[:, second]]) if len(first) else linear

    @cached_property
    def held_out_predictions(self) -> Vector:
        return self._y - self._fit.compute_leave_one_out(self._build_terms(self._x), self._y)[0]

    def predict_held_out_without(self, columns: Sequence[int]) -> Vector:
        terms = self._build_terms(self._x)[:, ~np.isin(self._term_inputs, columns).any(axis=0)]
        return self._y - RidgeFit.from_terms(terms, self._y).compute_leave_one_out(terms, self._y)[0]

    def predict(self, x: Matrix) -> Vector:
        return np.concatenate([self._fit.predict(self._build_terms(chunk)) for chunk in self._split_rows(x)])

    def sample_posterior(self, x: Matrix, count: int) -> Matrix:
        fit = self._fit
        noise_std = np.sqrt(np.mean((self._y - self.held_out_predictions) ** 2))
        variates = np.random.default_rng(self._seed).normal(size=(count, len(fit.inverse_root)))
        coefficient_errors = noise_std * variates @ fit.inverse_root.T
        deviations = [
            coefficient_errors @ (self._build_terms(chunk) - fit.term_means).T
            for chunk in self._split_rows(x)
        ]
        return self.predict(x) + np.hstack(deviations)

    def _split_rows(self, x: Matrix) -> list[Matrix]:
        return np.array_split(x, len(x) * self._term_inputs.shape[1] // MAX_CHUNK_CELLS + 1)

    def get_state(self) -> dict[str, Any]:
        return {"kind": "linear" if self._degree == 1 else "quadratic"}
