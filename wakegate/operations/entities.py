"""Looking into an entity, and working out the settings of one from a URL or a folder."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from wakegate.changes.source import SourceError
from wakegate.engine.app import App
from wakegate.model.config import WakeConfiguration
from wakegate.model.errors import Invalid
from wakegate.model.routine import Owner, Routine
from wakegate.operations.results import Result, check_limit
from wakegate.settings.root import Settings, named
from wakegate.settings.secrets import hidden
from wakegate.settings.sources import HttpEntitySettings
lazy from wakegate.sources.sql.catalog import Catalog
lazy from wakegate.sources.stored.download import Downloads
lazy from wakegate.sources.stored.fetch import Fetch
lazy from wakegate.sources.stored.formats import parsed


class PeekedColumn(Result):
    name: str
    type: str
    is_key: bool
    is_masked: bool


class Peeked(Result):
    entity_name: str
    kind: str
    sql_dialect: str
    columns: list[PeekedColumn]
    rows: list[dict[str, Any]]
    has_more: bool


def peek(app: App, name: str, condition: str = "", limit: int = 10, owner: Owner | None = None) -> Peeked:
    """An entity's columns and some of its rows, as a routine of this owner would see them."""
    check_limit(limit)
    name, own = named("entity", app.settings.entities, name)
    entity, rows = app.tracker.first_rows(_watching(name, condition, owner), limit + 1)
    columns = [
        PeekedColumn(
            name=each.name, type=each.type, is_key=each in entity.key, is_masked=each.name in entity.masked
        )
        for each in entity.columns
    ]
    return Peeked(
        entity_name=name,
        kind=own.kind,
        sql_dialect=entity.filter_dialect,
        columns=columns,
        rows=rows[:limit],
        has_more=len(rows) > limit,
    )


def count_rows(app: App, name: str, condition: str, owner: Owner | None) -> int:
    """Of those that `peek` shows. It reads them all, as the first scan of a watch does."""
    return app.tracker.preview(_watching(name, condition, owner)).deltas["rows"].total_matching_count


def _watching(name: str, condition: str, owner: Owner | None) -> Routine:
    watch, now = {"entityName": name, "alias": "rows", "extraFilter": condition}, datetime.now(UTC)
    return Routine(
        id=str(uuid.uuid4()),
        name=name,
        target_type="Agent",
        target_id="",
        created_at=now,
        saved_at=now,
        config=WakeConfiguration.read({"watchedEntities": [watch]}),
        owner=owner,
    )


def settings_for(place: str) -> tuple[str, dict[str, str]]:
    """An entity's name and settings, for a folder, or for a URL, which is fetched once to tell its kind."""
    if "://" not in place:
        if not (folder := Path(place).expanduser().absolute()).is_dir():
            raise Invalid(f'"{place}" is no folder, and no URL that begins with http:// or https://')
        return _name(folder.resolve().name), {"kind": "files", "path": str(folder)}

    own, parts = HttpEntitySettings.read({"kind": "http", "url": place}), urlsplit(place)
    name, found = _name(Path(parts.path).stem or parts.hostname or ""), {"kind": "http", "url": place.strip()}
    with closing(Downloads(Fetch(own, {}, Catalog(Settings(), "")))) as downloads:
        try:
            answer = downloads.get(downloads.url)
        except SourceError as error:
            mend = "if it needs a login, write the entity by hand, with `headers`"
            raise Invalid(f"the URL cannot be read: {hidden(str(error), own.secrets())}", mend=mend) from None
    text = answer.text if answer else ""
    if re.match(r"\ufeff?\s*(<[?!][^>]*>\s*)*<(rss|feed|rdf:RDF)\b", text):
        return name, found | {"kind": "feed"}
    with suppress(ValueError):
        lists = _lists_in(parsed(text), "")
        if records := max(lists, key=lambda each: each[1], default=("", 0))[0]:
            found["records"] = records
    return name, found


def _lists_in(value: Any, path: str) -> Iterator[tuple[str, int]]:
    """The JMESPath and length of each list of objects."""
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        yield path, len(value)
    elif isinstance(value, dict) and "id" not in value:
        for key, each in value.items():
            step = key if key.isascii() and key.isidentifier() else json.dumps(key)
            yield from _lists_in(each, f"{path}.{step}" if path else step)


def _name(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_") or "entity"
