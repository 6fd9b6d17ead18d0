"""The surrogate of a planned experiment: its most probable model, and the alternatives that its rows allow.

A factorial, a response-surface design or an orthogonal array confounds terms by construction. A GP would
select one of the aliases and report no uncertainty about it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vitalfew.data.scaling import standardize_column
from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.basis import Basis
from vitalfew.surrogates.factorial.contrasts import OrthonormalBasis
from vitalfew.surrogates.factorial.model_search import ModelSearch, SubsetFit, fit_subset
from vitalfew.surrogates.levels import MAX_LEVELS, count_levels
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.sobol import IndexPosterior
from vitalfew.utils.arrays import Groups, Matrix, Vector
from vitalfew.utils.parallel import limit_blas_threads


@dataclass(frozen=True)
class FactorialSettings:
    # The log posterior odds against pure noise at which a signal is detected.
    min_log_odds: float = 3.0
    # The coefficient samples from each candidate model.
    samples_per_model: int = 40


SETTINGS = FactorialSettings()


class FactorialRegression(Surrogate):
    """Runs a `ModelSearch`, unless `state` holds its result."""

    def __init__(
        self, x: Matrix, y: Vector, marginals: Sequence[Marginal], seed: int, state: dict[str, Any] | None
    ) -> None:
        self._marginals, self._seed, self.held_out_rows = marginals, seed, np.arange(len(y))
        self._y, self._center, self._scale = standardize_column(y)
        if state:
            self._max_degrees = state["counts"]
        else:
            self._max_degrees = [min(count_levels(column), MAX_LEVELS) - 1 for column in x.T]
        self._basis = OrthonormalBasis.from_basis(Basis.from_marginals(marginals, x), self._max_degrees)
        self._models: list[list[int]]
        self._scores: list[float]
        terms, self._models, self._scores = (
            (state["terms"], state["explanations"], state["scores"]) if state else self._search_models(x)
        )
        self._terms = np.array(terms)
        values = self._basis.evaluate(x)[self._terms].prod(axis=1)
        self._means = values.mean(axis=1)
        self._values = values - self._means[:, None]
        self.is_signal_detected = bool(self._scores[0] > SETTINGS.min_log_odds)
        # An input with few levels has a mean for each, and any other a linear term.
        main_effect_dof = sum(degree if degree < MAX_LEVELS - 1 else 1 for degree in self._max_degrees)
        self.is_saturated = len(y) <= 1 + main_effect_dof

    def _search_models(self, x: Matrix) -> tuple[Matrix, list[list[int]], list[float]]:
        """Return the terms in use, each candidate model as indices into them, and the models' scores."""
        with limit_blas_threads():
            search = ModelSearch(self._basis, x, self._y)
            models = search.find_candidate_models(self._seed)
        # Every main effect is included, so that samples can give it an effect that noise may mask.
        used = sorted(set(range(len(self._basis.input_indices) - 1)).union(*models))
        indices = [np.searchsorted(used, sorted(model)).tolist() for model in models]
        return search.terms[used], indices, [search.scores[model] for model in models]

    def _fit_model(self, model: list[int]) -> SubsetFit:
        values = self._values[model]
        return fit_subset(values @ values.T, values @ self._y, len(self._y))

    @cached_property
    def _coefficients(self) -> Vector:
        """Those of the best model, in standard deviations of the output."""
        coefficients = np.zeros(len(self._terms))
        coefficients[self._models[0]] = self._fit_model(self._models[0]).mean
        return coefficients

    @cached_property
    def _coefficient_samples(self) -> Matrix:
        """Of shape (models, samples, terms)."""
        rng = np.random.default_rng(self._seed)
        return np.array([self._sample_coefficients(model, rng) for model in self._models])

    def _sample_coefficients(self, model: list[int], rng: np.random.Generator) -> Matrix:
        fit, row_count, count = self._fit_model(model), len(self._y), SETTINGS.samples_per_model
        noise_stds = np.sqrt(fit.residual_squares / rng.chisquare(row_count - 1, (count, 1)))
        samples = np.zeros((count, len(self._terms)))
        residuals = self._y - fit.mean @ self._values[model]
        # Other linear and quadratic effects, and the best model's terms, are fitted to the residuals.
        others = np.union1d(np.flatnonzero(self._basis.degrees[1:] <= 2), self._models[0]).astype(int)
        samples[:, others] = self._values[others] @ residuals / row_count
        samples[:, others] += noise_stds / np.sqrt(row_count) * rng.normal(size=(count, len(others)))
        samples[:, model] = fit.mean + noise_stds * rng.normal(size=(count, len(model))) @ fit.inverse_root.T
        return samples

    def compute_sobol_indices(
        self, marginals: Sequence[Marginal], groups: Groups, *, main: bool, seed: int
    ) -> IndexPosterior:
        """Return those of the best model, in closed form if `marginals` are the ones it was fitted with."""
        if any(fitted is not marginal for fitted, marginal in zip(self._marginals, marginals, strict=True)):
            return super().compute_sobol_indices(marginals, groups, main=main, seed=seed)
        indices = self._compute_indices(self._coefficients, groups, main=main)
        samples = self._compute_indices(self._coefficient_samples[0], groups, main=main)
        shares = self._coefficients**2 / (np.square(self._coefficients).sum() or 1)
        is_involved = np.array([self._basis.involves_inputs(self._terms, group) for group in groups])
        joint_shares = np.triu((is_involved * shares) @ is_involved.T, 1)
        interactions = {(i, j): float(joint_shares[i, j]) for i, j in np.argwhere(joint_shares).tolist()}
        return IndexPosterior(indices, samples, interactions)

    def compute_alternative_indices(self, groups: Groups, *, main: bool = False) -> Matrix:
        return self._compute_indices(self._coefficient_samples, groups, main=main)

    def _compute_indices(self, coefficients: Matrix, groups: Groups, *, main: bool) -> Matrix:
        """Return the Sobol' indices for independent inputs, with terms on the last axis of `coefficients`."""
        if main:
            complements = (np.setdiff1d(self._basis.input_indices[1:], group) for group in groups)
            is_counted = [~self._basis.involves_inputs(self._terms, complement) for complement in complements]
        else:
            is_counted = [self._basis.involves_inputs(self._terms, group) for group in groups]
        variances = coefficients**2
        return variances @ np.array(is_counted).T / (variances.sum(axis=-1, keepdims=True) + 1e-300)

    def _evaluate_polynomials(self, coefficients: Matrix, x: Matrix) -> Matrix:
        used = np.flatnonzero(np.atleast_2d(coefficients).any(axis=0))
        values = self._basis.evaluate(x)[self._terms[used]].prod(axis=1) - self._means[used, None]
        return self._center + self._scale * (coefficients[..., used] @ values)

    def predict(self, x: Matrix) -> Vector:
        return self._evaluate_polynomials(self._coefficients, x)

    def sample_posterior(self, x: Matrix, count: int) -> Matrix:
        """Sample the models by their posterior odds. A larger `count` extends a smaller one."""
        odds = np.exp(np.array(self._scores) - self._scores[0])
        model_indices = np.random.default_rng(self._seed).choice(len(odds), count, p=odds / odds.sum())
        sample_indices = np.arange(count) % SETTINGS.samples_per_model
        return self._evaluate_polynomials(self._coefficient_samples[model_indices, sample_indices], x)

    def predict_held_out_without(self, columns: Sequence[int]) -> Vector:
        is_removed = self._basis.involves_inputs(self._terms, columns)
        model = [term for term in self._models[0] if not is_removed[term]]
        fit, values = self._fit_model(model), self._values[model]
        leverages = 1 / len(self._y) + np.square(fit.inverse_root.T @ values).sum(axis=0)
        # A row that alone determines a term, such as a single center point, does not measure the fit's error.
        residuals = (self._y - fit.mean @ values) / np.maximum(1 - leverages, 1 / len(self._y))
        return self._center + self._scale * (self._y - residuals)

    def get_state(self) -> dict[str, Any]:
        return {
            "kind": "experiment",
            "counts": self._max_degrees,
            "terms": self._terms.tolist(),
            "explanations": self._models,
            "scores": [float(score) for score in self._scores],
        }
