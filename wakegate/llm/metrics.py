"""What the models were asked, and what it cost. Labels are names in the settings, or fixed words."""

from prometheus_client import Counter, Histogram

from wakegate.store.model_calls import ModelCall

USES = ("tier2", "tier3", "prompt", "loop")
RESULTS = ("ok", "unreadable", "rate_limited", "unavailable", "timeout", "rejected", "cancelled")

TOKENS = Counter("wakegate_model_tokens", "Tokens that models read and wrote", ["model", "use", "direction"])
COST = Counter("wakegate_model_cost_usd", "Dollars for calls whose price is known", ["model", "use"])
CALLS = Counter("wakegate_model_calls", "Calls to models", ["model", "result"])
ERRORS = Counter("wakegate_model_errors", "Calls that gave no usable answer", ["model"])
DURATION = Histogram(
    "wakegate_model_call_duration_seconds",
    "Time from a request to its answer",
    ["model"],
    buckets=(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120),
)


def introduce(model: str) -> None:
    """Start a model's series at zero, or `increase()` would miss the first event of each."""
    ERRORS.labels(model)
    for result in RESULTS:
        CALLS.labels(model, result)
    for use in USES:
        COST.labels(model, use)
        for direction in ("input", "output"):
            TOKENS.labels(model, use, direction)


def count(call: ModelCall) -> None:
    """Also takes the usage that outside agents report, which names no model."""
    model = call.model or ""
    TOKENS.labels(model, call.use, "input").inc(call.input_tokens)
    TOKENS.labels(model, call.use, "output").inc(call.output_tokens)
    COST.labels(model, call.use).inc(call.cost_usd or 0)
    if call.seconds is not None:
        CALLS.labels(model, call.result).inc()
        ERRORS.labels(model).inc(call.result not in ("ok", "cancelled"))
        DURATION.labels(model).observe(call.seconds)
