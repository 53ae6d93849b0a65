"""What a call costs: by the settings, else by the prices that genai-prices ships. Nothing is fetched."""

from contextlib import suppress
from typing import TYPE_CHECKING

from wakegate.settings.models import ModelSettings

if TYPE_CHECKING:
    from genai_prices import Usage
    from pydantic_ai.usage import RequestUsage


def cost_of(model: ModelSettings, usage: "Usage | RequestUsage") -> float | None:
    from genai_prices import calc_price

    if price := model.price:
        read, written = float(usage.input_tokens or 0), float(usage.output_tokens or 0)
        return (read * price.input + written * price.output) / 1e6
    provider = model.provider.removeprefix("gateway/")
    # Such as "openai" for "openai-chat".
    for provider_id in (provider, provider.partition("-")[0]):
        with suppress(LookupError, ValueError):
            return float(calc_price(usage, model.model_name, provider_id=provider_id).total_price)
    return None


def has_price(model: ModelSettings) -> bool:
    if model.price:
        return True
    from genai_prices import Usage

    return cost_of(model, Usage(input_tokens=1, output_tokens=1)) is not None
