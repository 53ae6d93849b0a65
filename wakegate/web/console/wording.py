"""Numbers, times and values as the pages show them. Each of these is a filter in the templates."""

import json
from datetime import UTC, datetime
from difflib import SequenceMatcher
from typing import Any

from jinja2 import pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from wakegate.operations.definition import STATE
from wakegate.operations.row_keys import as_typed

_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def number(value: float) -> str:
    return f"{value:,.0f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(value: float | None) -> str:
    """A model call can cost a small part of a cent, which must not read as free."""
    if value is None:
        return "unknown"
    if 0 < value < 0.0001:
        return "<$0.0001"
    return f"${value:.4f}" if 0 < value < 0.1 else f"${value:,.2f}"


def percent(share: float) -> str:
    """Never rounds up to all, or down to none."""
    if 0 < share < 0.0001:
        return "<0.01%"
    if 0.9999 < share < 1:
        return ">99.99%"
    return f"{share * 100:.{1 if 0.01 <= share <= 0.99 else 2}f}".rstrip("0").rstrip(".") + "%"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    unit, size = next((each for each in _UNITS if seconds >= 1.5 * each[1]), _UNITS[-1])
    return f"{round(seconds / size):,} {unit}"


def utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


@pass_context
def when(context: Context, moment: datetime | None, otherwise: str = "never") -> str:
    if not moment:
        return otherwise
    ago = (context["now"] - moment).total_seconds()
    text = "now" if abs(ago) < 1 else f"{duration(ago)} ago" if ago > 0 else f"in {duration(-ago)}"
    return Markup('<time datetime="{}" title="{}">{}</time>').format(moment.isoformat(), utc(moment), text)


def tier(name: str) -> str:
    return (
        "before the tiers"
        if name == "None"
        else name.replace("Tier", "tier ").replace("Learned", "the learned gate")
    )


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def pretty(value: Any, indent: int | None = 2) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)


def stateless(config: Any) -> Any:
    """A wake configuration without what its agent has saved in it."""
    if not isinstance(config, dict):
        return config
    return {key: value for key, value in config.items() if key not in STATE} or None


def diff(old: Any, new: Any) -> list[tuple[str, str]]:
    """The lines of both values, each marked "-", "+" or " ". None is a value that is not set."""
    show = str if all(isinstance(each, str | None) for each in (old, new)) else pretty
    before, after = ([] if each is None else show(each).split("\n") for each in (old, new))
    lines = []
    for kind, left, left_end, right, right_end in SequenceMatcher(None, before, after).get_opcodes():
        if kind != "equal":
            lines += [("-", line) for line in before[left:left_end]]
        lines += [(" " if kind == "equal" else "+", line) for line in after[right:right_end]]
    return lines


FILTERS = {
    each.__name__: each
    for each in (
        number,
        counted,
        dollars,
        percent,
        duration,
        utc,
        when,
        tier,
        sentence,
        pretty,
        stateless,
        diff,
    )
} | {"typed": as_typed}
