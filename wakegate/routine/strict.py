"""The base of every model that users write by hand."""

from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

from wakegate.routine.errors import did_you_mean


class Strict(BaseModel):
    """Frozen, and an unknown key is an error that suggests the nearest one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @classmethod
    def respell(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Rewrite other accepted spellings to the current ones."""
        return given

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given, known = cls.respell(given), _keys(cls)
        for key in given:
            if key not in known:
                raise ValueError(f'unknown key "{key}"{did_you_mean(str(key), known)}')
        return {key: value for key, value in given.items() if value is not None}


class Camel(Strict):
    """Spelt in camelCase outside Python."""

    model_config = ConfigDict(alias_generator=to_camel, serialize_by_alias=True)


@cache
def _keys(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())
