"""Fitting the warped ARD GP and the ANOVA GP, and weighting them by their errors at held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from vitalfew.surrogates.basis import FEATURE_GROUP_COUNT, Basis
from vitalfew.surrogates.gp.anova import AnovaGP
from vitalfew.surrogates.gp.feature_model import FeaturePosterior
from vitalfew.surrogates.gp.priors import ANOVA_PRIOR, ROBUST_PRIOR, TAYLOR_PRIOR, TERMLESS_PRIOR, AnovaPrior
from vitalfew.surrogates.gp.sample_paths import SamplePaths
from vitalfew.surrogates.gp.stacking import STATE_FORMAT, Component, StackedGP, is_robust_fit_relevant
from vitalfew.surrogates.gp.warped_ard import HIGH_NOISE_INIT, WarpedArdGP
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.perturbations import Perturbations
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.parallel import limit_blas_threads, map_parallel


@dataclass(frozen=True)
class FittingSettings:
    # The most training rows, unless twice the number of inputs is more.
    max_training_rows: int = 1_200
    # The rows of the hyperparameter search, unless four times the number of inputs is more.
    search_row_count: int = 400
    # The search uses all training rows if they exceed that number by at most this factor.
    max_search_excess: float = 1.3
    # Otherwise, this many iterations on all training rows follow it.
    refinement_iteration_count: int = 4
    # The low-noise initialization is selected if its leave-one-out errors are smaller by this factor.
    min_low_noise_advantage: float = 1.1

    # The prior of the ANOVA GP's main starts.
    anova_prior: AnovaPrior = ANOVA_PRIOR
    # The prior of its additional start.
    alternative_prior: AnovaPrior = TAYLOR_PRIOR
    # The most important inputs, which get every feature group in the ANOVA GP. Others get a linear term.
    leading_input_count: int = 48
    # With perturbations, it omits inputs that total under this share of the ARD GP's leave-one-out error.
    max_omitted_share: float = 0.1
    # At each of these iterations, starts that trail the best by this log evidence per row are eliminated.
    elimination_schedule: tuple[tuple[int, float], ...] = ((11, 0.35), (19, 0.15), (27, 0.0))
    # With this log Bayes factor per row over noise, a start errs by e⁻⁵ standard deviations and wins at once.
    exact_fit_log_bayes_factor: float = 5.0
    # The points at which a fit's variance between the rows is checked.
    probe_point_count: int = 2_048
    # A fit with more variance there, relative to the rows' and the ARD GP's, loses its explicit terms.
    max_variance_ratio: float = 1.7

    # Below this log Bayes factor per row over the ARD GP, the ANOVA GP gets no weight.
    min_log_bayes_factor: float = -0.35
    # Above this one, it gets all the weight.
    max_log_bayes_factor: float = 0.7
    # Between them, this fraction of the rows is held out to determine the weights.
    held_out_fraction: float = 0.2
    # The Bayesian bootstrap resamples of those rows.
    resample_count: int = 200
    # A smaller weight of either GP is rounded to 0.
    min_weight: float = 0.15
    # The largest weight of the ANOVA GP.
    max_anova_weight: float = 1.0

    # The robust prior is tried if a row's squared leave-one-out residual is this many times the mean.
    min_outlier_squared_z: float = 14.0
    # The log Bayes factor that it then needs over the better of the other fits.
    min_robust_log_bayes_factor: float = 10.0

    # The permutations of the test for any dependence on the inputs.
    permutation_count: int = 1_000
    # Its false positive rate.
    significance_level: float = 0.02


SETTINGS = FittingSettings()


def fit_stacked_gp(
    x: Matrix,
    y: Vector,
    marginals: Sequence[Marginal],
    seed: int,
    state: dict[str, Any] | None = None,
    perturbations: Perturbations | None = None,
) -> StackedGP:
    """Fit the default surrogate, or restore it from `state`. A state of another format is ignored."""
    with limit_blas_threads():
        if state and state.get("format") == STATE_FORMAT:
            return _build_unfitted(x, y, marginals, seed, perturbations, state["range"]).restore_state(state)
        return _fit_components(_build_unfitted(x, y, marginals, seed, perturbations))


def sample_variance_shares(
    x: Matrix, y: Vector, marginals: Sequence[Marginal], seed: int, perturbations: Perturbations, count: int
) -> tuple[Matrix, float]:
    """Fit the warped ARD GP alone, and sample each input's share of the variance.

    Returns the samples, of shape (count, inputs), and the share of the variance that is unexplained.
    """
    with limit_blas_threads():
        data = _build_unfitted(x, y, marginals, seed, perturbations)
        ard = _fit_warped_ard(data, len(data.x))
        unexplained_share = ard.posterior.loo_mse * _estimate_mse_inflation(ard)
        samples = ard.compute_share_posterior().sample_shares(count, np.random.default_rng(seed))
        return samples, unexplained_share


def _build_unfitted(
    x: Matrix,
    y: Vector,
    marginals: Sequence[Marginal],
    seed: int,
    perturbations: Perturbations | None,
    stored_range: Sequence[float] = (),
) -> StackedGP:
    """The output's range includes `stored_range`, to which a stored warp refers."""
    row_count = max(SETTINGS.max_training_rows, 2 * x.shape[1])
    if perturbations:
        perturbations = perturbations[perturbations.base_indices < row_count]
    else:
        perturbations = Perturbations.create_empty(x.shape[1])
    values = np.r_[y[:row_count], perturbations.y, stored_range]
    return StackedGP(
        x[:row_count],
        y[:row_count],
        perturbations,
        y_min=float(values.min()),
        y_max=float(values.max()),
        marginals=tuple(marginals),
        basis=Basis.from_marginals(marginals, x),
        seed=seed,
    )


