"""Learning the leading inputs' shapes, and selecting the ANOVA GP's explicit terms: jumps, hinges, products.

A candidate φ has z² = (φᵀK⁻¹t)² / φᵀK⁻¹φ against the rest of the GP. It is selected if its evidence gain
exceeds its penalty, which is about the log of the number of candidates of its kind. Tipping and Faul, "Fast
marginal likelihood maximisation for sparse Bayesian models", AISTATS 2003.
"""

from dataclasses import dataclass, replace
from itertools import combinations, permutations

import numpy as np

from vitalfew.surrogates.basis import Basis, ChangePoint, standardize_rows
from vitalfew.surrogates.gp.feature_model import MAX_TERM_ORDER, FeaturePosterior, Hyperparameters
from vitalfew.surrogates.gp.likelihood import compute_evidence_gain
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class TermSelectionSettings:
    # The most important inputs, which get shapes and terms.
    leading_input_count: int = 14
    # The most explicit terms.
    max_terms: int = 30
    # The bilinear candidates among all inputs, leading or not.
    screened_pair_count: int = 20
    # The most candidate locations of a jump in one input.
    max_jump_locations: int = 300
    # The candidate locations of a hinge in one input.
    hinge_location_count: int = 35
    # The rows that a change point needs on either side.
    min_rows_per_side: int = 3
    # The effective number of independent jump locations in one input, which sets a jump's penalty.
    effective_jump_count: int = 20
    # The same for hinges.
    effective_hinge_count: int = 10
    # The additional penalty of a product of a shape and a polynomial.
    polynomial_product_penalty: float = 1.5
    # The additional penalty of a current product, or of its extension by one factor.
    extension_penalty: float = 0.5


SETTINGS = TermSelectionSettings()


def select_terms(
    posterior: FeaturePosterior, x: Matrix, penalty_factor: float
) -> tuple[Hyperparameters, float]:
    """Return hyperparameters with new shapes and terms, and the terms' total penalty.

    During the selection, each candidate's penalty is multiplied by `penalty_factor`.
    """
    params = posterior.params
    inputs = np.sort(np.argsort(-params.importance, kind="stable")[: SETTINGS.leading_input_count])
    basis = _learn_shapes(posterior, inputs)
    features = basis.evaluate(x)
    termless = replace(params, basis=basis, terms=params.terms[:0], term_variances=params.term_variances[:0])
    baseline = FeaturePosterior(termless, features, posterior.y)
    fields, change_point_values, change_point_penalties = _list_change_points(basis, x, inputs)
    products, product_penalties = _list_products(baseline, params.terms, inputs)

    penalties = np.r_[change_point_penalties, product_penalties]
    candidates = np.vstack([change_point_values, features[products].prod(axis=1)])
    jump_positions = _compute_jump_positions(fields, x, len(candidates))
    selected, variances = _select_candidates(baseline, candidates, penalty_factor * penalties, jump_positions)

    change_points = tuple(
        ChangePoint(int(input_index), bool(is_hinge), *other_fields)
        for input_index, is_hinge, *other_fields in fields[selected[selected < len(fields)]].tolist()
    )
    count = len(change_points)
    terms = np.zeros((len(selected), MAX_TERM_ORDER), int)
    terms[:count, 0] = len(features) + np.arange(count)
    terms[count:] = products[selected[count:] - len(fields)]
    params = replace(params, basis=Basis(basis.tables, change_points), terms=terms, term_variances=variances)
    return params, float(penalties[selected].sum())


def _learn_shapes(posterior: FeaturePosterior, inputs: Vector) -> Basis:
    """Return the basis without change points, with the shapes of `inputs` set to their main effects."""
    basis = posterior.params.basis
    coefficients = posterior.regressor_variances * (posterior.regressors @ posterior.alpha)
    # Change points come first among the explicit terms.
    term_coefficients = coefficients[len(basis.input_indices) :]
    tables = list(basis.tables)
    for i in inputs:
        table = tables[i]
        effect = coefficients[basis.offsets[i] : basis.offsets[i + 1]] @ table.values
        for change_point, coefficient in zip(basis.change_points, term_coefficients, strict=False):
            if change_point.input_index == i:
                effect += coefficient * change_point.evaluate(table.knots)
        # Rounded to keep the stored state short.
        tables[i] = table.replace_shape(standardize_rows(effect, table.weights).round(6))
    return Basis(tuple(tables))


