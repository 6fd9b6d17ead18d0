"""The stages that load a table's rows, and preprocess rows for scoring."""

from dataclasses import replace

import numpy as np
import pandas as pd

from vitalfew.data.dataset import get_replicate_indices
from vitalfew.designs.perturbations import NO_BASE_INDEX
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.study.schema import ERROR_COLUMN
from vitalfew.tables.load import load_table
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError, format_count
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.results import EvaluationsResult, TableRowsResult
from vitalfew.workflow.screening_plan import is_sample_based


def load_table_rows(context: StageContext) -> TableRowsResult:
    """Read the inputs and outputs of the study's [table] section."""
    study, directory = context.study, context.environment.directory
    assert study.table and directory
    loaded = load_table(study.table, directory, study.variables, study.outputs)
    return TableRowsResult(
        pd.concat([loaded.inputs, loaded.outputs], axis=1),
        input_names=list(loaded.inputs),
        declared_specs=loaded.declared_specs,
        messages=loaded.notes,
        warnings=loaded.warnings,
    )


def preprocess_rows(context: StageContext) -> PreprocessedDataset:
    """Preprocess the result of the `evaluations` stage."""
    return preprocess_evaluations(context, context.evaluations)


def preprocess_evaluations(context: StageContext, evaluations: EvaluationsResult) -> PreprocessedDataset:
    """Return the distinct, standardized rows of `evaluations`, with the perturbations listed separately."""
    study, space, table = context.study, context.space, evaluations.table
    outputs = context.transform_outputs(table)
    if outputs.empty:
        raise InputError(
            f"No call gave an output: {table[ERROR_COLUMN].iloc[-1] if ERROR_COLUMN in table else ''}"
        )
    study.check_output_names(list(outputs), space.names)
    is_observational = isinstance(evaluations, TableRowsResult)
    warnings = list(evaluations.warnings) if isinstance(evaluations, TableRowsResult) else []
    for name, values in outputs.items():
        if count := int((table[name].notna() & ~np.isfinite(values)).sum()):
            warnings.append(
                f"{name} has no logarithm in {format_count(count, 'row')}, which count as failed."
            )

    inputs = table[space.names]
    if evaluations.layout and space.declarations.activation_conditions:
        # A structured design needs the drawn values of inactive variables.
        inputs = space.cast_points(context.design.table)
    base_rows = _find_base_rows(context, evaluations)
    perturbation_rows = np.flatnonzero(base_rows != NO_BASE_INDEX)
    unscored_rows = list(evaluations.clustered_rows or [])
    if is_sample_based(study):
        unscored_rows += evaluations.oversampled_rows or []
    coverage_fraction = evaluations.coverage_fraction
    if coverage_fraction is None and not (is_observational or evaluations.layout):
        coverage_fraction = 1.0
    dataset = preprocess_dataset(
        space,
        inputs,
        outputs,
        seed=study.seed,
        is_observational=is_observational,
        layout=evaluations.layout,
        warnings=warnings,
        unscored_rows=[*unscored_rows, *perturbation_rows, *np.flatnonzero(get_replicate_indices(table))],
        has_perturbations=bool(len(perturbation_rows)),
        coverage_fraction=coverage_fraction,
        has_failure_condition=study.has_failure_condition,
    )
    if not len(perturbation_rows):
        return dataset

    detector = context.build_sentinel_detector(table)
    masked_outputs = pd.DataFrame(detector.mask_columns(table.iloc[perturbation_rows][list(outputs)]))
    perturbations = np.c_[
        base_rows[perturbation_rows],
        dataset.encode_points(inputs.iloc[perturbation_rows], dataset.varying.names),
        context.transform_outputs(masked_outputs),
    ]
    rows = [[value if np.isfinite(value) else None for value in row] for row in perturbations.tolist()]
    return replace(dataset, perturbations=rows)


def _find_base_rows(context: StageContext, evaluations: EvaluationsResult) -> Vector:
    """Return each row's base row. Only a hypercube has perturbations, and no clustered row is a base."""
    if not context.has_design or evaluations.layout:
        return np.full(len(evaluations.table), NO_BASE_INDEX)
    base_rows = context.find_base_rows(evaluations.table)
    return np.where(np.isin(base_rows, evaluations.clustered_rows or []), NO_BASE_INDEX, base_rows)