def _fit_components(data: StackedGP) -> StackedGP:
    x, y = data.x, data.scaled_y
    row_count = max(SETTINGS.search_row_count, 4 * x.shape[1])
    if SETTINGS.max_search_excess * row_count >= len(x):
        row_count = len(x)
    ard = _fit_warped_ard(data, row_count)
    group_counts = _select_group_counts(ard, has_perturbations=bool(data.perturbations))
    anova_basis = data.basis.truncate_groups(group_counts)
    anova = _fit_anova(anova_basis, x[:row_count], y[:row_count], ard.posterior, data.seed)

    ard_score, anova_score = _score_against_noise(ard), _score_against_noise(anova)
    is_detected = _is_signal_detected(data, ard_score, anova_score)
    anova_weight, mse_ratio, robust_posterior = 0.0, 1.0, None
    if is_detected:
        anova_weight, mse_ratio = _compare_fits(data, ard, anova, anova_score - ard_score)
        anova_weight = min(anova_weight, SETTINGS.max_anova_weight)
        if row_count == len(x):
            robust_posterior = _fit_robust(anova, ard.posterior, max(ard_score, anova_score))
    ard_inflation = _estimate_mse_inflation(ard)
    anova_mse = mse_ratio * ard.posterior.loo_mse * ard_inflation
    anova_inflation = max(_estimate_mse_inflation(anova), anova_mse / anova.posterior.loo_mse)

    if row_count < len(x):
        ard.continue_fit(*data.get_training_data(len(x)), SETTINGS.refinement_iteration_count)
        if anova_weight:
            anova.continue_fit(x, y, SETTINGS.refinement_iteration_count)
    # Leave-one-out errors are optimistic only at the rows of the hyperparameter search.
    inflations = np.array([ard_inflation, anova_inflation]) ** (row_count / len(x) / 2)
    components = [Component(ard.build_pruned_posterior(), 1 - anova_weight, inflations[0])]
    if anova_weight:
        components.append(Component(anova.posterior, anova_weight, inflations[1]))
    return replace(
        data,
        components=tuple(components),
        group_counts=group_counts,
        excess_variances=ard.compute_share_posterior().excess_variances.tolist(),
        is_signal_detected=is_detected,
        robust_posterior=robust_posterior,
    )


def _fit_warped_ard(data: StackedGP, row_count: int) -> WarpedArdGP:
    """Fit the first `row_count` rows from both initializations, unless replicates exclude noise.

    The kernel can overfit noise and attribute it to every input, so the low-noise fit must predict better.
    """
    training_data = data.get_training_data(row_count)
    low_noise = WarpedArdGP(data.warped_basis, *training_data)
    if data.perturbations.is_noisy(data.x, data.y) is False:
        return low_noise
    high_noise = WarpedArdGP(data.warped_basis, *training_data, HIGH_NOISE_INIT)
    # Mean absolute errors, so that one outlier that both fits share cannot dominate the comparison.
    low_error, high_error = (abs(gp.posterior.loo_residuals).mean() for gp in (low_noise, high_noise))
    return low_noise if SETTINGS.min_low_noise_advantage * low_error < high_error else high_noise


