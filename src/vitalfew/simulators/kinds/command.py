"""A program that takes its inputs through arguments and templates: `blackbox.command`."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from vitalfew.problem.output_spec import OutputSpec
from vitalfew.provenance.import_graph import ImportGraph
from vitalfew.provenance.sources import SourceManifest
from vitalfew.provenance.static_references import SCRIPT_SUFFIXES, StaticReferences, scan_command
from vitalfew.simulators.base import Simulator
from vitalfew.simulators.excerpts import Search, format_match_key, split_truncated_text
from vitalfew.simulators.jobs import Columns
from vitalfew.simulators.output_parsing import MissingOutputError, ParsedOutput, parse_output
from vitalfew.simulators.program_job import ProgramJob, ProgramRequest
from vitalfew.simulators.regex_matching import find_line_matches, normalize_line_endings
from vitalfew.simulators.templates import WIDE_FIELD_WIDTH, Template, format_decimal
from vitalfew.store.files import hash_bytes
from vitalfew.store.journal import Journal, JournalRecord
from vitalfew.study.schema import Study
from vitalfew.utils.errors import InputError, format_list


class CommandSimulator(Simulator):
    has_undeclared_outputs = False
    output_keys: ClassVar[tuple[str, ...]] = ("regex", "file")
    copies_files = True

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        # By the name of the input file that each renders.
        self._file_templates: dict[str, Template] = {}
        self._argument_templates: list[Template] = []

    def validate_study(self) -> None:
        for name, output in self.study.primary_outputs.items():
            if "regex" in self.output_keys and not (output.regex or output.file):
                raise InputError(f"outputs.{name}: say where the program writes it, with regex or file.")
        super().validate_study()

    def get_entry_point(self) -> list[str]:
        """Return the program and its arguments, with their placeholders."""
        assert self.spec.command
        return list(self.spec.command)

    def build_job(self, sources: SourceManifest) -> ProgramJob:
        program, *arguments = self.get_entry_point()
        outputs = self.study.primary_outputs.values()
        output_files = tuple(os.path.normpath(output.file) for output in outputs if output.file)
        for name in (*self.spec.templates, *output_files):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise InputError(f"'{name}' must lie inside a call's own directory, or calls would share it.")
        self._load_file_templates(sources)
        command = [
            self._resolve_executable(program, sources),
            *(self._resolve_script(argument, sources) for argument in arguments),
        ]
        self._argument_templates = [Template(text, "The command", self.study.inputs) for text in command]
        sources.program_labels.add(f"program {program}")
        if unused_names := self._find_unused_inputs():
            raise InputError(
                f"No template or argument uses {format_list(unused_names)}, so the program would never "
                f"see it. Write {{{{ {unused_names[0]} }}}} where its value belongs, or remove the variable."
            )
        return ProgramJob(
            directory=str(sources.directory),
            copies=_name_copies(sources.files),
            success_codes=tuple(self.get_success_codes()),
            output_files=output_files,
            searches=_group_searches(outputs),
        )

    def _load_file_templates(self, sources: SourceManifest) -> None:
        for name, relative_path in self.spec.templates.items():
            if not (path := sources.directory / relative_path).is_file():
                raise InputError(f"blackbox.templates: there is no file {path}.")
            content = path.read_bytes()
            sources.code_parts[f"template {name}"] = hash_bytes(content)
            text = content.decode("utf-8-sig", "surrogateescape")
            self._file_templates[os.path.normpath(name)] = Template(text, relative_path, self.study.inputs)

    def _resolve_executable(self, program: str, sources: SourceManifest) -> str:
        """Add the file of `program` to `sources`, and return how a call's directory refers to it."""
        name, local_path = os.path.normpath(program), Path(os.path.normpath(sources.directory / program))
        if name in self._file_templates:
            return f"./{name}"
        if "/" not in program and (installed_path := shutil.which(program)):
            sources.add_file_hash("executable", Path(installed_path))
            return program
        if local_path.is_file():
            if not os.access(local_path, os.X_OK):
                raise InputError(
                    f"{local_path} is not executable. Run chmod +x on it, or name its interpreter first."
                )
            is_outside = Path(program).is_absolute() or name.startswith("..")
            if is_outside or (name not in sources.files and not self.spec.scheduler):
                sources.add_file_hash("executable", local_path)
                return str(local_path)
            sources.files[name] = local_path
            return f"./{name}"
        if self.spec.scheduler:
            return program  # It may be installed only on the cluster.
        raise InputError(
            f"blackbox: cannot find the program '{program}', on the PATH or in {sources.directory}."
        )

    def _resolve_script(self, argument: str, sources: SourceManifest) -> str:
        """If `argument` is a script, add it and the modules that it imports to `sources`."""
        if not argument.endswith(SCRIPT_SUFFIXES) or os.path.normpath(argument) in self._file_templates:
            return argument
        script = Path(os.path.normpath(sources.directory / argument))
        if not os.path.isfile(script):  # noqa: PTH113 (Path.is_file raises on a long argument)
            return argument
        graph = ImportGraph([script.parent])
        graph.add_file(script, script.stem)
        is_copied = not Path(argument).is_absolute() and not argument.startswith("..")
        for path in graph.modules:
            if not path.is_relative_to(script.parent):
                continue
            if is_copied:
                sources.files[sources.get_relative_path(path)] = path
            else:
                sources.add_file_hash(f"script {path.relative_to(script.parent)}", path)
        return argument if is_copied else str(script)

    def _find_unused_inputs(self) -> list[str]:
        used_names = {name for template in self.get_templates() for name in template.names}
        used_names |= self.study.inputs.auxiliary_names
        return [name for name in self.input_names if name not in used_names]

    def get_templates(self) -> list[Template]:
        return [*self._file_templates.values(), *self._argument_templates]

    def build_request(self, points: Columns) -> ProgramRequest:
        # Only a number that the user gave can exceed the field. It loses at most its last three digits.
        point = {
            name: float(format_decimal(value, WIDE_FIELD_WIDTH)) if isinstance(value, float) else value
            for name, (value,) in points.items()
        }
        input_files = self._render_input_files(point)
        return ProgramRequest(
            [template.render_point(point) for template in self._argument_templates], input_files
        )

    def _render_input_files(self, point: dict[str, Any]) -> dict[str, bytes]:
        return {
            name: template.render_point(point).encode("utf-8", "surrogateescape")
            for name, template in self._file_templates.items()
        }

    def describe_request(self, points: Columns) -> dict[str, Any]:
        request = self.build_request(points)
        texts = {name: content.decode(errors="replace") for name, content in request.input_files.items()}
        return {"command": request.arguments, "decks": texts}

    def find_static_references(self, sources: SourceManifest) -> StaticReferences:
        templates = [sources.directory / path for path in self.spec.templates.values()]
        return scan_command(self.get_entry_point(), [*templates, *sources.files.values()], sources.directory)

    def select_polled_paths(self, paths: list[str], sources: SourceManifest) -> list[str]:
        # Tracing a call finds what it names, except the imports of a Python without audit hooks.
        return [path for path in paths if path.endswith(".py")]

    def parse_texts(
        self, record: JournalRecord, log: Journal
    ) -> dict[str, ParsedOutput | MissingOutputError]:
        return {
            name: _parse_output(name, spec, record, log) for name, spec in self.study.primary_outputs.items()
        }


