"""Import of the evaluations that were stored before some variables were added to a study."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.evaluation.evaluator import Evaluator
from vitalfew.evaluation.imports import ImportedDataset, read_import_entries
from vitalfew.simulators.outputs import OutputReader
from vitalfew.store.files import hash_json
from vitalfew.store.journal import REVISION_METADATA, Journal
from vitalfew.study.schema import BOOKKEEPING_COLUMNS
from vitalfew.utils.errors import format_list


def find_journal_imports(evaluator: Evaluator) -> Iterator[ImportedDataset]:
    """Yield the stored evaluations of each subset of the inputs, with the others at their nominal values."""
    journals = [evaluator.journal, *_find_journals_of_version(evaluator)]
    # Once validated, an assumed value stays, even if the variable's nominal value changes later.
    validated_values: dict[str, Any] = {}
    for journal in journals:
        for entry in read_import_entries(journal).values():
            if entry.added_values and not entry.mismatch:
                validated_values |= entry.added_values
    simulator_names = evaluator.space.declarations.simulator_names
    for journal in journals:
        journal.load_new_records()
        for names in journal.variable_sets:
            if not set(names) < set(evaluator.names):
                continue
            added = [variable for variable in evaluator.space if simulator_names[variable.name] not in names]
            if all(
                variable.name in validated_values or variable.is_constant or variable.spec.nominal is not None
                for variable in added
            ):
                values = {
                    variable.name: validated_values.get(variable.name, variable.nominal) for variable in added
                }
                yield _build_import(evaluator, journal, names, values)


def _find_journals_of_version(evaluator: Evaluator) -> Iterator[Journal]:
    """Yield the other journals of the same study and `version`.

    A new variable changes the fingerprint where it lengthens a command or a function's array.
    """
    parts = evaluator.identity["parts"]
    if "version" not in parts:
        return
    for path in sorted(evaluator.store.directory.glob("calls/*/identity.json")):
        journal = Journal(evaluator.store, path.parent.name)
        other_parts = journal.read_metadata("identity")
        is_same_version = all(
            other_parts.get(key) == parts.get(key) for key in ("study name", "version", "takes")
        )
        if is_same_version and journal.source != evaluator.journal.source:
            yield journal


def _build_import(
    evaluator: Evaluator, journal: Journal, names: tuple[str, ...], added_values: dict[str, Any]
) -> ImportedDataset:
    """Return the first replicates of the inputs `names` in `journal`, completed by `added_values`."""
    space, study = evaluator.space, evaluator.reader.study
    by_point = {
        key[:-1]: observation for key, observation in journal.get_latest(names).items() if not key[-1]
    }
    observations = list(by_point.values())
    columns = {stored_name: name for name, stored_name in space.declarations.simulator_names.items()}
    stored = pd.DataFrame(list(by_point), columns=[columns[name] for name in names]).assign(**added_values)
    rows = np.flatnonzero(space.contains_points(stored))
    points = space.reset_inactive(space.cast_points(stored.iloc[rows]))
    inputs = space.add_derived_inputs(points)
    table = OutputReader(study, journal).build_table(inputs, [observations[row] for row in rows])
    outputs = table.drop(columns=[*inputs, *BOOKKEEPING_COLUMNS])
    is_usable = outputs.notna().any(axis=1) & ~points.duplicated()
    for name in space.declarations.derived:
        if name in stored:
            is_usable &= inputs[name] == stored[name].to_numpy()[rows]
    parsing = [study.to_dict("outputs"), journal.read_metadata(REVISION_METADATA)]
    return ImportedDataset(
        name=f"the calls from before {format_list(added_values) or 'a derived input'} was added",
        fingerprint=hash_json([journal.source, names, evaluator.names, added_values, parsing]),
        points=space.round_points(points[is_usable]),
        outputs=outputs[is_usable],
        rounding_errors=0 * outputs[is_usable],
        added_values=added_values,
    )
