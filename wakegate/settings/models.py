"""The models that gates, prompts and loop agents may use."""

from pydantic import SecretStr

from wakegate.routine.strict import Strict


class ModelSettings(Strict):
    model: str
    base_url: str | None = None
    api_key: SecretStr | None = None
    fallback: tuple[str, ...] = ()
    zero_retention: bool = False
