"""The declaration of a variable, as a study file or a Python argument gives it."""

from contextlib import suppress
from math import isfinite
from numbers import Real
from typing import Any, ClassVar, Literal, Self, TypeGuard

from pydantic import Field, model_validator

from vitalfew.problem.expressions import Expression
from vitalfew.utils.config import ConfigModel
from vitalfew.utils.limits import LIMITS

# The keys that a design's points depend on. The second set came after version 0.1.0, and enters a cache key
# only where it is set.
DISTRIBUTION_KEYS = ("range", "choices", "distribution", "log", "integer")
LATER_DISTRIBUTION_KEYS = ("step", "values", "size", "labels", "when", "expression")
MAX_STEP_COUNT = 1_000_000


class VariableSpec(ConfigModel):
    omitted_if_unset: ClassVar = (*LATER_DISTRIBUTION_KEYS, "description")

    # For an array, either bound may be a list.
    range: tuple[Any, Any] | None = Field(None, description="[low, high]")
    choices: tuple[Any, ...] | None = Field(None, description="Unordered strings, booleans or numbers")
    distribution: Any = Field(None, description="A scipy.stats distribution, by name and parameters")
    log: bool = Field(False, description="Sample log-uniformly")
    integer: bool = Field(False, description="Integer values only")
    nominal: Any = Field(None, description="The baseline value; by default the median")
    unit: str = Field("", description="Shown beside values")
    group: str | None = Field(None, description="Variables of one group are scored jointly")
    role: Literal["design", "condition"] = Field(
        "design", description="A condition is an uncontrolled variable, which is not optimized"
    )
    step: float | None = Field(None, gt=0, description="The distance between values")
    values: tuple[Any, ...] | None = Field(None, description="Ordered numeric levels, equally likely")
    size: int | None = Field(None, ge=1, le=LIMITS["variables"], description="An array's number of elements")
    labels: tuple[str, ...] | None = Field(None, description="An array's element names, or their file")
    when: str | None = Field(None, description="Its activation condition; when false, it is nominal")
    expression: str | None = Field(None, description="An input derived from others")
    description: str = Field("", description="Shown in the report")

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        """Read `(0, 1)` as a range, a list of strings as choices, and a SciPy object as a distribution."""
        if hasattr(value, "ppf") or hasattr(value, "icdf"):
            return {"distribution": value}
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, list | tuple):
            has_choices = any(isinstance(item, str | bool) for item in value)
            value = {"choices" if has_choices else "range": value}
        return _normalize_lists(value) if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for text in filter(None, (self.when, self.expression)):
            Expression(text)
        if self.expression:
            keys = (*DISTRIBUTION_KEYS, "nominal", "group", "step", "values", "size", "labels", "when")
            if conflicts := [key for key in keys if getattr(self, key) not in (None, False)]:
                raise ValueError(
                    f"a derived input takes its value from its expression, and has no {conflicts[0]}."
                )
        elif self.length:
            self._check_array(self.length)
        else:
            self._check_scalar()
        return self

    @property
    def length(self) -> int | None:
        """An array's number of elements: `size`, or else the length of its first list. None for a scalar."""
        lists = [value for value in (self.labels, *(self.range or ()), self.nominal) if _is_list(value)]
        return self.size or (len(lists[0]) if lists else None)

    def get_element(self, index: int) -> VariableSpec:
        """Return the scalar declaration of the array element at `index`."""

        def select_item(value: Any) -> Any:
            return value[index] if _is_list(value) else value

        bounds = None if self.range is None else tuple(map(select_item, self.range))
        return self.model_copy(
            update={"range": bounds, "nominal": select_item(self.nominal), "size": None, "labels": None}
        )

    def _check_array(self, length: int) -> None:
        low, high = self.range or (None, None)
        lists = {
            "labels": self.labels,
            "lower bounds": low,
            "upper bounds": high,
            "nominal values": self.nominal,
        }
        for description, value in lists.items():
            if _is_list(value) and len(value) != length:
                raise ValueError(f"it has {length} elements, but {len(value)} {description}.")
        for index in range(length):
            try:
                self.get_element(index)._check_scalar()
            except ValueError as error:
                raise ValueError(f"element {index}: {error}") from None

    def _check_scalar(self) -> None:
        if self.choices is not None:
            return self._check_choices(self.choices)
        if self.values is not None:
            return self._check_values(self.values)
        if self.range is None and self.distribution is None:
            raise ValueError("give a range, values, choices, a distribution or an expression.")
        if self.step and (self.distribution is not None or self.log):
            raise ValueError("step goes with a plain range. For uneven steps, list the values.")
        if self.distribution is not None and (self.log or self.integer):
            raise ValueError("log and integer go with a plain range; they cannot modify a distribution.")
        if self.nominal is not None and not is_number(self.nominal):
            raise ValueError(f"nominal should be a number, not {self.nominal!r}.")
        if self.range is not None:
            self._check_range(*self.range)

    def _check_values(self, values: tuple[Any, ...]) -> None:
        if self.range or self.distribution or self.step:
            raise ValueError("values cannot be combined with range, distribution or step.")
        if not values or not all(map(is_number, values)):
            raise ValueError("values should be a list of numbers. For words or booleans, write choices.")
        if len(set(values)) < len(values):
            raise ValueError(f"values repeat: {list(values)}.")
        if self.nominal is not None and self.nominal not in values:
            raise ValueError(f"nominal {self.nominal!r} is not one of the values {list(values)}.")
        if self.integer and any(value % 1 for value in values):
            raise ValueError("an integer variable needs whole values.")
        self._check_range(min(values), max(values))

    def _check_choices(self, choices: tuple[Any, ...]) -> None:
        if self.range or self.distribution or self.log or self.integer or self.step or self.values:
            raise ValueError(
                "choices cannot be combined with range, distribution, log, integer, step or values."
            )
        if not choices or not all(isinstance(choice, str | bool) or is_number(choice) for choice in choices):
            raise ValueError("choices should be a list of words, numbers or booleans.")
        if len(set(choices)) < len(choices) or len(set(map(str, choices))) < len(choices):
            raise ValueError(f"choices repeat: {list(choices)}.")
        if self.nominal is not None and self.nominal not in choices:
            raise ValueError(f"nominal {self.nominal!r} is not one of the choices {list(choices)}.")

    def _check_range(self, low: float, high: float) -> None:
        if not (is_number(low) and is_number(high)):
            raise ValueError(f"the bounds of a range should be finite numbers, not {low!r} and {high!r}.")
        range_text = f"[{low:g}, {high:g}]"
        if low > high:
            raise ValueError(f"the range {range_text} is reversed: put the lower bound first.")
        if self.log and low <= 0:
            raise ValueError(f"a log range must lie above 0, and {range_text} does not.")
        if self.integer and (low % 1 or high % 1 or (self.nominal or 0) % 1):
            raise ValueError(
                f"an integer variable needs whole bounds and nominal; its range is {range_text}."
            )
        if self.nominal is not None and not low <= self.nominal <= high:
            raise ValueError(f"nominal {self.nominal:g} is outside the range {range_text}.")
        if self.step and low < high:
            self._check_step(self.step, low, high)

    def _check_step(self, step: float, low: float, high: float) -> None:
        if not 1 - 1e-9 <= (high - low) / step <= MAX_STEP_COUNT:
            raise ValueError(f"the range should hold from 1 to {MAX_STEP_COUNT:,} steps of {step:g}.")
        if self.integer and step % 1:
            raise ValueError("an integer variable needs a whole step.")
        step_count = 0 if self.nominal is None else (self.nominal - low) / step
        if abs(step_count - round(step_count)) > 1e-9:
            raise ValueError(f"nominal {self.nominal:g} is not on a step of {step:g} from {low:g}.")


