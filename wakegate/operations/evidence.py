"""What a recorded check saw: its rows, and the values that its expression read."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import Field

from wakegate.changes.entity import to_text
from wakegate.engine.app import App
from wakegate.expression.program import Expression, compile_expression
from wakegate.expression.run import ExpressionError
from wakegate.model.delta import Delta
from wakegate.model.errors import Invalid
from wakegate.model.routine import RoutineRow
from wakegate.operations.definition import parsed
from wakegate.operations.history import CheckLine
from wakegate.operations.results import Result
from wakegate.store import history, subscriptions
from wakegate.store.history import Record

CHECKS_SHOWN, ROWS_SHOWN = 3, 5
_IS_FALSE = "tier1Expression is false: "


class SeenRow(Result):
    alias: str
    key: Any
    record: dict[str, Any] | None = Field(description="As the check read it. Null if it was removed.")
    read: list[tuple[str, Any]] = Field(description="Its columns that the expression which said no reads.")


class SeenCheck(CheckLine):
    rows: list[SeenRow] = Field(description="The first few.")
    values: list[tuple[str, Any]] = Field(description="What else that expression reads, such as a count.")
    doubts: list[str]


class Evidence:
    """Of a check that was loaded with its context."""

    def __init__(self, record: Record) -> None:
        self.check = CheckLine.model_validate(record)
        self._context: dict[str, Any] = parsed(record["context"]) or {}
        self.deltas = {
            alias: Delta.from_json(each) for alias, each in self._context.get("deltas", {}).items()
        }
        self._refuser = self._false_expression()

    def _false_expression(self) -> Expression | None:
        """As it was then, which only the step's own words tell."""
        for step in self.check.steps:
            if step.answer == "no" and step.detail.startswith(_IS_FALSE):
                with suppress(Invalid):
                    return compile_expression(step.detail.removeprefix(_IS_FALSE), tuple(self.deltas))
        return None

    def read_in(self, alias: str, record: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
        reads = self._refuser.columns if self._refuser else ()
        return columns_named(record, (each.name for each in reads if each.alias in (None, alias)))

    def values(self) -> list[tuple[str, Any]]:
        """None from within a row, whose columns may have been hidden since."""
        if not self._refuser:
            return []
        without_rows = {alias: delta.listing([]).as_json() for alias, delta in self.deltas.items()}
        variables = self._context | dict.fromkeys(("deltas", "watermarks"), without_rows)
        try:
            parts = self._refuser.explain(variables, self.check.checked_at)
        except ExpressionError:
            return []
        return [
            (text, value)
            for text, value in parts
            if not isinstance(value, list | dict | None) and not text.endswith(".length")
        ]

    def doubts(self) -> list[str]:
        return [f"{alias}: {each.detail}" for alias, delta in self.deltas.items() for each in delta.doubts]


def columns_named(record: Mapping[str, Any] | None, names: Iterable[str]) -> list[tuple[str, Any]]:
    wanted = set(map(str.casefold, names))
    return [(name, value) for name, value in (record or {}).items() if name.casefold() in wanted]


def checks_with_changes(app: App, routine: RoutineRow, key_id: str | None) -> list[SeenCheck]:
    """The latest. Where the owner's rights narrow what may be read, those from before them have no rows."""
    with app.store.read() as tx:
        records = history.checks(
            tx, routine.id, None, CHECKS_SHOWN, context=True, key_id=key_id, with_changes=True
        )
        subscribed = subscriptions.of(tx, [routine.id])[routine.id]
    role, found = routine.owner_db_role, []
    for record in records:
        evidence = Evidence(record)
        own = {
            each.watch.entity
            for each in subscribed
            if each.saved_at <= evidence.check.checked_at
            and (each.watch.role, each.watch.spec.user_id) == (role, routine.user_id)
        }
        rows = [
            row
            for alias, delta in evidence.deltas.items()
            if (entity := delta.entity_name.casefold()) in own
            or not (role or entity in app.settings.per_owner_entities)
            for row in _rows(app, role, evidence, alias)
        ]
        more = {"rows": rows, "values": evidence.values(), "doubts": evidence.doubts()}
        found.append(SeenCheck.model_validate(record | more))
    return found


def _rows(app: App, role: str | None, evidence: Evidence, alias: str) -> Iterator[SeenRow]:
    delta = evidence.deltas[alias]
    # An entity that has left the settings no longer says which of its columns may be shown.
    with suppress(Invalid):
        for row in [each for each in delta.rows() if each.is_listed][:ROWS_SHOWN]:
            record = row.record and app.tracker.shown(delta.entity_name, role, to_text(row.record))
            yield SeenRow(alias=alias, key=row.key, record=record, read=evidence.read_in(alias, record))
