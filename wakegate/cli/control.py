"""The commands that act on routines and runs."""

import sys
from typing import Annotated

import typer
lazy from pydantic_core import from_json

from wakegate.cli.options import AnyRoutine, Config, Json, Key, Owner, Routine, Run, Target
lazy from wakegate.cli import session, terminal
lazy from wakegate.cli.views import outcomes
lazy from wakegate.model.errors import Invalid
lazy from wakegate.operations import control, editing, learning, revisions

Everything = Annotated[bool, typer.Option("--all", help="Every routine.")]


def wake(routine: Routine, key: Key = None, as_json: Json = False, config: Config = None) -> None:
    """Wake a routine now, past its gate and its limits."""
    with session.opened(config) as app:
        (terminal.json if as_json else outcomes.woken)(control.wake(app, routine, key=key))


def signal(
    routine: Routine,
    payload: Annotated[
        str | None, typer.Argument(metavar="PAYLOAD", help="JSON; - reads standard input.")
    ] = None,
    named: Annotated[str | None, typer.Option("--payload", hidden=True)] = None,
    dedupe_key: Annotated[str | None, typer.Option(metavar="KEY", help="A repeat of it counts once.")] = None,
    urgent: Annotated[bool, typer.Option("--urgent", help="Skip the gate.")] = False,
    key: Key = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Send a routine an outside event."""
    text = payload or named or "null"
    try:
        value = from_json(
            sys.stdin.buffer.read().decode("utf-8-sig") if text == "-" else text, allow_inf_nan=False
        )
    except (ValueError, TypeError) as error:
        raise Invalid(f"""the payload is not valid JSON ({error}); write it as '{{"id": 42}}'""") from None
    with session.opened(config) as app:
        sent = control.signal(app, routine, value, dedupe_key=dedupe_key, urgent=urgent, key=key)
    (terminal.json if as_json else outcomes.signalled)(sent)


def label(
    routine: Routine,
    key: Annotated[str, typer.Option("--key", metavar="KEY", help="The key whose latest rows are meant.")],
    useful: Annotated[bool, typer.Option("--useful/--not-useful", help="Whether they were worth a wake.")],
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Correct a gate that learns. A useful row that was skipped is woken for."""
    with session.opened(config) as app:
        (terminal.json if as_json else outcomes.labelled)(learning.label(app, routine, key, useful=useful))


def pause(
    routine: AnyRoutine = None,
    everything: Everything = False,
    target: Target = None,
    owner: Owner = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Stop checks and pending attempts. Changes add up meanwhile."""
    with session.opened(config) as app, terminal.progress("Pausing"):
        done = control.pause(
            app, routine, actor=session.actor(), everything=everything, target=target, owner=owner
        )
    (terminal.json if as_json else outcomes.switched)(done)


def resume(
    routine: AnyRoutine = None,
    everything: Everything = False,
    target: Target = None,
    owner: Owner = None,
    skip_backlog: Annotated[
        bool, typer.Option("--skip-backlog", help="Drop the changes and signals that added up.")
    ] = False,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Put paused routines, or one that is disabled, back in service."""
    with session.opened(config) as app, terminal.progress("Resuming"):
        done = control.resume(
            app,
            routine,
            actor=session.actor(),
            everything=everything,
            target=target,
            owner=owner,
            skip_backlog=skip_backlog,
        )
    (terminal.json if as_json else outcomes.switched)(done)


def retry(run: Run, as_json: Json = False, config: Config = None) -> None:
    """Send a failed or cancelled run again, under the same wakeId."""
    with session.opened(config) as app:
        (terminal.json if as_json else outcomes.retried)(control.retry(app, run))


def cancel(run: Run, as_json: Json = False, config: Config = None) -> None:
    """End a run. Its changes go back to the next check."""
    with session.opened(config) as app:
        (terminal.json if as_json else outcomes.cancelled)(control.cancel(app, run, actor=session.actor()))


def delete(
    routine: Routine,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Delete a routine, with its saved state, runs and checks."""
    with session.opened(config) as app:
        row = revisions.losses(app, routine)
        if row.live_runs:
            under_way = "a run is" if row.live_runs == 1 else f"{row.live_runs:,} runs are"
            terminal.print_error(
                f"{under_way} under way; the target may still act, but no reply is kept", "warning"
            )
        if not yes:
            typer.confirm(f"Delete {row.name!r}, with its saved state and its history?", abort=True, err=True)
        (terminal.json if as_json else outcomes.deleted)(editing.delete(app, row.id, actor=session.actor()))


def restore(
    routine: Routine,
    revision: Annotated[
        int | None, typer.Option(metavar="N", help="As this one left it. `wakegate revisions` lists them.")
    ] = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Undo a routine's latest edit or its deletion, or go back to a revision."""
    with session.opened(config) as app:
        saved = revisions.restore(app, routine, revision, actor=session.actor())
    (terminal.json if as_json else outcomes.restored)(saved)
