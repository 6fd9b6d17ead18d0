"""Small SVG charts. A report has hundreds, which matplotlib would take seconds and megabytes to draw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import numpy as np

from vitalfew.utils.arrays import Vector

MAX_POINTS = 400
# In pixels, around the plot area.
LEFT_MARGIN = 52
RIGHT_MARGIN = 14
TOP_MARGIN = 8
BOTTOM_MARGIN = 38
# In pixels, the space that a point's label needs.
LABEL_WIDTH = 70
LABEL_HEIGHT = 11
CROSS_MARKER = "m-2.5-2.5l5 5m0-5l-5 5"


class Axis:
    def __init__(
        self, title: str, values: Any, *, log: bool = False, names: Sequence[Any] | None = None
    ) -> None:
        """An axis that spans `values`. With `names`, the values are positions among them."""
        self.title, self.log, self.names = title, log, names
        scaled_values = self._apply_scale(values)
        scaled_values = scaled_values[np.isfinite(scaled_values)]
        low, high = (scaled_values.min(), scaled_values.max()) if len(scaled_values) else (0.0, 1.0)
        margin = 0.05 * (high - low if high > low else abs(high))
        if names or not margin:
            margin = 0.5
        self.low, self.high = low - margin, high + margin

    def _apply_scale(self, values: Any) -> Vector:
        with np.errstate(all="ignore"):
            return np.log10(np.asarray(values, float)) if self.log else np.asarray(values, float)

    def normalize_values(self, values: Any) -> Vector:
        """Return the positions of `values` along the axis, from 0 to 1."""
        return (self._apply_scale(values) - self.low) / (self.high - self.low)

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Return at most four round values, with their labels."""
        if self.names:
            step = ceil(len(self.names) / 4)
            return [(float(i), truncate_middle(str(name), 9)) for i, name in enumerate(self.names)][::step]
        if self.log and self.high - self.low > 0.8:
            powers = np.arange(np.floor(self.low), np.ceil(self.high) + 1)
            values = np.outer(10.0**powers, [1, 3] if self.high - self.low < 2 else [1]).ravel()
            values = values[(self.normalize_values(values) >= 0) & (self.normalize_values(values) <= 1)]
            return [(value, _format_tick(value, 1)) for value in values[:: ceil(len(values) / 4)]]
        low, high = 10.0 ** np.array([self.low, self.high]) if self.log else (self.low, self.high)
        steps = 10.0 ** np.floor(np.log10((high - low) / 4)) * np.array([1, 2, 5, 10])
        step = steps[np.argmax((high - low) / steps <= 4.2)]
        digits = int(np.log10(max(abs(low), abs(high), step) / step)) + 2
        values = np.arange(np.ceil(low / step), np.floor(high / step) + 1) * step + 0.0
        return [(value, _format_tick(value, digits)) for value in values]


def _format_tick(value: float, digits: int) -> str:
    text = f"{value:.{max(digits, 4)}g}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    head_length = max_length // 2
    tail_length = max_length - head_length - 1
    return f"{text[:head_length]}…{text[-tail_length:]}"


@dataclass
class Chart:
    """The geometry of a chart. The template `chart.html` renders it, and escapes every label."""

    x: Axis
    y: Axis
    caption: str = ""
    width: int = 250
    height: int = 190
    paths: list[tuple[str, str]] = field(default_factory=list)
    labels: list[tuple[float, float, str, str]] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)

    @property
    def frame(self) -> tuple[int, int, int, int]:
        return LEFT_MARGIN, TOP_MARGIN, self.width - RIGHT_MARGIN, self.height - BOTTOM_MARGIN

    def _to_pixels(self, x: Any, y: Any) -> list[list[float]]:
        left, top, right, bottom = self.frame
        points = np.column_stack(
            [
                left + (right - left) * self.x.normalize_values(x),
                bottom - (bottom - top) * self.y.normalize_values(y),
            ]
        )
        return points[np.isfinite(points).all(axis=1)].round(1).tolist()

    def add_points(self, x: Any, y: Any, style: str = "dots", marker: str = "h0") -> Chart:
        """Add `marker` at up to `MAX_POINTS` of the finite points, with the CSS class `style`."""
        points = self._to_pixels(x, y)
        points = points[:: len(points) // MAX_POINTS + 1]
        self.paths.append(
            (style, "".join(f"M{pixel_x:g} {pixel_y:g}{marker}" for pixel_x, pixel_y in points))
        )
        return self

    def add_crosses(self, x: Any, y: Any) -> Chart:
        """Add points that differ from the others by shape, and so without relying on colour."""
        return self.add_points(x, y, "crosses", CROSS_MARKER)

    def build_legend_entries(self) -> Iterator[tuple[str, str, str]]:
        """Yield the style, a sample path and the text of each entry."""
        for style, text in self.legend.items():
            if style == "crosses":
                yield style, f"M8 4{CROSS_MARKER}", text
            else:
                yield style, "M8 4h0" if "dots" in style else "M0 4h16", text

    def add_line(self, x: Any, y: Any, style: str = "line") -> Chart:
        if points := self._to_pixels(x, y):
            self.paths.append(
                (style, "M" + " ".join(f"{pixel_x:g} {pixel_y:g}" for pixel_x, pixel_y in points))
            )
        return self

    def add_label(self, x: float, y: float, text: str) -> None:
        """Label a point, unless the text would overlap another label."""
        for pixel_x, pixel_y in self._to_pixels([x], [y]):
            for other_x, other_y, *_ in self.labels:
                if abs(pixel_y - other_y) <= LABEL_HEIGHT and abs(pixel_x - other_x) <= LABEL_WIDTH:
                    return
            offset, anchor = (-7, "end") if pixel_x > self.width / 2 else (7, "start")
            self.labels.append((pixel_x + offset, pixel_y, anchor, truncate_middle(text, 20)))

    def compute_x_ticks(self) -> list[tuple[float, str]]:
        left, _, right, _ = self.frame
        return [
            (round(left + (right - left) * float(self.x.normalize_values(value)), 1), text)
            for value, text in self.x.compute_ticks()
        ]

    def compute_y_ticks(self) -> list[tuple[float, str]]:
        _, top, _, bottom = self.frame
        return [
            (round(bottom - (bottom - top) * float(self.y.normalize_values(value)), 1), text)
            for value, text in self.y.compute_ticks()
        ]
