"""Recognizing the columns that number, label or annotate runs, as people and DOE programs write them."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from pandas.api import types

from vitalfew.tables.cells import format_cell, is_missing
from vitalfew.tables.columns import Column
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.names import fold_name
from vitalfew.utils.errors import format_count, format_list

_ID = re.compile(
    r"((run|case|sample|trial|row|test|job|eval|sim(ulation)?|design|exp(eriment)?|point|obs|record|serial)"
    r"[ _.-]?)?(id|no|nr|num|number|index|idx|#|order)?\.?"
    r"|.*[ _]id|s\.? ?no\.?|__index_level_\d+__|iter(ation)?|design ?point",
    re.IGNORECASE,
)
# What pandas and R call a first column that had no name.
_UNNAMED = re.compile(r"(unnamed: [\d.]+|\.\.\.1)?", re.IGNORECASE)

# The patterns below are of names in lower case, without spaces, points and underscores.
# A design's own order and kinds of points, in Minitab, Design-Expert and Ansys.
_DESIGN = re.compile(
    r"((std|standard|run|update)order|cent(er|re)pt|pttype)\d*|(space|build)type|rowstatus|标准序|运行序|点类型"
)
_BLOCK = re.compile(r"blocks?\d*|randomblock|wholeplots?|wp|区组")
_MINITAB_RESULTS = (
    r"(fits|pfits?|p?sefit|[cp]lim|resi|sres|tres|hi|cook|dfit|coef|effe|p?snra|p?stde|p?lstd|p?mean)\d+"
    r"|fits|resi"
)
# For each program, the names that together identify it, and its other columns. Some of those are computed
# from the outputs, and would explain them better than any input.
_PROGRAMS = {
    "Dakota": (["evalid"], "evalid|interface"),
    "Minitab": (["stdorder|标准序", "runorder|运行序"], _MINITAB_RESULTS),
    "Minitab's regression": ([r"(p?fits|psefit)\d+"], _MINITAB_RESULTS),
    "Minitab's Taguchi analysis": ([r"p?snra\d+"], rf"{_MINITAB_RESULTS}|cv\d+"),
    "SPSS": (
        [r"[zs]?pre?\d+", r"(res|zre|sre|sep|coo|[lu][mi]ci)\d+", r"(zpr|zre|sre|sdr|coo|[lu][mi]ci)\d+"],
        r"(pre|zpr|adj|sep|res|zre|sre|dre|sdr|mah|coo|lev|[lu][mi]ci)\d+",
    ),
    "R": (
        ["fit|fitted", "sefit|lwr|stdresid|cooksd"],
        "fit|fitted|sefit|lwr|upr|lower|upper|resid|stdresid|hat|sigma|cooksd|df|residualscale",
    ),
    "statsmodels": (["(mean|obs)cilower"], "mean|meanse|(mean|obs)ci(lower|upper)"),
    "MLflow": (
        ["runid", "sourcetype", "sourcename"],
        "starttime|duration|runid|name|source(type|name)|user|status",
    ),
    "Design-Expert": (["std", "run"], "std|run|id|select|pointtype"),
    "optiSLang": (["#|id|design", "feasible", "status|duplicates"], "#|feasible|duplicates|pareto|status"),
    "Ansys": (["name", r"p\d+(-.+)?"], "retain(ed)?(data)?"),
    "Optuna": (
        ["params.+", "number|state|datetimestart"],
        r"number|datetime(start|complete)|duration|(user|system)attrs.+|intermediatevalues.+|distributions.+"
        r"|state|value|values.+",
    ),
}
# Programs that put every input under one prefix: that prefix, and another name that identifies them.
_INPUT_PREFIXES = {
    "MLflow": (r"params\.", r"(metrics|tags)\..+|run_id|experiment_id"),
    "Ray Tune": (r"config[/.]", r"trial_id|training_iteration|time_total_s"),
    "scikit-learn": (r"param_", r"(mean|std)_(fit|score)_time|(mean|std|rank|split\d+)_test_.+"),
}
# What Dakota calls responses that were given no name.
DAKOTA_RESPONSE = re.compile(r"(response_fn|obj_fn|least_sq_term|nln_(in)?eq_con)(_\d+)?")
_JMP_SAVED = re.compile(
    r"(Pred Formula|Predicted|Residual|Studentized Resid|StdErr (?:Pred|Resid|Indiv)|PredSE|h"
    r"|Cook's D Influence|(?:Lower|Upper) [\d.]+% (?:Mean|Indiv)) (.+)"
)
_JMP_PATTERN = re.compile(r"[-−+0aA1-9]{2,}|0")

_STATE = re.compile(r"(trial|run|job)?(state|status)")
_FINISHED = frozenset({"complete", "completed", "succeeded", "finished"})
_UNFINISHED = frozenset({
    "fail", "failed", "error", "not succeeded", "pruned", "running", "waiting", "pending", "idle",
    "incomplete", "abandoned", "aborted", "cancelled", "canceled", "killed", "stopped", "timeout",
})  # fmt: skip


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.]+", "", name.casefold())


def is_row_id(name: str, values: pd.Series) -> bool:
    """Return whether `name`, which may be empty, is an id's, over mostly distinct labels or integers."""
    is_unnamed = bool(_UNNAMED.fullmatch(name))
    if not (is_unnamed or _ID.fullmatch(name)) or types.is_complex_dtype(values):
        return False
    valid_values = values.dropna()
    if types.is_float_dtype(valid_values) and not (valid_values == np.rint(valid_values)).all():
        return False
    if valid_values.nunique() > len(values) / 2:
        return True
    # Where tables were appended, the count starts again in each.
    may_restart = (is_unnamed or _normalize_name(name) == "design") and types.is_numeric_dtype(valid_values)
    return may_restart and _is_restarting_counter(valid_values.to_numpy(float))


