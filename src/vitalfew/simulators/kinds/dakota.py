"""A Dakota analysis driver, called through Dakota's standard parameters and results files: `blackbox.dakota`.

Adams and others, "Dakota User's Manual", Sandia National Laboratories: the sections "Dakota Parameters File
Data Formats", "Dakota Results File Data Format" and "Simulation Failure Capturing".
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from vitalfew.problem.output_spec import OutputSpec
from vitalfew.provenance.sources import SourceManifest
from vitalfew.provenance.static_references import find_driver_files
from vitalfew.simulators.kinds.command import CommandSimulator
from vitalfew.simulators.output_parsing import MissingOutputError, ParsedOutput, parse_number
from vitalfew.simulators.program_job import ProgramJob
from vitalfew.store.journal import Journal, JournalRecord
from vitalfew.study.schema import Study
from vitalfew.utils.errors import InputError, format_count, format_list

# A driver's last two arguments.
PARAMETERS_FILE, RESULTS_FILE = DAKOTA_FILES = ("params.in", "results.out")
# Values are right-aligned in this many columns.
FIELD_WIDTH = 43
# What the active set vector asks of each response: its value, and no derivative.
ASV_VALUE_ONLY = 1


class DakotaSimulator(CommandSimulator):
    output_keys = ("size",)

    def get_entry_point(self) -> list[str]:
        assert self.spec.dakota
        arguments = (
            argument.replace("{PARAMETERS}", PARAMETERS_FILE).replace("{RESULTS}", RESULTS_FILE)
            for argument in self.spec.dakota
        )
        return [*arguments, *DAKOTA_FILES]

    def build_job(self, sources: SourceManifest) -> ProgramJob:
        self._parameters_file = ParametersFile(self.study)
        sources.interface_parts["order of variables"] = list(self.input_names)
        sources.interface_parts["responses"] = self._parameters_file.responses
        # Dakota runs a driver among its files. Here it gets copies of those that it names.
        command = self.get_entry_point()[: -len(DAKOTA_FILES)]
        for path in find_driver_files(command, sources.directory, DAKOTA_FILES):
            sources.files[sources.get_relative_path(path)] = path
        return replace(
            super().build_job(sources),
            output_files=(RESULTS_FILE,),
            environment={"DAKOTA_PARAMETERS_FILE": PARAMETERS_FILE, "DAKOTA_RESULTS_FILE": RESULTS_FILE},
            uses_execvp=True,
        )

    def _find_unused_inputs(self) -> list[str]:
        """The parameters file holds every input."""
        return []

    def _render_input_files(self, point: dict[str, Any]) -> dict[str, bytes]:
        input_files = super()._render_input_files(point)
        return input_files | {PARAMETERS_FILE: self._parameters_file.render_point(point).encode()}

    def get_success_codes(self) -> Collection[int]:
        """Return `exit_codes` or, as in Dakota's fork interface, every code but 255."""
        return self.spec.exit_codes or range(255)

    def has_same_exit_codes(self, stored_codes: Collection[int]) -> bool:
        # Older stores record a driver's default as [0].
        return super().has_same_exit_codes(() if list(stored_codes) == [0] else stored_codes)

    def parse_texts(
        self, record: JournalRecord, log: Journal
    ) -> dict[str, ParsedOutput | MissingOutputError]:
        try:
            if (text := log.read_text(record, f"./{RESULTS_FILE}")) is None:
                raise MissingOutputError(f"the driver wrote no {RESULTS_FILE}")
            return {**parse_results(text, self.study.primary_outputs)}
        except MissingOutputError as error:
            return dict.fromkeys(self.study.primary_outputs, error)


SIMULATOR = DakotaSimulator


def build_response_descriptors(outputs: Mapping[str, OutputSpec]) -> dict[str, list[str]]:
    """Return the descriptors of each output. The elements of a field response are numbered from 1."""
    return {
        name: [f"{spec.key or name}_{i + 1}" for i in range(spec.size)] if spec.size else [spec.key or name]
        for name, spec in outputs.items()
    }


