"""Type aliases for arrays."""

from typing import Any

from numpy.typing import NDArray

Vector = NDArray[Any]
Matrix = NDArray[Any]
# The columns behind each scored name: one for a lone variable, several for a group.
Groups = tuple[tuple[int, ...], ...]
