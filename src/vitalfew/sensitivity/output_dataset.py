"""The preprocessed rows of one output, which a technique scores, and groups of outputs that share models."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from vitalfew.data.scaling import standardize_column
from vitalfew.sensitivity.constrained_inputs import ConstrainedInputs
from vitalfew.sensitivity.coverage import Coverage, compute_coverage
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.perturbations import Perturbations
from vitalfew.utils.arrays import Groups, Matrix, Vector


@dataclass(frozen=True, eq=False)
class OutputDataset:
    """One output and the inputs that vary.

    Failed rows are removed, except in a structured design, which keeps its order and has NaN in `y` there.
    """

    output: str
    # The name of each input.
    names: tuple[str, ...]
    # Of shape (rows, inputs), column-major, with mean 0 and standard deviation 1. Categories are codes.
    x: Matrix
    # The output in its own units, of shape (rows,).
    y_raw: Vector
    marginals: tuple[Marginal, ...]
    # The columns of each group that gets a score, and its name.
    groups: Groups
    group_names: tuple[str, ...]
    seed: int
    # True if the rows are all that is known of the inputs' distribution, so that the inputs may be dependent.
    # That holds for a table, and for the part of a design outside a failure region.
    is_observational: bool = False
    # The metadata that a structured design recorded.
    layout: dict[str, Any] | None = None
    # Rows that have this output but are not scored: their inputs, with NaN where unusable, and their outputs.
    excluded_rows: tuple[Matrix, Vector] | None = None
    constrained_inputs: tuple[ConstrainedInputs, ...] = ()
    # Whether the rows cover so little of the space that they support only a linear model.
    is_undersampled: bool = False
    # Only the default surrogate trains on these.
    perturbations: Perturbations = field(default_factory=lambda: Perturbations.create_empty(0))

    @property
    def is_possibly_dependent(self) -> bool:
        """Whether the inputs may depend on each other."""
        return self.is_observational or bool(self.constrained_inputs)

    @cached_property
    def y(self) -> Vector:
        """The output with mean 0 and standard deviation 1."""
        return standardize_column(self.y_raw)[0]

    @cached_property
    def y_std(self) -> float:
        """The standard deviation of `y_raw`."""
        return standardize_column(self.y_raw)[2]

    @property
    def singleton_groups(self) -> Groups:
        """One group for each input."""
        return tuple((column,) for column in range(len(self.names)))

    def find_groups_containing(self, columns: Collection[int]) -> Vector:
        """Return, for each of `groups`, whether it contains any of `columns`."""
        return np.array([not set(group).isdisjoint(columns) for group in self.groups])

    @property
    def without_failures(self) -> OutputDataset:
        """This dataset without its failed rows."""
        return self._filtered_copy or self

    @cached_property
    def _filtered_copy(self) -> OutputDataset | None:
        # Caching `self` where nothing failed would form a cycle that keeps a large table in memory.
        is_finite = np.isfinite(self.y_raw)
        if is_finite.all():
            return None
        return replace(self, x=self.x[is_finite], y_raw=self.y_raw[is_finite], layout=None)

    @cached_property
    def coverage(self) -> Coverage:
        return compute_coverage(
            self.without_failures.x, self.marginals, is_observational=self.is_observational
        )


@dataclass(frozen=True, eq=False)
class OutputGroup:
    """Outputs that share their models: outputs = offsets + components @ loadings.

    A single output is its own only component. The many elements of a series share a few principal components.
    """

    outputs: tuple[str, ...]
    # The outputs in their own units, of shape (rows of the components, outputs).
    values: Matrix
    components: tuple[OutputDataset, ...]
    # Of shapes (components, outputs) and (outputs,).
    loadings: Matrix
    offsets: Vector

    @classmethod
    def from_dataset(cls, dataset: OutputDataset) -> Self:
        """Return the group of the single output of `dataset`."""
        return cls((dataset.output,), dataset.y_raw[:, None], (dataset,), np.ones((1, 1)), np.zeros(1))

    def combine_components(self, predictions: list[Vector]) -> Matrix:
        """Return the outputs, on a new last axis, from one array of `predictions` for each component."""
        return self.offsets + np.stack(predictions, axis=-1) @ self.loadings
