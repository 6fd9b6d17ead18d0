"""One output model's predictions and 95% intervals, including vector outputs and extrapolation."""

from collections.abc import Callable

import numpy as np

from vitalfew.data.scaling import compute_rms
from vitalfew.selection.models import OutputModel
from vitalfew.surrogates.base import compute_t_critical_value
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.parallel import map_parallel

# Points are predicted this many at a time, so that their kernel values stay in the processor's cache.
CHUNK_SIZE = 1_024


def predict_outputs(model: OutputModel, x: Matrix, bounds: Matrix, *, with_intervals: bool) -> Matrix:
    """Return the prediction at `x` and, `with_intervals`, both ends, of shape (1 or 3, points, outputs).

    Outside `bounds` the output is extrapolated linearly, and the interval widens by the extrapolated change.
    """

    def predict_means(chunk: Matrix) -> Matrix:
        return model.predict(chunk)[None]

    predict = _build_interval_predictor(model) if with_intervals else predict_means
    outside = np.flatnonzero(((x < bounds[0] - 1e-9) | (x > bounds[1] + 1e-9)).any(axis=1))
    if not len(outside):
        return _predict_in_chunks(predict, x)
    clipped = x.clip(*bounds)
    values, excess = _predict_in_chunks(predict, clipped), x[outside] - clipped[outside]
    # The secant inside the bounds spans at most half a range, and is scaled up to the whole excess.
    factors = np.maximum(2 * (abs(excess) / np.ptp(bounds, axis=0)).max(axis=1, keepdims=True), 1)
    (interior_values,) = _predict_in_chunks(predict_means, clipped[outside] - excess / factors)
    changes = factors * (values[0, outside] - interior_values)
    values[:, outside] += changes + np.multiply.outer([0, -1, 1][: len(values)], abs(changes))
    return values


def _predict_in_chunks(predict: Callable[[Matrix], Matrix], x: Matrix) -> Matrix:
    first, *others = (x[start : start + CHUNK_SIZE] for start in range(0, len(x), CHUNK_SIZE))
    # The first chunk fills the caches that the threads then share.
    return np.concatenate([predict(first), *map_parallel(predict, others, CHUNK_SIZE)], axis=1)


def _build_interval_predictor(model: OutputModel) -> Callable[[Matrix], Matrix]:
    group = model.output_group
    rmses = np.array(
        [
            compute_rms(component.y_raw[surrogate.held_out_rows] - surrogate.held_out_predictions)
            for component, surrogate in zip(group.components, model.surrogates, strict=True)
        ]
    )

    def predict_components(x: Matrix) -> Matrix:
        pairs = zip(model.surrogates, rmses, strict=True)
        return np.stack([surrogate.predict_interval(x, rmse) for surrogate, rmse in pairs], axis=-1)

    if len(model.outputs) == 1:
        return predict_components
    # A vector output has the error of its components' surrogates, and that of truncating the components.
    reconstruction = group.combine_components([component.y_raw[model.rows] for component in group.components])
    surrogate_variances, truncation_variances = (
        np.square((reconstruction - values) / model.output_stds).mean(axis=0)
        for values in (model.predict_held_out(), model.observed)
    )
    weights = np.square(rmses[:, None] * group.loadings / model.output_stds) + 1e-300
    weights *= surrogate_variances / weights.sum(axis=0)
    truncation_terms = truncation_variances * compute_t_critical_value(len(model.rows)) ** 2

    def predict_vector(x: Matrix) -> Matrix:
        mean, low, high = predict_components(x)
        relative_widths = (high - low) / 2 / np.where(rmses > 0, rmses, np.inf)
        half_widths = model.output_stds * np.sqrt(np.square(relative_widths) @ weights + truncation_terms)
        predictions = group.offsets + mean @ group.loadings
        return np.array([predictions, predictions - half_widths, predictions + half_widths])

    return predict_vector
