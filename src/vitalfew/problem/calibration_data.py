"""The measurements that a calibration fits, and the misfit of an evaluation.

Residuals are in units of their noise, where that is stated. Each group of the others has one unknown noise,
and at its maximum-likelihood value, minus twice the log likelihood is, up to a constant,

    misfit = Σ (residual / noise)² + Σ n log(mean squared residual of a group of n)

With only one kind of noise, the misfit is the RMS residual, which has the same minimum.
"""

import ast
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from vitalfew.problem.expressions import ArrayNode, Expression, VectorConstant
from vitalfew.utils.errors import InputError, format_count, format_unknown_name

# An output with fewer measurements shares another's noise estimate, in proportion to its magnitude.
MIN_MEASUREMENTS_FOR_NOISE = 8
# Keeps the logarithm of an exact fit finite.
MIN_MEAN_SQUARE = 1e-24

# None where a point was not measured.
type Values = tuple[float | None, ...]


class FileValues(tuple[float | None, ...]):
    """Measurements that were read from a file. Its other columns serve only a check, and are not stored."""

    other_columns: Mapping[str, Values]


@dataclass(frozen=True)
class MeasuredOutput:
    name: str
    values: Values
    # On the scale of `transform`, as the residuals are.
    noise: tuple[float, ...] | None = None
    transform: str | None = None
    # The vector output to interpolate on, and its value at each measurement.
    axis: str | None = None
    coordinates: Values = ()

    def __post_init__(self) -> None:
        if self.axis and len(self.coordinates) != len(self.values):
            raise InputError(
                f"match.{self.name} has {format_count(len(self.values), 'value')}, but "
                f"{format_count(len(self.coordinates), 'coordinate')} on the axis {self.axis}."
            )
        for index, value in enumerate(self.values):
            if value is not None and self.axis and self.coordinates[index] is None:
                raise InputError(f"match.{self.name}[{index}] = {value:g} has no coordinate on {self.axis}.")
            if value is not None and self.transform and value <= 0:
                raise InputError(
                    f'match.{self.name}[{index}] is {value:g}, but transform = "{self.transform}" needs '
                    "positive measurements. Replace it with nan to exclude it, or remove the transform."
                )
        if not self.measured_indices:
            raise InputError(f"match.{self.name} has no measurement.")

    @property
    def file_columns(self) -> Mapping[str, Values]:
        return self.values.other_columns if isinstance(self.values, FileValues) else {}

    @cached_property
    def measured_indices(self) -> list[int]:
        """The indices of the measured points, in the order of the axis if there is one."""
        indices = [i for i, value in enumerate(self.values) if value is not None]
        return sorted(indices, key=lambda i: self.coordinates[i] or 0.0) if self.axis else indices

    @cached_property
    def scaled_values(self) -> tuple[float, ...]:
        """The measurements at `measured_indices`, on the scale of `transform`."""
        scale = getattr(math, self.transform) if self.transform else float
        return tuple(scale(self.values[i] or 0.0) for i in self.measured_indices)

    @cached_property
    def magnitude(self) -> float:
        """The scale of relative errors: the RMS measurement, or 1 for logarithms."""
        if self.transform:
            return 1.0
        return math.hypot(*self.scaled_values) / len(self.measured_indices) ** 0.5 or 1.0