def _is_restarting_counter(numbers: np.ndarray) -> bool:
    """Return whether `numbers` mostly rise by 1, through more values than a factor has levels."""
    return len(np.unique(numbers)) >= 8 and float(np.mean(np.diff(numbers) == 1)) > 0.5


def is_row_counter(values: pd.Series) -> bool:
    """Return whether `values` are a permutation of 0, 1, 2, ... or of 1, 2, 3, ..."""
    if not types.is_integer_dtype(values) or len(values) < 10 or values.hasnans:
        return False
    return values.min() in (0, 1) and values.max() - values.min() == len(values) - 1 and values.is_unique


def may_be_variable(values: pd.Series) -> bool:
    """Return whether an id's `values` do not count the rows, so that it may be a pipe's inner diameter."""
    return types.is_numeric_dtype(values) and not (
        values.is_monotonic_increasing
        or is_row_counter(values)
        or _is_restarting_counter(values.dropna().to_numpy(float))
    )


def find_program_columns(columns: Mapping[str, Column], outputs: Collection[str]) -> list[str]:
    """Return the `columns` that a program added to the factors and the responses."""
    keys = {name: _normalize_name(name) for name in columns}
    patterns = [_DESIGN.pattern, *(_PROGRAMS[program][1] for program in _detect_programs(columns))]
    pattern = re.compile("|".join(patterns))
    jmp_names = {
        name for name in columns if (match := _JMP_SAVED.fullmatch(name)) and match[2] in {*outputs, *columns}
    }
    parameters = find_parameter_columns([*columns, *outputs])
    return [
        name
        for name, key in keys.items()
        if pattern.fullmatch(key)
        or (parameters and name not in parameters)
        or name in jmp_names
        or (key == "pattern" and _is_jmp_pattern(columns[name]))
        or (key == "name" and _is_design_point_name(columns[name].values))
        or _parse_run_states(name, columns[name].values) is not None
    ]


