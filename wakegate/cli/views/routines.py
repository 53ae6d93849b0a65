"""Routines, checks, runs and revisions: in pages, and one by one."""

import json
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from wakegate.cli import terminal
from wakegate.cli.terminal import (
    Cell,
    clock,
    coloured,
    count,
    distance,
    dollars,
    label,
    notes,
    tier,
    value,
    when,
)
from wakegate.operations.definition import STATE
from wakegate.operations.detail import RoutineDetail, Spend
from wakegate.operations.history import RunDetail, differences
from wakegate.operations.results import Page
lazy from wakegate.operations.history import (
    ChangedKey,
    ChangedRow,
    CheckLine,
    Difference,
    RunLine,
)
lazy from wakegate.operations.listing import RoutineList
lazy from wakegate.operations.revisions import RevisionLine


def routines(page: RoutineList) -> None:
    rows = [
        (
            line.name,
            coloured(line.state),
            line.cron_expression or line.schedule_mode,
            line.target_id,
            "after run" if line.live_run_id and line.next_check_at else distance(line.next_check_at),
            f"{line.last_outcome} {distance(line.last_checked_at)}" if line.last_outcome else "",
            (line.last_error, "red") if line.last_error else line.last_reason or "",
        )
        for line in page.items
    ]
    if rows:
        terminal.table(("name", "state", "schedule", "target", "next check", "last check", "reason"), rows)
        states = ", ".join(f"{number:,} {state}" for state, number in sorted(page.states.items()))
        terminal.aside(f"{len(rows):,} of {count(sum(page.states.values()), 'routine')}: {states}")
    _footer(page, "routines")


def checks(page: Page[CheckLine]) -> None:
    check_table(page.items)
    _footer(page, "recorded checks")


def check_table(lines: Sequence[CheckLine], indent: int = 0) -> None:
    rows = [
        (
            clock(line.checked_at),
            coloured(line.outcome),
            tier(line.decided_by_tier),
            str(line.changed_count),
            (line.run_id or "")[:8],
            _of_key(line.key) + line.reason + (f" ({line.count:,} times)" if line.count > 1 else ""),
        )
        for line in lines
    ]
    if rows:
        terminal.table(("checked", "outcome", "by", "changes", "run", "reason"), rows, indent)


def _of_key(key: Any) -> str:
    return "" if key is None else f"key {value(key)}: "


def runs(page: Page[RunLine]) -> None:
    run_table(page.items, with_routine=True)
    _footer(page, "runs")


def run_table(lines: Sequence[RunLine], indent: int = 0, *, with_routine: bool = False) -> None:
    rows = [
        (
            line.id[:8],
            *[line.routine_name][:with_routine],
            clock(line.created_at),
            coloured(line.status),
            str(line.attempts),
            line.trigger,
            (_of_key(line.key) + line.error_message, "red")
            if line.error_message
            else _of_key(line.key) + (line.result_summary or "")[:200],
        )
        for line in lines
    ]
    if rows:
        headers = ("run", *["routine"][:with_routine], "woken", "status", "tries", "trigger", "result")
        terminal.table(headers, rows, indent)


def keys(page: Page[ChangedKey]) -> None:
    if page.items:
        terminal.table(
            ("watch", "change", "key"),
            [(each.alias, each.kind, value(each.key, 10_000)) for each in page.items],
        )
    _footer(page, "changed rows")


def rows(page: Page[ChangedRow]) -> None:
    if page.items:
        lines = [(each.alias, each.kind, value(each.record or each.key, 100_000)) for each in page.items]
        terminal.table(("watch", "change", "row"), lines)
    _footer(page, "changed rows")


def revisions(page: Page[RevisionLine]) -> None:
    for line in page.items:
        terminal.say(
            clock(line.changed_at),
            "  ",
            (f"{line.action} by {line.changed_by}", "bold"),
            label(f"  revision {line.id}"),
        )
        edits(line.changes)
    _footer(page, "revisions")


def edits(changes: Iterable[Difference]) -> None:
    for change in changes:
        if change.old is not None:
            terminal.say((f"  - {change.path}: {value(change.old, 2000)}", "red"))
        if change.new is not None:
            terminal.say((f"  + {change.path}: {value(change.new, 2000)}", "green"))


def _footer(page: Page[Any], things: str) -> None:
    if not page.items:
        terminal.say(label(f"No {things}."))
    if page.next:
        terminal.aside(f"There are more: raise --limit, or add --cursor {shlex.quote(page.next)}")