def _select_group_counts(ard: WarpedArdGP, *, has_perturbations: bool) -> list[int]:
    """Return the number of feature groups for each input of the ANOVA GP."""
    importance = ard.posterior.params.importance
    order = np.argsort(importance, kind="stable")
    counts = np.ones(len(order), int)
    counts[order[-SETTINGS.leading_input_count :]] = FEATURE_GROUP_COUNT
    if has_perturbations:
        is_negligible = importance[order].cumsum()[:-1] < SETTINGS.max_omitted_share * ard.posterior.loo_mse
        counts[order[:-1][is_negligible]] = 0
    return counts.tolist()


def _fit_anova(basis: Basis, x: Matrix, y: Vector, ard_posterior: FeaturePosterior, seed: int) -> AnovaGP:
    starts = [
        *_build_starts(SETTINGS.anova_prior, basis, x, y),
        AnovaGP(SETTINGS.alternative_prior, basis, x, y),
    ]
    anova = _run_multistart(starts).run()
    if _has_excess_variance(anova, ard_posterior, seed):
        return AnovaGP(TERMLESS_PRIOR, basis, x, y).run()
    return anova


def _build_starts(prior: AnovaPrior, basis: Basis, x: Matrix, y: Vector) -> list[AnovaGP]:
    """Return several starts, since a fit seldom leaves the local optimum that it starts in."""
    starts = [AnovaGP(prior, basis, x, y, is_warped=False)]
    warped = AnovaGP(prior, basis, x, y)
    if any(warped.warp_limits):
        starts.append(warped)
    with_products = AnovaGP(prior, basis, x, y, is_warped=False, has_product_start=True)
    if with_products.term_penalty:
        starts.append(with_products)
    return starts


def _run_multistart(starts: list[AnovaGP]) -> AnovaGP:
    """Advance `starts` with early elimination, and return the best. Its fit is not yet complete."""
    row_count = len(starts[0].x)
    for iteration, margin in SETTINGS.elimination_schedule:
        map_parallel(partial(AnovaGP.run, last_iteration=iteration), starts, row_count)
        best = max(starts, key=lambda gp: gp.log_evidence)
        if _score_against_noise(best) > SETTINGS.exact_fit_log_bayes_factor:
            best.skip_to_last_selection()
            break
        starts = [gp for gp in starts if gp.log_evidence >= best.log_evidence - margin * row_count]
    return best


def _has_excess_variance(anova: AnovaGP, ard_posterior: FeaturePosterior, seed: int) -> bool:
    """Return whether `anova` varies far more between the rows than both the rows and the ARD GP do.

    Terms that cancel at the rows, or that depend on one row, can be very large elsewhere.
    """
    x, transform = anova.x, anova.posterior.transform
    probes = np.random.default_rng(seed).permuted(x[np.arange(SETTINGS.probe_point_count) % len(x)], axis=0)
    # On the transformed scale, where a long tail that the rows undersample does not count as excess.
    lower = 0 if transform.warp > 0 else -np.inf
    upper = 1 if transform.warp < 0 else np.inf
    anova_variance, ard_variance = (
        transform.transform(np.clip(SamplePaths(posterior)(probes)[0], lower, upper)).var()
        for posterior in (anova.posterior, ard_posterior)
    )
    return bool(anova_variance > SETTINGS.max_variance_ratio * max(ard_variance, 1))


def _fit_robust(
    anova: AnovaGP, ard_posterior: FeaturePosterior, best_score: float
) -> FeaturePosterior | None:
    """Return a fit with outliers if it clearly exceeds `best_score`, from `_score_against_noise`."""
    x, squares = anova.x, ard_posterior.loo_residuals**2
    trimmed_mean = np.mean(np.sort(squares)[:-2])
    if squares.max() < max(SETTINGS.min_outlier_squared_z * trimmed_mean, 0.01 * len(x)):
        return None
    robust = _run_multistart(_build_starts(ROBUST_PRIOR, anova.initial_basis, x, anova.posterior.y))
    best_log_evidence = anova.posterior.null_log_likelihood + best_score * len(x)
    if robust.log_evidence < best_log_evidence - SETTINGS.min_robust_log_bayes_factor:
        return None
    is_better = robust.run().log_evidence >= best_log_evidence + SETTINGS.min_robust_log_bayes_factor
    return robust.posterior if is_better and is_robust_fit_relevant(robust.posterior, x) else None


