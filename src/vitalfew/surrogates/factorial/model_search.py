"""Bayesian subset selection: the small sets of terms that fit a planned experiment about equally well.

With terms V, y = constant + Vᵀβ + noise, where β ~ N(0, σ²/ρ) and σ has Jeffreys' prior. On n rows the log
marginal likelihood is then

    -log det(I + VVᵀ/ρ) / 2 - (n - 1) log(yᵀy - yᵀVᵀ(VVᵀ + ρI)⁻¹Vy) / 2,

which is averaged over the ridge parameter ρ. A model's prior penalty grows with each input and contrast that
it uses and with each term's order. So of two aliased terms the simpler is preferred, and then the one whose
inputs are already active: the principles of effect sparsity, hierarchy and heredity. Chipman, "Bayesian
variable selection with related predictors", Canadian Journal of Statistics 24, 1996.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from vitalfew.surrogates.factorial.contrasts import TERM_WIDTH, OrthonormalBasis
from vitalfew.utils.arrays import Matrix, Vector

# A model: the indices of its terms.
TermSet = frozenset[int]

# The values of ρ, which are equally probable.
RIDGE_GRID = np.exp(np.arange(-15.0, 4))


@dataclass(frozen=True)
class ModelSearchSettings:
    # No fit counts as better than one that leaves this share of the variance.
    min_residual_share: float = 1e-6
    # The log prior odds against a term, by its number of factors.
    order_penalties: tuple[float, ...] = (0, -0.5, 1.3, 1.5)
    # The log prior odds against each degree above the first in a product's factor.
    nonlinear_product_penalty: float = 1.0
    # The log prior odds against using a contrast, by its degree.
    degree_penalties: tuple[float, ...] = (0, 0, 1.0, 1.3, 1.6)
    # The log prior odds against a pair such as A²·D without its parent A².
    pair_heredity_penalty: float = 5.0
    # The log prior odds against a triple A·B·C for each missing parent such as A·B.
    triple_heredity_penalty: float = 1.5
    # Models within these log odds of the best are candidates. Madigan and Raftery, "Model selection and
    # accounting for model uncertainty in graphical models using Occam's window", JASA 89, 1994.
    occam_window: float = 6.0
    # The most terms in a model.
    max_terms: int = 64
    # The most restarts of the search, and the most local optima whose neighbors are listed.
    max_restarts: int = 48
    # The most candidate models.
    max_candidates: int = 400
    # Forward selection continues this many steps past its last gain, to find terms that only help together.
    lookahead: int = 4
    # A term that may have this share of the variance makes a distinct candidate.
    min_term_share: float = 1e-3
    # The pairs of inputs from whose full models the search also starts.
    start_pair_count: int = 3
    # A model fits as closely as the best if its residual variance is at most this many times larger.
    max_residual_ratio: float = 1.5
    # Such a model needs these residual degrees of freedom.
    min_residual_dof: int = 3
    # Each of its coefficients needs this many standard errors.
    min_t_statistic: float = 3.0


SETTINGS = ModelSearchSettings()


class SubsetFit(NamedTuple):
    """The posterior of one model's coefficients, at its most probable ridge parameter."""

    log_marginal_likelihood: float
    ridge: float
    mean: Vector
    # inverse_root @ inverse_root.T is the inverse of VVᵀ + ρI.
    inverse_root: Matrix
    # yᵀy - yᵀVᵀ(VVᵀ + ρI)⁻¹Vy.
    residual_squares: float


