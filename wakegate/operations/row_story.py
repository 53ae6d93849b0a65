"""A row's story: why it did, or did not, wake a routine. It changes nothing."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, Literal

from pydantic import Field

from wakegate.changes.entity import Entity, from_json
from wakegate.changes.source import SourceError, persistently
from wakegate.engine.app import App
from wakegate.engine.replies import watchable
from wakegate.engine.validate import validate
from wakegate.model.config import WatchedEntity
from wakegate.model.delta import Delta
from wakegate.model.errors import Conflict, Invalid, NotFound, did_you_mean
from wakegate.model.routine import Routine, RoutineRow
from wakegate.operations import lookup
from wakegate.operations.detail import next_checks
from wakegate.operations.evidence import columns_named
from wakegate.operations.listing import RoutineLine, key_line, line_in
from wakegate.operations.results import Named, Note, Result
from wakegate.operations.row_events import Fate, RowEvent, RowPast
from wakegate.operations.row_keys import check_typed, spellings
from wakegate.operations.row_search import Suggestion, rows_like
from wakegate.settings.root import named
from wakegate.store import keys
from wakegate.store.routines import Scope
lazy from wakegate.operations.filter_parts import parts_of

State = Literal["missing", "filtered", "unchanged"] | Fate


class FilterPart(Result):
    condition: str
    holds: bool
    values: list[tuple[str, Any]] = Field(description="The columns that it reads.")


class WatchStory(Result):
    alias: str
    entity_name: str
    key: Any
    state: State
    summary: str
    record: dict[str, Any] | None = Field(description="As it is now, with the owner's rights.")
    filter: list[FilterPart] = Field(description="The conditions that all have to hold.")
    began_at: datetime | None = Field(description="When the watch began, or was last edited.")
    events: list[RowEvent] = Field(description="Its latest changes, newest first.")
    caveats: list[str] = Field(description="What could not be known.")
    suggestions: list[Suggestion] = Field(description="If no row has the key: some that hold its words.")


class RowStory(Result):
    routine: Named
    watches: list[WatchStory] = Field(description="Those that know the row; if none does, all.")
    notes: list[Note] = Field(description="What else stands between the routine and a wake.")
    next_check_at: datetime | None


@dataclass
class _Present:
    """A row as its source has it now."""

    row_keys: list[str]
    entity: Entity | None = None
    is_confined: bool = False
    """The caller may learn nothing of rows outside the filter, not even that they exist."""
    is_read: bool = False
    record: dict[str, Any] | None = None
    is_inside: bool = False
    filter: list[FilterPart] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)


def row_story(
    app: App, reference: str, row: str, *, alias: str | None = None, scope: Scope | None = None
) -> RowStory:
    """`row` is its key: a value, or several with commas or as a JSON array."""
    check_typed(row)
    with app.store.read() as tx:
        stored = lookup.routine_in(tx, reference, scope)
    try:
        # Nothing is read for a routine whose rights cannot be enforced.
        routine = validate(app, stored, tx.now)
    except Invalid as error:
        raise Conflict(f'"{stored.name}" reads no rows, as it is held: {error}') from None
    presents, misfits = {}, []
    for watched in _watches(routine, alias):
        try:
            presents[watched.key] = _present(app, routine, watched, row, scope)
        except Invalid as error:
            misfits.append(error.about(f'watch "{watched.key}"'))
    if not presents:
        raise misfits[0]
    unread = _unread(app, routine)
    stories = [
        _story(app, routine, each, presents[each.key], unread.get(each.key))
        for each in routine.config.watched_entities
        if each.key in presents
    ]
    known = [each for each in stories if each.state != "missing"] or stories
    notes, next_check_at = _obstacles(app, stored, known)
    return RowStory(
        routine=Named(id=stored.id, name=stored.name), watches=known, notes=notes, next_check_at=next_check_at
    )


def _watches(routine: Routine, alias: str | None) -> list[WatchedEntity]:
    config = routine.config
    if not config.watched_entities:
        raise Invalid(f'"{routine.name}" watches no entity, so no row can wake it')
    if alias is not None and alias not in config.aliases:
        raise NotFound(f'"{routine.name}" has no watch named "{alias}"{did_you_mean(alias, config.aliases)}')
    return [each for each in config.watched_entities if alias in (None, each.key)]


def _present(app: App, routine: Routine, watched: WatchedEntity, typed: str, scope: Scope | None) -> _Present:
    try:
        entity = app.tracker.describe(watched.entity_name, routine.owner)
    except SourceError as error:
        return _Present(spellings(typed, None), caveats=[f"The row cannot be read now: {error}"])
    found = _Present(spellings(typed, entity.key), entity)
    if scope:
        found.is_confined = entity.name not in watchable(
            app, named("agent", app.settings.agents, scope.agent)[1]
        )
    condition = watched.extra_filter.strip()

    def rows_under(*conditions: str) -> list[dict[str, dict[str, Any]]]:
        return persistently(partial(app.tracker.rows_under, routine, watched, conditions, found.row_keys))

    try:
        anywhere, *inside = rows_under(*dict.fromkeys((condition if found.is_confined else "", condition)))
        if row_key := next((each for each in found.row_keys if each in anywhere), None):
            found.row_keys, found.record = [row_key], _unmasked(anywhere[row_key], entity)
            found.is_inside = all(row_key in each for each in inside)
        found.is_read = True
    except SourceError as error:
        found.caveats.append(f"The row cannot be read now: {error}")
    if not found.record:
        found.suggestions = rows_like(app, entity, typed) if found.is_read and not found.is_confined else []
        return found
    parts = parts_of(watched.extra_filter, entity.filter_dialect)
    answers = [found.is_inside] * len(parts)
    if parts[1:] and not found.is_inside:
        try:
            answers = list(map(bool, rows_under(*(each.condition for each in parts))))
        except Invalid, SourceError:
            # One part may guard another, as against a division by zero.
            words = tuple(word for each in parts for word in each.words)
            parts, answers = [parts[0]._replace(condition=watched.extra_filter, words=words)], [False]
    found.filter = [
        FilterPart(condition=part.condition, holds=holds, values=columns_named(found.record, part.words))
        for part, holds in zip(parts, answers, strict=True)
    ]
    return found


def _unmasked(record: dict[str, Any], entity: Entity | None) -> dict[str, Any]:
    return {name: value for name, value in record.items() if not (entity and name in entity.masked)}


def _unread(app: App, routine: Routine) -> dict[str, Delta]:
    """What a check would see now, which may be more than any scan has saved."""
    try:
        return app.tracker.preview(routine).deltas
    except Invalid, SourceError:
        return {}


def _story(
    app: App, routine: Routine, watched: WatchedEntity, now: _Present, unread: Delta | None
) -> WatchStory:
    with app.store.read() as tx:
        past = RowPast(app, tx, routine, watched, now.row_keys)
        changes = past.changes(now.record)
        events, is_whole = past.events(changes), past.is_whole
    key = from_json(changes[-1].row_key if changes else now.row_keys[0])
    events = [e.model_copy(update={"record": e.record and _unmasked(e.record, now.entity)}) for e in events]
    caveats = list(now.caveats)
    if not (events and events[0].fate in ("waiting", "running")):
        listed = [*unread.sample_keys, *unread.removed_keys] if unread else []
        if unread and key in listed:
            kind: Literal["removed", "changed"] = "removed" if key in unread.removed_keys else "changed"
            events.insert(
                0, RowEvent(found_at=None, kind=kind, fate="waiting", detail="It waits for the next check.")
            )
        elif now.is_read and (not unread or len(listed) < unread.changed_count):
            caveats.append("It may have changed since the last scan: not all new changes could be read.")
    state, summary = _conclusion(
        routine, watched, now, events, is_whole=is_whole, has_begun=bool(past.began_at)
    )
    return WatchStory(
        alias=watched.key,
        entity_name=now.entity.name if now.entity else watched.entity_name,
        key=key,
        state=state,
        summary=summary,
        record=now.record,
        filter=now.filter,
        began_at=past.began_at,
        events=events,
        caveats=caveats,
        suggestions=now.suggestions if state == "missing" else [],
    )


def _conclusion(
    routine: Routine,
    watched: WatchedEntity,
    now: _Present,
    events: list[RowEvent],
    *,
    is_whole: bool,
    has_begun: bool,
) -> tuple[State, str]:
    latest = events[0] if events else None
    if now.record and not now.is_inside:
        failed = " and ".join(each.condition for each in now.filter if not each.holds) or watched.extra_filter
        if latest and latest.fate in ("waiting", "running"):
            return latest.fate, f"It has left the filter, which counts as a removal. {latest.detail}"
        return "filtered", f"It is outside the filter: it fails {failed}"
    if latest:
        happened = "It changed." if latest.kind == "changed" else f"It was {latest.kind}."
        return latest.fate, f"{happened} {latest.detail}"
    if not now.is_read:
        return "unknown", "No change of it is on record, and its source does not answer."
    if not now.record and now.is_confined:
        return "missing", "It is not in the watch. This agent may not look past the filter (may_watch)."
    if not now.record:
        names = ", ".join(each.name for each in now.entity.key) if now.entity else "key"
        if now.suggestions:
            return "missing", f"No row has this {names}. Did you mean one of those below?"
        seen = f" that {routine.owner.name} may see" if routine.owner and routine.owner.db_role else ""
        return "missing", f"There is no row with this {names}{seen}, and no change of one is on record."
    if not has_begun:
        return "unchanged", "The watch has not begun yet. Only changes from then on count."
    if not is_whole:
        return "unknown", "It has no change that waits. History no longer tells whether it had one earlier."
    where = f" in {', '.join(watched.watch_columns)}" if watched.watch_columns else ""
    but = f", unless by {', '.join(watched.ignore_actors)}" if watched.ignore_actors else ""
    return "unchanged", f"It has not changed{where} since the watch began{but}."


def _obstacles(app: App, stored: RoutineRow, stories: list[WatchStory]) -> tuple[list[Note], datetime | None]:
    """With forEach, those of the key at which the row waits."""
    waiting = next((each.events[0] for each in stories if each.state == "waiting"), None)
    with app.store.read() as tx:
        line, own, idle = line_in(tx, stored.id), stored, lookup.no_daemon(tx)
        if waiting and waiting.key is not None:
            key = lookup.key_space(stored).key(waiting.key)
            if found := keys.load(tx, [key.id]).get(key.id):
                line, own = line if line.state == "deferred" else key_line(line, found), found
    delays = (lookup.running(own), _delay(line), idle) if waiting else ()
    upcoming = next_checks(own, line.next_check_at, tx.now)
    return lookup.present(lookup.out_of_service(stored), *delays), next(iter(upcoming), None)


def _delay(line: RoutineLine) -> Note | None:
    if line.state == "failing":
        return Note(kind="failing", detail=f"it is failing: {line.last_error}")
    if line.state == "ended":
        return lookup.ENDED
    if line.state == "deferred" or line.last_outcome == "deferred":
        return Note(kind="deferred", detail=f"its check was deferred: {line.last_reason}")
    return None
