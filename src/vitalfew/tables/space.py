"""Inferring the variables that a table's columns represent."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_integer_dtype

from vitalfew.data.large_tables import compute_column_ranges
from vitalfew.problem.space import Space
from vitalfew.tables.cells import NUMERIC_MISSING_MARKERS, format_cell, normalize_text
from vitalfew.tables.names import find_columns
from vitalfew.utils.errors import InputError


def infer_space(inputs: pd.DataFrame, declared_specs: Mapping[str, Any] | None = None) -> Space:
    """Return variables that span the columns of `inputs`. `declared_specs` adds keys such as their groups."""
    ranges, declared_specs = compute_column_ranges(inputs), declared_specs or {}
    specs = {
        name: _infer_spec(name, column, ranges.get(name), declared_specs.get(name, {}))
        for name, column in inputs.items()
    }
    return Space.from_mapping(specs)


def _infer_spec(
    name: str, column: pd.Series, value_range: tuple[float, float] | None, declared: Mapping[str, Any]
) -> dict[str, Any]:
    spec = {key: value for key, value in declared.items() if key in ("group", "role", "unit", "nominal")}
    if is_bool_dtype(column):
        return spec | {"choices": [False, True]}
    if value_range is None:
        return spec | _infer_categorical_keys(name, column, declared)
    return spec | _infer_numeric_keys(name, column, value_range, declared)


def _infer_categorical_keys(name: str, column: pd.Series, declared: Mapping[str, Any]) -> dict[str, Any]:
    declared_choices = {normalize_text(format_cell(choice)): choice for choice in declared.get("choices", ())}
    labels = sorted(set(map(str, column.dropna().unique())))
    undeclared = [
        label for label in labels if label not in declared_choices and label not in NUMERIC_MISSING_MARKERS
    ]
    if declared_choices and undeclared:
        row = column.index[column == undeclared[0]][0]
        raise InputError(
            f"Row {row} has {name} = '{undeclared[0]}', which is not among its choices "
            f"{list(declared_choices)}."
        )
    if "range" in declared or "distribution" in declared:
        raise InputError(f"Variable '{name}' is declared as a number, but its column holds '{labels[0]}'.")
    # A choice keeps its type if its text equals the column's.
    choices = {label: choice if str(choice) == label else label for label, choice in declared_choices.items()}
    keys: dict[str, Any] = {"choices": list(choices.values()) or labels}
    if "nominal" in declared:
        keys["nominal"] = choices.get(format_cell(declared["nominal"]), declared["nominal"])
    return keys


def _infer_numeric_keys(
    name: str, column: pd.Series, value_range: tuple[float, float], declared: Mapping[str, Any]
) -> dict[str, Any]:
    low, high = value_range
    if not np.isfinite([low, high]).all():
        finite_values = column[np.isfinite(column)]
        if not len(finite_values):
            raise InputError(f"Input '{name}' has no finite value.")
        low, high = finite_values.min(), finite_values.max()
    if declared.get("log") and low <= 0:
        raise InputError(f"Variable '{name}' is on a log scale, but row {column.idxmin()} has {low:g}.")
    # The rows determine the scores. A declared range or nominal value only widens the reported bounds.
    bounds = [float(low), float(high), *declared.get("range", ())]
    if "nominal" in declared:
        bounds.append(declared["nominal"])
    may_be_integer = (is_integer_dtype(column) and not declared.get("range")) or declared.get(
        "integer", False
    )
    is_integer = may_be_integer and not any(bound % 1 for bound in bounds) and max(map(abs, bounds)) < 2**53
    return {"range": (min(bounds), max(bounds)), "log": declared.get("log", False), "integer": is_integer}


def resolve_groups(
    groups: Mapping[str, Sequence[str]], inputs: Collection[str], legend: Mapping[str, str] | None = None
) -> dict[str, dict[str, Any]]:
    """Return the variable key "group" for each of `inputs` that is a member of one of `groups`."""
    specs: dict[str, dict[str, Any]] = {}
    for group, members in groups.items():
        queries = [members] if isinstance(members, str) else map(str, members)
        try:
            names = find_columns(queries, inputs, "input", legend)
        except InputError as error:
            raise InputError(f"Group '{group}': {error}") from None
        for name in names:
            if name in specs:
                raise InputError(f"'{name}' is in two groups, {specs[name]['group']} and {group}.")
            specs[name] = {"group": str(group)}
    return specs
