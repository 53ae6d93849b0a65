"""What a command did, or found wrong."""

from collections import Counter

from wakegate.cli import terminal
from wakegate.cli.terminal import coloured, count, label, notes
from wakegate.cli.views import routines
lazy from wakegate.operations.control import Asked, RunAsked, Signalled, Switched
lazy from wakegate.operations.doctor import Examination
lazy from wakegate.operations.editing import Saved
lazy from wakegate.operations.entities import Peeked
lazy from wakegate.operations.files.apply import Applied
lazy from wakegate.operations.installation import Started
lazy from wakegate.operations.learning import Corrected
lazy from wakegate.operations.results import Named
lazy from wakegate.operations.validation import Problem, Validation

_MOST = 50
"""Lines of one kind. `--json` has them all."""


def woken(asked: Asked) -> None:
    terminal.say(f'Asked to wake "{asked.routine.name}".')
    notes(asked.notes)


def labelled(done: Corrected) -> None:
    terminal.say("Noted, and asked to wake the key." if done.woken else "Noted.")
    notes(done.notes)


def signalled(sent: Signalled) -> None:
    if sent.duplicate:
        terminal.say(f'"{sent.routine.name}" has had this dedupe key before, so nothing was sent.')
    else:
        terminal.say(f'Sent signal {sent.id} to "{sent.routine.name}".')
        notes(sent.notes)


def switched(done: Switched) -> None:
    verb, origin = ("Paused", "active") if done.status == "Paused" else ("Resumed", "paused")
    rest = (
        f"; {done.unchanged:,} {'was' if done.unchanged == 1 else 'were'} not {origin}"
        if done.unchanged
        else ""
    )
    terminal.say(f"{verb} {count(done.changed, 'routine')}{rest}.")


def retried(asked: RunAsked) -> None:
    terminal.say(f'Run {asked.run_id} of "{asked.routine.name}" is pending again.')
    notes(asked.notes)


def cancelled(asked: RunAsked) -> None:
    terminal.say(f'Cancelled run {asked.run_id} of "{asked.routine.name}". Its changes go to the next check.')


def deleted(routine: Named) -> None:
    terminal.say(f'Deleted "{routine.name}".')
    terminal.aside(f"To bring it back, without its runs and checks: wakegate restore {routine.id}")


def restored(routine: Saved) -> None:
    terminal.say(
        f'Restored "{routine.name}"', f", under the new id {routine.id}." if routine.created else "."
    )
    for warning in routine.warnings:
        terminal.print_error(warning, "warning")


def applied(done: Applied) -> None:
    changed = [each for each in done.changes if each.action != "unchanged"]
    for change in changed if done.dry_run else changed[:_MOST]:
        terminal.say(coloured(change.action), f' {change.kind} "{change.name}"')
        if done.dry_run or change.action == "update":
            routines.edits(change.differences)
    _problems(done.warnings, "warning")
    _problems(done.problems, "error")
    if done.problems:
        terminal.aside("Nothing was applied.")
        return
    tally = Counter(each.action for each in done.changes)
    created, updated = ("to create", "to update") if done.dry_run else ("created", "updated")
    deleted = f"{tally['delete']:,} {'to delete' if done.dry_run else 'deleted'}, " if tally["delete"] else ""
    summary = f"{tally['create']:,} {created}, {tally['update']:,} {updated}, {deleted}"
    summary += f"{tally['unchanged']:,} unchanged."
    terminal.say(summary, " This was a dry run." if done.dry_run else "")


def validated(found: Validation) -> None:
    _problems(found.warnings, "warning")
    _problems(found.problems, "error")
    verdict = count(len(found.problems), "problem") if found.problems else "all valid"
    checked = f"{count(found.routines, 'routine')} and {count(found.prompts, 'prompt')}"
    terminal.say(f"Checked the settings, {checked}: {verdict}.")


def _problems(problems: list[Problem], level: str) -> None:
    for each in problems[:_MOST]:
        terminal.print_error(f"{each.subject}: {each.cause}", level)
    if problems[_MOST:]:
        terminal.print_error(f"and {len(problems) - _MOST:,} more; --json lists them all", level)


def examined(found: Examination) -> None:
    rows: list[tuple[terminal.Cell, ...]] = []
    for each in found.findings:
        rows.append((coloured(each.level), f"{each.subject}: {each.detail}"))
        rows.append(("", label(f"Mend: {each.mend}" if each.mend else "")))
    terminal.fields(rows)
    tally = Counter(each.level for each in found.findings)
    terminal.say(f"\n{count(tally['problem'], 'problem')}, {count(tally['warning'], 'warning')}.")


def started(done: Started) -> None:
    terminal.say(f"Wrote {done.path}, which only you can read. It holds the api_token.")
    if done.entities:
        terminal.say(f"Routines may watch: {', '.join(done.entities)}.")
    if done.offered:
        terminal.say(
            f"It offers {count(done.offered, 'table')} in comments: remove the # to let routines watch one."
        )
    terminal.heading("Next")
    terminal.fields(
        [
            ("wakegate migrate", label("create wakegate's tables")),
            ("wakegate doctor", label("check the settings")),
            ("wakegate apply routines.yaml", label("add routines, or INSERT them")),
            ("wakegate run", label("start the daemon and its console")),
        ],
        2,
    )


def peeked(found: Peeked) -> None:
    terminal.say(found.entity_name, label(f"  {found.kind}; filters in the dialect of {found.sql_dialect}"))
    terminal.heading("Columns")
    terminal.fields(
        [(e.name, label(e.type + ", key" * e.is_key + ", masked" * e.is_masked)) for e in found.columns], 2
    )
    for number, row in enumerate(found.rows, 1):
        terminal.heading(f"Row {number}")
        terminal.fields(
            [(label(name), terminal.value(each)) for name, each in row.items() if each is not None], 2
        )
    if found.has_more or not found.rows:
        terminal.say()
        terminal.say(label("There are more: raise --limit, or add --filter." if found.rows else "No rows."))