def _list_change_points(basis: Basis, x: Matrix, inputs: Vector) -> tuple[Matrix, Matrix, Vector]:
    """Return the candidate change points' fields, their values at the rows `x`, and their penalties."""
    fields = [np.empty((0, len(ChangePoint._fields)))]
    values, penalties = [np.empty((0, len(x)))], [np.empty(0)]
    margin = SETTINGS.min_rows_per_side - 1
    for i in inputs:
        column, table = x[:, i], basis.tables[i]
        distinct = np.unique(np.sort(column)[margin:-margin])
        if not table.is_ordered or len(distinct) < 4:
            continue
        midpoints = (distinct[1:] + distinct[:-1]) / 2
        jumps = midpoints[:: len(midpoints) // SETTINGS.max_jump_locations + 1]
        levels = np.linspace(0.05, 0.95, SETTINGS.hinge_location_count)
        quantiles = np.interp(levels, table.weights.cumsum(), table.knots)
        hinges = quantiles[(distinct[0] < quantiles) & (quantiles < distinct[-1])]
        for is_hinge, locations, effective_count in (
            (False, jumps, SETTINGS.effective_jump_count),
            (True, hinges, SETTINGS.effective_hinge_count),
        ):
            raw = ChangePoint(i, is_hinge, locations[:, None], 0.0, 1.0).evaluate(column)
            means, stds = raw.mean(axis=1), raw.std(axis=1) + 1e-12
            fields.append(np.column_stack(np.broadcast_arrays(i, is_hinge, locations, means, stds)))
            values.append((raw - means[:, None]) / stds[:, None])
            penalties.append(np.full(len(locations), np.log(len(inputs) * effective_count)))
    return np.vstack(fields), np.vstack(values), np.concatenate(penalties)


def _compute_jump_positions(fields: Matrix, x: Matrix, candidate_count: int) -> Vector:
    """Return positions at which two jumps in one input differ by the number of rows between them.

    Jumps in different inputs are far apart, and other candidates get NaN.
    """
    input_indices, is_hinge, locations = fields.T[:3]
    jumps = np.flatnonzero(is_hinge == 0)
    inputs = input_indices[jumps].astype(int)
    positions = np.full(candidate_count, np.nan)
    positions[jumps] = 2 * len(x) * inputs + (x[:, inputs] <= locations[jumps]).sum(axis=0)
    return positions


def _list_products(
    baseline: FeaturePosterior, current_terms: Matrix, inputs: Vector
) -> tuple[Matrix, Vector]:
    """Return the candidate products as rows of feature indices, and their penalties."""
    basis = baseline.params.basis
    # By input, the index of its shape and of its linear feature. A categorical input's shape serves as both.
    shape = basis.offsets[1:] - 1
    linear = np.where([table.is_ordered for table in basis.tables], basis.offsets[:-1], shape)
    pair_penalty = np.log(max(len(inputs) * (len(inputs) - 1) / 2, 3))
    penalties: dict[tuple[int, ...], float] = {}

    def add_candidate(factors: list[int], penalty: float) -> None:
        padding = [0] * (MAX_TERM_ORDER - len(factors))
        penalties.setdefault(tuple(sorted(factors) + padding), penalty)

    for i, j in combinations(inputs, 2):
        add_candidate([shape[i], shape[j]], pair_penalty)
        add_candidate([linear[i], linear[j]], pair_penalty)
    for i, j in permutations(inputs, 2):
        for polynomial in range(linear[j], min(linear[j] + 4, shape[j])):
            add_candidate([shape[i], polynomial], pair_penalty + SETTINGS.polynomial_product_penalty)
    for term in current_terms[current_terms[:, 1] > 0]:
        factors = term[term > 0].tolist()
        add_candidate(factors, pair_penalty + SETTINGS.extension_penalty)
        if len(factors) < MAX_TERM_ORDER:
            for j in set(inputs) - set(basis.input_indices[factors]):
                add_candidate([*factors, shape[j]], pair_penalty + SETTINGS.extension_penalty)
    if len(inputs) < len(linear):
        # Two inputs may have only an interaction, and then neither is among the leading ones.
        features = baseline.features[linear]
        strengths = np.triu(abs((features * baseline.alpha) @ features.T), 1)
        strongest = np.argsort(-strengths, axis=None)[: SETTINGS.screened_pair_count]
        for i, j in zip(*np.divmod(strongest, len(linear)), strict=True):
            add_candidate([linear[i], linear[j]], np.log(len(linear) ** 2 / 2))
    return np.array(list(penalties), int).reshape(-1, MAX_TERM_ORDER), np.array(list(penalties.values()))


def _select_candidates(
    baseline: FeaturePosterior, candidates: Matrix, penalties: Vector, jump_positions: Vector
) -> tuple[Vector, Vector]:
    """Return the sorted indices and the variances of the rows of `candidates` to add to `baseline`.

    Forward selection is followed by backward elimination of the terms that later ones made redundant.
    """
    solved = candidates @ baseline.precision
    selected, prior_variances = _select_forward(baseline, candidates, solved, penalties, jump_positions)
    while len(selected):
        precision = solved[selected] @ candidates[selected].T + np.diag(1 / prior_variances)
        covariance = np.linalg.pinv(precision, hermitian=True)
        means = covariance @ (candidates[selected] @ baseline.alpha)
        variances = abs(covariance.diagonal()) + 1e-300
        squared_z = means**2 / variances / np.maximum(1 - variances / prior_variances, 1e-9)
        net_gains = compute_evidence_gain(squared_z) - penalties[selected]
        if net_gains.min() > 0:
            return selected, means**2 + variances
        worst = net_gains.argmin()
        selected, prior_variances = np.delete(selected, worst), np.delete(prior_variances, worst)
    return selected, prior_variances


def _select_forward(
    baseline: FeaturePosterior, candidates: Matrix, solved: Matrix, penalties: Vector, jump_positions: Vector
) -> tuple[Vector, Vector]:
    """Add candidates greedily. `solved` is `candidates` times the baseline's K⁻¹."""
    row_count = len(baseline.alpha)
    information, projections = (solved * candidates).sum(axis=1), candidates @ baseline.alpha
    quadratic_form = baseline.targets @ baseline.alpha
    selected: list[int] = []
    variances, updates = [], np.empty((0, len(candidates)))
    for _ in range(min(SETTINGS.max_terms, row_count // 4, len(candidates))):
        squared_z = projections**2 / np.maximum(information, 1e-9) / max(1, quadratic_form / row_count)
        net_gains = compute_evidence_gain(squared_z) - penalties
        net_gains[selected] = -np.inf
        # Two adjacent jumps would interpolate the row between them, and no other row would bound their size.
        distances = abs(jump_positions - jump_positions[selected, None])
        net_gains[(distances < SETTINGS.min_rows_per_side).any(axis=0)] = -np.inf
        # Rounded, so that ties are broken by index and not by rounding error.
        best = int(net_gains.round(6).argmax())
        if net_gains[best] <= 0:
            break
        selected.append(best)
        variances.append((projections[best] ** 2 - information[best]) / information[best] ** 2)
        # A rank-one update of K⁻¹, projected on the candidates.
        norm = np.sqrt(1 / variances[-1] + information[best])
        update = (candidates @ solved[best] - updates[:, best] @ updates) / norm
        score = projections[best] / norm
        projections -= score * update
        information -= update**2
        quadratic_form -= score**2
        updates = np.vstack([updates, update])
    order = np.argsort(selected)
    return np.array(selected, int)[order], np.array(variances)[order]
