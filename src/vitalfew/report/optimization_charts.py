"""The charts of an optimization: its progress, a front, and a fit."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.variables import Variable
from vitalfew.report.chart import Axis, Chart, truncate_middle
from vitalfew.utils.arrays import Matrix, Vector

HALF_WIDTH_SIZE: dict[str, Any] = {"width": 460, "height": 300}
# The limits of the parallel coordinates plot, and its size and margins in pixels.
MAX_VARIABLE_AXES = 14
MAX_LINES = 150
WIDTH = 940
HEIGHT = 300
SIDE_MARGIN = 50
TOP_MARGIN = 44
BOTTOM_MARGIN = 22


def build_progress_chart(
    title: str, values: Vector, is_feasible: Vector, best: Vector, screening_count: int, *, log: bool
) -> Chart:
    """Return each call's objective in `values`, and the running `best`, against the call's number."""
    call_numbers = np.arange(1, len(values) + 1)
    finite_values = values[np.isfinite(values)]
    central_range = np.quantile(finite_values, [0.05, 0.95]) if len(finite_values) else np.empty(0)
    y_axis = Axis(title, np.r_[central_range, best], log=log)
    chart = Chart(Axis("call", call_numbers), y_axis, width=680, height=260)
    chart.legend = {"dots solid": "feasible", "crosses": "infeasible", "line second": "best so far"}
    if screening_count:
        chart.caption = "The optimizer's calls start at the dashed line."
        chart.add_line([screening_count + 0.5] * 2, [y_axis.low, y_axis.high], "guide")
    chart.add_crosses(call_numbers[~is_feasible], values[~is_feasible])
    chart.add_points(call_numbers[is_feasible], values[is_feasible], "dots solid")
    is_corner = (best != np.r_[np.nan, best[:-1]]) | (call_numbers == len(call_numbers))
    is_corner &= np.isfinite(best)
    return chart.add_line(*_build_staircase(call_numbers[is_corner], best[is_corner]), "line second")


def _build_staircase(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """Return the vertices of a line that holds each of `y` until the next of `x`."""
    return np.repeat(x, 2)[1:], np.repeat(y, 2)[:-1]


def build_front_charts(
    names: list[str], values: Matrix, is_feasible: Vector, front: pd.DataFrame, knee: int | None
) -> list[Chart]:
    """Return a chart for each pair of objectives, spanning the front and the central 80% of the calls."""
    is_finite = np.isfinite(values).all(axis=1)
    central_ranges = np.quantile(values[is_finite], [0.1, 0.9], axis=0).T
    axes = [
        Axis(name, np.r_[front[name], limits]) for name, limits in zip(names, central_ranges, strict=True)
    ]
    charts = []
    for i, j in combinations(range(len(names)), 2):
        chart, x, y = Chart(axes[i], axes[j], **HALF_WIDTH_SIZE), front[names[i]], front[names[j]]
        chart.legend = {"dots big": "front", "dots big second": "knee", "dots faint": "dominated"}
        chart.add_points(values[is_feasible, i], values[is_feasible, j], "dots faint")
        if (is_finite & ~is_feasible).any():
            chart.add_crosses(values[~is_feasible, i], values[~is_feasible, j])
            chart.legend["crosses"] = "infeasible"
        chart.add_points(x, y, "dots big")
        if knee is not None:
            chart.add_points([x[knee]], [y[knee]], "dots big second")
        charts.append(chart)
    return charts


def build_hypervolume_chart(fractions: Vector) -> Chart:
    """Return the front's hypervolume after each call, given as `fractions` of the final one."""
    call_numbers = np.arange(1, len(fractions) + 1)
    caption = "The front's growth. Where the line still rises at the end, more calls would help."
    y_axis = Axis("hypervolume (% of final)", [0, 100])
    chart = Chart(Axis("call", call_numbers), y_axis, caption, **HALF_WIDTH_SIZE)
    is_corner = (np.diff(fractions, prepend=-1) > 0) | (call_numbers == len(call_numbers))
    return chart.add_line(*_build_staircase(call_numbers[is_corner], 100 * fractions[is_corner]))


@dataclass(frozen=True)
class ParallelCoordinates:
    """The geometry that the template `front.html` renders."""

    # Each axis's position, name, and the labels of its top and bottom.
    axes: list[tuple[float, str, str, str]]
    # Each design point's path, and its percentile in the first objective. The knee has none.
    lines: list[tuple[str, int | None]]
    size = (WIDTH, HEIGHT, TOP_MARGIN, HEIGHT - BOTTOM_MARGIN)