class ParametersFile:
    """Renders Dakota's standard parameters file for the variables and responses of a study."""

    def __init__(self, study: Study) -> None:
        inputs = study.inputs
        self._descriptors = {name: name for name in inputs.simulator_names.values()}
        for name, elements in inputs.arrays.items():
            self._descriptors |= {f"{name}[{i}]": f"{name}_{i + 1}" for i in range(len(elements))}
        self.responses = [
            descriptor
            for group in build_response_descriptors(study.primary_outputs).values()
            for descriptor in group
        ]
        self._continuous_names = [
            inputs.simulator_names[name]
            for name, spec in inputs.scalars.items()
            if not (spec.choices or spec.values or spec.integer or spec.step)
        ]
        self._evaluation_ids = count(1)
        descriptors = [*self._descriptors.values(), *self.responses]
        for descriptor in descriptors:
            if descriptor.split() != [descriptor] or descriptors.count(descriptor) > 1:
                raise InputError(
                    f"Dakota's names are distinct and have no spaces, so '{descriptor}' cannot be one."
                )
        for name, spec in inputs.scalars.items():
            if any(len(str(choice).splitlines()) != 1 for choice in spec.choices or ()):
                raise InputError(f"Variable '{name}': in a parameters file, a choice is one line of text.")

    def render_point(self, point: Mapping[str, Any]) -> str:
        descriptors = self._descriptors
        index_by_name = {name: i for i, name in enumerate(descriptors, 1)}
        lines = [
            (len(descriptors), "variables"),
            *((_format_parameter(point[name]), descriptor) for name, descriptor in descriptors.items()),
            (len(self.responses), "functions"),
            *((ASV_VALUE_ONLY, f"ASV_{i}:{name}") for i, name in enumerate(self.responses, 1)),
            (len(self._continuous_names), "derivative_variables"),
            *(
                (index_by_name[name], f"DVV_{i}:{descriptors[name]}")
                for i, name in enumerate(self._continuous_names, 1)
            ),
            (0, "analysis_components"),
            (next(self._evaluation_ids), "eval_id"),
            (0, "metadata"),
        ]
        return "".join(f"{value:>{FIELD_WIDTH}} {tag}\n" for value, tag in lines)


def _format_parameter(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.15e}"
    return str(int(value) if isinstance(value, bool) else value)


def parse_results(text: str, outputs: Mapping[str, OutputSpec]) -> dict[str, ParsedOutput]:
    """Return `outputs` from a results file: by label if it labels every response, and otherwise in order."""
    if text.lstrip().lower().startswith("fail"):
        raise MissingOutputError(f"the driver wrote '{text.strip().splitlines()[0][:200]}'")
    values, labels = _parse_labelled_values(text)
    descriptors = build_response_descriptors(outputs)
    expected_labels = [descriptor for group in descriptors.values() for descriptor in group]
    index_by_name = {label: i for i, label in enumerate(labels)}
    if not all(labels.count(descriptor) == 1 for descriptor in expected_labels):
        if len(values) != len(expected_labels):
            raise MissingOutputError(
                f"{RESULTS_FILE} has {format_count(len(values), 'value')} for "
                f"{format_count(len(expected_labels), 'response')} ({format_list(expected_labels)}); "
                "list each in [outputs], in order, and a field with its size"
            )
        for label, expected_label in zip(labels, expected_labels, strict=True):
            if label != expected_label and label in expected_labels:
                raise MissingOutputError(f"{RESULTS_FILE} has {label} where [outputs] has {expected_label}")
        index_by_name = {descriptor: i for i, descriptor in enumerate(expected_labels)}
    return {
        name: ParsedOutput(
            [values[index_by_name[descriptor]] for descriptor in group],
            f"value {index_by_name[group[0]] + 1} of {RESULTS_FILE}",
        )
        for name, group in descriptors.items()
    }


def _parse_labelled_values(text: str) -> tuple[list[float], list[str]]:
    """Return each value, and the label after it or "". Gradients and Hessians, in brackets, are skipped."""
    values: list[float] = []
    labels: list[str] = []
    for token in re.split(r"(?:^|\s)\[", text, maxsplit=1)[0].split():
        try:
            values.append(parse_number(token))
            labels.append("")
        except MissingOutputError:
            if not labels or labels[-1] or re.fullmatch(r"[-+.,\d]*\d[-+.,\deE]*", token):
                raise MissingOutputError(
                    f"'{token[:60]}' in {RESULTS_FILE} is neither a number nor its label"
                ) from None
            labels[-1] = token
    return values, labels
