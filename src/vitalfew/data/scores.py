"""The scores of a screening, and their stored form."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

# The fields that are tables of variables by outputs, and the scalar fields. Both are also stored keys.
QUANTITIES = ("scores", "indices", "std", "low", "high", "p_values")
METADATA_FIELDS = ("technique", "reason", "seed", "rows", "failed", "warnings")


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """The fields of `Result`, whose docstring describes them."""

    scores: pd.DataFrame
    indices: pd.DataFrame
    std: pd.DataFrame
    low: pd.DataFrame
    high: pd.DataFrame
    p_values: pd.DataFrame
    unexplained: pd.Series
    variance: pd.Series
    interactions: pd.DataFrame
    technique: str
    reason: str
    seed: int
    rows: int
    failed: int
    warnings: list[str]

    @property
    def significant(self) -> pd.DataFrame:
        return self.scores - 3 * self.std > 0

    @property
    def aggregate(self) -> pd.Series:
        """One score for each variable over all outputs, weighted by their variances: meant for a series."""
        return compute_weighted_scores(self.indices, self.variance)

    def to_table(self) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return the stored form: a table with one row for each output and variable, and its metadata."""
        index = pd.MultiIndex.from_product(self.scores.axes[::-1], names=["output", "variable"])
        table = pd.DataFrame({name: getattr(self, name).to_numpy().T.ravel() for name in QUANTITIES}, index)
        for name in ("unexplained", "variance"):
            table[name] = np.repeat(getattr(self, name).to_numpy(), len(self.scores))
        metadata = {name: getattr(self, name) for name in METADATA_FIELDS}
        return table.reset_index(), metadata | {"interactions": self.interactions.to_dict("list")}

    @classmethod
    def from_table(cls, table: pd.DataFrame, metadata: dict[str, Any]) -> Self:
        """Restore the scores from the result of `to_table`."""
        outputs, variables = list(table["output"].unique()), list(table["variable"].unique())

        def pivot_column(name: str) -> pd.DataFrame:
            return pd.DataFrame(table[name].to_numpy().reshape(len(outputs), -1).T, variables, outputs)

        fields: dict[str, Any] = {name: pivot_column(name) for name in QUANTITIES}
        fields |= {name: pivot_column(name).iloc[0].rename(None) for name in ("unexplained", "variance")}
        return cls(**fields | metadata | {"interactions": pd.DataFrame(metadata["interactions"])})

    def __repr__(self) -> str:
        lines = [f"Scores by {self.technique} from {self.rows:,} rows", str(self.scores.round(3))]
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])


def compute_weighted_scores(indices: pd.DataFrame, variance: pd.Series) -> pd.Series:
    """Return each variable's `indices` summed over the outputs with weights `variance`, normalized to 1."""
    total = (indices.clip(lower=0) * variance).sum(axis=1, min_count=1)
    return total / (total.sum() or 1)
