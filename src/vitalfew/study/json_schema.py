"""The study file's JSON schema. It takes the short forms too, which the models' own types do not show."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.study.schema import Study
from vitalfew.tables.measurements import MeasurementFileSpec

TEXT, NUMBER, TEXT_OR_NUMBER = {"type": "string"}, {"type": "number"}, {"type": ["string", "number"]}


class _TomlSchemaGenerator(GenerateJsonSchema):
    """TOML has no null, and an unknown key is an error."""

    def nullable_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> Any:
        return {key: value for key, value in super().default_schema(schema).items() if value is not None}

    def model_schema(self, schema: Any) -> Any:
        return super().model_schema(schema) | {"additionalProperties": False}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def build_study_schema() -> dict[str, Any]:
    schema = Study.model_json_schema(schema_generator=_TomlSchemaGenerator)
    tables = schema["$defs"]
    tables["MeasuredFile"] = MeasurementFileSpec.model_json_schema(schema_generator=_TomlSchemaGenerator)
    keys = {name: definition["properties"] for name, definition in [("Study", schema), *tables.items()]}

    def set_forms(table: str, key: str, *forms: dict[str, Any]) -> None:
        keys[table][key] = {"description": keys[table][key]["description"], "anyOf": forms}

    def build_array(items: dict[str, Any]) -> dict[str, Any]:
        return {"type": "array", "items": items}

    def build_mapping(*forms: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "additionalProperties": {"anyOf": forms}}

    set_forms(
        "Study",
        "variables",
        build_mapping({"$ref": f"#/$defs/{VariableSpec.__name__}"}, {"type": "array"}),
        TEXT,
    )
    set_forms(
        "VariableSpec",
        "range",
        build_array({"anyOf": [TEXT_OR_NUMBER, build_array(TEXT_OR_NUMBER)]}) | {"minItems": 2},
    )
    set_forms("VariableSpec", "labels", build_array(TEXT_OR_NUMBER), TEXT)
    measurements = (NUMBER, build_array(NUMBER), TEXT, {"$ref": "#/$defs/MeasuredFile"})
    set_forms("OptimizeSpec", "match", build_mapping(*measurements, {"$ref": "#/$defs/MeasuredCurve"}))
    set_forms("OptimizeSpec", "noise", build_mapping(*measurements))
    for key in ("outputs", "inputs", "ignore", "categorical"):
        set_forms("TableSpec", key, build_array(TEXT_OR_NUMBER), TEXT_OR_NUMBER)
    # A study takes its file's name by default.
    del schema["required"]
    return {"$schema": _TomlSchemaGenerator.schema_dialect, **schema, "title": "vitalfew study"}
