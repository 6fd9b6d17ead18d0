"""A Functional Mock-up Unit, checked against the study before any call: `blackbox.fmu`."""

from itertools import product
from pathlib import Path
from typing import Any

from vitalfew.problem.expressions import Expression
from vitalfew.provenance.sources import SourceManifest
from vitalfew.simulators.base import Simulator
from vitalfew.simulators.fmu_inputs import (
    TEXT_TYPES,
    XmlAttributes,
    check_not_negated,
    map_inputs,
    read_xml_attributes,
)
from vitalfew.simulators.fmu_job import FmuJob
from vitalfew.simulators.fmu_times import build_time_grid
from vitalfew.simulators.jobs import Columns
from vitalfew.store.journal import Journal
from vitalfew.study.schema import Study
from vitalfew.utils.errors import InputError, format_list, format_unknown_name

# Up to this many of an FMU's outputs are all stored, so that a study may add one without a call.
MAX_UNDECLARED_OUTPUTS = 8
# The journal's metadata entry that holds `array_elements`, for `convert_values`.
ARRAY_ELEMENTS_METADATA = "array_elements"


class FmuSimulator(Simulator):
    def __init__(self, study: Study) -> None:
        super().__init__(study)
        # The element names of each recorded FMI 3 array.
        self._array_elements: dict[str, list[str]] = {}

    def get_axis_names(self) -> list[str]:
        return [*self.study.primary_outputs, "time"]

    def get_entry_point(self) -> str:
        assert self.spec.fmu
        return self.spec.fmu

    def build_job(self, sources: SourceManifest) -> FmuJob:
        study = self.study
        relative_path = sources.get_relative_path(sources.directory / self.get_entry_point())
        path = sources.files[relative_path] = sources.directory / relative_path
        description = _read_model_description(path)
        if not (interface := description.coSimulation or description.modelExchange):
            raise InputError(
                f"blackbox.fmu: {self.spec.fmu} supports neither co-simulation nor model exchange."
            )
        grid, grid_parts = build_time_grid(self.spec, description)
        variables = {variable.name: variable for variable in description.modelVariables}
        attributes = read_xml_attributes(path)
        parameters, domains = map_inputs(study.inputs, variables, attributes)
        recorded = _select_recorded_variables(study, variables, attributes)
        axes = [output.axis for output in study.measurements.outputs] if study.measurements else []
        records_time = "time" in axes
        sources.interface_parts |= grid_parts
        sources.interface_parts["recorded variables"] = (
            [*recorded, "time"] if records_time else list(recorded)
        )
        self._array_elements = {
            name: elements for name in recorded if (elements := _get_element_names(variables[name]))
        }
        return FmuJob(
            directory=str(sources.directory),
            relative_path=relative_path,
            parameters=parameters,
            domains=domains,
            recorded=recorded,
            records_time=records_time,
            array_elements=self._array_elements,
            grid=grid,
            is_single_use=interface.canBeInstantiatedOnlyOncePerProcess,
        )

    def expand_outputs(self, study: Study) -> Study:
        """Replace each output that names a whole array with one output for each element."""
        outputs = {}
        for name, spec in study.outputs.items():
            key = spec.key or name
            if spec.expression or key not in self._array_elements:
                outputs[name] = spec
                continue
            for element in self._array_elements[key]:
                outputs.setdefault(name + element.removeprefix(key), spec.model_copy(update={"key": element}))
        return study if outputs.keys() == study.outputs.keys() else study.replace_keys(outputs=outputs)

    def save_metadata(self, log: Journal) -> None:
        if self._array_elements and log.is_in_use:
            log.write_metadata(ARRAY_ELEMENTS_METADATA, self._array_elements)

    def load_metadata(self, log: Journal) -> None:
        self._array_elements = log.read_metadata(ARRAY_ELEMENTS_METADATA) or {}

    def convert_values(self, values: Columns) -> Columns:
        """Split each array that an older version stored whole, with all elements for each time in turn.

        An array that the study names whole is not split: that study belongs to the run that stored it.
        """
        declared_keys = {spec.key or name for name, spec in self.study.primary_outputs.items()}
        converted = {}
        for name, column in values.items():
            if name in declared_keys or not (elements := self._array_elements.get(name)):
                converted[name] = column
                continue
            for index, element in enumerate(elements):
                converted[element] = [column[0][index :: len(elements)]]
        return converted


SIMULATOR = FmuSimulator


def _get_element_names(variable: Any) -> list[str]:
    """Return the element names of an FMI 3 array, in row-major order from index 0. A scalar has none."""
    indices = product(*map(range, variable.shape)) if variable.shape else ()
    return [f"{variable.name}[{','.join(map(str, index))}]" for index in indices]


def _read_model_description(path: Path) -> Any:
    try:
        import fmpy
    except ImportError:
        raise InputError("An FMU needs FMPy: pip install 'vitalfew[fmu]'.") from None
    if not path.is_file():
        raise InputError(f"blackbox.fmu: there is no file {path}.")
    try:
        # Many tools' FMUs break the standard in small ways that do not matter here.
        return fmpy.read_model_description(path, validate=False)
    except Exception as error:
        raise InputError(f"blackbox.fmu: {path.name} cannot be read as an FMU: {error}") from None


def _select_recorded_variables(
    study: Study, variables: dict[str, Any], attributes: XmlAttributes
) -> tuple[str, ...]:
    """Return the FMU's variables that `study` refers to and, if they are few, all its outputs."""
    numeric_names = [
        name for name, variable in variables.items() if variable.type not in TEXT_TYPES and name != "time"
    ]
    output_names = [name for name in numeric_names if variables[name].causality == "output"]
    array_by_element = {
        element: name for name in numeric_names for element in _get_element_names(variables[name])
    }
    keys = (spec.key or name for name, spec in study.primary_outputs.items())
    referenced_names = [array_by_element.get(key, key) for key in keys]
    for name in referenced_names:
        if name not in numeric_names:
            valid_names = [*output_names, *numeric_names, *array_by_element]
            raise InputError(f"[outputs]: {format_unknown_name('variable of the FMU', name, valid_names)}")
    expressions = [spec.expression for spec in study.outputs.values()]
    expressions.append(study.blackbox.failed_when if study.blackbox else None)
    for name in (name for text in filter(None, expressions) for name in Expression(text).names):
        bases = {name, name.rpartition("[")[0]} - study.variables.keys() - study.outputs.keys()
        referenced_names += {array_by_element.get(base, base) for base in bases}.intersection(numeric_names)
    for name in referenced_names:
        check_not_negated(name, attributes)
    undeclared_names = (
        output_names if len(output_names) <= MAX_UNDECLARED_OUTPUTS or not referenced_names else []
    )
    if not referenced_names + undeclared_names:
        raise InputError(
            f"The FMU marks no output, so name some in [outputs]. It has {format_list(numeric_names, 16)}."
        )
    return tuple(name for name in numeric_names if name in {*referenced_names, *undeclared_names})
