"""Real columns derived from complex ones: real(z), imag(z), abs(z) and angle(z)."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from vitalfew.tables.names import build_name_matcher
from vitalfew.tables.read import FileTable
from vitalfew.utils.errors import InputError

_PART = re.compile(r"\s*(real|imag|abs|angle)\s*\(\s*`?(.+?)`?\s*\)\s*", re.IGNORECASE)


def get_complex_column_name(name: str) -> str:
    """Return z for a `name` such as real(z), and any other `name` unchanged."""
    match = _PART.fullmatch(name)
    return match[2] if match else name


def resolve_complex_parts(table: FileTable, queries: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the columns that `queries` select, and the complex columns whose parts were added to `table`."""
    names, complex_names = [], []
    for query in queries:
        match = _PART.fullmatch(query)
        # The file may already have the part, under that name.
        if not match or ("*" not in query and any(map(build_name_matcher([query]), table.columns))):
            names += table.find_columns([query])
            continue
        function_name = match[1].lower()
        for complex_name in table.find_columns([match[2]]):
            column = table.columns[complex_name]
            if not is_numeric_dtype(column.values):
                raise InputError(f"'{query}' needs numbers, but {complex_name} holds text.")
            values = column.values.to_numpy(complex, na_value=np.nan)
            part = pd.Series(getattr(np, function_name)(values), table.index).mask(np.isnan(values))
            names.append(f"{function_name}({complex_name})")
            table.columns[names[-1]] = replace(column, values=part)
            complex_names.append(complex_name)
    return list(dict.fromkeys(names)), complex_names
