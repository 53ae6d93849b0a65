"""Rows that someone may have meant. The key of a feed's entry or of a mail is nothing that people know."""

from typing import Any

from pydantic import Field

from wakegate.changes.entity import Entity, shorten
from wakegate.changes.source import SourceError
from wakegate.engine.app import App
from wakegate.model.errors import Invalid
from wakegate.operations.entities import peek
from wakegate.operations.results import Result
from wakegate.settings.sources import StoredSettings

MOST = 5
_MOST_COLUMNS, _MOST_CHARS = 12, 100
_TITLES = ("title", "subject", "name")


class Suggestion(Result):
    key: Any
    text: str = Field(description="One of its values, to know it by.")


def is_searchable(app: App, name: str) -> bool:
    """Tables are spared the search, and it cannot read rows that differ by owner."""
    stored = app.settings.entities_of(StoredSettings).items()
    return any(each.casefold() == name.casefold() and not own.is_per_owner for each, own in stored)


def rows_like(app: App, entity: Entity, words: str) -> list[Suggestion]:
    """Some that hold the words."""
    names = [each.name for each in entity.readable if each.kind == "text"]
    names = sorted(names, key=lambda name: name.casefold() not in _TITLES)[:_MOST_COLUMNS]
    if not (names and is_searchable(app, entity.name)):
        return []
    literal = words.strip()[:_MOST_CHARS].replace("'", "''")
    quoted = (name.replace('"', '""') for name in names)
    condition = " OR ".join(f"""instr(lower("{name}"), lower('{literal}')) > 0""" for name in quoted)
    try:
        rows = peek(app, entity.name, condition, MOST).rows
    except Invalid, SourceError:
        return []
    return [_suggestion(entity, row, names[0]) for row in rows]


def _suggestion(entity: Entity, row: dict[str, Any], title: str) -> Suggestion:
    values = [row.get(each.name) for each in entity.key]
    return Suggestion(key=values if values[1:] else values[0], text=shorten(str(row.get(title) or ""), 200))
