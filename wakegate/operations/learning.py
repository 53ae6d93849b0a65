"""What a gate that learns has saved and missed, and an operator's corrections."""

from contextlib import suppress
from datetime import datetime

from pydantic import Field

from wakegate.engine.app import App
from wakegate.model.errors import Conflict, Invalid, NotFound
from wakegate.model.routine import RoutineRow, parse
from wakegate.operations.lookup import find, key_in, no_daemon, out_of_service, present, routine_in
from wakegate.operations.results import Named, Note, Result
from wakegate.store import examples, history
from wakegate.store.database import announce
lazy from wakegate.engine.keys import wake_by_hand
lazy from wakegate.gate.learned import figures


class Learning(Result):
    """Of the examples that are kept for the present question."""

    recall: float = Field(description="The target.")
    why_not: str | None = Field(description="Why it skips nothing for now.")
    labels: int
    positives: int = Field(description="Labels of rows that matter.")
    positives_needed: int = Field(description="How many more it needs at the least before it may skip.")
    skipped: int = Field(description="Each saved a call or a wake.")
    saved_usd: float
    audits: int
    audited_misses: int
    miss_rate: float = Field(description="Estimated: the share of the rows that matter that it skipped.")
    miss_rate_interval: tuple[float, float] = Field(description="At 95% confidence, from the audits alone.")


def learning_of(app: App, row: RoutineRow) -> Learning | None:
    with suppress(Invalid):
        routine = parse(row)
        if learn := routine.config.wake_gate.learn:
            question = app.gate.learner.question(routine)
            with app.store.read() as tx:
                found, fitted = (
                    figures(tx, row.id, question, learn.recall),
                    examples.classifiers(tx).get(row.id),
                )
            why_not = fitted.why_not if fitted and fitted.question == question else "it has no labels yet"
            return Learning(**found, recall=learn.recall, why_not=why_not or None)
    return None


class Judged(Result):
    """The rows of one check, as the classifier read them."""

    id: int
    created_at: datetime
    text: str
    key: str | None = Field(description="As JSON. Null once it is forgotten.")
    run_id: str | None
    matters: bool | None = Field(description="By the strongest teacher that has spoken.")
    operator_said: bool | None
    is_latest: bool = Field(description="Of its key. Only then can it be labelled.")


def judged_rows(app: App, reference: str, limit: int = 10) -> dict[str, list[Judged]]:
    """The latest that audits showed as `missed`, that were `skipped`, and that were `passed` on."""
    if not learning_of(app, row := find(app, reference)):
        return {}
    routine = parse(row)
    question = app.gate.learner.question(routine)
    with app.store.read() as tx:
        return {
            kind: list(map(Judged.model_validate, history.judged(tx, routine.id, question, kind, limit)))
            for kind in ("missed", "skipped", "passed")
        }


class Corrected(Result):
    routine: Named
    notes: list[Note]
    woken: bool = Field(description="It had been skipped, so the key is woken now.")


def label(app: App, reference: str, key: str, *, useful: bool, judged: int | None = None) -> Corrected:
    """Say whether the key's latest rows were worth a wake. That outweighs models and agents.

    `judged` is the id of those that the operator was shown.
    """
    with app.store.begin() as tx:
        row = routine_in(tx, reference)
        own = key_in(row, key)
        if judged is not None and (latest := history.latest_judged(tx, own.id)):
            if latest[0] != judged:
                raise Conflict(
                    f"the key {own.text[:200]} has had newer rows since, and only those can be labelled"
                )
            # A second click must not wake it twice.
            if latest[1] == useful:
                return Corrected(routine=Named(id=row.id, name=row.name), notes=[], woken=False)
        if (was_skipped := examples.correct(tx, own.id, useful)) is None:
            raise NotFound(f'no row of the key {own.text[:200]} has met a gate that learns in "{row.name}"')
        if woken := bool(useful and was_skipped):
            wake_by_hand(tx, row.id, own)
            announce(tx)
        notes = present(out_of_service(row), no_daemon(tx)) if woken else []
    return Corrected(routine=Named(id=row.id, name=row.name), notes=notes, woken=woken)
