"""A table of points whose rows keep each column's type."""

from collections.abc import Hashable, Iterable
from typing import Any, override

import pandas as pd


class PointTable(pd.DataFrame):
    """A DataFrame whose rows hold Python objects if its columns have different types.

    pandas converts a row to one type, so beside a float an integer would reach a model as `3.0`. Columns
    are ordinary NumPy arrays.
    """

    @property
    def _constructor(self) -> type[PointTable]:
        return PointTable

    def _to_row_source(self) -> pd.DataFrame:
        plain = pd.DataFrame(self)
        return plain.astype(object) if plain.dtypes.nunique() > 1 else plain

    @override
    def iterrows(self) -> Iterable[tuple[Hashable, pd.Series]]:
        return self._to_row_source().iterrows()

    @override
    def apply(self, func: Any, axis: Any = 0, *args: Any, **kwargs: Any) -> Any:
        source = (
            self._to_row_source() if axis in (1, "columns") and not kwargs.get("raw") else pd.DataFrame(self)
        )
        return source.apply(func, axis, *args, **kwargs)

    @override
    def xs(self, key: Any, axis: Any = 0, *args: Any, **kwargs: Any) -> Any:
        """Return a cross-section. `loc` takes a row through this method."""
        result = super().xs(key, axis, *args, **kwargs)
        if isinstance(result, pd.Series) and axis in (0, "index"):
            return self._ixs(self.index.get_loc(key))
        return result

    @override
    def _ixs(self, i: int, axis: Any = 0) -> pd.Series:
        """Return a row or column by position. `iloc` takes a row through this method."""
        return super()._ixs(i, axis) if axis else self.iloc[[i]]._to_row_source().iloc[0]
