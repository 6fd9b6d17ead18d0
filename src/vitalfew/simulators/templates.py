"""`{{ name }}` placeholders in input decks and command arguments. All other text passes through untouched."""

import ast
import re
from collections.abc import Collection, Mapping
from math import isfinite, log
from typing import Any

from vitalfew.problem.declarations import Declarations
from vitalfew.problem.expressions import CONSTANTS, ArrayNode, Expression
from vitalfew.utils.errors import InputError, format_unknown_name

PLACEHOLDER = re.compile(r"\{\{(?!\{)([^{}\n]*)\}\}")
# A format may round a value by this share of its range, and no more.
MAX_RELATIVE_ROUNDING = 0.005
# The characters that Nastran reads for a number.
NARROW_FIELD_WIDTH = 16
# The characters that CalculiX and Abaqus read.
WIDE_FIELD_WIDTH = 20


def format_decimal(value: float, width: int | None = None) -> str:
    """Return the shortest decimal that reads back as `value`, or else the nearest that fits `width`."""
    text = repr(value)
    for decimal_places in range(16, 0, -1):
        if len(text) <= NARROW_FIELD_WIDTH:
            break
        # 1e15 is written in full, and 0.00012 with three zeros, where an exponent may be shorter.
        scientific = f"{value:.{decimal_places}e}"
        candidate = min(repr(float(scientific)), re.sub(r"(?<!\.)0+e", "e", scientific), key=len)
        if float(candidate) == value or (width and len(text) > width):
            text = min(text, candidate, key=len)
    return text


class Template:
    """A text with placeholders, each a variable or an expression with an optional format.

    An example is `{{ 2 * R1 : 10.4e }}`. An array is written as its elements, separated by spaces. Error
    messages name `source_name`.
    """

    def __init__(self, text: str, origin: str, inputs: Declarations) -> None:
        self.origin, self._pieces, self._inputs = origin, PLACEHOLDER.split(text), inputs
        self._input_names = input_names = set(inputs.simulator_names.values())
        self._fields: dict[str, tuple[list[str | Expression], str]] = {}
        for field in self._pieces[1::2]:
            body, _, format_spec = (field, "", "") if field.strip() in input_names else field.partition(":")
            self._fields[field] = (self._parse_placeholder(body), format_spec.strip())
        self.names = {
            name
            for sources, _ in self._fields.values()
            for source in sources
            for name in _get_referenced_names(source)
        }

    def _parse_placeholder(self, text: str) -> list[str | Expression]:
        inputs = self._inputs
        # A derived input is written as an expression is: to the width of a narrow field.
        if text.strip() in self._input_names and text.strip() not in inputs.derived:
            return [text.strip()]
        substitutions: dict[str, ast.expr] = {
            name: ast.Name(simulator_name) for name, simulator_name in inputs.simulator_names.items()
        }
        substitutions |= {
            name: ArrayNode([substitutions[element] for element in parts])
            for name, parts in inputs.arrays.items()
        }
        try:
            expression = Expression(text).substitute_names(substitutions)
            parts = expression.split_by_element() or [expression]
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None
        for name in expression.names:
            if name not in self._input_names and name not in CONSTANTS:
                valid_names = [*inputs.specs, *inputs.simulator_names.values()]
                raise InputError(
                    f"{self.origin} has the placeholder {{{{{text}}}}}. "
                    f"{format_unknown_name('variable', name, valid_names)}"
                )
        return [*parts]

    @property
    def unformatted_names(self) -> set[str]:
        """The inputs that appear in a placeholder without a format."""
        unformatted_sources = [
            source for sources, format_spec in self._fields.values() if not format_spec for source in sources
        ]
        return {name for source in unformatted_sources for name in _get_referenced_names(source)}

    def render_point(self, point: Mapping[str, Any]) -> str:
        pieces = self._pieces.copy()
        pieces[1::2] = [
            " ".join(self._format_placeholder(field, source, point)[1] for source in self._fields[field][0])
            for field in pieces[1::2]
        ]
        return "".join(pieces)

    def _format_placeholder(
        self, field: str, source: str | Expression, point: Mapping[str, Any]
    ) -> tuple[Any, str]:
        format_spec = self._fields[field][1]
        if isinstance(source, str):
            value = point[source]
        else:
            value = source.evaluate(point)
            value = value.item() if hasattr(value, "item") else value
            if isinstance(value, float) and all(isinstance(point.get(name), int) for name in source.names):
                value = int(value) if value.is_integer() else value
        if isinstance(value, float) and not re.search(r"[.eEfFgGn%]", format_spec):
            text = format_decimal(float(value), None if isinstance(source, str) else NARROW_FIELD_WIDTH)
            if not format_spec:
                return value, text
            value = float(text)
        try:
            return value, str(value).lower() if isinstance(value, bool) else format(value, format_spec)
        except ValueError as error:
            raise InputError(f"{self.origin}: cannot write {value!r} as {{{{{field}}}}}: {error}.") from None

    def check_formats(self, points: list[dict[str, Any]], logarithmic: Collection[str] = ()) -> None:
        """Raise `InputError` if a format rounds away the differences between `points`.

        For the inputs in `logarithmic`, the error is measured on a log scale.
        """
        for field, (sources, _) in self._fields.items():
            for source in sources:
                formatted = [self._format_placeholder(field, source, point) for point in points]
                self._check_rounding(field, source, formatted, logarithmic)

    def _check_rounding(
        self,
        field: str,
        source: str | Expression,
        formatted: list[tuple[Any, str]],
        logarithmic: Collection[str],
    ) -> None:
        numbers = [(value, text) for value, text in formatted if isinstance(value, float) and isfinite(value)]
        values = [value for value, _ in numbers] or [0.0]
        low, high = min(values), max(values)
        # A value that varies only by floating-point error is a constant.
        value_range = high - low if high - low > 1e-13 * abs(high) else abs(high)
        names = _get_referenced_names(source)
        is_logarithmic = len(names) == 1 and names[0] in logarithmic and 0 < low < high
        for value, text in numbers:
            max_error = MAX_RELATIVE_ROUNDING * (value * log(high / low) if is_logarithmic else value_range)
            if re.fullmatch(r"[-+.\deE ]+", text) and abs(float(text) - value) > max_error:
                raise InputError(
                    f"{self.origin}: {{{{{field}}}}} writes {value:.6g} as '{text}'. Give it more digits."
                )


def _get_referenced_names(source: str | Expression) -> list[str]:
    return [source] if isinstance(source, str) else source.names
