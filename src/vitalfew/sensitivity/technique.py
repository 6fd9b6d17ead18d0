"""The record with which a technique registers itself, and the estimate that it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from vitalfew.problem.space import Space
from vitalfew.sensitivity.fitting import FittedOutputGroup
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.config import ConfigModel

OptionValue = str | float | bool | None
# The cases among which `classic` selects. Exactly one technique declares each.
ClassicCase = Literal["tiny table", "small table", "medium table", "large table", "few calls", "many calls"]


class Options(ConfigModel):
    """A technique's options. Each field's description appears in `--help` and in the manual."""

    key_noun: ClassVar[str] = "option"


class IndexOptions(Options):
    index: Literal["total", "main"] = Field(
        "total", description="Total effects, which include interactions, or main effects."
    )


@dataclass(frozen=True)
class Estimate:
    """One output's indices: one for each group if the technique `is_joint`, or else one for each input."""

    indices: Vector
    # Draws from the distribution of the indices, of shape (draws, indices). None if no std was requested.
    draws: Matrix | None = None
    # False if no index differs significantly from zero.
    is_detected: bool = True
    warnings: tuple[str, ...] = ()
    # The fraction of the variance that held-out predictions miss, if the indices come from a model.
    unexplained: float | None = None
    p_values: Vector | None = None
    # By pair of groups, the fraction of the variance in the effects that involve both.
    interactions: dict[tuple[int, int], float] = field(default_factory=dict)
    # The scores under other hypotheses that the rows cannot exclude. The intervals include them all.
    alternative_scores: tuple[Vector, ...] = ()

    def with_alternative_scores(self, *scores: Vector) -> Estimate:
        return replace(self, alternative_scores=(*self.alternative_scores, *scores))

    def with_warning(self, text: str) -> Estimate:
        return replace(self, warnings=(*self.warnings, text))


def normalize_indices(indices: Matrix) -> Matrix:
    """Scale `indices` to sum to 1 along the last axis, with negative values counted as 0."""
    positive = np.maximum(indices, 0)
    total = positive.sum(axis=-1, keepdims=True)
    divisor: Matrix = np.where(total > 0, total, 1)
    return positive / divisor


@dataclass(frozen=True)
class DesignRequest:
    # Only the variables that vary.
    space: Space
    budget: int
    seed: int
    # Whether the design must have the replicates that a std needs.
    with_std: bool


@dataclass(frozen=True)
class StructuredDesign:
    """A design that only its own technique can analyze."""

    # Maps (request, options) to at most `budget` points of the unit cube, and to JSON-serializable metadata
    # that the technique gets back as `OutputDataset.layout`.
    build: Callable[[DesignRequest, Any], tuple[Matrix, dict[str, Any]]]
    # The names of the options that change the points.
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Technique:
    """The record that each module of `techniques` defines as `TECHNIQUE`."""

    # The name of its module.
    name: str
    summary: str
    # Maps (dataset, options, with_std) to one output's estimate.
    estimate: Callable[[Any, Any, bool], Estimate]
    # Maps (input_count, options, with_std) to the minimum number of rows.
    min_rows: Callable[[int, Any, bool], int]
    # That formula for the manual, with p for the number of inputs.
    min_rows_text: str
    # The name of its index in table headings, at most about 20 characters.
    index_name: str = "sensitivity index"
    options: type[Options] = Options
    # None for a technique that scores any table.
    structured_design: StructuredDesign | None = None
    # For the manual: what a failed call invalidates.
    failure_effect: str = "its own row"
    # Whether it accepts a variable with over two choices.
    categories: Literal["scored", "refused"] = "scored"
    # Whether it scores a group jointly. Otherwise a group gets the sum of its members' indices.
    is_joint: bool = False
    # If this is true of (dataset, options), `estimate` receives a `FittedOutput` with the default surrogate.
    needs_surrogate: Callable[[OutputDataset, Any], bool] = lambda dataset, options: False
    # Maps (output group, options, with_std) to the estimates of many outputs that share a few surrogates.
    estimate_series: Callable[[FittedOutputGroup, Any, bool], list[Estimate]] | None = None
    # For a special design that needs fewer rows than `min_rows`, that number. None for any other dataset.
    design_min_rows: Callable[[PreprocessedDataset], int | None] = lambda dataset: None
    # Whether `auto` selects it.
    is_default: bool = False
    # The case in which `classic` selects it.
    classic_case: ClassicCase | None = None

    def format_index_name(self, options: Mapping[str, OptionValue]) -> str:
        """Return `index_name`, qualified by the `index` option where the technique has one.

        `options` are those that the user set.
        """
        if "index" not in self.options.model_fields:
            return self.index_name
        index = options.get("index", self.options.model_fields["index"].default)
        return "Shapley effect" if index == "shapley" else f"{index} {self.index_name}"
