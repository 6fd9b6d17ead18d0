"""The charts of a screening's report."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.scaling import standardize_column
from vitalfew.problem.variables import Variable
from vitalfew.report.chart import MAX_POINTS, Axis, Chart
from vitalfew.selection.models import OutputModel
from vitalfew.utils.arrays import Matrix, Vector

WIDE_SIZE: dict[str, Any] = {"width": 335, "height": 235}
# A main effect is computed on this many intervals, averaged over this many base points.
EFFECT_INTERVALS = 16
EFFECT_BASE_POINTS = 64
# The rows from which a scatter plot's correlation is computed.
MAX_CORRELATION_ROWS = 20_000
# The ellipse that holds 95% of a bivariate normal distribution has this radius.
ELLIPSE_RADIUS = 2.448


def _build_variable_axis(variable: Variable, coordinates: Vector) -> Axis:
    title = f"{variable.name} ({variable.spec.unit})" if variable.spec.unit else variable.name
    return Axis(title, _to_plot_values(variable, coordinates), log=variable.spec.log, names=variable.choices)


def _to_plot_values(variable: Variable, coordinates: Vector) -> Vector:
    return np.exp(coordinates) if variable.spec.log else coordinates


def build_error_ratio_chart(scores: pd.Series, ratios: pd.Series) -> Chart:
    x, y = Axis("normalized index", [0, scores.max()]), Axis("error ratio", [1, 2, *ratios])
    chart = Chart(
        x,
        y,
        "Scores against approximation-error ratios. They should rise together; 1 adds nothing.",
        **WIDE_SIZE,
    )
    chart.add_line([x.low, x.high], [1, 1], "guide").add_points(scores, ratios, "dots big")
    for name in scores.nlargest(6).index:
        chart.add_label(scores[name], ratios[name], name)
    return chart


def build_variability_chart(curves: pd.DataFrame) -> Chart:
    x = Axis("variables left free", curves["kept"])
    y = Axis("index of variability (%)", [0, *curves["best_first"], *curves["worst_first"]])
    chart = Chart(
        x, y, "What is lost with the rest at their averages. A wide gap supports the ranking.", **WIDE_SIZE
    )
    chart.legend = {"line": "best first", "line second": "worst first"}
    chart.add_line(curves["kept"], curves["worst_first"], "line second")
    return chart.add_line(curves["kept"], curves["best_first"])


class OutputCharts:
    """The charts of one output that need its surrogate."""

    def __init__(self, model: OutputModel, output: str, title: str, top_labels: list[str]) -> None:
        self.model = model
        self.column = model.outputs.index(output)
        self.title = title
        self.space = model.dataset.space
        members = (self.space.group_members[label] for label in top_labels)
        self.inputs = [name for names in members for name in names if name in model.names][: len(top_labels)]

    def _unscale_values(self, name: str, standardized: Vector) -> Vector:
        center, scale = self.model.dataset.scaling[name]
        return center + scale * standardized

    def _get_sampled_coordinates(self, name: str) -> Vector:
        x = self.model.first_component.x[:MAX_CORRELATION_ROWS]
        return self._unscale_values(name, x[:, self.model.names.index(name)])

    def build_prediction_chart(self, without: str | None = None) -> Chart:
        """Return observed against held-out values, predicted `without` one variable or group if given."""
        excluded_names = self.space.group_members[without] if without else ()
        observed = self.model.observed[:, self.column]
        predicted = self.model.predict_held_out(excluded_names)[:, self.column]
        r_squared = 1 - np.mean(((observed - predicted) / self.model.output_stds[self.column]) ** 2)
        axis_values = np.r_[
            observed[:MAX_POINTS], np.clip(predicted[:MAX_POINTS], *_get_padded_range(observed))
        ]
        if without:
            title, size = f"Without {without}", {}
        else:
            title, size = "Observed against predicted, on rows that the fit did not see", WIDE_SIZE
        caption = f"{title}: R²\u00a0=\u00a0{r_squared:.3f}"
        chart = Chart(Axis("predicted", axis_values), Axis("observed", axis_values), caption, **size)
        diagonal = [axis_values.min(), axis_values.max()]
        chart.add_line(diagonal, diagonal, "guide")
        return chart.add_points(predicted[:MAX_POINTS], observed[:MAX_POINTS])

    def build_effect_charts(self) -> list[Chart]:
        curves = {name: self._compute_main_effect(self.model.names.index(name)) for name in self.inputs}
        y = Axis(self.title, np.concatenate([[], *(effect for _, effect in curves.values())]))
        charts = []
        for name, (grid, effect) in curves.items():
            variable, coordinates = self.space[name], self._unscale_values(name, grid)
            chart = Chart(_build_variable_axis(variable, coordinates), y)
            if not variable.choices:
                chart.add_line(_to_plot_values(variable, coordinates), effect)
            if variable.is_discrete:
                chart.add_points(_to_plot_values(variable, coordinates), effect, "dots big")
            charts.append(chart)
        return charts

    def _compute_main_effect(self, input_index: int) -> tuple[Vector, Vector]:
        """Return a grid along one input, and the mean output on it."""
        dataset = self.model.first_component
        marginal = dataset.marginals[input_index]
        grid = marginal.levels
        if grid is None:
            grid = np.unique(marginal.quantile(np.linspace(0.005, 0.995, EFFECT_INTERVALS + 1)))
        if dataset.is_observational and marginal.is_ordered and len(grid) >= 2:
            return grid, self._compute_accumulated_local_effect(input_index, grid)
        return grid, self._compute_partial_dependence(input_index, grid)

    def _compute_partial_dependence(self, input_index: int, grid: Vector) -> Vector:
        x = self.model.base_points[:EFFECT_BASE_POINTS]
        predictions = self._predict_with_input(
            np.tile(x, (len(grid), 1)), input_index, np.repeat(grid, len(x))
        )
        return predictions.reshape(len(grid), -1).mean(axis=1)

    def _compute_accumulated_local_effect(self, input_index: int, grid: Vector) -> Vector:
        """Sum the mean changes over each interval of `grid`, which needs predictions only near the rows."""
        x, interval_count = self.model.base_points, len(grid) - 1
        intervals = np.clip(np.searchsorted(grid, x[:, input_index]) - 1, 0, interval_count - 1)
        upper_values = self._predict_with_input(x, input_index, grid[intervals + 1])
        lower_values = self._predict_with_input(x, input_index, grid[intervals])
        total_changes = np.bincount(intervals, upper_values - lower_values, interval_count)
        row_counts = np.bincount(intervals, minlength=interval_count)
        effect = np.r_[0, np.cumsum(total_changes / np.maximum(row_counts, 1))]
        centered_effect = effect - np.interp(x[:, input_index], grid, effect).mean()
        return centered_effect + self.model.observed[:, self.column].mean()

    def _predict_with_input(self, x: Matrix, input_index: int, values: Vector) -> Vector:
        """Predict the output at the rows of `x`, with column `input_index` replaced by `values`."""
        points = np.where(np.arange(x.shape[1]) == input_index, values[:, None], x)
        return self.model.predict(points)[:, self.column]

    def build_scatter_charts(self) -> list[Chart]:
        """Return the output against each leading input and, for a table, those inputs against each other."""
        output = self.model.output_group.values[:MAX_CORRELATION_ROWS, self.column]
        inputs = [(self.space[name], self._get_sampled_coordinates(name)) for name in self.inputs]
        charts = [_build_scatter_chart(variable, x, self.title, output) for variable, x in inputs]
        if self.model.dataset.is_observational:
            charts += [_build_scatter_chart(*first, *second) for first, second in combinations(inputs, 2)]
        return charts


def _build_scatter_chart(first: Variable, x: Vector, second: Variable | str, y: Vector) -> Chart:
    """Return a scatter plot with its correlation ellipse. `second` is a variable or an output's title."""
    caption, ellipse_x, ellipse_y = "", x[:0], y[:0]
    if not (first.choices or getattr(second, "choices", None)) and np.ptp(x) and np.ptp(y):
        (unit_x, mean_x, std_x), (unit_y, mean_y, std_y) = standardize_column(x), standardize_column(y)
        correlation, angle = np.clip(np.mean(unit_x * unit_y), -1, 1), np.linspace(0, 2 * np.pi, 49)
        caption = f"Correlation {correlation:.2f}"
        ellipse_x = mean_x + ELLIPSE_RADIUS * std_x * np.cos(angle)
        ellipse_y = mean_y + ELLIPSE_RADIUS * std_y * np.cos(angle + np.arccos(correlation))
    if isinstance(second, str):
        y_axis = Axis(second, np.r_[y, ellipse_y])
    else:
        y_axis = _build_variable_axis(second, np.r_[y, ellipse_y])
        y, ellipse_y = _to_plot_values(second, y), _to_plot_values(second, ellipse_y)
    chart = Chart(_build_variable_axis(first, np.r_[x, ellipse_x]), y_axis, caption)
    chart.add_points(_to_plot_values(first, x[:MAX_POINTS]), y[:MAX_POINTS])
    return chart.add_line(_to_plot_values(first, ellipse_x), ellipse_y, "line second")