def fit_subset(gram: Matrix, cross_products: Vector, row_count: int) -> SubsetFit:
    """Fit a standardized output to centered terms. `gram` is VVᵀ, and `cross_products` is Vy."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    projections, penalized = cross_products @ eigenvectors, np.maximum(eigenvalues, 0) + RIDGE_GRID[:, None]
    squares = np.maximum(row_count - (projections**2 / penalized).sum(axis=1), 0)
    squares += SETTINGS.min_residual_share * row_count
    log_determinants = np.log(penalized / RIDGE_GRID[:, None]).sum(axis=1)
    log_likelihoods = -log_determinants / 2 - (row_count - 1) / 2 * np.log(squares / row_count)
    best = int(log_likelihoods.argmax())
    log_mean = log_likelihoods[best] + np.log(np.exp(log_likelihoods - log_likelihoods[best]).mean())
    return SubsetFit(
        log_marginal_likelihood=float(log_mean),
        ridge=float(RIDGE_GRID[best]),
        mean=eigenvectors @ (projections / penalized[best]),
        inverse_root=eigenvectors / np.sqrt(penalized[best]),
        residual_squares=float(squares[best]),
    )


class ModelSearch:
    """A stepwise search with restarts, for a standardized `y`.

    `terms` holds all candidate terms, and `scores` the log posterior odds against pure noise of every model
    that has been visited.
    """

    def __init__(self, basis: OrthonormalBasis, x: Matrix, y: Vector) -> None:
        contrasts = basis.evaluate(x)
        strengths = np.bincount(basis.input_indices[1:], (contrasts[1:] @ y) ** 2)
        self._basis, self._y, self._row_count = basis, y, len(y)
        self._levels = np.column_stack([np.unique(column, return_inverse=True)[1] for column in x.T])
        self.terms = basis.list_terms(np.argsort(-strengths.round(6), kind="stable"))
        values = contrasts[self.terms].prod(axis=1)
        self._values = values - values.mean(axis=1, keepdims=True)
        self._cross_products, self._squared_norms = self._values @ y, np.square(self._values).sum(axis=1)

        orders, degrees = (self.terms > 0).sum(axis=1), basis.degrees[self.terms].sum(axis=1)
        self._term_penalties = np.array(SETTINGS.order_penalties)[orders]
        self._term_penalties += np.where(
            orders > 1, SETTINGS.nonlinear_product_penalty * (degrees - orders), 0
        )
        self._contrast_penalties = np.array(SETTINGS.degree_penalties)[basis.degrees]
        self._parents, self._heredity_penalties = _find_parents(self.terms, basis.degrees)
        # The more inputs are screened, the smaller the active fraction.
        self._input_penalty = np.log(1 + x.shape[1] / 2)

        self._gram_rows: dict[int, Vector] = {}
        self._fits: dict[TermSet, SubsetFit] = {}
        self.scores: dict[TermSet, float] = {}
        # Where stepwise selection has ended: with every term available, and with some excluded.
        self._local_optima: set[TermSet] = set()
        self._restricted_optima: set[TermSet] = set()
        self._no_exclusions = np.zeros(len(self.terms), bool)
        self._run_stepwise(frozenset(), self._no_exclusions)
        linear_terms = frozenset(np.flatnonzero(degrees == 1).tolist())
        if len(linear_terms) <= SETTINGS.max_terms:
            self._run_stepwise(linear_terms, self._no_exclusions)

    def find_candidate_models(self, seed: int) -> list[TermSet]:
        """Return the best model, and then those in Occam's window that may give other indices."""
        self._restart_from_pairs()
        self._restart_with_exclusions(np.random.default_rng(seed))
        best = self._get_best_model()
        min_score = self.scores[best] - SETTINGS.occam_window
        optima = [
            model
            for model in self._local_optima | self._restricted_optima
            if self.scores[model] > min_score or self._fits_as_closely(model, best)
        ]
        optima.sort(key=lambda model: (-round(self.scores[model], 6), sorted(model)))
        # Dictionaries serve as ordered sets.
        neighbors = dict.fromkeys([best, *optima])
        for optimum in list(neighbors)[: SETTINGS.max_restarts]:
            for base in [optimum, *(optimum - {term} for term in sorted(optimum))]:
                scores, shares = self._score_additions(base)
                additions = np.flatnonzero((scores > min_score - 1) & (shares > SETTINGS.min_term_share))
                extended = (base | {term} for term in self._select_best_per_input(additions, scores))
                neighbors |= dict.fromkeys([base, *extended])
            if len(neighbors) > 2 * SETTINGS.max_candidates:
                break
        candidates = [best, *optima, *(model for model in neighbors if self._score_model(model) > min_score)]
        # The empty model is no alternative: where pure noise cannot be excluded, no scores are reported.
        return [model for model in dict.fromkeys(candidates) if model or model == best][
            : SETTINGS.max_candidates
        ]

    def _get_best_model(self) -> TermSet:
        # Rounded, so that ties between exact aliases are broken by order and not by rounding error.
        return max(self.scores, key=lambda model: round(self.scores[model], 6))

    def _score_model(self, model: TermSet) -> float:
        if model not in self.scores:
            members = sorted(model)
            gram = self._get_gram_rows(members)[:, members]
            fit = self._fits[model] = fit_subset(gram, self._cross_products[members], self._row_count)
            uses_contrast, uses_input = self._find_usage(members)
            penalty = self._term_penalties[members].sum() + self._contrast_penalties[uses_contrast].sum()
            penalty += self._compute_heredity_penalties(members)[members].sum()
            self.scores[model] = (
                fit.log_marginal_likelihood - penalty - self._input_penalty * uses_input[:-1].sum()
            )
        return self.scores[model]

    def _fits_as_closely(self, model: TermSet, best: TermSet) -> bool:
        """Return whether `model` needs all its terms, has residuals as small as `best`, and a similar prior.

        The marginal likelihood assumes independent coefficients, and so overrates an exact fit by fewer
        terms. The coefficients of a jump or a product are dependent, and can produce an alias by chance.
        """
        fit, best_fit = self._fits[model], self._fits[best]
        dof = self._row_count - 1 - len(model)
        noise_variance = best_fit.residual_squares / max(self._row_count - 1 - len(best), 1)
        if dof < SETTINGS.min_residual_dof:
            return False
        if fit.residual_squares > SETTINGS.max_residual_ratio * noise_variance * dof:
            return False
        min_squares = SETTINGS.min_t_statistic**2 * noise_variance * np.square(fit.inverse_root).sum(axis=1)
        log_prior = self.scores[model] - fit.log_marginal_likelihood
        best_log_prior = self.scores[best] - best_fit.log_marginal_likelihood
        return bool((fit.mean**2 > min_squares).all() and log_prior > best_log_prior - SETTINGS.occam_window)

    def _select_best_per_input(self, terms: Vector, scores: Vector) -> list[int]:
        """Return, among the indices `terms`, the one with the highest score that involves each input."""
        terms = terms[np.argsort(-scores[terms].round(6), kind="stable")]
        first_occurrences = np.unique(self._basis.input_indices[self.terms[terms]], return_index=True)[1]
        return np.unique(terms[first_occurrences // TERM_WIDTH]).tolist()

    def _restart_from_pairs(self) -> None:
        """Start from the full model of each pair of inputs whose cell means leave the smallest residuals."""

        def compute_residual_variance(pair: tuple[int, int]) -> float:
            cells = np.unique(self._levels[:, pair] @ [self._row_count, 1], return_inverse=True)[1]
            means = np.bincount(cells, self._y) / np.bincount(cells)
            return round(np.square(self._y - means[cells]).sum() / max(self._row_count - len(means), 1), 9)

        inputs = range(self._levels.shape[1])
        for pair in sorted(combinations(inputs, 2), key=compute_residual_variance)[
            : SETTINGS.start_pair_count
        ]:
            is_within = ~self._basis.involves_inputs(self.terms, np.setdiff1d(inputs, pair))
            self._run_stepwise(_build_model(is_within), self._no_exclusions)

    def _restart_with_exclusions(self, rng: np.random.Generator) -> None:
        """Restart without one input, or without some terms, since aliases differ in several terms at once."""
        tried_masks: set[bytes] = set()
        for _ in range(SETTINGS.max_restarts):
            best = self._get_best_model()
            inputs = np.flatnonzero(self._find_usage(sorted(best))[1][:-1])
            masks = [self._basis.involves_inputs(self.terms, [i]) for i in inputs]
            if untried_masks := [mask for mask in masks if mask.tobytes() not in tried_masks]:
                is_excluded = untried_masks[0]
            elif rng.random() < 0.5:
                is_excluded = self._basis.involves_inputs(self.terms, inputs[rng.random(len(inputs)) < 0.4])
            else:
                is_in_best = np.isin(np.arange(len(self.terms)), sorted(best))
                is_excluded = is_in_best & (rng.random(len(self.terms)) < 0.5)
            if is_excluded.tobytes() in tried_masks:
                continue
            tried_masks.add(is_excluded.tobytes())
            restricted = self._run_stepwise(
                frozenset(term for term in best if not is_excluded[term]), is_excluded
            )
            self._run_stepwise(restricted, self._no_exclusions)
            # Products that only help together are reached by starting from all of them.
            start = self._build_bilinear_model(rng.permutation(inputs)[: rng.integers(3, 5)])
            self._run_stepwise(start, self._no_exclusions)

    def _build_bilinear_model(self, inputs: Vector) -> TermSet:
        """Return the linear terms of `inputs`, and their pairwise products."""
        other_inputs = np.setdiff1d(np.arange(len(self._basis.tables)), inputs)
        is_bilinear = (self._basis.degrees[self.terms].max(axis=1) == 1) & (self.terms[:, 2] == 0)
        return _build_model(is_bilinear & ~self._basis.involves_inputs(self.terms, other_inputs))

    def _run_stepwise(self, model: TermSet, is_excluded: Vector) -> TermSet:
        """Alternate forward selection and backward elimination until the score stops increasing."""
        while model not in self._local_optima:
            candidate = self._eliminate_backward(self._select_forward(model, is_excluded))
            if self._score_model(candidate) <= self._score_model(model) + 1e-6:
                break
            model = candidate
        optima = self._restricted_optima if is_excluded.any() else self._local_optima
        optima.add(model)
        return model

    def _select_forward(self, model: TermSet, is_excluded: Vector) -> TermSet:
        """Return the last model, which has up to `lookahead` more terms than the best one."""
        best, lookahead = model, SETTINGS.lookahead
        while len(model) < min(len(best) + lookahead, SETTINGS.max_terms, self._row_count + lookahead):
            scores = np.where(is_excluded, -np.inf, self._score_additions(model)[0])
            if scores.max() == -np.inf:
                break
            model = model | {int(scores.round(6).argmax())}
            best = max(best, model, key=self._score_model)
        return model

    def _eliminate_backward(self, model: TermSet) -> TermSet:
        best = model
        while model and len(model) > len(best) - 2 * SETTINGS.lookahead:
            model = model - {sorted(model)[int(self._score_removals(model).round(6).argmax())]}
            best = max(best, model, key=self._score_model)
        return best

    def _score_additions(self, model: TermSet) -> tuple[Vector, Vector]:
        """Return the approximate score with each term added, and that term's largest plausible share."""
        score, members, row_count = self._score_model(model), sorted(model), self._row_count
        fit, gram_rows = self._fits[model], self._get_gram_rows(members)
        explained_norms = np.square(fit.inverse_root.T @ gram_rows).sum(axis=0)
        information = np.maximum(self._squared_norms - explained_norms, 0) + fit.ridge
        projections = self._cross_products - fit.mean @ gram_rows
        squares = fit.residual_squares - projections**2 / information
        squares = np.maximum(squares, SETTINGS.min_residual_share * row_count)
        gains = -np.log(information / fit.ridge) / 2 - (row_count - 1) / 2 * np.log(
            squares / fit.residual_squares
        )
        uses_contrast, uses_input = self._find_usage(members)
        entry_penalties = np.where(uses_contrast, 0, self._contrast_penalties)
        entry_penalties += np.where(uses_input[self._basis.input_indices], 0, self._input_penalty)
        scores = score + gains - self._term_penalties - entry_penalties[self.terms].sum(axis=1)
        scores += self._compute_parent_credits(members) - self._compute_heredity_penalties(members)
        scores[members] = -np.inf
        return scores, (projections / information) ** 2 + 4 * squares / row_count / information

    def _score_removals(self, model: TermSet) -> Vector:
        """Return the approximate gain in score from removing each of the sorted terms of `model`."""
        self._score_model(model)
        members = sorted(model)
        fit, terms = self._fits[model], self.terms[members]
        variances = np.square(fit.inverse_root).sum(axis=1)
        gains = -np.log(variances * fit.ridge) / 2
        gains -= (self._row_count - 1) / 2 * np.log1p(fit.mean**2 / variances / fit.residual_squares)
        # Shifted, so that the constant is input 0.
        inputs = self._basis.input_indices[terms] + 1
        is_only_use_of_contrast = np.bincount(terms.ravel())[terms] == 1
        is_only_use_of_input = (np.bincount(inputs.ravel())[inputs] == 1) & (inputs > 0)
        entry_penalties = np.where(is_only_use_of_contrast, self._contrast_penalties[terms], 0)
        entry_penalties += np.where(is_only_use_of_input, self._input_penalty, 0)
        penalties = self._term_penalties + self._compute_heredity_penalties(members)
        penalties -= self._compute_parent_credits(members)
        return gains + penalties[members] + entry_penalties.sum(axis=1)

    def _compute_heredity_penalties(self, members: list[int]) -> Vector:
        """Return every term's penalty for its parents that are not among `members`."""
        is_absent = np.ones(len(self.terms), bool)
        is_absent[members] = False
        return (self._heredity_penalties * is_absent[self._parents]).sum(axis=1)

    def _compute_parent_credits(self, members: list[int]) -> Vector:
        """Return, for every term, the heredity penalty that `members` have without it."""
        parents, penalties = self._parents[members], self._heredity_penalties[members]
        return np.bincount(parents.ravel(), penalties.ravel(), len(self.terms))

    def _find_usage(self, members: list[int]) -> tuple[Vector, Vector]:
        """Return masks of the contrasts and the inputs that `members` use. The last input is the constant."""
        uses_contrast = np.zeros(len(self._basis.input_indices), bool)
        uses_contrast[self.terms[members]] = uses_contrast[0] = True
        uses_input = np.zeros(len(self._basis.tables) + 1, bool)
        uses_input[self._basis.input_indices[uses_contrast]] = True
        return uses_contrast, uses_input

    def _get_gram_rows(self, members: list[int]) -> Matrix:
        """Return the rows `members` of VVᵀ over all terms, which are cached."""
        for term in members:
            if term not in self._gram_rows:
                self._gram_rows[term] = self._values @ self._values[term]
        return np.array([self._gram_rows[term] for term in members]).reshape(-1, len(self.terms))


def _build_model(is_member: Vector) -> TermSet:
    return frozenset(np.flatnonzero(is_member)[: SETTINGS.max_terms].tolist())


def _find_parents(terms: Matrix, degrees: Vector) -> tuple[Matrix, Matrix]:
    """Return each term's parents' indices, and the penalty for the absence of each, padded with zeros."""
    indices = {frozenset(term) - {0}: i for i, term in enumerate(terms.tolist())}
    parents, penalties = np.zeros(terms.shape, int), np.zeros(terms.shape)
    for factors, i in indices.items():
        for slot, factor in enumerate(factors):
            if len(factors) == 3:
                parents[i, slot] = indices[factors - {factor}]
                penalties[i, slot] = SETTINGS.triple_heredity_penalty
            elif len(factors) == 2 and degrees[factor] > 1:
                parents[i, slot] = indices[frozenset([factor])]
                penalties[i, slot] = SETTINGS.pair_heredity_penalty
    return parents, penalties
