"""The commands that read routines and their history, and try gates."""

from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer

from wakegate.cli.options import (
    AnyRoutine,
    Config,
    Cursor,
    Days,
    Json,
    Key,
    Limit,
    Models,
    Owner,
    Routine,
    Target,
)
lazy from wakegate.cli import session, terminal
lazy from wakegate.cli.session import opened
lazy from wakegate.cli.views import gates, outcomes, routines, stories
lazy from wakegate.cli.views.gates import explanation
lazy from wakegate.operations import detail, entities, evaluation, history
lazy from wakegate.operations.backtest import Backtest, backtest
lazy from wakegate.operations.definition import Definition
lazy from wakegate.operations.detail import Quality, gate_quality, worst_gates
lazy from wakegate.operations.evaluation import Evaluation, Rates
lazy from wakegate.operations.explain import explain, explain_draft
lazy from wakegate.operations.files.apply import amended_gate, draft_of
lazy from wakegate.operations.history import list_checks
lazy from wakegate.operations.listing import list_routines
lazy from wakegate.operations.lookup import find
lazy from wakegate.operations.results import Page
lazy from wakegate.operations.revisions import list_revisions
lazy from wakegate.operations.row_story import row_story

Draft = Annotated[
    Path | None,
    typer.Option("--file", "-f", metavar="FILE", help="Try the routine as this file has it, unsaved."),
]