def _get_padded_range(values: Vector) -> tuple[float, float]:
    return values.min() - 0.2 * np.ptp(values), values.max() + 0.2 * np.ptp(values)


def build_failure_chart(
    first: Variable, second: Variable | None, rows: pd.DataFrame, failed: Vector
) -> Chart:
    x = first.to_coordinates(rows[first.name])
    y = second.to_coordinates(rows[second.name]) if second else np.arange(len(rows))
    chart = Chart(
        _build_variable_axis(first, x),
        _build_variable_axis(second, y) if second else Axis("row", y),
        **WIDE_SIZE,
    )
    x, y = _to_plot_values(first, x), _to_plot_values(second, y) if second else y
    chart.legend = {"dots faint": "succeeded", "dots big bad": "failed"}
    chart.add_points(x[~failed], y[~failed], "dots faint")
    return chart.add_points(x[failed], y[failed], "dots big bad")


def build_series_chart(name: str, scores: pd.DataFrame, top_labels: list[str]) -> Chart:
    position = np.arange(scores.shape[1])
    chart = Chart(Axis(f"point of {name}", position), Axis("normalized index", [0, 1]), width=680, height=235)
    for label, style in zip(top_labels, ("line", "line second", "line third", "line fourth"), strict=False):
        chart.add_line(position, scores.loc[label].where(scores.sum() > 0), style)
        chart.legend[style] = label
    return chart
