"""The local model of the objective and the constraints about one point, from GPs of the nearest rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.local_gp import LocalGP, LocalPosterior
from vitalfew.optimize.models.posterior_means import PosteriorMeans
from vitalfew.utils.arrays import Matrix, Vector

# The most training rows of a local GP, unless `min_rows_per_input` requires more. Noisy outputs use them all.
MAX_TRAINING_ROWS = 200


@dataclass(frozen=True)
class LocalModelSettings:
    # The training rows per input.
    rows_per_input: int = 4
    # The fewest training rows, if that many exist.
    min_rows: int = 60
    # The training rows per input that override `MAX_TRAINING_ROWS`.
    min_rows_per_input: float = 2.2
    # A constraint is modelled while its limit is within this many of its RMS changes among the nearest rows.
    max_constraint_distance: float = 3
    # The most modelled constraints, beyond the number of inputs.
    extra_constraint_count: int = 40
    # The standard deviation of a sum of outputs is computed from this many of its largest contributions.
    max_std_outputs: int = 4
    # A point is predicted to succeed where the model of success, 1 or 0 at each row, is at least this.
    min_success_level: float = 0.6
    # An input is weak in a GP if it has under this share of the total relevance.
    max_weak_relevance: float = 0.01


SETTINGS = LocalModelSettings()


class ModelList:
    """One GP for each raw output, and one for whether an evaluation succeeds."""

    def __init__(self, input_count: int, output_count: int) -> None:
        self.output_gps = [LocalGP(input_count) for _ in range(output_count)]
        self.success_gp = LocalGP(input_count, is_warped=False)


@dataclass(frozen=True)
class LocalPrediction:
    """The values of a `LocalModel`'s terms, and their gradients, of shape (terms, inputs)."""

    values: Vector
    gradients: Matrix


@dataclass(frozen=True, eq=False)
class PosteriorStd:
    """The standard deviation of Σ factor · output, for independent outputs."""

    posteriors: Sequence[LocalPosterior]
    factors: Vector

    def __call__(self, step: Vector) -> tuple[float, Vector]:
        """Return the standard deviation at `step`, and its gradient."""
        variance, half_gradient = 1e-300, np.zeros(len(step))
        for posterior, factor in zip(self.posteriors, self.factors, strict=True):
            std, gradient = posterior.predict_std(step)
            variance += (factor * std) ** 2
            half_gradient += factor**2 * std * gradient
        return float(np.sqrt(variance)), half_gradient / np.sqrt(variance)


