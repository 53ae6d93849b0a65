"""How each entity is doing, from what the store knows. It asks no source, so it answers when they do not."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field

from wakegate.engine.app import App
from wakegate.operations.results import Result
from wakegate.settings.sources import FetchedSettings, StoredSettings
from wakegate.store import changes, entities, entity_use
from wakegate.store.entity_use import Use

DOUBTS_FOR = timedelta(days=1)


class EntityDoubt(Result):
    detail: str
    found_at: datetime


class EntityHealth(Result):
    name: str
    kind: str
    state: Literal["ok", "failing", "unused", "waiting"]
    error: str | None
    routines: int
    rows: int | None = Field(description="Where they are kept in the store.")
    event: Literal["fetch", "delivery", "check"] = Field(description="How its rows come to be known.")
    last_event_at: datetime | None = Field(description="For a fetch: the last that worked.")
    last_change_at: datetime | None
    doubts: list[EntityDoubt] = Field(description="Why its watches started over in the last day.")


def entity_health(app: App) -> list[EntityHealth]:
    """Those that fail come first."""
    found = []
    with app.store.read() as tx:
        uses, changed = entity_use.by_entity(tx), entity_use.last_changes(tx)
        start_overs = changes.start_overs(tx, tx.now - DOUBTS_FOR)
        for name, own in app.settings.entities.items():
            use = uses.get(folded := name.casefold(), Use())
            rows, written_at = entities.count(tx, folded) if isinstance(own, StoredSettings) else (None, None)
            event, at, error = "check", use.checked_at, use.error
            if isinstance(own, FetchedSettings):
                fetching = entities.state(tx, folded)
                event, at, error = "fetch", fetching.fetched_at, fetching.error
            elif isinstance(own, StoredSettings):
                event, at = "delivery", written_at
            doubts = {
                doubt.detail: each.latest
                for each in sorted(start_overs, key=lambda each: each.latest)
                for doubt in changes.doubts_of(each.doubts)
                if each.entity == folded and doubt.kind == "startedOver"
            }
            facts = {
                "name": name,
                "kind": own.kind,
                "state": "unused" if not use.routines else "failing" if error else "ok" if at else "waiting",
                "error": error,
                "routines": use.routines,
                "rows": rows,
                "event": event,
                "last_event_at": at,
                "last_change_at": changed.get(folded),
                "doubts": [EntityDoubt(detail=detail, found_at=latest) for detail, latest in doubts.items()],
            }
            found.append(EntityHealth.model_validate(facts))
    return sorted(found, key=lambda each: (each.state != "failing", each.name.casefold()))


def failing_entities(app: App) -> list[EntityHealth]:
    with app.store.read() as tx:
        has_errors = entity_use.has_errors(tx)
    return [each for each in entity_health(app) if each.state == "failing"] if has_errors else []