def _normalize_lists(keys: dict[str, Any]) -> dict[str, Any]:
    """Convert arrays to lists, bounds to floats, and a range of one pair per element to two lists."""

    def convert_arrays(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        return [convert_arrays(item) for item in value] if _is_list(value) else value

    def convert_bounds(value: Any) -> Any:
        if isinstance(value, str | Real):
            with suppress(ValueError):
                return float(value)
        return tuple(map(convert_bounds, value)) if _is_list(value) else value

    keys = keys | {
        key: convert_arrays(keys[key]) for key in ("range", "nominal", "values", "labels") if key in keys
    }
    if _is_list(bounds := keys.get("range")):
        has_pairs = len(bounds) > 2 and all(_is_list(item) and len(item) == 2 for item in bounds)
        keys["range"] = convert_bounds(list(zip(*bounds, strict=True)) if has_pairs else bounds)
    if _is_list(keys.get("labels")):
        keys["labels"] = list(map(str, keys["labels"]))
    return keys


def _is_list(value: Any) -> TypeGuard[list[Any] | tuple[Any, ...]]:
    return isinstance(value, list | tuple)


def is_number(value: Any) -> bool:
    """Return whether `value` is a finite real number and not a boolean."""
    return isinstance(value, Real) and not isinstance(value, bool) and isfinite(value)
