"""The [table] section of a study file."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from vitalfew.utils.config import ConfigModel


class TableSpec(ConfigModel):
    path: str = Field(description="CSV, TSV, whitespace-separated text, a workbook or Parquet")
    outputs: tuple[str, ...] = Field((), description="Output columns; * and ? are wildcards")
    inputs: tuple[str, ...] | None = Field(
        None, description="Input columns; by default every other column that is not a row id or a label"
    )
    ignore: tuple[str, ...] = Field((), description="Columns to leave out")
    failed_when: str | None = Field(None, description="An expression that holds in the rows that failed")
    categorical: tuple[str, ...] = Field((), description="Columns whose numbers are codes of categories")
    groups: dict[str, tuple[str, ...]] = Field({}, description="Named groups of inputs, each scored as one")
    outputs_path: str | None = Field(None, description="A second file that holds the outputs")
    parameters: str | None = Field(None, description="A SALib parameter file that names the inputs")
    sheet: str | int | None = Field(None, description="A workbook's sheet, by name or by position from 1")
    header: int | None = Field(None, ge=0, description="The row that holds the names, or 0 for none")
    delimiter: str | None = Field(None, description="One character, 'tab' or 'whitespace'")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark")
    encoding: str | None = Field(None, description="A text file's encoding, where it is not UTF-8")

    @field_validator("outputs", "inputs", "ignore", "categorical", mode="before")
    @classmethod
    def _read_names(cls, value: Any) -> Any:
        """Accept a single name without a list, and a number as a name."""
        names = [value] if isinstance(value, str | int) else value
        if isinstance(names, list | tuple):
            return [str(name) if isinstance(name, int | float) else name for name in names]
        return names

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if not self.outputs and self.outputs_path is None:
            raise ValueError("outputs is required: name the columns to explain.")
        if self.inputs == ():
            raise ValueError("inputs is empty: name some columns, or leave it out to use them all.")
        return self

    def get_paths(self) -> list[str]:
        """Return the path of every file that the table is read from."""
        return [path for path in (self.path, self.outputs_path, self.parameters) if path is not None]
