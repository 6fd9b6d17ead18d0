"""Preprocessing: from a table of inputs and outputs to rows that a technique can score."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.large_tables import gather_rows, get_row_major_array, map_columns
from vitalfew.data.preprocessing import (
    build_excluded_rows,
    collect_excluded_outputs,
    find_distinct_rows,
    find_unusable_inputs,
    has_identity_coordinates,
    mask_output_outliers,
    mask_output_sentinels,
)
from vitalfew.data.scaling import standardize_inplace
from vitalfew.problem.space import Space
from vitalfew.sensitivity.constrained_inputs import redraw_inactive_inputs
from vitalfew.sensitivity.dependence import DependentSet, find_dependent_sets
from vitalfew.sensitivity.failure_regions import find_regions_by_output, format_failure_warnings
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset, is_constant
from vitalfew.tables.inactive import impute_inactive_cells
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.errors import InputError, format_count, format_list

# Outputs that failed in different rows have different inputs. This many are tested for dependence.
MAX_TESTED_ROW_SETS = 4
# A warning about dependent inputs quotes their strongest correlation if it is above this.
MIN_QUOTED_CORRELATION = 0.4
MAX_CORRELATION_ROWS = 20_000


def preprocess_dataset(
    space: Space,
    inputs: pd.DataFrame,
    outputs: pd.DataFrame,
    *,
    seed: int,
    is_observational: bool,
    layout: dict[str, Any] | None = None,
    warnings: Iterable[str] = (),
    has_failure_condition: bool = False,
    unscored_rows: Sequence[int] = (),
    coverage_fraction: float | None = None,
    has_perturbations: bool = False,
) -> PreprocessedDataset:
    """Remove unusable values, duplicates and constant inputs, then shuffle and standardize the rows.

    Parameters
    ----------
    space : Space
    inputs, outputs : DataFrame
        The same rows in the same order. Warnings identify a row by its label in `inputs`.
    seed : int
    is_observational : bool
        Whether the rows are a table, and not a design drawn from the distributions of `space`.
    layout : dict, optional
        The metadata of a structured design, whose rows are neither deduplicated nor shuffled.
    warnings : iterable of str
        Those that arose in reading the rows.
    has_failure_condition : bool
        Whether the user has defined a failure. Only placeholders such as -999 are then sentinels.
    unscored_rows : sequence of int
        The indices of rows to ignore.
    coverage_fraction : float, optional
        For a study's evaluations, the fraction of the space that they cover. They are then scored however
        few they are, with a warning and wider intervals.
    has_perturbations : bool
        Whether perturbations supplement the rows, which may then be fewer than the variables.

    Returns
    -------
    PreprocessedDataset
    """
    warnings = list(warnings)
    if is_observational:
        inputs = impute_inactive_cells(inputs, outputs, seed, warnings)
    elif layout is None:
        inputs = redraw_inactive_inputs(space, inputs, seed)
    all_values = np.array(outputs.to_numpy(float), order="F")
    all_values[~np.isfinite(all_values)] = np.nan
    # These are views, except for categorical, integer and log variables.
    columns = [variable.to_coordinates(inputs[variable.name]) for variable in space]

    unusable = find_unusable_inputs(space, columns, inputs, warnings) if is_observational else {}
    incomplete_rows = np.unique(np.concatenate([np.empty(0, int), *unusable.values()]))
    rows = np.arange(len(inputs))
    if len(unscored_rows):
        rows = np.setdiff1d(rows, unscored_rows)
    rows = np.delete(rows, incomplete_rows)
    if not len(rows):
        raise InputError("There are no usable rows. " + " ".join(warnings))
    noun = "row" if is_observational else "call"
    warnings += format_failure_warnings(outputs.columns, np.isnan(all_values)[rows], noun)
    if layout is None:
        distinct_rows = find_distinct_rows(rows, [*columns, *all_values.T])
        if len(distinct_rows) < len(rows):
            warnings.append(f"Left out {format_count(len(rows) - len(distinct_rows), 'duplicate row')}.")
        rows = np.random.default_rng(seed).permutation(distinct_rows)

    values = all_values.T.take(rows, axis=1).T
    mask_output_sentinels(
        outputs.columns, values, all_values, warnings, placeholders_only=has_failure_condition
    )
    inconclusive_reasons, peaks = mask_output_outliers(outputs.columns, values, inputs.index, rows, warnings)
    excluded_outputs = collect_excluded_outputs(all_values, incomplete_rows, peaks)
    if layout is None and (is_failed := np.isnan(values).all(axis=1)).any():
        # With the failed rows last, the inputs of the others are a slice and need no copy.
        order = np.argsort(is_failed, kind="stable")
        rows, values = rows[order], values.T.take(order, axis=1).T
    if len(rows) < 2:
        raise InputError(
            f"Too few rows: only 1 distinct row can be used, and the default technique needs at least "
            f"{len(space) + 2:,}. {' '.join(warnings)}".strip()
        )

    needs_no_conversion = list(inputs.columns) == space.names and all(map(has_identity_coordinates, space))
    x = gather_rows(columns, get_row_major_array(inputs) if needs_no_conversion else None, rows)
    x, varying_indices = _drop_constant_inputs(space, x, warnings, is_structured=layout is not None)
    varying = Space(tuple(space.variables[index] for index in varying_indices))
    if constant_outputs := list(outputs.columns[[is_constant(column) for column in values.T]]):
        warnings.append(f"Constant output, so every score is 0: {format_list(constant_outputs)}.")
    failure_regions = find_regions_by_output(varying, x, outputs.columns, values, warnings)
    scaling = map_columns(
        lambda index: (0.0, 1.0) if varying.variables[index].choices else standardize_inplace(x[:, index]), x
    )
    if coverage_fraction is not None and not (has_perturbations and coverage_fraction == 1):
        usable_count = int(np.isfinite(values).sum(axis=0).max())
        coverage_fraction = _check_coverage(
            coverage_fraction, usable_count, len(varying), warnings, inconclusive_reasons
        )

    dataset = PreprocessedDataset(
        space,
        outputs=tuple(outputs.columns),
        row_indices=rows,
        x=x,
        values=values,
        scaling=dict(zip(varying.names, scaling, strict=True)),
        failure_regions=failure_regions,
        seed=seed,
        is_observational=is_observational,
        layout=layout,
        warnings=warnings,
        inconclusive_reasons=inconclusive_reasons,
        excluded_rows=build_excluded_rows(
            excluded_outputs,
            [columns[index] for index in varying_indices],
            [unusable.get(index) for index in varying_indices],
            scaling,
        ),
        missing_fractions={
            space.variables[index].name: len(cells) / len(inputs) for index, cells in unusable.items()
        },
        coverage_fraction=coverage_fraction,
    )
    dataset.warnings.extend(_format_dependence_warnings(dataset))
    return dataset


def _drop_constant_inputs(
    space: Space, x: Matrix, warnings: list[str], *, is_structured: bool
) -> tuple[Matrix, list[int]]:
    """Move the varying columns of `x` to its front in place. Return a view of them and their old indices."""
    varying_indices, constant_names = [], []
    for index, variable in enumerate(space):
        # A structured design's layout refers to every variable with a range, even if its rows do not vary it.
        if variable.is_constant or (not is_structured and is_constant(x[:, index])):
            constant_names.append(variable.name)
        else:
            varying_indices.append(index)
    if not varying_indices:
        raise InputError(f"No input varies over the {format_count(len(x), 'usable row')}.")
    if constant_names:
        warnings.append(f"Constant, so not scored: {format_list(constant_names)}.")
    for target, source in enumerate(varying_indices):
        if target != source:
            x[:, target] = x[:, source]
    return x[:, : len(varying_indices)], varying_indices


def _check_coverage(
    fraction: float, usable_count: int, input_count: int, warnings: list[str], inconclusive_reasons: list[str]
) -> float:
    """Return the coverage `fraction`, reduced if the usable rows are too few, and warn if it is below 1."""
    if fraction < 1:
        inconclusive_reasons.append(
            "the calls were spent on optimizing, and cover too little of the ranges to freeze anything"
        )
        warnings.append(
            f"The scores rest on little data: the optimizer's calls fill about {fraction:.0%} of what "
            "screening needs, and the intervals are widened to match. `vitalfew run` screens the whole "
            "ranges, and reuses these calls."
        )
    elif usable_count < input_count + 2:
        warnings.append(
            f"The scores rest on little data: {format_count(usable_count, 'usable call')} for "
            f"{format_count(input_count, 'variable')}. The intervals are widened to match."
        )
        return usable_count / (input_count + 2) * 0.75
    return fraction


def _format_dependence_warnings(dataset: PreprocessedDataset) -> list[str]:
    distinct_inputs = {id(output.x): output for output in dataset.output_datasets.values()}
    warnings = []
    for output in list(distinct_inputs.values())[:MAX_TESTED_ROW_SETS]:
        for dependent in find_dependent_sets(output):
            names = format_list((output.names[column] for column in dependent.columns), 12)
            if dependent.constraint_labels:
                if dependent.is_exact:
                    warnings.append(
                        f"None of {names} can vary alone, under {format_list(dependent.constraint_labels)}. "
                        "Their scores are those of the sparsest explanation, and their intervals include the "
                        "others."
                    )
            elif dependent.is_exact:
                warnings.append(
                    f"{names} are inseparable: they depend on each other exactly, so these rows cannot "
                    "rank them. Read their scores as one."
                )
            else:
                warnings.append(
                    f"{names} depend on each other{_format_correlation(output, dependent)}, so each can "
                    "partly substitute for the others."
                )
    return list(dict.fromkeys(warnings))


def _format_correlation(dataset: OutputDataset, dependent: DependentSet) -> str:
    """Return a parenthesis with the strongest correlation in `dependent`, or nothing if that is weak."""
    columns = [column for column in dependent.columns if dataset.marginals[column].is_ordered]
    if len(columns) < 2:
        return ""
    correlations = np.triu(np.corrcoef(dataset.x[:MAX_CORRELATION_ROWS, columns].T), 1)
    first, second = np.unravel_index(np.nan_to_num(abs(correlations)).argmax(), correlations.shape)
    if not abs(correlations[first, second]) > MIN_QUOTED_CORRELATION:
        return ""
    text = f"correlation {correlations[first, second]:.2f}"
    if len(dependent.columns) > 2:
        text += f" between {dataset.names[columns[first]]} and {dataset.names[columns[second]]}"
    return f" ({text})"
