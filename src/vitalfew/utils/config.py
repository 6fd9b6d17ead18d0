"""The base class of everything that users configure, with readable validation errors."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_serializer, model_validator

from vitalfew.utils.errors import InputError, format_unknown_name

DEFAULT_SEED = 100


def compute_default_budget(variable_count: int) -> int:
    return max(40, 10 * variable_count)


class ConfigModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)
    key_noun: ClassVar[str] = "key"
    # Dumped only where they are set, so that a study's keys in a store stay as version 0.1.0 made them.
    omitted_if_unset: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(format_unknown_name(cls.key_noun, key, cls.model_fields))
        return data

    @model_serializer(mode="wrap")
    def _omit_unset_keys(self, dump: Any) -> Any:
        dumped = dump(self)
        for key in self.omitted_if_unset:
            if dumped.get(key) in (None, "", (), [], {}):
                dumped.pop(key, None)
        return dumped

    @classmethod
    def from_mapping(cls, data: Any, context: str) -> Self:
        """Validate `data`, or raise `InputError` with one line per error, each prefixed by `context`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InputError(
                "\n".join(f"{context}: {_format_error(details)}" for details in error.errors())
            ) from None


def _format_error(details: Any) -> str:
    location = ".".join(str(part) for part in details["loc"])
    if details["type"] == "value_error":
        message = str(details["ctx"]["error"])
    elif details["type"] == "missing":
        message = "this is required."
    elif details["type"] == "model_type":
        message = f"should be a table such as {{ key = value }}, not {details['input']!r}."
    else:
        message = f"{details['msg'].removeprefix('Input ')}, not {details['input']!r}."
    return f"{location}: {message}" if location else message
