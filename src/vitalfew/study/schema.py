"""The study file's keys. Nothing here imports NumPy, so an unchanged study is answered at once."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from math import isinf, isnan
from numbers import Real
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, WrapValidator, model_validator

from vitalfew.data.dataset import REPLICATE, ROLE
from vitalfew.problem.calibration_data import CalibrationData, FileValues, MeasuredOutput
from vitalfew.problem.declarations import Declarations
from vitalfew.problem.expressions import Expression
from vitalfew.problem.objectives import MAX_OBJECTIVES, Goal, list_objective_texts
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.tables.spec import TableSpec
from vitalfew.utils.config import DEFAULT_SEED, ConfigModel
from vitalfew.utils.errors import InputError, format_count, format_list, format_unknown_name

# Columns that the tables of calls add to the user's own.
STATUS_COLUMN, ERROR_COLUMN, ATTEMPT_COLUMN = "_status", "_error", "_attempt"
BOOKKEEPING_COLUMNS = (STATUS_COLUMN, ERROR_COLUMN, ATTEMPT_COLUMN, REPLICATE)
# The keys of [blackbox] that select a kind of simulator, by the kind's name. Any other kind uses `kind`.
KIND_KEYS = {
    "function": "python",
    "command": "command",
    "dakota": "dakota",
    "fmu": "fmu",
    "external": "external",
}


def _convert_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _normalize_objectives(value: Any) -> Any:
    """Unwrap a list of one objective, so that both spellings give the same study."""
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"should be an expression in quotes, or a list of them, not {value!r}.")
    if len(value) > 1:
        return value
    return value[0] if value else None


def _validate_measurements(value: Any, handler: Callable[[Any], Any]) -> Any:
    """TOML has no null, so a missing measurement is written nan."""
    if isinstance(value, FileValues):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return handler(_validate_measurement(value, ""))
    return handler([_validate_measurement(item, f" at index {index}") for index, item in enumerate(value)])


def _validate_measurement(value: Any, location: str) -> float | None:
    if isinstance(value, list | tuple):
        row_length = format_count(len(value), "value")
        raise ValueError(
            f"should be one curve, but is a matrix, with a row of {row_length}{location}. "
            "Flatten it and the output alike, or match each row as an output of its own."
        )
    if isinstance(value, complex):
        raise ValueError(
            f"has the complex number {value}{location}. Match the real and imaginary parts as two outputs."
        )
    if isinstance(value, bool) or not isinstance(value, Real | None):
        raise ValueError(
            f"should be a number, a list of numbers, or a file's name, but has {value!r}{location}."
        )
    if value is not None and isinf(value):
        raise ValueError(
            f"should be finite, but has {value}{location}. To exclude a point, make its measurement nan."
        )
    return None if value is None or isnan(value) else float(value)


Text = Annotated[str, BeforeValidator(_convert_to_text, str | float)]
Objectives = Annotated[str | tuple[str, ...] | None, BeforeValidator(_normalize_objectives)]
Measurements = Annotated[float | tuple[float | None, ...] | None, WrapValidator(_validate_measurements)]
Texts = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, str | list[str]),
]


class BlackboxSpec(ConfigModel):
    omitted_if_unset: ClassVar = (
        "earlier",
        "dakota",
        "fmu",
        "stop_time",
        "output_interval",
        "kind",
        "options",
    )

    python: str | None = Field(None, description="A function, as 'model.py:name' or 'module:name'")
    command: tuple[Text, ...] | None = Field(None, description="A program and its arguments")
    dakota: tuple[Text, ...] | None = Field(None, description="A Dakota analysis driver and its arguments")
    fmu: str | None = Field(None, description="An FMU's file")
    external: bool = Field(False, description="Calls are made elsewhere, by pending and submit")
    takes: Literal["keywords", "vector", "matrix"] = Field(
        "keywords", description="How a function is given its inputs"
    )
    batch: int | None = Field(None, ge=1, description="The most rows for a matrix function")
    templates: dict[str, str] = Field(
        default_factory=dict, description="Each input deck's name, and its template"
    )
    files: Texts = Field((), description="Files to copy into each call's directory")
    exit_codes: tuple[int, ...] = Field((0,), description="The exit codes that mean success")
    failed_when: str | None = Field(None, description="An expression that holds where a call failed")
    workers: int | None = Field(None, ge=1, le=1024, description="The most concurrent calls")
    timeout: float | None = Field(None, gt=0, description="The time limit of one call, in seconds")
    retries: int = Field(0, ge=0, le=100, description="The retries of a failed call")
    stop_after_failures: int = Field(8, ge=1, description="The consecutive failures that stop a run")
    scheduler: str | None = Field(None, description="A Dask scheduler's address")
    version: Text | None = Field(None, description="Keeps the stored calls until it is changed")
    earlier: Texts = Field((), description="Tables of runs made elsewhere")
    stop_time: float | None = Field(None, description="When an FMU's simulation ends")
    output_interval: float | None = Field(None, gt=0, description="The time between an FMU's values")
    kind: str | None = Field(None, description="A kind of simulator that has no key of its own")
    options: dict[str, Any] = Field(default_factory=dict, description="The options of that kind")

    @model_validator(mode="before")
    @classmethod
    def _reject_shell_line(cls, data: Any) -> Any:
        for key in ("command", "dakota"):
            if isinstance(data, dict) and isinstance(data.get(key), str):
                raise ValueError(
                    f'{key} runs without a shell, so write it as a list: ["program", "argument"].'
                )
        return data

    @model_validator(mode="before")
    @classmethod
    def _default_to_dakota_exit_codes(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("dakota"):
            return {"exit_codes": ()} | data
        return data

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        kind_keys = [key for key in (*KIND_KEYS.values(), "kind") if getattr(self, key)]
        if len(kind_keys) != 1:
            raise ValueError(
                "give exactly one of python, command, dakota, fmu and external = true, or kind. "
                f"Got {format_list(kind_keys) or 'none'}."
            )
        if self.kind in KIND_KEYS:
            raise ValueError(f'give the key {KIND_KEYS[self.kind]} in place of kind = "{self.kind}".')
        if self.options and not self.kind:
            raise ValueError("options go with kind.")
        if not self.fmu and (self.stop_time is not None or self.output_interval):
            raise ValueError("stop_time and output_interval go with fmu.")
        if self.python and not re.fullmatch(r".+:[\w.]+", self.python):
            raise ValueError(
                f"python should read 'model.py:function' or 'module:function', not '{self.python}'."
            )
        if not (self.command or self.dakota or self.kind) and (self.templates or self.exit_codes != (0,)):
            raise ValueError("templates and exit_codes go with command.")
        if not self.python and self.takes != "keywords":
            raise ValueError(f'takes = "{self.takes}" goes with python.')
        if self.batch and self.takes != "matrix":
            raise ValueError(f'batch goes with takes = "matrix", not "{self.takes}".')
        if self.failed_when:
            Expression(self.failed_when)
        return self

    @property
    def kind_name(self) -> str:
        """The name of the simulator's adapter."""
        return self.kind or next(kind for kind, key in KIND_KEYS.items() if getattr(self, key))


