"""The JSON Schema of the wake configuration, for editors and other programs."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from wakegate.routine.config import WakeConfiguration

_OLDER = {
    ("Watch", "filter"): ("string", "extraFilter"),
    ("Watch", "trackChangesOnly"): ("boolean", "includeRecordChanges"),
    ("Gate", "tier2DecisionQuestion"): ("string", "tier2Decision.question"),
}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def configuration_schema() -> dict[str, Any]:
    schema = WakeConfiguration.model_json_schema(schema_generator=_Untitled)
    for model in (schema, *schema["$defs"].values()):
        for name, described in model.get("properties", {}).items():
            if name not in model.get("required", ()):
                _allow_null(described)
    for (model, older), (kind, current) in _OLDER.items():
        described = {"type": [kind, "null"], "deprecated": True, "description": f"Read as {current}."}
        schema["$defs"][model]["properties"][older] = described
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema}


def _allow_null(described: dict[str, Any]) -> None:
    """A null is read as an absent key."""
    if isinstance(described.get("default"), dict):
        del described["default"]
    if "anyOf" not in described:
        shape = {key: described.pop(key) for key in list(described) if key not in ("description", "default")}
        described["anyOf"] = [shape, {"type": "null"}]
