"""The stored forms of spaces and tables in a saved object. Their keys do not depend on attribute names."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset
from vitalfew.problem.declarations import Declarations
from vitalfew.problem.distributions import TabulatedDistribution, tabulate_distribution
from vitalfew.problem.space import Space
from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.problem.variables import Variable
from vitalfew.utils.records import Document


def dump_table(table: pd.DataFrame) -> Document:
    columns = {name: column.to_numpy() for name, column in table.items()}
    return {"index": table.index.tolist(), "columns": list(columns.items())}


def load_table(document: Document) -> pd.DataFrame:
    index = pd.Index(document["index"], dtype=int)
    # A list holds choices, whose types must stay as they are.
    columns = {
        name: pd.Series(values, index, getattr(values, "dtype", object))
        for name, values in document["columns"]
    }
    return pd.DataFrame(columns, index)


def dump_dataset(dataset: Dataset) -> Document:
    return {"points": dump_table(dataset.points), "outputs": dump_table(dataset.outputs)}


def load_dataset(document: Document) -> Dataset:
    return Dataset(load_table(document["points"]), load_table(document["outputs"]))


def dump_space(space: Space) -> Document:
    """Return the study file's keys of `space` as `declared`, and each scalar variable's as `variables`.

    A space that was inferred from a table has only the latter.
    """
    return {
        "variables": [(variable.name, _dump_variable(variable.name, variable.spec)) for variable in space],
        "declared": [(name, _dump_variable(name, spec)) for name, spec in space.declarations.specs.items()],
        "require": list(space.declarations.constraint_texts),
    }


def load_space(document: Document) -> Space:
    variables = tuple(Variable(name, _load_variable(name, keys)) for name, keys in document["variables"])
    declared = {name: _load_variable(name, keys) for name, keys in document["declared"]}
    return Space(variables, Declarations(declared, document["require"]))


def _dump_variable(name: str, spec: VariableSpec) -> Document:
    keys = spec.model_dump(exclude={"distribution"}, exclude_defaults=True)
    if isinstance(spec.distribution, Mapping):
        keys["distribution"] = dict(spec.distribution)
    elif spec.distribution is not None:
        table = tabulate_distribution(name, spec.distribution)
        keys["tabulated"] = [table.values, table.probabilities, table.support_ends, table.is_discrete]
    return keys


def _load_variable(name: str, keys: Document) -> VariableSpec:
    keys = dict(keys)
    if tabulated := keys.pop("tabulated", None):
        values, probabilities, support_ends, is_discrete = tabulated
        table = TabulatedDistribution(
            np.array(values), np.array(probabilities), tuple(support_ends), is_discrete
        )
        keys["distribution"] = table.build_discrete() if is_discrete else table
    return VariableSpec.from_mapping(keys, f"Variable '{name}'")