class SelectionSpec(ConfigModel):
    tolerance: float = Field(
        default=0.01, gt=0, lt=1, description="The share of variance that freezing may lose"
    )
    outputs: Texts = Field(default=(), description="The outputs that decide the verdict")
    keep: Texts = Field(default=(), description="Variables never to freeze")
    freeze: Texts = Field(default=(), description="Variables always to freeze")
    max_keep: int | None = Field(default=None, ge=1, description="The most variables to keep")
    freeze_at: Literal["auto", "nominal", "best", "surrogate"] = Field(
        default="auto", description="Where frozen variables are held"
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if conflicts := set(self.keep) & set(self.freeze):
            raise ValueError(f"{format_list(sorted(conflicts))} cannot be both kept and frozen.")
        return self


class MeasuredCurve(ConfigModel):
    """Measurements with the options that a plain list cannot hold."""

    omitted_if_unset: ClassVar = ("axis", "coordinates", "transform")

    values: Measurements = Field(description="The measurements")
    axis: str | None = Field(None, description="The vector output to interpolate on")
    coordinates: Measurements = Field(None, description="The axis's value at each measurement")
    transform: Literal["log", "log10"] | None = Field(None, description="By default the output's")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.axis is None) != (self.coordinates is None):
            raise ValueError("give both axis and coordinates, or neither.")
        return self


def _validate_match_entry(value: Any, handler: Callable[[Any], Any]) -> Any:
    """Each form is validated alone, as a union would report the errors of both."""
    if isinstance(value, dict | MeasuredCurve):
        return MeasuredCurve.model_validate(value)
    return _validate_measurements(value, handler)


def _build_measured(name: str, entry: Any) -> MeasuredOutput:
    def wrap_scalar(values: Any) -> Any:
        return values if isinstance(values, tuple) else (values,)

    if not isinstance(entry, MeasuredCurve):
        return MeasuredOutput(name, wrap_scalar(entry))
    coordinates = wrap_scalar(entry.coordinates) if entry.axis else ()
    return MeasuredOutput(name, wrap_scalar(entry.values), None, entry.transform, entry.axis, coordinates)


MatchEntry = Annotated[
    float | tuple[float | None, ...] | MeasuredCurve | None, WrapValidator(_validate_match_entry)
]