class LocalModel:
    """Fits `models` to the rows of `history` that are nearest to `center`. Steps are relative to `center`.

    It predicts the composite objective's `terms` that may become active. If a nearby evaluation failed, one
    more constraint follows them, which is positive where failure is predicted. `scales` divides each
    coordinate when distances are measured.
    """

    def __init__(
        self, history: History, models: ModelList, center: Vector, scales: Vector | float = 1.0
    ) -> None:
        self.history, self.center, self._composite = history, center, history.composite
        order, row_count = history.sort_by_distance(center, scales), self._count_training_rows()
        self.rows = rows = order[history.is_successful[order]][:row_count]
        self.terms = self._select_terms()
        self._nearest_outputs = history.y[rows[0]]
        jacobian = self._composite.linearize_terms(center, self._nearest_outputs, history.output_scales)[1]
        self.modelled_outputs = np.flatnonzero(
            jacobian[self.terms].any(axis=0) | self._composite.is_cost_output
        )
        steps = history.x[rows] - center
        self.posteriors = [
            models.output_gps[i].fit(steps, history.y[rows, i], len(history), history.noise_stds[i])
            for i in self.modelled_outputs
        ]
        self._means = PosteriorMeans(self.posteriors) if self.posteriors else None
        self.is_cost, self._failure_model = self._composite.is_cost[self.terms], None
        nearest = order[:row_count]
        if not history.is_successful[nearest].all():
            targets = SETTINGS.min_success_level - history.is_successful[nearest]
            posterior = models.success_gp.fit(history.x[nearest] - center, targets, len(history))
            self.is_cost, self._failure_model = np.append(self.is_cost, False), PosteriorMeans([posterior])

    def _count_training_rows(self) -> int:
        input_count = len(self.center)
        max_rows = max(MAX_TRAINING_ROWS, SETTINGS.min_rows_per_input * input_count)
        count = int(np.clip(SETTINGS.rows_per_input * input_count, SETTINGS.min_rows, max_rows))
        return max(count, MAX_TRAINING_ROWS) if self.history.noise_stds.any() else count

    def _select_terms(self) -> Vector:
        """Return the indices of the terms that may become active near the center."""
        history, is_cost, input_count = self.history, self._composite.is_cost, len(self.center)
        values = history.terms[self.rows[: max(input_count + 1, 10)]]
        # A branch of the objective becomes active where it is the largest.
        values = values - np.where(is_cost, history.compute_costs(values[0]), 0)
        rms_changes = np.sqrt(((values - values[0]) ** 2).mean(axis=0)) + 1e-300
        activities = values[0] / rms_changes
        # A constraint that the latest evaluation violated counts as active, however distant it appears.
        was_violated = ~is_cost & (history.terms[np.flatnonzero(history.is_successful)[-1]] > 0)
        activities[was_violated] = activities[was_violated].clip(0)
        most_active = np.argsort(-activities, kind="stable")[: input_count + SETTINGS.extra_constraint_count]
        is_near = np.isin(np.arange(len(activities)), most_active)
        is_near &= activities > -SETTINGS.max_constraint_distance
        return np.flatnonzero(is_near | (is_cost & (activities == 0)) | self._composite.is_equality)

    @property
    def is_weak_input(self) -> Vector:
        """Whether each input has a negligible relevance in every GP."""
        kernels = [posterior.kernel for posterior in self.posteriors]
        relevances = np.array([kernel.linear_variances + kernel.quadratic_variances for kernel in kernels])
        relevances = relevances.reshape(-1, len(self.center))
        return (relevances < SETTINGS.max_weak_relevance * relevances.sum(axis=1, keepdims=True)).all(axis=0)

    def predict_outputs(self, step: Vector) -> tuple[Vector, Matrix]:
        """Return every raw output at `step`, and the Jacobian of the modelled ones."""
        values = self._nearest_outputs.copy()
        if not self._means:
            return values, np.zeros((0, len(step)))
        values[self.modelled_outputs], jacobian = self._means(step)
        return values, jacobian

    def predict(self, step: Vector) -> LocalPrediction:
        history = self.history
        outputs, output_gradients = self.predict_outputs(step)
        values, by_output, by_input = self._composite.linearize_terms(
            self.center + step, outputs, history.output_scales
        )
        values = np.nan_to_num(history.adjust_terms(values)[self.terms], nan=1e30, posinf=1e30, neginf=-1e30)
        gradients = by_output[:, self.modelled_outputs][self.terms] @ output_gradients
        if by_input is not None:
            gradients += by_input[self.terms]
        gradients *= history.weights[self.terms, None]
        if self._failure_model:
            failure_value, failure_gradient = self._failure_model(step)
            values, gradients = np.r_[values, failure_value], np.vstack([gradients, failure_gradient])
        return LocalPrediction(values, gradients)

    def compute_output_jacobian(self, step: Vector) -> Matrix:
        """Return the derivatives of the terms by the outputs, of shape (terms, modelled outputs)."""
        history, outputs = self.history, self.predict_outputs(step)[0]
        jacobian = self._composite.linearize_terms(self.center + step, outputs, history.output_scales)[1]
        jacobian = (jacobian * history.weights[:, None])[:, self.modelled_outputs][self.terms]
        # The failure constraint depends on no output.
        return np.pad(jacobian, [(0, len(self.is_cost) - len(self.terms)), (0, 0)])

    def predict_stds(self, step: Vector) -> Vector:
        """Return each term's standard deviation at `step`, for independent errors in the outputs."""
        output_stds = np.array([posterior.predict_std(step)[0] for posterior in self.posteriors])
        return np.sqrt(self.compute_output_jacobian(step) ** 2 @ output_stds**2)

    def build_posterior_std(self, weights: Vector, pending: Matrix) -> PosteriorStd:
        """Return the standard deviation of `weights` · terms, once the points `pending` are evaluated."""
        factors = abs(weights) @ abs(self.compute_output_jacobian(np.zeros(len(self.center))))
        signal_stds = np.sqrt([posterior.signal_variance for posterior in self.posteriors])
        largest = [
            i for i in np.argsort(-factors * signal_stds)[: SETTINGS.max_std_outputs] if factors[i] > 0
        ]
        posteriors = [self.posteriors[i] for i in largest]
        if len(pending):
            posteriors = [posterior.condition_on_pending(pending - self.center) for posterior in posteriors]
        return PosteriorStd(posteriors, factors[largest])

    def compute_smoothed_terms(self) -> Matrix:
        """Return all terms at `rows`, with posterior means in place of the noisy outputs."""
        history = self.history
        outputs = history.y[self.rows]
        for i, posterior in zip(self.modelled_outputs, self.posteriors, strict=True):
            if history.noise_stds[i]:
                means = PosteriorMeans([posterior])
                outputs[:, i] = [means(step)[0][0] for step in posterior.x]
        return history.adjust_terms(self._composite.compute_terms(history.x[self.rows], outputs))
