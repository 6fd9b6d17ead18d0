"""Derived outputs, the columns of vector outputs, and output transforms."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vitalfew.problem.expressions import Expression, resolve_negative_index
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.utils.errors import InputError

# For each value of `transform`: the function and its inverse.
OUTPUT_TRANSFORMS: dict[str, tuple[Any, Any]] = {
    "log": (np.log, np.exp),
    "log10": (np.log10, lambda value: 10.0**value),
}


def get_base_name(column: str) -> str:
    """Return the name of the output that `column` belongs to: `y` for `y[3]`."""
    return column.rpartition("[")[0] if column.endswith("]") else column


def find_matching_columns(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Return the `columns` that `names` refer to, as scalars, whole vectors or vector elements."""
    requested, columns = set(names), list(columns)
    requested |= {column for name in requested for column in resolve_negative_index(name, columns)}
    return [column for column in columns if requested & {column, get_base_name(column), f"{column}[0]"}]


def compute_derived_outputs(
    specs: Mapping[str, OutputSpec], columns: Mapping[str, Any], row_count: int
) -> dict[str, Any]:
    """Evaluate each output of `specs` that has an expression, giving an array of shape (row_count,).

    An expression may use `columns` and earlier derived outputs. It is NaN where any of its operands is.
    """
    derived: dict[str, Any] = {}
    for name, spec in specs.items():
        if not spec.expression:
            continue
        expression, available = Expression(spec.expression), {**columns, **derived}
        values = expression.evaluate(available)
        if np.iscomplexobj(values):
            raise InputError(f"'{spec.expression}' is complex. Take its real(), imag() or abs().")
        values = np.broadcast_to(values, row_count).astype(float)
        for operand in find_matching_columns(expression.names, available):
            # Unlike `np.isnan`, self-inequality also works on columns of choices.
            values[available[operand] != available[operand]] = np.nan
        derived[name] = values
    return derived


def transform_output(
    specs: Mapping[str, OutputSpec], column: str, values: Any, *, inverse: bool = False
) -> Any:
    """Apply the transform that `specs` declares for `column`, or its `inverse`, to `values`."""
    spec = specs.get(column) or specs.get(get_base_name(column))
    if spec is None or spec.transform is None:
        return values
    forward, backward = OUTPUT_TRANSFORMS[spec.transform]
    with np.errstate(all="ignore"):
        return backward(values) if inverse else forward(values)