class OptimizeSpec(ConfigModel):
    omitted_if_unset: ClassVar = ("total", "match", "noise")

    maximize: Objectives = Field(None, description="An expression, or several")
    minimize: Objectives = Field(None, description="An expression, or several")
    # By output. A file's column is read in as the study is.
    match: dict[str, MatchEntry] = Field(
        default_factory=dict, description="By output, the measurements to fit"
    )
    noise: dict[str, Measurements] = Field(
        default_factory=dict, description="By output, their standard deviation"
    )
    constraints: Texts = Field((), description="Comparisons such as 'gain >= 55'")
    budget: StrictInt | None = Field(None, ge=1, le=100_000, description="Calls after the screening")
    total: StrictInt | None = Field(None, ge=5, le=100_000, description="All calls, in place of both budgets")
    optimizer: str = Field("auto", description="auto, cobyqa, evolution or optuna")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        objectives = list_objective_texts(self.minimize) + list_objective_texts(self.maximize)
        if bool(objectives) == bool(self.match):
            raise ValueError("give objectives, with minimize or maximize, or else measurements to match.")
        if len(objectives) > MAX_OBJECTIVES:
            raise ValueError(
                f"give at most {MAX_OBJECTIVES} objectives, not {len(objectives)}. "
                "Make the others constraints."
            )
        if duplicates := [text for text, count in Counter(objectives).items() if count > 1]:
            raise ValueError(f"an objective is given twice: {format_list(duplicates)}.")
        if len(objectives) > 1 and self.optimizer != "auto":
            raise ValueError(f'several objectives need optimizer = "auto", not "{self.optimizer}".')
        if self.noise and not self.match:
            raise ValueError("noise goes with match.")
        self.build_goal()
        return self

    @cached_property
    def measurements(self) -> CalibrationData | None:
        if not self.match:
            return None
        match = CalibrationData.from_outputs(
            [_build_measured(name, entry) for name, entry in self.match.items()], self.noise
        )
        return match.bind_outputs({}, [name for text in self.constraints for name in Expression(text).names])

    def build_goal(self, inputs: Declarations | None = None, match: CalibrationData | None = None) -> Goal:
        """Return the objectives and constraints. `match` is `measurements`, bound to a study's outputs."""
        return Goal.from_texts(
            self.minimize, self.maximize, self.constraints, inputs, match or self.measurements
        )


