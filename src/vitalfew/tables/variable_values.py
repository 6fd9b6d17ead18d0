"""Parsing a cell as the value of a declared variable."""

from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.variables import Variable
from vitalfew.tables.cells import format_cell

BOOLEAN_SPELLINGS = {True: ("1", "yes"), False: ("0", "no")}


def parse_variable_value(variable: Variable, cell: Any) -> Any:
    """Return the value of `variable` that `cell` represents, or None. An exact spelling is preferred."""
    if variable.choices:
        text = format_cell(cell)
        folded_text = text.removeprefix("'").lower()
        exact_matches = (choice for choice in variable.choices if format_cell(choice) == text)
        loose_matches = (choice for choice in variable.choices if folded_text in _list_spellings(choice))
        return next(exact_matches, next(loose_matches, None))
    number = pd.to_numeric(cell, errors="coerce")
    if not np.isfinite(number):
        return None
    return int(number) if variable.is_integer and not number % 1 else float(number)


def _list_spellings(choice: Any) -> tuple[str, ...]:
    return format_cell(choice).lower(), *(BOOLEAN_SPELLINGS[choice] if isinstance(choice, bool) else ())