def routine(found: RoutineDetail) -> None:
    terminal.say((found.name, "bold"), "  ", coloured(found.state), "  ", label(found.id))
    if found.description:
        terminal.say(found.description)
    notes(found.notes)
    terminal.say()
    _labelled(_facts(found))
    config: Any = found.definition.wake_configuration
    if isinstance(config, dict):
        config = {key: each for key, each in config.items() if key not in STATE}
    if config:
        terminal.heading("Wake configuration")
        terminal.fields([(label(each.path), value(each.new, 2000)) for each in differences(None, config)], 2)
    if found.checks:
        terminal.heading("Checks")
        check_table(found.checks, 2)
    if found.runs:
        terminal.heading("Runs")
        run_table(found.runs, 2)
    if found.revisions:
        terminal.heading("Revisions")
        rows = [
            (
                clock(each.changed_at),
                each.changed_by,
                ", ".join(change.path for change in each.changes) if each.action == "edited" else each.action,
            )
            for each in found.revisions
        ]
        terminal.table(("changed", "by", "what"), rows, 2)


def _facts(found: RoutineDetail) -> dict[str, Cell]:
    definition, quality = found.definition, found.quality
    by = f" at {tier(found.last_tier)}" if tier(found.last_tier) else ""
    rated = (
        f"{quality.wasted:,} wasted and {quality.missed:,} missed, of {count(quality.rated, 'rated wake')}"
    )
    return {
        "Target": f"{found.target_type} {found.target_id}",
        "Owner": found.owner or "",
        "Key": "" if found.key is None else value(found.key),
        "Keys": f"{own.keys:,}: {own.waiting:,} waiting, {own.running:,} running, {own.failing:,} failing"
        if (own := found.keys)
        else "",
        "Schedule": found.schedule + (f"   {found.cron_expression}" if found.cron_expression else ""),
        "Starts": when(definition.start_at),
        "Ends": when(definition.end_at),
        "Next checks": "\n".join(map(when, found.next_checks)),
        "Last check": f"{when(found.last_checked_at)}: {found.last_outcome}{by}, {found.last_reason}"
        if found.last_checked_at
        else "none yet",
        "Last run": f"{when(found.last_run_at)}: {found.last_run_status}"
        if found.last_run_at
        else "none yet",
        "Error": (found.last_error or "", "red"),
        "Message": definition.initial_message or "",
        "Payload": value(definition.starting_payload, 2000) if definition.starting_payload else "",
        "Notifies": f"{', '.join(definition.notify_channels)} ({definition.notify_condition})"
        if definition.notify_channels
        else "",
        "Wake reason": str(found.wake_reason or ""),
        "Saved state": "" if found.resume_state is None else value(found.resume_state, 2000),
        "Last 24 h": _spend(found.spend_day),
        "Last 30 d": _spend(found.spend_month),
        "Gate": rated if quality.rated else "",
    }


def _spend(spend: Spend) -> str:
    cost = dollars(spend.cost_usd)
    if spend.unpriced_calls:
        cost = f"{cost} and more that is unknown" if spend.cost_usd else dollars(None)
    return f"{count(spend.wakes, 'wake')}, {count(spend.tokens, 'token')}, {cost}"


def run(found: RunDetail) -> None:
    terminal.say((f"Run {found.id}", "bold"), "  ", coloured(found.status), "\n")
    tokens = found.input_tokens + found.output_tokens
    _labelled(
        {
            "Routine": found.routine_name,
            "Woken": f"{when(found.created_at)}, trigger {found.trigger}",
            "Reason": str(found.envelope.get("reason", "")),
            "Attempts": str(found.attempts),
            **({"Superseded by": found.superseded_by} if found.superseded_by else {}),
            "Next attempt": when(found.ready_at) if found.status == "Pending" else "",
            "Ended": when(found.completed_at),
            "Summary": found.result_summary or "",
            "Error": (found.error_message or "", "red"),
            "Useful": {True: "yes", False: "no", None: ""}[found.useful],
            "Spent": f"{count(tokens, 'token')}, {dollars(found.cost_usd)}"
            if tokens or found.cost_usd
            else "",
        }
    )
    if earlier := found.earlier_errors:
        terminal.heading("Earlier errors")
        terminal.fields(((clock(each.at), each.error) for each in earlier), 2)
    terminal.heading("Envelope")
    terminal.document(json.dumps(found.envelope, indent=2, ensure_ascii=False) + "\n")


def _labelled(facts: dict[str, Cell]) -> None:
    terminal.fields((label(name), fact) for name, fact in facts.items())
