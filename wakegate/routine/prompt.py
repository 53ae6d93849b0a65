"""A `prompt` row."""

from typing import Literal

from pydantic import Field, JsonValue

from wakegate.routine.config import Name
from wakegate.routine.strict import Strict


class Parameters(Strict):
    """For inference, under pydantic-ai's names. A row cannot set headers or anything else of the request."""

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop_sequences: list[str] | None = None


class Prompt(Strict):
    name: Name
    description: str | None = None
    template: str = Field(max_length=100_000, description="Jinja2, in a sandbox.")
    role: Literal["system", "user"] = Field("system", description="The message that carries the text.")
    model: Name | None = Field(None, description='A model of the settings. Default: "default".')
    effort: int | None = Field(None, ge=1, le=100)
    parameters: Parameters = Parameters()
    output_schema: dict[str, JsonValue] | None = Field(None, description="A JSON Schema for the answer.")
    output_retries: int = Field(2, ge=0, le=10, description="Further tries after an answer that misfits it.")
    children: dict[str, Name] = Field({}, description="Placeholders, and the prompts that fill them.")
    timeout_seconds: float | None = Field(None, gt=0, le=3600, description="A call. Default: the model's.")
    include_changes: bool = Field(True, description="Append the summary of the changes.")
