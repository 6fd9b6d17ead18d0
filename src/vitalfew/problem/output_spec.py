"""The declaration of an output, as a study file gives it."""

import re
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from vitalfew.problem.expressions import Expression
from vitalfew.utils.config import ConfigModel
from vitalfew.utils.limits import LIMITS


class OutputSpec(ConfigModel):
    omitted_if_unset: ClassVar = ("size",)

    regex: str | None = Field(None, description="A regular expression with one (group) around the number")
    match: Literal["first", "last", "all"] = Field("last", description="Which of the regex's matches")
    file: str | None = Field(None, description="The file in which a program writes it")
    key: str | None = Field(None, description="Its name in the black box's results")
    row: int | None = Field(None, description="The row to read from a CSV file")
    expression: str | None = Field(None, description="An output derived from others")
    transform: Literal["log", "log10"] | None = Field(None, description="The scale on which it is scored")
    unit: str = Field("", description="Shown beside values")
    size: int | None = Field(
        None, ge=1, le=LIMITS["outputs"], description="The length of a Dakota field response"
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.expression:
            Expression(self.expression)
            if self.regex or self.file or self.key:
                raise ValueError("an expression cannot be combined with regex, file or key.")
        if self.regex:
            if self.key:
                raise ValueError("give regex or key, not both.")
            try:
                group_count = re.compile(self.regex).groups
            except re.error as error:
                raise ValueError(f"regex is not valid: {error}.") from None
            if group_count != 1:
                raise ValueError(
                    f"regex needs exactly one (group), around the number, but has {group_count}; "
                    "write others as (?:...)."
                )
        elif self.file and not self.file.lower().endswith((".json", ".csv")):
            raise ValueError(f"'{self.file}' is neither .json nor .csv, so it needs a regex.")
        return self