def _compare_fits(
    data: StackedGP, ard: WarpedArdGP, anova: AnovaGP, log_bayes_factor: float
) -> tuple[float, float]:
    """Return the ANOVA GP's weight, and its mean squared error over the ARD GP's, at held-out rows.

    Its `log_bayes_factor` per row may decide both, since the evidence scores the prediction of each row from
    the preceding ones. Otherwise both GPs are refitted from their priors, without the last rows.
    """
    if log_bayes_factor >= SETTINGS.max_log_bayes_factor:
        return 1.0, 0.0
    if log_bayes_factor <= SETTINGS.min_log_bayes_factor:
        return 0.0, float(np.exp(-2 * log_bayes_factor))
    x, y, row_count = data.x, data.scaled_y, len(anova.x)
    posteriors = ard.posterior, anova.posterior
    if row_count == len(x):
        row_count -= max(int(SETTINGS.held_out_fraction * row_count), 1)
        posteriors = (
            WarpedArdGP(data.warped_basis, *data.get_training_data(row_count), ard.initialization).posterior,
            anova.refit_on_prefix(row_count).posterior,
        )
    # On the transformed scale, where no single row of a long tail dominates.
    transform = ard.posterior.transform.transform
    predictions = (SamplePaths(posterior)(x[row_count:])[0].clip(0, 1) for posterior in posteriors)
    errors = np.array([transform(prediction) - transform(y[row_count:]) for prediction in predictions])
    weight = _compute_stacking_weight(errors, data.seed)
    if not SETTINGS.min_weight < weight < 1 - SETTINGS.min_weight:
        weight = float(round(weight))
    ard_squares, anova_squares = np.square(errors).sum(axis=1) + 1e-300
    return weight, float(anova_squares / ard_squares)


def _compute_stacking_weight(errors: Matrix, seed: int) -> float:
    """Return the least-squares weight of the second row of `errors`, averaged over resampled columns.

    Yao, Vehtari, Simpson and Gelman, "Using stacking to average Bayesian predictive distributions", Bayesian
    Analysis 13, 2018.
    """
    resamples = np.random.default_rng(seed).exponential(size=(SETTINGS.resample_count, errors.shape[1]))
    differences = errors[0] - errors[1]
    weights = resamples @ (errors[0] * differences) / (resamples @ differences**2 + 1e-300)
    return float(np.mean(weights.clip(0, 1)))


def _estimate_mse_inflation(gp: WarpedArdGP | AnovaGP) -> float:
    """Return the true mean squared error over the leave-one-out one, from the Occam penalty per row."""
    return float(np.exp(min(gp.occam_penalty / len(gp.posterior.y), 1)))


def _score_against_noise(gp: WarpedArdGP | AnovaGP) -> float:
    """Return the log Bayes factor per row over pure noise.

    Perturbations are easy to predict, so with them it is estimated from the design rows' errors alone.
    """
    posterior = gp.posterior
    if len(posterior.base_indices):
        return float(-np.log(posterior.loo_mse * _estimate_mse_inflation(gp)) / 2)
    return (gp.log_evidence - posterior.null_log_likelihood) / len(posterior.y)


def _is_signal_detected(data: StackedGP, ard_score: float, anova_score: float) -> bool:
    """Return whether the output depends on the inputs, given both GPs' `_score_against_noise`."""
    # Without noise, an output that varies depends on the inputs, whether or not a model captures that.
    if data.perturbations.is_noisy(data.x, data.y) is False:
        return True
    # On pure noise, the ANOVA GP scores below this 99 times in 100.
    critical_score = -1.4 * np.log(data.x.size) / len(data.x)
    return bool(ard_score > 0 or anova_score > critical_score) or _is_trend_significant(data)


def _is_trend_significant(data: StackedGP) -> bool:
    """Run permutation tests of the strongest single feature, of all linear and of all quadratic features.

    The three p-values get Bonferroni's correction.
    """
    is_polynomial, y = data.basis.feature_groups < 4, data.scaled_y
    features, groups = data.basis.evaluate(data.x)[is_polynomial], data.basis.feature_groups[is_polynomial]
    permuted = np.random.default_rng(data.seed).permuted(np.tile(y, (SETTINGS.permutation_count, 1)), axis=1)
    squares = (features @ (np.vstack([y, permuted]) - y.mean()).T) ** 2
    statistics = squares.max(axis=0), squares[groups == 0].sum(axis=0), squares[groups == 1].sum(axis=0)
    p_values = [np.mean(values >= values[0] * (1 - 1e-9)) for values in statistics]
    return bool(min(p_values) * len(p_values) < SETTINGS.significance_level)
