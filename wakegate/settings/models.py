"""The models that gates, prompts and loop agents may use."""

from urllib.parse import urlsplit

from pydantic import Field, JsonValue, SecretStr, field_validator

from wakegate.routine.strict import Strict


class Price(Strict):
    """Dollars for a million tokens."""

    input: float = Field(ge=0)
    output: float = Field(0, ge=0)


class ModelSettings(Strict):
    model: str
    """pydantic-ai's provider:name."""
    base_url: str | None = Field(None, repr=False)
    api_key: SecretStr | None = None
    provider_options: dict[str, SecretStr] = {}
    """Further arguments of pydantic-ai's provider class, such as `azure_endpoint` or `region_name`."""
    parameters: dict[str, JsonValue] = Field({}, repr=False)
    """pydantic-ai's model settings, for every call."""
    fallback: tuple[str, ...] = ()
    zero_retention: bool = False
    price: Price | None = None
    timeout_seconds: float = Field(120, gt=0, le=3600)
    max_concurrent_calls: int = Field(8, ge=1)
    page_chars: int = Field(16_000, ge=200)
    """How much of the changes a gate sends in one call."""
    native_output: bool = True
    """False for a server that refuses a JSON Schema as the format of the answer."""
    send_effort: bool = True

    @property
    def provider(self) -> str:
        return self.model.partition(":")[0]

    @property
    def model_name(self) -> str:
        return self.model.partition(":")[2]

    @property
    def is_local(self) -> bool:
        return urlsplit(self.base_url or "").hostname in ("localhost", "127.0.0.1", "::1")

    @field_validator("model")
    @classmethod
    def _names_a_provider(cls, model: str) -> str:
        provider, _, name = model.strip().partition(":")
        if not (provider and name):
            raise ValueError('write it as provider:name, such as "openai-chat:some-model"')
        return model.strip()

    @field_validator("base_url")
    @classmethod
    def _is_a_url(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError('write it as a URL, such as "http://127.0.0.1:8080/v1"')
        return url.strip()
