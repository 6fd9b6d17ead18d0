"""The preprocessed rows of all outputs, and each output's view of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from vitalfew.problem.space import Space
from vitalfew.problem.variables import Variable
from vitalfew.sensitivity.constrained_inputs import build_constrained_inputs
from vitalfew.sensitivity.failure_regions import FailureRegion
from vitalfew.sensitivity.output_dataset import OutputDataset, OutputGroup
from vitalfew.sensitivity.series import group_outputs
from vitalfew.surrogates.marginal import MAX_DISCRETE_LEVELS, Marginal
from vitalfew.surrogates.perturbations import Perturbations
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import StoredRecord

# With a lower `coverage_fraction`, the rows support only a linear model.
MIN_COVERAGE_FRACTION = 0.5


@dataclass(frozen=True, eq=False)
class PreprocessedDataset(StoredRecord):
    """The result of `preprocess_dataset`: distinct, standardized rows and what was learned about them."""

    space: Space
    outputs: tuple[str, ...]
    # Each row's index in the original table. Outside a structured design the order is random, except that the
    # rows in which every output failed come last.
    row_indices: Vector
    # The standardized inputs that vary, of shape (rows, inputs).
    x: Matrix
    # The outputs in their own units, of shape (rows, outputs), with NaN for a failure.
    values: Matrix
    # The mean and standard deviation of each varying input's coordinate.
    scaling: dict[str, tuple[float, float]]
    failure_regions: dict[str, list[FailureRegion]]
    seed: int
    # True for a table, whose inputs have no declared distribution.
    is_observational: bool
    # The metadata of a structured design.
    layout: dict[str, Any] | None
    warnings: list[str]
    # The reasons why these rows cannot support a confident verdict.
    inconclusive_reasons: list[str]
    # Rows that have outputs but are not scored: standardized inputs, then outputs, with None where unusable.
    excluded_rows: list[list[float | None]] = field(default_factory=list)
    # By input, the fraction of the rows that were excluded because it is unusable, if any.
    missing_fractions: dict[str, float] = field(default_factory=dict)
    # For a study's evaluations: the fraction that they provide of the data that scores need.
    coverage_fraction: float | None = None
    # For each perturbation: its base's index in the original table, its standardized inputs, and its outputs.
    perturbations: list[list[float | None]] = field(default_factory=list)

    SCHEMA: ClassVar = {
        "failure_regions": "failure_regions",
        "scaling": "scaling",
        "seed": "seed",
        "observed": "is_observational",
        "layout": "layout",
        "warnings": "warnings",
        "doubts": "inconclusive_reasons",
        "left_out": "excluded_rows",
        "sparse": "missing_fractions",
        "support": "coverage_fraction",
        "steps": "perturbations",
    }

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached properties hold closures, which cannot be pickled.
        return PreprocessedDataset, tuple(getattr(self, attribute.name) for attribute in fields(self))

    @cached_property
    def varying(self) -> Space:
        """The variables that are the columns of `x`."""
        return Space(tuple(self.space[name] for name in self.scaling))

    @cached_property
    def usable_row_counts(self) -> Vector:
        """For each output, the number of rows with a value."""
        return np.isfinite(self.values).sum(axis=0)

    def encode_points(self, points: Mapping[str, Any] | pd.DataFrame, names: Sequence[str]) -> Matrix:
        """Return the standardized coordinates of the inputs `names` at the physical `points`."""
        coordinates = np.column_stack([self.space[name].to_coordinates(points[name]) for name in names])
        center, scale = np.array([self.scaling[name] for name in names]).T
        return (coordinates - center) / scale

    def decode_column(self, name: str, column: Vector) -> Vector:
        """Return the physical values of the input `name` at the standardized coordinates `column`."""
        center, scale = self.scaling[name]
        return self.space[name].from_coordinates(center + scale * column)

    @cached_property
    def output_datasets(self) -> dict[str, OutputDataset]:
        """The dataset of each output that varies. Outputs with the same usable rows share one `x`."""
        input_count = len(self.scaling)
        width = input_count + len(self.outputs)
        excluded_x, excluded_y = np.hsplit(
            np.array(self.excluded_rows, float).reshape(-1, width), [input_count]
        )
        perturbations = np.array(self.perturbations, float).reshape(-1, 1 + width)
        bases, perturbed_x, perturbed_y = np.hsplit(perturbations, [1, 1 + input_count])

        templates: dict[bytes, OutputDataset] = {}
        datasets = {}
        for output, (name, y) in enumerate(zip(self.outputs, self.values.T, strict=True)):
            if np.isnan(y).all() or is_constant(y):
                continue
            is_usable = np.isfinite(y) if self.layout is None else np.ones(len(y), bool)
            key = is_usable.tobytes()
            if key not in templates:
                templates[key] = self._build_template(is_usable, self.failure_regions.get(name, []))
            template = templates[key]
            if not template.names:
                continue
            is_varying = np.isin(list(self.scaling), template.names)
            has_value = np.isfinite(excluded_y[:, output])
            base_indices = np.empty(0, int)
            if len(bases):
                base_indices = pd.Index(self.row_indices[is_usable]).get_indexer(bases[:, 0])
            all_perturbations = Perturbations(
                perturbed_x[:, is_varying], perturbed_y[:, output], base_indices, np.arange(len(bases))
            )
            datasets[name] = replace(
                template,
                output=name,
                y_raw=y[is_usable],
                excluded_rows=(excluded_x[has_value][:, is_varying], excluded_y[has_value, output]),
                perturbations=all_perturbations[np.isfinite(perturbed_y[:, output]) & (base_indices >= 0)],
            )
        return datasets

    @cached_property
    def output_groups(self) -> list[OutputGroup]:
        return group_outputs(list(self.output_datasets.values()))

    def to_table(self) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return the stored form: a table of `x` and `values`, and a document with the other fields."""
        inputs = pd.DataFrame(self.x, self.row_indices, list(self.scaling), copy=False)
        outputs = pd.DataFrame(self.values, self.row_indices, list(self.outputs), copy=False)
        return pd.concat([inputs, outputs], axis=1), self.to_document()

    @classmethod
    def from_table(cls, table: pd.DataFrame, document: dict[str, Any], space: Space) -> PreprocessedDataset:
        """Restore the dataset from the result of `to_table`."""
        input_count = len(document["scaling"])
        inputs, outputs = table.iloc[:, :input_count], table.iloc[:, input_count:]
        failure_regions = {
            name: [FailureRegion.from_document(region) for region in regions]
            for name, regions in document["failure_regions"].items()
        }
        return cls.from_document(
            document,
            space=space,
            outputs=tuple(outputs),
            row_indices=table.index.to_numpy(),
            x=np.asfortranarray(inputs.to_numpy()),
            values=outputs.to_numpy(),
            failure_regions=failure_regions,
        )

    def _build_template(self, is_usable: Vector, failure_regions: list[FailureRegion]) -> OutputDataset:
        """Return a dataset with no output, of the inputs that vary in the rows where `is_usable`."""
        x, space = self.x, self.varying
        if not is_usable.all():
            count = int(is_usable.sum())
            # Slicing avoids a copy, and both forms keep `x` column-major.
            x = x[:count] if is_usable[:count].all() else x.T.compress(is_usable, axis=1).T
            # The first rows nearly always show that a column varies.
            is_varying = (x[:100] != x[0]).any(axis=0)
            is_varying[~is_varying] = (x[:, ~is_varying] != x[0, ~is_varying]).any(axis=0)
            if not is_varying.all():
                x, space = x.T[is_varying].T, Space(tuple(compress(space, is_varying)))
        # A failure region truncates its variable's distribution, unless the design is structured.
        truncated_names = {region.variable for region in failure_regions} if self.layout is None else set()
        constrained_inputs = build_constrained_inputs(self.space, space.names, self.scaling)
        pools = {
            column: values
            for constrained in constrained_inputs
            for column, values in zip(constrained.columns, constrained.pool.T, strict=True)
        }
        marginals = []
        for column, variable in enumerate(space):
            if self.is_observational or variable.name in truncated_names:
                marginals.append(self._build_empirical_marginal(variable, x[:, column]))
            elif column in pools:
                marginals.append(self._build_empirical_marginal(variable, pools[column]))
            else:
                marginals.append(self._build_declared_marginal(variable))
        return OutputDataset(
            output="",
            names=tuple(space.names),
            x=x,
            y_raw=np.empty(0),
            marginals=tuple(marginals),
            groups=space.groups,
            group_names=tuple(space.group_members),
            seed=self.seed,
            is_observational=self.is_observational or bool(truncated_names),
            layout=self.layout,
            constrained_inputs=constrained_inputs,
            is_undersampled=self.coverage_fraction is not None
            and self.coverage_fraction < MIN_COVERAGE_FRACTION,
        )

    def _build_empirical_marginal(self, variable: Variable, column: Vector) -> Marginal:
        center, scale = self.scaling[variable.name]
        is_ordered = variable.choices is None

        @cache
        def get_marginal() -> Marginal:
            return Marginal.from_values(column, is_ordered=is_ordered, center=center, scale=scale)

        if is_ordered and len(np.unique(column[:1000])) > MAX_DISCRETE_LEVELS:
            # A continuous column is sorted only when its quantiles are needed, as few techniques need them.
            return Marginal(
                lambda probabilities: get_marginal().quantile(probabilities), center=center, scale=scale
            )
        return get_marginal()

    def _build_declared_marginal(self, variable: Variable) -> Marginal:
        center, scale = self.scaling[variable.name]
        is_ordered = variable.choices is None

        def compute_quantiles(probabilities: Vector) -> Vector:
            return (variable.to_coordinates(variable.compute_quantiles(probabilities)) - center) / scale

        if variable.is_discrete:
            # With a multiple of the level count, equally likely levels get exactly equal weights.
            grid_size = 2**12 * int(min(variable.level_count, 256))
            values = compute_quantiles((np.arange(grid_size) + 0.5) / grid_size)
            levels, counts = np.unique(values, return_counts=True)
            if not is_ordered or len(levels) <= MAX_DISCRETE_LEVELS:
                return Marginal(compute_quantiles, levels, counts / grid_size, is_ordered, center, scale)
        return Marginal(compute_quantiles, center=center, scale=scale)


def is_constant(column: Vector) -> bool:
    """Return whether `column` has at least two finite values, and they differ by no more than round-off."""
    # The first rows nearly always show that it varies.
    for values in (column[:100], column):
        finite = values[np.isfinite(values)]
        if len(finite) > 1 and finite.max() > finite.min() + 4 * np.spacing(abs(finite).max()):
            return False
    return len(finite) > 1