def _name_copies(relative_paths: Iterable[str]) -> dict[str, str]:
    """Map each file's name in a call's directory to its path from the study's directory."""
    copies: dict[str, str] = {}
    for path in relative_paths:
        name = Path(path).name if path.startswith("..") else path
        if copies.setdefault(name, path) != path:
            raise InputError(f"blackbox.files: {path} and {copies[name]} would both be copied as {name}.")
    return copies


def _group_searches(outputs: Iterable[OutputSpec]) -> dict[str, list[Search]]:
    """Return the regexes for each text that only regexes read. The standard streams have the name ""."""
    searches: dict[str, list[Search]] = {}
    structured_files = set()
    for output in outputs:
        name = os.path.normpath(output.file) if output.file else ""
        if output.regex:
            searches.setdefault(name, []).append((output.regex, output.match))
        elif name:
            structured_files.add(name)
    return {name: group for name, group in searches.items() if name not in structured_files}


def _parse_output(
    name: str, spec: OutputSpec, record: JournalRecord, log: Journal
) -> ParsedOutput | MissingOutputError:
    """Return the output from the first text that has it, or else the error for the first text."""
    errors = []
    for text_name in [f"./{os.path.normpath(spec.file)}"] if spec.file else ["stdout", "stderr"]:
        if text_name in record.texts:
            try:
                return parse_output(name, spec, _read_searchable_text(spec, record, log, text_name))
            except MissingOutputError as error:
                errors.append(error)
    return errors[0] if errors else MissingOutputError(f"the program wrote no {spec.file or 'output'}")


def _read_searchable_text(spec: OutputSpec, record: JournalRecord, log: Journal, text_name: str) -> str:
    """Return the stored text or, if it was truncated, the part that must hold the match of `spec`."""
    matched_lines = log.read_text(record, format_match_key(text_name, (spec.regex or "", spec.match)))
    if matched_lines is not None:
        return matched_lines
    text = log.read_text(record, text_name) or ""
    if not (ends := split_truncated_text(text)):
        return text
    end = {"first": ends[0], "last": ends[1]}.get(spec.match, "")
    if spec.regex and next(find_line_matches(spec.regex, normalize_line_endings(end)), None):
        return end
    raise MissingOutputError(
        f"{spec.file or 'the output'} was too long to keep whole; --retry-failed calls again"
    )


SIMULATOR = CommandSimulator
