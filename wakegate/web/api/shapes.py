"""What the API's answers have in common."""

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Shape(BaseModel):
    """Spelt in camelCase outside Python, and read from an operation's result by attribute or by key."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, from_attributes=True)
