"""Evaluations by column: points, outputs, and the source, replicate index, seed, role and cost of each.

NumPy and pandas are imported on use, because commands that only read the store import this module.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vitalfew.data.requests import PointKey, Role

if TYPE_CHECKING:
    import pandas as pd

    from vitalfew.utils.arrays import Vector

# One row for each point and one column for each variable, in physical units. A table of requested points may
# also have the columns REPLICATE and ROLE.
type Points = pd.DataFrame

# The columns of `Dataset.metadata`. See `EvaluationRequest` and `Observation` for their meanings.
SOURCE = "_source"
REPLICATE = "_replicate"
SEED = "_seed"
ROLE = "_role"
COST = "_cost"
METADATA_DEFAULTS = {SOURCE: "", REPLICATE: 0, SEED: None, ROLE: Role.UNKNOWN.value, COST: 1.0}


def build_column_keys(columns: Mapping[str, Sequence[Any]]) -> list[PointKey]:
    """Return one tuple for each row of `columns`, with the values in the order of their sorted names."""
    return list(zip(*(columns[name] for name in sorted(columns)), strict=True))


def build_point_keys(points: Points) -> list[PointKey]:
    """Return one hashable key for each row of `points`."""
    return build_column_keys({name: column.tolist() for name, column in points.items()})


def get_replicate_indices(table: pd.DataFrame) -> Vector:
    """Return the replicate index of each row of `table`, which is 0 where the table has none."""
    import numpy as np

    if REPLICATE not in table:
        return np.zeros(len(table), int)
    return np.nan_to_num(table[REPLICATE].to_numpy(float)).astype(int)


def assign_replicate_indices(table: pd.DataFrame, indices: Any) -> pd.DataFrame:
    """Return a copy of `table` whose last column is REPLICATE, with the value or values `indices`."""
    import pandas as pd

    # `DataFrame.assign` warns of fragmentation for a table of many variables.
    column = pd.Series(indices, table.index, int, REPLICATE)
    return pd.concat([table.drop(columns=REPLICATE, errors="ignore"), column], axis=1)


def infer_replicate_indices(points: Points) -> list[int]:
    """Return, for each row of `points`, the number of equal rows before it."""
    counts, indices = Counter[PointKey](), []
    for key in build_point_keys(points):
        indices.append(counts[key])
        counts[key] += 1
    return indices


def concat_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the rows of `tables`, with the columns in the order of the widest table.

    A table in which a vector output always failed has a single empty column for it. That column is dropped
    if another table has the vector's elements.
    """
    import pandas as pd

    result = pd.concat(tables)
    if all(table.columns.equals(result.columns) for table in tables):
        return result
    widest_columns = max(tables, key=lambda table: len(table.columns)).columns
    order = [*widest_columns, *result.columns.difference(widest_columns, sort=False)]
    return result[[name for name in order if f"{name}[0]" not in result or result[name].notna().any()]]


@dataclass(frozen=True, eq=False)
class Dataset:
    """A set of evaluations, one in each row of three tables that share their index.

    Attributes
    ----------
    points : DataFrame of shape (evaluations, variables)
    outputs : DataFrame of shape (evaluations, outputs)
        NaN where an output failed.
    metadata : DataFrame or None
        Any of the columns of `METADATA_DEFAULTS`. An absent column has its default value in every row.
    """

    points: Points
    outputs: pd.DataFrame
    metadata: pd.DataFrame | None = None

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Any) -> Dataset:
        """Return the evaluations at the positions `rows`."""
        metadata = None if self.metadata is None else self.metadata.iloc[rows]
        return Dataset(self.points.iloc[rows], self.outputs.iloc[rows], metadata)

    def __add__(self, other: Dataset) -> Dataset:
        """Return these evaluations followed by those of `other`."""
        import pandas as pd

        if not len(self):
            return other
        metadata = None
        if self.metadata is not None or other.metadata is not None:
            metadata = pd.concat([self._complete_metadata(), other._complete_metadata()])
        points = pd.concat([self.points, other.points])
        return Dataset(points, concat_tables([self.outputs, other.outputs]), metadata)

    def with_index(self, index: Any) -> Dataset:
        """Return the same evaluations with the row labels `index`."""
        metadata = None if self.metadata is None else self.metadata.set_axis(index)
        return Dataset(self.points.set_axis(index), self.outputs.set_axis(index), metadata)

    def assign_negative_index(self) -> Dataset:
        """Return the same evaluations labelled up to -1, as those that precede a loop's requests are."""
        return self.with_index(range(-len(self), 0))

    def _complete_metadata(self) -> pd.DataFrame:
        import pandas as pd

        if self.metadata is not None and len(self.metadata.columns) == len(METADATA_DEFAULTS):
            return self.metadata
        return pd.DataFrame({name: self.get_metadata(name) for name in METADATA_DEFAULTS}, self.points.index)

    def get_metadata(self, name: str) -> Vector:
        """Return the column `name` of the metadata, which is SOURCE, REPLICATE, SEED, ROLE or COST."""
        import numpy as np

        if self.metadata is not None and name in self.metadata:
            return self.metadata[name].to_numpy()
        return np.full(len(self), METADATA_DEFAULTS[name])

    @property
    def replicate_indices(self) -> Vector:
        return self.get_metadata(REPLICATE).astype(int)

    @property
    def is_imported(self) -> Vector:
        return self.get_metadata(ROLE) == Role.IMPORTED.value

    @property
    def columns(self) -> dict[str, Any]:
        """Every variable and output as an array by name, as expressions take them."""
        return {
            name: column.to_numpy() for table in (self.points, self.outputs) for name, column in table.items()
        }

    def to_frame(self) -> pd.DataFrame:
        """Return the points, the outputs and the replicate indices as one table."""
        return assign_replicate_indices(self.points.join(self.outputs), self.replicate_indices)

    def build_replicates(self, rows: Sequence[int], pending: Points | None = None) -> Points:
        """Return points that request one more evaluation at each of the positions `rows`, which may repeat.

        Each point gets the next replicate index that no evaluation and no row of `pending` has.
        """
        is_evaluated = ~self.is_imported
        requests = [(self.points[is_evaluated], self.replicate_indices[is_evaluated])]
        if pending is not None and len(pending):
            requests.append((pending[list(self.points)], get_replicate_indices(pending)))
        next_indices: dict[PointKey, int] = {}
        for points, indices in requests:
            for key, index in zip(build_point_keys(points), indices.tolist(), strict=True):
                next_indices[key] = max(next_indices.get(key, 0), index + 1)
        points, new_indices = self.points.iloc[list(rows)], []
        for key in build_point_keys(points):
            new_indices.append(next_indices.get(key, 0))
            next_indices[key] = new_indices[-1] + 1
        return assign_replicate_indices(points, new_indices)

    def drop_superseded(self) -> Dataset:
        """Return the dataset without the imported rows at whose points the simulator has been evaluated."""
        import numpy as np

        is_imported = self.is_imported
        if not is_imported.any():
            return self
        evaluated_keys = set(build_point_keys(self.points[~is_imported]))
        is_evaluated = np.array([key in evaluated_keys for key in build_point_keys(self.points)])
        return self[np.flatnonzero(~(is_imported & is_evaluated))]