def find_parameter_columns(names: list[str]) -> set[str]:
    """Return the `names` that a program marks as its inputs by a prefix. Most tables have none."""
    for prefix, signature in _INPUT_PREFIXES.values():
        parameters = {name for name in names if re.match(prefix, name, re.IGNORECASE)}
        if parameters and any(re.fullmatch(signature, name, re.IGNORECASE) for name in names):
            return parameters
    return set()


def _detect_programs(columns: Mapping[str, Column]) -> list[str]:
    keys = {_normalize_name(name): column.values for name, column in columns.items()}
    # Std may as well be a standard deviation.
    if "std" in keys and not is_row_id("", keys["std"]):
        del keys["std"]
    return [
        program
        for program, (signatures, _) in _PROGRAMS.items()
        if all(any(re.fullmatch(signature, key) for key in keys) for signature in signatures)
    ]


def _is_design_point_name(values: pd.Series) -> bool:
    """Return whether `values` are DP 0, DP 1, ... or a plain count, as in Ansys."""
    return is_row_counter(values) or bool(values.iloc[:1000].astype(str).str.match(r"DP ?\d").all())


def _is_jmp_pattern(column: Column) -> bool:
    """Return whether the cells of `column` encode each run's levels, as +−0 or 213 do."""
    cells = {*map(format_cell, column.values.dropna().unique()), *column.unparsed_cells}
    patterns = [cell for cell in cells if _JMP_PATTERN.fullmatch(cell)]
    # As a factor, the codes 10, 20, 30 and 40 look the same.
    is_numeric_code = all(cell.isdigit() for cell in patterns) and any("0" in cell for cell in patterns)
    return len(patterns) >= 4 and 2 * len(patterns) > len(cells) and not is_numeric_code


def find_block_columns(columns: Mapping[str, Column]) -> list[str]:
    """Return the `columns` of blocks, which are factors whose numbers are unordered labels."""
    return [
        name
        for name, column in columns.items()
        if _BLOCK.fullmatch(_normalize_name(name))
        and column.values.nunique() > 2
        and (_normalize_name(name).startswith(("random", "whole")) or _is_designed(columns))
    ]


def _is_designed(columns: Mapping[str, Column]) -> bool:
    return bool({"Minitab", "Design-Expert"} & {*_detect_programs(columns)}) or "Pattern" in columns


def _parse_run_states(name: str, values: pd.Series) -> pd.Series | None:
    """Return the normalized `values` of a column that says how each run ended, and None for any other."""
    if not _STATE.fullmatch(_normalize_name(name)) or types.is_numeric_dtype(values):
        return None
    # Optuna's own objects print as TrialState.COMPLETE.
    states = {
        value: fold_name(str(value)).removeprefix("trialstate.").rstrip(".")
        for value in values.dropna().unique()
    }
    distinct_states = {state for state in states.values() if not is_missing(state)}
    # A surface may be finished or raw, and a machine running or idle.
    if distinct_states & _FINISHED and (distinct_states <= _FINISHED or distinct_states & _UNFINISHED):
        return values.astype(object).map(states)
    return None


def find_unfinished_rows(
    columns: Mapping[str, Column], row_count: int, diagnostics: ParseDiagnostics
) -> np.ndarray:
    """Return a mask of the runs that failed or were stopped. A pruned trial's value is not its final one."""
    is_unfinished = np.zeros(row_count, bool)
    for name, column in columns.items():
        states = _parse_run_states(name, column.values)
        if states is not None and (has_unfinished_state := states.isin(_UNFINISHED).to_numpy()).any():
            labels = format_list(sorted(map(str, column.values[has_unfinished_state].unique())))
            diagnostics.add_warning(
                f"Took {format_count(int(has_unfinished_state.sum()), 'row')} as failed, "
                f"where {name} says {labels}."
            )
            is_unfinished |= has_unfinished_state
    return is_unfinished


def find_none_choice_columns(columns: Mapping[str, Column]) -> list[str]:
    """Return the `columns` in which an empty cell may be the choice None, as Optuna writes it."""
    return (
        [name for name in columns if name.startswith("params_")]
        if "Optuna" in _detect_programs(columns)
        else []
    )
