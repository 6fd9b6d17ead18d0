"""Which variable of an FMU each input sets, and whether that variable accepts the input's values."""

from math import inf, prod
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from vitalfew.problem.declarations import Declarations
from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.simulators.fmu_job import ValueDomain
from vitalfew.utils.errors import InputError, format_count, format_list, format_unknown_name

REAL_TYPES, TEXT_TYPES = ("Real", "Float32", "Float64"), ("String", "Binary", "Clock")
# By variable name.
XmlAttributes = dict[str, dict[str, str]]


def read_xml_attributes(path: Path) -> XmlAttributes:
    """Return the raw attributes, since FMPy omits `min` and `max` of unsigned types, and FMI 1's `alias`."""
    with ZipFile(path) as archive:
        root = ElementTree.fromstring(archive.read("modelDescription.xml"))
    return {
        element.attrib["name"]: variable.attrib
        for variable in root.iterfind("ModelVariables/*[@name]")
        for element in (variable, *variable.iterfind("Alias"))
    }


def check_not_negated(name: str, attributes: XmlAttributes) -> None:
    if attributes[name].get("alias") == "negatedAlias":
        raise InputError(
            f"The FMU's {name} is a negated alias, whose sign FMPy ignores. Use the variable that it "
            f"negates, with valueReference {attributes[name]['valueReference']}."
        )


def map_inputs(
    inputs: Declarations, variables: dict[str, Any], attributes: XmlAttributes
) -> tuple[dict[str, str], dict[str, ValueDomain]]:
    """Return the FMU's variable that each input sets, and the domain of each numeric one."""
    targets = {name: name for name in inputs.simulator_names.values()}
    for name, elements in inputs.arrays.items():
        # FMI 3 has whole arrays. Before it, elements are variables, which Modelica numbers from 1.
        first_index = 0 if f"{name}[0]" in variables else 1
        for i in range(len(elements)):
            targets[f"{name}[{i}]"] = name if name in variables else f"{name}[{first_index + i}]"
    auxiliary = inputs.auxiliary_names
    targets = {
        name: target for name, target in targets.items() if target in variables or name not in auxiliary
    }
    domains: dict[str, ValueDomain] = {}
    for display_name, name in inputs.simulator_names.items():
        if (target := targets.get(name)) is None:
            continue
        _check_settable(display_name, target, variables)
        check_not_negated(target, attributes)
        if variables[target].type not in TEXT_TYPES:
            domains[target] = _get_domain(variables[target], attributes[target])
        if display_name in inputs.scalars:
            _check_values(display_name, inputs.scalars[display_name], variables[target], domains.get(target))
    _check_sizes_and_aliases(list(targets.values()), variables)
    return targets, domains


def _is_settable(variable: Any) -> bool:
    """Apply the FMI standard's rule. FMPy's own test also accepts structural and calculated parameters."""
    if (
        variable.causality in ("calculatedParameter", "structuralParameter")
        or variable.type in TEXT_TYPES[1:]
    ):
        return False
    # FMI 1 has no `initial`: there, a start value makes a variable settable.
    has_start = variable.initial in ("exact", "approx") if variable.initial else variable.start is not None
    return has_start and variable.variability != "constant"


def _check_settable(name: str, target: str, variables: dict[str, Any]) -> None:
    if target in variables and _is_settable(variables[target]):
        return
    settable = [variable.name for variable in variables.values() if _is_settable(variable)]
    if target not in variables:
        raise InputError(f"Variable '{name}': {format_unknown_name('parameter', target, settable)}")
    variable = variables[target]
    if variable.causality == "structuralParameter":
        cause = f"{target} is a structuralParameter"
    elif variable.variability == "constant":
        cause = f"{target} is a constant"
    elif variable.type in TEXT_TYPES[1:]:
        cause = f"{target} has the type {variable.type}"
    else:
        cause = f"The FMU computes {target} (causality {variable.causality})"
    raise InputError(
        f"Variable '{name}': {cause}, so it cannot be set. The FMU takes {format_list(settable, 16)}."
    )


def _get_domain(variable: Any, attributes: dict[str, str]) -> ValueDomain:
    """Return the intersection of the C type's range with `min` and `max`."""
    import numpy as np

    minimum, maximum = -inf, inf
    if variable.type == "Boolean":
        minimum, maximum = 0, 1
    elif variable.type == "Float32":
        minimum, maximum = float(np.finfo(np.float32).min), float(np.finfo(np.float32).max)
    elif variable.type not in (*REAL_TYPES, "Enumeration"):
        limits = np.iinfo("int32" if variable.type == "Integer" else variable.type.lower())
        minimum, maximum = limits.min, limits.max

    def read_limit(key: str, default: float) -> float:
        text = getattr(variable, key) or attributes.get(key) or getattr(variable.declaredType, key, None)
        if text is None:
            return default
        return int(text) if text.lstrip("-").isdigit() else float(text)

    return ValueDomain(
        max(minimum, read_limit("min", minimum)),
        min(maximum, read_limit("max", maximum)),
        variable.type not in REAL_TYPES,
        tuple(int(item.value) for item in getattr(variable.declaredType, "items", ())),
    )


def _check_values(name: str, spec: VariableSpec, variable: Any, domain: ValueDomain | None) -> None:
    """Reject values that FMPy would alter: it truncates 2.7 to 2, wraps a UInt8 of 300, and ignores units."""
    from vitalfew.problem.variables import Variable

    study_variable = Variable(name, spec)
    has_text = any(isinstance(choice, str) for choice in spec.choices or ())
    is_continuous_for_integer = domain and domain.is_integer and not study_variable.is_discrete
    if (domain is None) != has_text or is_continuous_for_integer:
        advice = {"String": "choices of text", "Boolean": "choices = [false, true]"}
        numbers = "numbers" if variable.type in REAL_TYPES else "integer = true"
        suggestion = advice.get(variable.type, numbers)
        raise InputError(f"Variable '{name}': the FMU's type is {variable.type}, so give {suggestion}.")
    unit = variable.unit or getattr(variable.declaredType, "unit", None)
    if spec.unit and unit and spec.unit != unit:
        raise InputError(
            f"Variable '{name}': the FMU takes it in {unit}, not {spec.unit}. Give its range in {unit}."
        )
    if domain is None:
        return
    values = list(spec.choices or spec.values or study_variable.bounds)
    if study_variable.is_discrete and not (spec.choices or spec.values):
        # If so many successive values are valid, then so are the rest, up to the upper bound.
        value = values[0]
        for _ in range(len(domain.items) + 1):
            values.append(value := study_variable.get_adjacent_levels(value)[1])
    for value in values:
        if value not in domain:
            raise InputError(
                f"Variable '{name}' reaches {value:.15g}, but the FMU's {variable.name} ({variable.type}) "
                f"accepts only {domain}."
            )


def _check_sizes_and_aliases(targets: list[str], variables: dict[str, Any]) -> None:
    """Each value of a variable needs exactly one input. Of two, the first would have no effect."""
    names_by_reference: dict[tuple[str, int], str] = {}
    for target in dict.fromkeys(targets):
        variable = variables[target]
        if (count := targets.count(target)) != (size := prod(variable.shape)):
            raise InputError(
                f"Variable '{target}' has {format_count(count, 'value')}, but the FMU's has {size}. "
                + (f"Give it size = {size}." if size > 1 else "Make it a scalar.")
            )
        other = names_by_reference.setdefault((variable.type, variable.valueReference), target)
        if other != target:
            raise InputError(f"{other} and {target} are aliases of one variable of the FMU. Keep one.")
