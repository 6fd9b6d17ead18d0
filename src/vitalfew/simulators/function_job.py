"""Loading and calling a Python black box, inside a worker process."""

import dataclasses
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from vitalfew.provenance.import_graph import parse_entry_point
from vitalfew.provenance.tracer import is_user_path
from vitalfew.simulators.jobs import COMPLEX_PREFIX, UNUSABLE, Columns, Job, Outcome
from vitalfew.utils.errors import InputError, format_list


class TransposedResultError(Exception):
    """A result has one column per point. Halving its batch would end at a square one, which is misread."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionJob(Job):
    has_complete_errors = True

    # As "file.py:name" or "module:name".
    entry_point: str
    takes: str
    input_names: tuple[str, ...]
    # The user's modules as they were fingerprinted, by path from `directory`.
    sources: dict[str, bytes]
    array_sizes: dict[str, int]
    # The keywords that are omitted if the function does not take them.
    optional_keywords: tuple[str, ...]

    def load(self, scratch_directory: Path) -> Callable[[Columns], Outcome]:
        os.chdir(self.directory)
        _bypass_bytecode_cache(self)
        function = _import_function(self)
        keywords = _select_keywords(function, self)

        def evaluate_points(points: Columns) -> Outcome:
            try:
                return Outcome(values=_invoke_function(function, self, keywords, points))
            except TransposedResultError as error:
                return Outcome(UNUSABLE, str(error))
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                message = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
                return Outcome("error", message[:1000])

        return evaluate_points

    def get_traced_package(self) -> str:
        module = self.entry_point.rpartition(":")[0]
        return "" if module.endswith(".py") else module.partition(".")[0]


def _bypass_bytecode_cache(job: FunctionJob) -> None:
    """Compile the user's modules from the source that was fingerprinted.

    Cached bytecode is validated by size and by mtime in whole seconds, so it can hide a quick edit.
    """
    original_get_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        relative = os.path.relpath(loader.path, job.directory)
        source = job.sources.get(relative)
        if source is None:
            if not is_user_path(loader.path):
                return original_get_code(loader, name)
            source = Path(loader.path).read_bytes()
        return compile(source, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def _import_function(job: FunctionJob) -> Callable[..., Any]:
    file, module_name, roots = parse_entry_point(job.entry_point, Path(job.directory))
    sys.path[:0] = map(str, roots)
    try:
        if file and "." not in module_name:
            spec = spec_from_file_location(module_name, file)
            assert spec and spec.loader
            module = module_from_spec(spec)
            sys.modules.setdefault(module_name, module)
            spec.loader.exec_module(module)
        else:
            module = import_module(module_name)
    except (Exception, SystemExit) as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if is_user_path(frame.filename)
        ]
        line_reference = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise InputError(
            f"Cannot import {job.entry_point}: {type(error).__name__}: {error}{line_reference}"
        ) from None
    location, _, name = job.entry_point.rpartition(":")
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        function_names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(
            f"{location} has no function '{name}'. It has: {format_list(function_names) or 'none'}."
        )
    return function


def _select_keywords(function: Callable[..., Any], job: FunctionJob) -> list[str]:
    """Return the keywords to pass to `function`. Raise `InputError` if its signature rejects them."""
    bases = (name.rpartition("[")[0] for name in job.input_names)
    argument_names = (
        base if base in job.array_sizes else name for name, base in zip(job.input_names, bases, strict=True)
    )
    keywords = list(dict.fromkeys(argument_names))
    try:
        signature = inspect.signature(function)
    except ValueError:
        return keywords
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        keywords = [
            name for name in keywords if name in signature.parameters or name not in job.optional_keywords
        ]
    try:
        if job.takes == "keywords":
            signature.bind(**dict.fromkeys(keywords))
        else:
            signature.bind(None)
    except TypeError as error:
        arguments = (
            f"the variables {format_list(keywords)} as keywords" if job.takes == "keywords" else "one array"
        )
        raise InputError(
            f"{job.entry_point} cannot be called with {arguments}: {error}. "
            'Check the names, or set takes to "keywords", "vector" or "matrix".'
        ) from None
    return keywords


def _build_argument(name: str, job: FunctionJob, points: Columns) -> Any:
    if name not in job.array_sizes:
        return points[name][0]
    import numpy as np

    values = [points[f"{name}[{i}]"][0] for i in range(job.array_sizes[name])]
    return np.array(values, object if any(isinstance(value, str) for value in values) else None)


def _invoke_function(
    function: Callable[..., Any], job: FunctionJob, keywords: list[str], points: Columns
) -> Columns:
    if job.takes == "keywords":
        result = function(**{name: _build_argument(name, job, points) for name in keywords})
    else:
        import numpy as np

        has_strings = any(isinstance(column[0], str) for column in points.values())
        matrix = np.array(
            [points[name] for name in job.input_names], dtype=object if has_strings else float
        ).T.copy()
        result = function(matrix if job.takes == "matrix" else matrix[0])
    if inspect.iscoroutine(result):
        import asyncio

        result = asyncio.run(result)
    if job.takes != "matrix":
        return {name: [_convert_value(value)] for name, value in _split_result(result).items()}
    return {
        name: _convert_batch(value, len(matrix), name)
        for name, value in _split_result(result, by_column=True).items()
    }


def _split_result(result: Any, by_column: bool = False) -> dict[str, Any]:
    """Return the parts of `result` by name, with nested names joined by dots. A bare value's is empty."""
    if dataclasses.is_dataclass(result):
        result = {item.name: getattr(result, item.name) for item in dataclasses.fields(result)}
    elif hasattr(result, "_asdict"):
        result = result._asdict()
    elif hasattr(result, "columns") or (
        hasattr(result, "iloc") and not by_column and result.index.dtype.kind == "O"
    ):
        result = dict(result.items())
    elif by_column and isinstance(result, tuple):
        import numpy as np

        result = np.column_stack(result)
    if not isinstance(result, Mapping):
        return {"": result}
    parts: dict[str, Any] = {}
    for name, value in result.items():
        nested_parts = _split_result(value, by_column) if isinstance(value, Mapping) else {"": value}
        parts |= {
            f"{name}.{nested_name}" if nested_name else str(name): item
            for nested_name, item in nested_parts.items()
        }
    return parts