def build_parallel_coordinates(
    front: pd.DataFrame, objectives: list[str], variables: list[Variable], knee: int
) -> ParallelCoordinates:
    """Return the plot of `front`. An objective's axis spans the front, and a variable's its whole range."""
    limits: list[tuple[str, Any, Any]] = [(name, front[name].min(), front[name].max()) for name in objectives]
    fractions = [(front[name].to_numpy() - low) / (high - low or 1) for name, low, high in limits]
    for variable in variables[:MAX_VARIABLE_AXES]:
        levels = variable.choices or variable.bounds
        limits.append((variable.name, levels[0], levels[-1]))
        low, high = variable.to_coordinates([levels[0], levels[-1]])
        fractions.append((variable.to_coordinates(front[variable.name]) - low) / (high - low))
    positions = np.linspace(SIDE_MARGIN, WIDTH - SIDE_MARGIN, len(limits)).round(1).tolist()
    axes = [
        (x, truncate_middle(name, 16), _format_axis_limit(high), _format_axis_limit(low))
        for x, (name, low, high) in zip(positions, limits, strict=True)
    ]
    heights = HEIGHT - BOTTOM_MARGIN - (HEIGHT - BOTTOM_MARGIN - TOP_MARGIN) * np.transpose(fractions)
    paths = ["M" + " ".join(f"{x:g} {y:.1f}" for x, y in zip(positions, row, strict=True)) for row in heights]
    rows = range(0, len(paths), len(paths) // MAX_LINES + 1)
    lines = [(paths[row], 100 * row // max(len(paths) - 1, 1)) for row in rows]
    return ParallelCoordinates(axes, [*lines, (paths[knee], None)])


def _format_axis_limit(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else truncate_middle(str(value), 9)


def build_calibration_charts(table: pd.DataFrame, max_curves: int) -> list[Chart]:
    """Return a fit chart and a residual chart for each curve, and for all the scalar outputs together."""
    charts = []
    is_scalar = table.groupby("output")["point"].transform("size") == 1
    for name, rows in list(table[~is_scalar].groupby("output", sort=False))[:max_curves]:
        charts += _build_curve_charts(str(name), rows)
    if is_scalar.any():
        charts += _build_scalar_charts(table[is_scalar])
    return charts


def _build_curve_charts(name: str, rows: pd.DataFrame) -> list[Chart]:
    positions = rows["point"]
    x_axis = Axis(f"point of {name}", positions)
    chart = Chart(x_axis, Axis(name, [*rows["measured"], *rows["fitted"]]), **HALF_WIDTH_SIZE)
    chart.legend = {"dots big": "measured", "line second": "fitted"}
    chart.add_points(positions, rows["measured"], "dots big")
    chart.add_line(positions, rows["fitted"], "line second")
    return [
        chart,
        _build_residual_chart(x_axis, positions, rows["residual"], rows["noise"], "fitted - measured"),
    ]


def _build_scalar_charts(rows: pd.DataFrame) -> list[Chart]:
    axis_values = [*rows["measured"], *rows["fitted"]]
    chart = Chart(Axis("measured", axis_values), Axis("fitted", axis_values), **HALF_WIDTH_SIZE)
    diagonal = [min(axis_values), max(axis_values)]
    chart.add_line(diagonal, diagonal, "guide").add_points(rows["measured"], rows["fitted"], "dots big")
    for row in rows.to_dict("records"):
        chart.add_label(row["measured"], row["fitted"], row["output"])
    positions = np.arange(len(rows))
    x_axis = Axis("output", positions, names=list(rows["output"]))
    to_percent = 100 / rows["measured"].abs().where(rows["measured"] != 0)
    residuals, noise = rows["residual"] * to_percent, rows["noise"] * to_percent
    return [chart, _build_residual_chart(x_axis, positions, residuals, noise, "residual (%)")]


def _build_residual_chart(
    x: Axis, positions: Any, residuals: pd.Series, noise: pd.Series, title: str
) -> Chart:
    caption = "They should show no pattern. The dashed lines are twice the noise."
    chart = Chart(x, Axis(title, [0, *residuals, *(2 * noise), *(-2 * noise)]), caption, **HALF_WIDTH_SIZE)
    chart.add_line(positions, 2 * noise, "guide").add_line(positions, -2 * noise, "guide")
    return chart.add_points(positions, residuals, "dots big")