@dataclass(frozen=True)
class CalibrationData:
    outputs: tuple[MeasuredOutput, ...]
    # The outputs that constraints or derived outputs read, and that therefore keep every point.
    referenced: frozenset[str] = frozenset()

    @classmethod
    def from_outputs(cls, outputs: Sequence[MeasuredOutput], noise: Mapping[str, Any]) -> CalibrationData:
        """Attach to `outputs` their stated `noise`, whose entries are numbers or sequences."""
        names = [output.name for output in outputs]
        for name in noise:
            if name not in names:
                raise InputError(f"noise: {format_unknown_name('matched output', name, names)}")
        return cls(
            tuple(replace(output, noise=_parse_noise(output, noise.get(output.name))) for output in outputs)
        )

    def bind_outputs(
        self, transforms: Mapping[str, str | None], referenced: Collection[str]
    ) -> CalibrationData:
        """Return a copy with the outputs' declared `transforms`, and more `referenced` names."""
        outputs = tuple(
            replace(output, transform=output.transform or transforms.get(output.name.partition("[")[0]))
            for output in self.outputs
        )
        return CalibrationData(outputs, self.referenced | {name.partition("[")[0] for name in referenced})

    def get_vector_name(self, output: MeasuredOutput) -> str:
        """Return the name of the vector to compare. An interpolated one replaces an unreferenced original."""
        if output.axis and output.name in self.referenced:
            return f"{output.name}@{output.axis}"
        return output.name

    @cached_property
    def interpolated_names(self) -> list[str]:
        return [self.get_vector_name(output) for output in self.outputs if output.axis]

    def get_measured_indices(self, name: str, length: int) -> list[int] | None:
        """Return the indices to keep of the vector `name` with this `length`, or None to keep all."""
        for output in self.outputs:
            if (
                self.get_vector_name(output) == name
                and len(output.measured_indices) < len(output.values) == length
            ):
                return None if name in self.referenced else sorted(output.measured_indices)
        return None

    @cached_property
    def unused_axes(self) -> set[str]:
        """The axes that serve only to interpolate. They are not kept, so their length may vary."""
        axes = {output.axis for output in self.outputs if output.axis}
        return axes - self.referenced - {output.name for output in self.outputs}

    @property
    def alignment_key(self) -> list[Any]:
        """All that the parsing of an evaluation depends on. It is empty if no output needs alignment."""
        return [
            [
                output.name,
                output.measured_indices,
                output.axis,
                output.coordinates,
                output.transform,
                output.file_columns,
                sorted(self.referenced),
            ]
            for output in self.outputs
            if len(output.measured_indices) < len(output.values) or output.axis or output.file_columns
        ]

    def build_prediction(self, output: MeasuredOutput) -> Expression:
        """Return the expression of the simulator's values at the measured indices, after the transform."""
        name = self.get_vector_name(output)
        tree: ast.expr = ast.Name(name)
        if output.measured_indices != list(range(len(output.values))):
            tree = ArrayNode([ast.Name(f"{name}[{index}]") for index in output.measured_indices])
        return Expression("match").with_tree(
            _build_call(output.transform, tree) if output.transform else tree
        )

    @cached_property
    def noise_groups(self) -> list[list[MeasuredOutput]]:
        """The outputs without stated noise, grouped by shared estimate. Short outputs join the longest."""
        unstated = sorted(
            (output for output in self.outputs if not output.noise),
            key=lambda output: -len(output.measured_indices),
        )
        groups = [[output] for output in unstated[:1]]
        for output in unstated[1:]:
            if len(output.measured_indices) < MIN_MEASUREMENTS_FOR_NOISE:
                groups[0].append(output)
            else:
                groups.append([output])
        return groups

    def get_residual_units(self, output: MeasuredOutput) -> tuple[float, ...]:
        """Return the divisor of each residual of `output`. A sole output of unknown noise has 1."""
        if output.noise:
            return tuple(output.noise[index] for index in output.measured_indices)
        return (output.magnitude if len(self.outputs) > 1 else 1.0,) * len(output.measured_indices)

    @cached_property
    def misfit(self) -> Expression:
        stated = [output for output in self.outputs if output.noise]
        if len(self.noise_groups) + bool(stated) == 1:
            tree = _build_call("sqrt", self._build_mean_square(self.outputs))
        else:
            terms = (
                [_build_product(_count_measurements(stated), self._build_mean_square(stated))]
                if stated
                else []
            )
            for group in self.noise_groups:
                square = ast.BinOp(self._build_mean_square(group), ast.Add(), ast.Constant(MIN_MEAN_SQUARE))
                terms.append(_build_product(_count_measurements(group), _build_call("log", square)))
            tree = reduce(lambda a, b: ast.BinOp(a, ast.Add(), b), terms)
        return Expression("match").with_tree(tree)

    def _build_mean_square(self, outputs: Sequence[MeasuredOutput]) -> ast.expr:
        squares = []
        for output in outputs:
            weights = VectorConstant(tuple(1 / unit for unit in self.get_residual_units(output)))
            residuals = ast.BinOp(
                self.build_prediction(output).tree, ast.Sub(), VectorConstant(output.scaled_values)
            )
            squares.append(ast.BinOp(ast.BinOp(residuals, ast.Mult(), weights), ast.Pow(), ast.Constant(2)))
        return _build_product(1 / _count_measurements(outputs), _build_call("sum", *squares))

    def check_lengths(self, columns: Sequence[str]) -> None:
        """Raise InputError unless the output `columns` of an evaluation have one value per measurement."""
        for output in self.outputs:
            count = sum(output.name in (name, name.rpartition("[")[0], f"{name}[0]") for name in columns)
            if not count:
                raise InputError(f"optimize.match: {format_unknown_name('output', output.name, columns)}")
            if count != len(output.values) and not output.axis:
                raise InputError(
                    f"optimize.match has {format_count(len(output.values), 'measurement')} of {output.name}, "
                    f"but the black box gives {format_count(count, 'value')}. It must give one for each, "
                    "in order, or else the match must name an axis to interpolate on."
                )


def _parse_noise(output: MeasuredOutput, noise: float | Values | None) -> tuple[float, ...] | None:
    """Return one standard deviation per value of `output`. An unmeasured point needs none."""
    if noise is None:
        return None
    count, is_scalar = len(output.values), isinstance(noise, int | float)
    stds = (noise,) * count if isinstance(noise, int | float) else noise
    if len(stds) != count:
        raise InputError(
            f"noise.{output.name} has {format_count(len(stds), 'value')}, but should be one positive number, "
            f"or {count} of them."
        )
    for index in output.measured_indices:
        if (stds[index] or 0) <= 0:
            label = output.name if is_scalar else f"{output.name}[{index}]"
            value = "nan" if stds[index] is None else f"{stds[index]:g}"
            raise InputError(f"noise.{label} is {value}, but a standard deviation should be positive.")
    return tuple(std or 1.0 for std in stds)


def _count_measurements(outputs: Sequence[MeasuredOutput]) -> int:
    return sum(len(output.measured_indices) for output in outputs)


def _build_call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function), list(arguments), [])


def _build_product(factor: float, tree: ast.expr) -> ast.expr:
    return ast.BinOp(ast.Constant(factor), ast.Mult(), tree)