def _convert_value(value: Any) -> Any:
    """Return `value` as a number or a flat list of numbers, or else as text that describes it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        parts = map(_convert_value, value)
        flat = [item for part in parts for item in (part if isinstance(part, list) else [part])]
        if strings := [item for item in flat if isinstance(item, str)]:
            return strings[0]
        return flat[0] if len(flat) == 1 else flat
    if isinstance(value, complex):
        return f"{COMPLEX_PREFIX}{value}" if value.imag else value.real
    try:
        return float("nan") if value is None else float(value)
    except TypeError, ValueError, OverflowError:
        return ascii(value)[:200]


def _convert_batch(value: Any, row_count: int, name: str) -> list[Any]:
    """Return a matrix function's output `name` as one entry for each of `row_count` points."""
    import numpy as np

    try:
        numbers: Any = np.ma.asarray(value)
        numbers = np.ma.filled(numbers.astype(complex if numbers.dtype.kind in "cO" else float), np.nan)
    except TypeError, ValueError:
        return [ascii(value)[:200]] * row_count
    if np.iscomplexobj(numbers) and (is_complex := abs(numbers.imag) > 0).any():
        return [f"{COMPLEX_PREFIX}{numbers[is_complex][0]}"] * row_count
    array = numbers.real
    if array.ndim == 0 and name:
        array = np.full(row_count, array)
    if row_count > 1 and array.shape[:1] != (row_count,):
        error_type = (
            TransposedResultError if array.shape[1:] == (row_count,) and array.shape[0] > 1 else ValueError
        )
        raise error_type(
            f"a matrix function must return one row a point: {row_count} points gave {array.shape}"
        )
    array = array.reshape(row_count, -1)
    return (array[:, 0] if array.shape[1] == 1 else array).tolist()