def list_(
    search: Annotated[
        str | None, typer.Argument(metavar="TEXT", help="In a name, description or target.")
    ] = None,
    state: Annotated[
        str | None, typer.Option(help="active, paused, disabled, held, failing, deferred or ended.")
    ] = None,
    target: Target = None,
    owner: Owner = None,
    limit: Limit = 1000,
    cursor: Cursor = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """List routines, with their states and next checks."""
    with session.opened(config, logs=False) as app:
        found = list_routines(
            app, search=search, state=state, target=target, owner=owner, limit=limit, cursor=cursor
        )
    (terminal.json if as_json else routines.routines)(found)


def show(routine: Routine, key: Key = None, as_json: Json = False, config: Config = None) -> None:
    """Show one routine: its schedule, state, spend and history."""
    with session.opened(config) as app:
        (terminal.json if as_json else routines.routine)(detail.show(app, routine, key=key))


def explain_(
    routine: Routine,
    row: Annotated[
        str | None, typer.Option(metavar="KEY", help="Say why this row did or did not wake it.")
    ] = None,
    watch: Annotated[str | None, typer.Option(metavar="ALIAS", help="With --row: only this watch.")] = None,
    key: Key = None,
    models: Models = False,
    file: Draft = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Say whether a routine would wake now, or what became of a row. It changes nothing."""
    if (row is None and watch) or (row is not None and (key or models or file)):
        raise typer.BadParameter("--watch goes with --row, and --key, --models and --file without it")
    if row is not None:
        with session.opened(config) as app, terminal.progress("Looking"):
            story = row_story(app, routine, row, alias=watch)
        (terminal.json if as_json else stories.story)(story)
        return
    with session.opened(config) as app, terminal.progress("Checking"):
        if file:
            with draft_of(app, file, routine) as (definition, reference):
                found = explain_draft(app, definition, reference=reference, key=key, models=models)
        else:
            found = explain(app, routine, key=key, models=models)
    (terminal.json if as_json else explanation)(found)


def checks(
    routine: Routine,
    key: Key = None,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """List a routine's verdicts, newest first. Skips at tier 0 leave no record."""
    with session.opened(config) as app:
        (terminal.json if as_json else routines.checks)(
            list_checks(app, routine, key=key, cursor=cursor, limit=limit)
        )


def runs(
    routine: AnyRoutine = None,
    key: Key = None,
    status: Annotated[
        str | None, typer.Option(help="Pending, Running, Success, Failed or Cancelled.")
    ] = None,
    run: Annotated[
        str | None, typer.Option("--id", metavar="RUN", help="Show this one run, with its envelope.")
    ] = None,
    keys: Annotated[bool, typer.Option("--keys", help="With --id: list every changed row of it.")] = False,
    rows: Annotated[bool, typer.Option("--rows", help="Like --keys, with the rows' values.")] = False,
    pending: Annotated[
        bool, typer.Option("--pending", help="With those: also the rows that were skipped.")
    ] = False,
    limit: Limit = 50,
    cursor: Cursor = None,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """List runs, newest first, or show one."""
    if ((keys or rows) and not run) or (run and (routine or status)):
        raise typer.BadParameter("--keys and --rows go with --id, and a ROUTINE or --status without it")
    with session.opened(config) as app:
        if run and rows:
            (terminal.json if as_json else routines.rows)(
                history.changed_rows(app, run, pending=pending, cursor=cursor, limit=limit)
            )
        elif run and keys:
            (terminal.json if as_json else routines.keys)(
                history.changed_keys(app, run, pending=pending, cursor=cursor, limit=limit)
            )
        elif run:
            (terminal.json if as_json else routines.run)(history.show_run(app, run))
        else:
            found = history.list_runs(app, routine, status=status, key=key, cursor=cursor, limit=limit)
            (terminal.json if as_json else routines.runs)(found)


def revisions(
    routine: Routine, limit: Limit = 20, cursor: Cursor = None, as_json: Json = False, config: Config = None
) -> None:
    """List who changed a routine, when, and from what to what."""
    with session.opened(config) as app:
        (terminal.json if as_json else routines.revisions)(
            list_revisions(app, routine, cursor=cursor, limit=limit)
        )


def backtest_(
    routine: Routine,
    gate: Annotated[
        str | None, typer.Option(metavar="JSON", help="Keys of wakeGate to change; null removes one.")
    ] = None,
    expression: Annotated[str | None, typer.Option(metavar="TEXT", help="Another tier1Expression.")] = None,
    threshold: Annotated[float | None, typer.Option(metavar="N", help="Another wakeIfAtLeast.")] = None,
    file: Draft = None,
    models: Models = False,
    days: Days = 30,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Replay past checks under a draft gate: wakes gained and lost."""

    def replay(definition: Definition) -> Backtest:
        draft = amended_gate(definition, gate, expression, threshold)
        with terminal.progress("Replaying") as progress:
            return backtest(app, routine, draft, models=models, days=days, progress=progress)

    with session.opened(config) as app:
        if file:
            with draft_of(app, file, routine) as (definition, _):
                found = replay(definition)
        else:
            found = replay(Definition.of(find(app, routine)))
    (terminal.json if as_json else gates.backtest)(found)


def quality(
    routine: AnyRoutine = None,
    days: Days = 30,
    limit: Limit = 20,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Count each gate's wasted and missed wakes."""
    with session.opened(config) as app:
        found = (
            [gate_quality(app, routine, days=days)] if routine else worst_gates(app, days=days, limit=limit)
        )
    (terminal.json if as_json else gates.quality)(Page[Quality](items=found))


def evaluate(
    file: Annotated[Path, typer.Argument(help="The question or prompt, and labelled cases: YAML or JSON.")],
    model: Annotated[str | None, typer.Option(help="A model of the settings. Default: the gate's.")] = None,
    recall: Annotated[
        float, typer.Option(min=0, max=1, help="The recall that the threshold must meet.")
    ] = 0.95,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Score a tier 2 question or a tier 3 prompt on labelled cases."""

    async def score() -> Evaluation:
        try:
            return await evaluation.evaluate(app.models, examples, model, recall)
        finally:
            await app.models.close()

    examples = evaluation.read_examples(file)
    with opened(config) as app:
        found = asyncio.run(score())
    if as_json:
        terminal.json(found)
    else:
        terminal.say("\n".join(_lines(found, recall)))
    raise typer.Exit(1 if found.errors else 0)


def _lines(found: Evaluation, wanted: float) -> list[str]:
    kinds = {None: "error", False: "missed", True: "needless"}
    wrong = [f"{kinds[c.woke]:9} {c.name}: {c.reason}" for c in found.cases if c.woke != c.should_wake]
    lines = [
        *wrong,
        f'{len(found.cases)} cases on model "{found.model}"; {found.errors} errors, left out of the rates',
        _rates(found.rates),
        f"tokens {found.tokens:,}" + (f", cost ${found.cost_usd:.4f}" if found.cost_usd else ""),
    ]
    if found.rates_at_threshold:
        lines.append(
            f"highest threshold for a recall of {wanted:.0%}: wakeIfAtLeast {found.threshold:.12g} "
            f"({_rates(found.rates_at_threshold)})"
        )
    return lines


def _rates(rates: Rates) -> str:
    shares = {"recall": rates.recall, "precision": rates.precision, "skip rate": rates.skip_rate}
    return ", ".join(f"{name} {'n/a' if share is None else f'{share:.0%}'}" for name, share in shares.items())


def peek(
    entity: Annotated[str, typer.Argument(metavar="ENTITY", help="An entity of the settings.")],
    condition: Annotated[str, typer.Option("--filter", metavar="SQL", help="As in extraFilter.")] = "",
    limit: Annotated[int, typer.Option(metavar="N", help="How many rows.")] = 10,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Show an entity's columns and first rows."""
    with session.opened(config, create=True) as app:
        found = entities.peek(app, entity, condition, limit)
    if as_json:
        terminal.json(found)
    else:
        outcomes.peeked(found)
