"""A model and its fallbacks, and what they may see of a routine's rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import get_args

from wakegate.llm.prices import has_price
from wakegate.routine.context import Context, Delta
from wakegate.routine.errors import Invalid
from wakegate.routine.routine import Routine
from wakegate.settings.models import ModelSettings
from wakegate.settings.root import Settings, named
from wakegate.settings.sources import Exposure

_LEVELS: tuple[Exposure, ...] = get_args(Exposure)


@dataclass(frozen=True, slots=True)
class Link:
    name: str
    settings: ModelSettings
    why: str
    """How it came to be asked, for the record of the call."""


@dataclass(frozen=True, slots=True)
class Chain:
    links: tuple[Link, ...]
    exposure: Mapping[str, Exposure]
    """What every link may see, by the entity's name in lower case. Of others it sees nothing."""

    @property
    def page_chars(self) -> int:
        return min(link.settings.page_chars for link in self.links)

    def level(self, delta: Delta) -> Exposure:
        return self.exposure.get(delta.entity_name.casefold(), "none")

    def visible(self, context: Context) -> Context:
        """The context without what these models may not see."""
        deltas = {alias: _reduced(delta, self.level(delta)) for alias, delta in context.deltas.items()}
        return replace(context, deltas=deltas)


def choose(settings: Settings, routine: Routine, choices: Mapping[str, str | None]) -> Chain:
    """The chain of the first model that is named in `choices` (by whom, its name), else of "default"."""
    why, wanted = next(
        ((f"named by {whom}", name) for whom, name in choices.items() if name), ("the default", "default")
    )
    first = Link(*named("model", settings.models, wanted), why)
    exposure = _exposure(settings, routine, first.settings)

    def sees_as_much(link: Link) -> bool:
        own = _exposure(settings, routine, link.settings)
        return all(_LEVELS.index(own[name]) >= _LEVELS.index(level) for name, level in exposure.items())

    chain = Chain(tuple(filter(sees_as_much, _with_fallbacks(settings, first, set()))), exposure)
    for link in chain.links:
        _require_price(settings, routine, link)
    return chain


def _with_fallbacks(settings: Settings, link: Link, seen: set[str]) -> Iterator[Link]:
    if link.name not in seen:
        seen.add(link.name)
        yield link
        for name in link.settings.fallback:
            fallback = Link(*named("model", settings.models, name), f'fallback for "{link.name}"')
            yield from _with_fallbacks(settings, fallback, seen)


def _exposure(settings: Settings, routine: Routine, model: ModelSettings) -> dict[str, Exposure]:
    watched = (named("entity", settings.entities, w.entity_name) for w in routine.config.watched_entities)
    return {
        name.casefold(): "none"
        if entity.require_zero_retention and not model.zero_retention
        else entity.exposure
        for name, entity in watched
    }


def _require_price(settings: Settings, routine: Routine, link: Link) -> None:
    if routine.config.limits.max_cost_per_day is not None:
        limit = "limits.maxCostPerDay"
    elif settings.max_cost_per_day is not None and not link.settings.is_local:
        limit = "max_cost_per_day"
    else:
        return
    if not has_price(link.settings):
        raise Invalid(
            f'{limit} cannot be kept: model "{link.name}" has no known price; '
            "give it one in the settings, as price = {input = 0.1, output = 0.4} (dollars a million tokens)"
        )


def _reduced(delta: Delta, level: Exposure) -> Delta:
    if level == "rows":
        return delta
    keys = replace(delta, sample_records=(), record_changes=(), max_updated_at=None)
    if level == "keys":
        return keys
    return replace(keys, sample_keys=(), removed_keys=(), pending_keys=(), truncated=False)