class Study(ConfigModel):
    omitted_if_unset: ClassVar = ("require", "rounds")

    name: Text = Field(min_length=1, description="By default the file's or its directory's")
    budget: int | None = Field(None, ge=1, description="The most calls for screening")
    seed: StrictInt = Field(DEFAULT_SEED, ge=0, description="The seed of every random choice")
    technique: str = Field("auto", description="auto, classic, or one that `vitalfew score --help` lists")
    std: bool = Field(True, description="Whether scores get intervals")
    early_stop: bool = Field(False, description="Stop once the verdict has converged")
    rounds: StrictInt | None = Field(None, ge=1, description="The most rounds of a screening")
    require: Texts = Field((), description="Input constraints, which no call violates")
    options: dict[str, Any] = Field(default_factory=dict, description="The technique's options")
    variables: dict[str, VariableSpec] = Field(
        default_factory=dict, description="Each input by name, or a SALib parameter file"
    )
    blackbox: BlackboxSpec | None = Field(None, description="The simulator")
    table: TableSpec | None = Field(None, description="Past runs, in place of a black box")
    outputs: dict[str, OutputSpec] = Field(default_factory=dict, description="Each output by name")
    selection: SelectionSpec = Field(default_factory=SelectionSpec, description="What may be frozen")
    optimize: OptimizeSpec | None = Field(None, description="The goal")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.blackbox is None) == (self.table is None):
            raise ValueError("a study needs either [blackbox] or [table], and not both.")
        if clash := self.variables.keys() & self.outputs.keys():
            raise ValueError(f"{format_list(sorted(clash))} cannot name both a variable and an output.")
        if reserved := {*self.variables, *self.outputs} & {*BOOKKEEPING_COLUMNS, ROLE, ""}:
            raise ValueError(f"the name {format_list(map(repr, sorted(reserved)))} is reserved.")
        if self.selection.freeze_at in ("best", "surrogate") and not self.optimize:
            raise ValueError(f'freeze_at = "{self.selection.freeze_at}" needs an objective, in [optimize].')
        if self.selection.freeze_at == "surrogate" and self.goal and self.goal.is_multi_objective:
            raise ValueError(
                'freeze_at = "surrogate" needs one objective. "best" takes the knee of the front.'
            )
        if self.total and (self.budget or (self.optimize and self.optimize.budget)):
            raise ValueError(
                f"optimize.total = {self.total} counts all calls, so it replaces both budget keys."
            )
        if self.blackbox and not self.variables:
            raise ValueError("a study with [blackbox] needs [variables].")
        # For a black box, its simulator's adapter decides which outputs are valid.
        if self.table:
            self.check_output_keys(())
            self._reject_design_keys()
            self.check_axes(self.primary_outputs)
        # Building these cached properties validates the variables and the measurements.
        _ = self.inputs, self.measurements
        return self

    def check_output_keys(self, allowed_keys: Collection[str]) -> None:
        """Raise `InputError` if an output sets regex, file or size, and that is not among `allowed_keys`."""
        for name, output in self.outputs.items():
            if any(getattr(output, key) and key not in allowed_keys for key in ("regex", "file")):
                raise InputError(f"outputs.{name}: regex and file go with a command.")
            if output.size and "size" not in allowed_keys:
                raise InputError(f"outputs.{name}: size goes with dakota. Elsewhere a call shows it.")

    def check_axes(self, axis_names: Collection[str]) -> None:
        """Raise `InputError` if `optimize.match` interpolates on an output that is not among `axis_names`."""
        if not self.measurements:
            return
        for output in self.measurements.outputs:
            if output.axis and output.axis not in axis_names:
                message = format_unknown_name("output", output.axis, axis_names)
                raise InputError(f"optimize.match.{output.name}.axis: {message} Declare it in [outputs].")

    def _reject_design_keys(self) -> None:
        if self.require:
            raise ValueError(
                "require goes with [blackbox]. A table's rows already show how its inputs go together."
            )
        for name, spec in self.variables.items():
            if spec.length or spec.when or spec.expression:
                raise ValueError(f"variables.{name}: arrays, when and expression go with [blackbox].")

    @cached_property
    def inputs(self) -> Declarations:
        return Declarations(self.variables, self.require)

    @cached_property
    def measurements(self) -> CalibrationData | None:
        """The calibration data of [optimize], bound to the outputs' transforms and other references."""
        if not (self.optimize and (match := self.optimize.measurements)):
            return None
        texts = [spec.expression for spec in self.outputs.values()]
        texts.append(self.blackbox.failed_when if self.blackbox else None)
        referenced = [name for text in filter(None, texts) for name in Expression(text).names]
        referenced += [name for name in self.selection.outputs if name not in self.optimize.match]
        return match.bind_outputs({name: spec.transform for name, spec in self.outputs.items()}, referenced)

    @property
    def goal(self) -> Goal | None:
        return self.optimize.build_goal(self.inputs, self.measurements) if self.optimize else None

    @property
    def total(self) -> int | None:
        return self.optimize.total if self.optimize and self.blackbox else None

    def replace_keys(self, **keys: Any) -> Study:
        return Study(**{key: getattr(self, key) for key in self.model_fields_set} | keys)

    def promote_input_constraints(self) -> Study:
        """Add each constraint that names only inputs to `require`, so that no call violates it."""
        constraints = self.optimize.constraints if self.optimize and self.blackbox else ()
        rules = self.inputs.select_input_constraints(constraints)
        return self.replace_keys(require=(*self.require, *rules)) if rules else self

    @property
    def primary_outputs(self) -> dict[str, OutputSpec]:
        """The declared outputs that are not derived from others."""
        return {name: output for name, output in self.outputs.items() if not output.expression}

    @property
    def has_failure_condition(self) -> bool:
        source = self.blackbox or self.table
        return bool(source and source.failed_when)

    def check_output_names(self, outputs: list[str], variables: Iterable[str] = ()) -> None:
        """Raise `InputError` if the goal or `selection.outputs` has a name that is not defined."""
        interpolated = self.measurements.interpolated_names if self.measurements else []
        for expression in self.goal.expressions if self.goal else ():
            expression.check_names([*outputs, *interpolated, *self.inputs.scalars, *variables])
        for name in self.selection.outputs:
            if not any(name in (output, output.rpartition("[")[0], f"{output}[0]") for output in outputs):
                raise InputError(f"selection.outputs: {format_unknown_name('output', name, outputs)}")

    def check_reductions(self, columns: Mapping[str, Any]) -> None:
        """As `Goal.check_reductions`, given each input's and output's values in some calls."""
        if goal := self.goal:
            texts = {name: spec.expression for name, spec in self.outputs.items() if spec.expression}
            derived = {name: self.inputs.expand_expression(Expression(text)) for name, text in texts.items()}
            conditions = [name for name, spec in self.variables.items() if spec.role == "condition"]
            goal.check_reductions(columns, derived, conditions)

    def to_dict(self, *keys: str) -> dict[str, Any]:
        """Return the study, or only its `keys`, as JSON data."""
        return self.model_dump(mode="json", include=set(keys) or None)
