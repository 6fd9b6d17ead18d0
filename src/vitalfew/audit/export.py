"""The reduced problem as text, for another study or another tool."""

from typing import Any

from vitalfew.problem.variables import Variable
from vitalfew.store.runs import format_json
from vitalfew.study.file import format_study_toml
from vitalfew.utils.errors import InputError, format_list
from vitalfew.utils.progress import log_message
from vitalfew.workflow.run import Run


def format_reduced_study(run: Run) -> str:
    """Return the study of `run` with each frozen variable constant. It keeps its name, to reuse its calls."""
    study, frozen = run.context.study, run.result_document["frozen"]
    data = study.model_dump(mode="json", exclude_defaults=True, exclude={"budget"})
    data.get("selection", {}).pop("freeze", None)
    if study.table:
        kept_names = run.result_document["keep"]
        data["table"]["inputs"] = kept_names
        data["variables"] = {
            name: spec for name, spec in data.get("variables", {}).items() if name in kept_names
        }
        groups = {
            group: [name for name in names if name not in frozen]
            for group, names in study.table.groups.items()
        }
        data["table"]["groups"] = {group: names for group, names in groups.items() if names}
    else:
        space = run.context.space
        for name in (name for name in frozen if name in study.variables):
            data["variables"][name] = _build_constant_spec(space[name], frozen[name], data["variables"][name])
        for name, elements in study.inputs.arrays.items():
            if frozen.keys() & elements:
                _fix_elements(data, name, [space[element] for element in elements], frozen)
    comment = f"# Reduced by run {run.id}. Paths are relative: save this beside the original study.\n"
    return comment + format_study_toml({key: value for key, value in data.items() if value != {}})


def _build_constant_spec(variable: Variable, value: Any, spec: dict[str, Any]) -> dict[str, Any]:
    keys = {"choices": [value]} if variable.choices else {"range": [value, value]}
    labels = {key: text for key, text in spec.items() if key in ("unit", "role", "description")}
    return keys | ({"integer": True} if variable.is_integer else {}) | labels


def _fix_elements(data: dict[str, Any], array: str, elements: list[Variable], frozen: dict[str, Any]) -> None:
    """Fix the `frozen` elements of `array`, by equal bounds or else by `selection.freeze`."""
    spec = data["variables"][array]
    spec["nominal"] = [frozen.get(element.name, element.nominal) for element in elements]
    if "range" in spec and "distribution" not in spec:
        element_bounds = [
            (frozen[element.name],) * 2 if element.name in frozen else element.bounds for element in elements
        ]
        spec["range"] = [list(bounds) for bounds in zip(*element_bounds, strict=True)]
    else:
        frozen_names = [element.name for element in elements if element.name in frozen]
        data.setdefault("selection", {}).setdefault("freeze", []).extend(frozen_names)


def format_reduced_problem(run: Run) -> str:
    """Return the reduced problem of `run` as JSON."""
    problem, study = run.reduced_problem(), run.context.study
    return format_json(
        {
            "run": run.id,
            "verdict": run.result_document["verdict"],
            "names": problem.names,
            "bounds": problem.bounds,
            "start": problem.start.tolist(),
            "keep": run.result_document["keep"],
            "variables": {
                name: _describe_variable(problem.space[name]) for name in run.result_document["keep"]
            },
            "frozen": problem.frozen,
            "derived": {name: spec.expression for name, spec in study.variables.items() if spec.expression},
            "require": study.require,
            "optimize": study.optimize.model_dump(mode="json", exclude_defaults=True)
            if study.optimize
            else None,
        }
    )


def _describe_variable(variable: Variable) -> dict[str, Any]:
    return variable.spec.model_dump(mode="json", exclude_defaults=True) | {"nominal": variable.nominal}


def format_salib_parameters(run: Run) -> str:
    """Return the kept variables of `run` as a SALib parameter file."""
    variables = [run.context.space[name] for name in run.result_document["keep"]]
    if invalid_names := [
        variable.name
        for variable in variables
        if {*variable.name, *(variable.spec.group or "")} & {*',"\n'} or variable.name[0] in "#=+-@"
    ]:
        raise InputError(
            f"A SALib parameter file cannot hold the name of {format_list(invalid_names)}. Use --as json."
        )
    rows = [[variable.name, *_get_salib_distribution(variable)] for variable in variables]
    if approximated_names := [
        variable.name
        for variable, row in zip(variables, rows, strict=True)
        if row[3] == "unif" and (variable.is_discrete or variable.spec.distribution)
    ]:
        log_message(
            "Warning: written as uniform between their bounds, choices by position: "
            f"{format_list(approximated_names)}."
        )
    if run.context.study.require:
        log_message(
            "Warning: a SALib parameter file cannot hold the rules of `require`, so its samples will "
            "break them."
        )
    has_groups = any(variable.spec.group for variable in variables)
    has_distributions = any(row[3] != "unif" for row in rows)
    lines = []
    for variable, row in zip(variables, rows, strict=True):
        line = row[:3]
        if has_groups:
            line.append(variable.spec.group or variable.name)
        elif has_distributions:
            line.append("NA")
        if has_distributions:
            line.append(row[3])
        lines.append(line)
    delimiter = "," if any(" " in str(cell) for line in lines for cell in line) else " "
    return "".join(delimiter.join(map(str, line)) + "\n" for line in lines)


def _get_salib_distribution(variable: Variable) -> list[Any]:
    distribution = variable.spec.distribution or {}
    if distribution.get("name") == "norm" and not variable.spec.range:
        return [distribution.get("loc", 0), distribution.get("scale", 1), "norm"]
    return [*variable.bounds, "logunif" if variable.spec.log else "unif"]


EXPORT_FORMATS = {
    "study": format_reduced_study,
    "json": format_reduced_problem,
    "salib": format_salib_parameters,
}
