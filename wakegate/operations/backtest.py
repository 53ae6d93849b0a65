"""Replaying a routine's retained checks under a draft gate. It changes nothing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, Literal, Self

from pydantic import Field, ValidationError
lazy from genai_prices import Usage

from wakegate.engine.app import App
from wakegate.gate.gate import Gate, skips_when_quiet
from wakegate.gate.models import ModelTiers
from wakegate.llm.summary import summarise
from wakegate.llm.usage import cost_of
from wakegate.model.check import Context, Signal
from wakegate.model.config import WakeGate
from wakegate.model.delta import Delta
from wakegate.model.key import Key
from wakegate.model.routine import Routine, parse
from wakegate.operations.definition import canonical, parsed
from wakegate.operations.detail import span
from wakegate.operations.explain import with_gate
from wakegate.operations.history import CheckLine
from wakegate.operations.lookup import routine_in
from wakegate.operations.results import Named, Result
from wakegate.operations.validation import Progress, unwatched
from wakegate.store import history, revisions
from wakegate.store.history import Record
from wakegate.store.revisions import Revision
from wakegate.store.signals import MAX_SIGNALS


@dataclass(frozen=True, slots=True)
class Past:
    line: CheckLine
    context: Context
    """With the draft routine, and the state that the real one had then."""
    gate: WakeGate | None
    """The one in force then, if its revision is retained."""

    @classmethod
    def of(cls, record: Record, draft: Routine, edits: Sequence[Revision]) -> Self:
        line, seen = CheckLine.model_validate(record), parsed(record["context"])
        now = line.checked_at
        deltas = {alias: Delta.from_json(delta) for alias, delta in seen["deltas"].items()}
        waiting = (
            len(seen["signals"]) - seen["totalChangedCount"] + sum(d.changed_count for d in deltas.values())
        )
        state = {"resume_state": seen["resumeState"], "wake_reason": seen["wakeReason"]}
        key = Key(record["key_id"], record["key"]) if record["key_id"] else None
        context = Context(
            routine=replace(
                draft, config=draft.config.model_copy(update=state), payload=seen["payload"], key=key
            ),
            now=now,
            deltas=deltas,
            signals=[_signal(each, place >= waiting) for place, each in enumerate(seen["signals"])],
            on_schedule=seen["isScheduledWakeTimeReached"],
            last_woken_at=now - timedelta(minutes=seen["elapsedMinutes"]),
            last_run_at=now - timedelta(minutes=seen["minutesSinceLastRun"]),
            last_checked_at=now - timedelta(minutes=seen["minutesSinceLastCheck"]),
        )
        return cls(line, context, _gate_at(now, edits))

    @property
    def is_overruled(self) -> bool:
        """Woken by hand, by an urgent signal or at the target's request: no gate has a say."""
        line = self.line
        by_request = line.trigger == "forced" and "forceWakeAfterMinutes" not in line.reason
        return line.trigger == "manual" or by_request or any(each.urgent for each in self.context.signals)

    def recall(self, draft: WakeGate) -> tuple[Literal["wake", "skip"], str] | None:
        """What the draft's models would say, where the same question was put to them then."""
        steps, reason = {step.name: step for step in self.line.steps}, ""
        if not self.gate:
            return None
        if decision := draft.tier2_decision:
            step, then = steps.get("tier2Decision"), self.gate.tier2_decision
            if not (step and then) or step.answer == "error":
                return None
            wakes, reason, score = step.answer != "no", step.detail, self.line.score
            if decision != then:
                is_same = decision.model_copy(update={"wake_if_at_least": then.wake_if_at_least}) == then
                if not is_same or score is None or step.answer == "unread":
                    return None
                wakes = score >= decision.threshold
                side = "at least" if wakes else "below"
                reason = f"the recorded likelihood {score:g} is {side} {decision.threshold:g}"
            if not wakes:
                return "skip", reason
        if draft.tier3_wake_prompt_id:
            step = steps.get("tier3WakePromptId")
            if (
                not step
                or step.answer == "error"
                or draft.tier3_wake_prompt_id != self.gate.tier3_wake_prompt_id
            ):
                return None
            return "skip" if step.answer == "no" else "wake", step.detail
        return "wake", reason


def _signal(seen: dict[str, Any], is_new: bool) -> Signal:
    created_at = datetime.fromisoformat(seen["createdAt"])
    return Signal(seen["id"], seen["payload"], created_at, seen["dedupeKey"], seen["urgent"], is_new)


def _gate_at(moment: datetime, edits: Sequence[Revision]) -> WakeGate | None:
    """`edits` are newest first."""
    definition = next((each.new_definition for each in edits if each.changed_at <= moment), None)
    try:
        return WakeGate.model_validate(parsed(definition)["wake_configuration"]["wakeGate"])
    except TypeError, KeyError, ValidationError:
        return None


@dataclass(slots=True)
class Sleep:
    """What adds up between the draft's wakes, which are not the recorded ones once the two have differed."""

    max_keys: int
    has_diverged: bool = False
    was_true: bool = False
    woken_at: datetime | None = None
    keys: dict[str, dict[str, Any]] = field(default_factory=dict)
    unlisted: dict[str, int] = field(default_factory=dict)
    signals: list[Signal] = field(default_factory=list)

    def seen(self, recorded: Context) -> Context:
        if not self.has_diverged:
            known = {each.id for each in recorded.signals}
            waiting = [replace(each, is_new=False) for each in self.signals if each.id not in known]
            recorded = replace(recorded, signals=[*waiting, *recorded.signals][-MAX_SIGNALS:])
            self._follow(recorded)
            return recorded
        deltas = {}
        for alias, delta in recorded.deltas.items():
            listed = [*delta.sample_keys, *delta.removed_keys]
            keys = self.keys[alias] = self.keys.get(alias, {}) | {canonical(key): key for key in listed}
            self.unlisted[alias] = self.unlisted.get(alias, 0) + delta.changed_count - len(listed)
            pending = list(keys.values())[: self.max_keys]
            deltas[alias] = replace(
                delta, pending_count=len(keys) + self.unlisted[alias], pending_keys=pending
            )
        self.signals = [replace(each, is_new=False) for each in self.signals]
        self.signals += [each for each in recorded.signals if each.is_new]
        return replace(
            recorded,
            deltas=deltas,
            signals=self.signals,
            last_woken_at=self.woken_at,
            last_run_at=self.woken_at,
        )

    def after(self, now: datetime, *, woke: bool, really_woke: bool) -> None:
        if woke:
            self.woken_at, self.keys, self.unlisted, self.signals = now, {}, {}, []
        # A wake that both make puts them in step again.
        self.has_diverged = woke != really_woke or (self.has_diverged and not woke)

    def _follow(self, recorded: Context) -> None:
        self.woken_at, self.signals = recorded.last_woken_at, list(recorded.signals)
        for alias, delta in recorded.deltas.items():
            self.keys[alias] = {canonical(key): key for key in delta.pending_keys}
            self.unlisted[alias] = delta.pending_count - len(delta.pending_keys)


MAX_CHECKS = 10_000
CHARS_PER_TOKEN, ANSWER_TOKENS = 4, 30


class Divergence(Result):
    check_id: int
    checked_at: datetime
    effect: Literal["gained", "lost", "error"]
    reason: str
    recorded_reason: str
    changed_count: int
    run_id: str | None
    useful: bool | None


class Backtest(Result):
    routine: Named
    checks: int
    first_checked_at: datetime | None
    last_checked_at: datetime | None
    wakes_before: int
    wakes_after: int
    gained: int
    lost: int
    lost_useful: int = Field(description="Lost wakes that their target called useful.")
    lost_wasted: int = Field(description="Lost wakes that their target called not useful.")
    errors: int = Field(description="Checks in which the draft fails. They count as `onError` says.")
    undecided: int = Field(description="Checks that need a model. They count as they were recorded.")
    estimated_tokens: int = Field(description="To decide those, if every model tier were asked.")
    estimated_usd: float | None = Field(description="Null where a model has no known price.")
    usd_per_wake: float = Field(description="The mean of the recorded runs.")
    gate_usd_before: float
    gate_usd_after: float = Field(description="Of the checks that are decided.")
    differences: list[Divergence]
    caveats: list[str]


@dataclass(frozen=True, slots=True)
class _Replayed:
    past: Past
    context: Context
    outcome: str
    """Or "undecided"."""
    reason: str
    cost: float = 0

    @property
    def really_woke(self) -> bool:
        return self.past.line.outcome == "wake"

    @property
    def woke(self) -> bool:
        if self.outcome == "error":
            return self.context.routine.config.wake_gate.on_error == "wake"
        return self.really_woke if self.outcome == "undecided" else self.outcome == "wake"


def backtest(
    app: App,
    reference: str,
    gate: dict[str, Any],
    *,
    models: bool = False,
    days: float = 30,
    progress: Progress = unwatched,
) -> Backtest:
    """`gate` takes the place of the whole wakeGate, and is taken to be no shadow."""
    with app.store.read() as tx:
        row, since = routine_in(tx, reference), tx.now - span(days)
        records = history.checks(tx, row.id, None, MAX_CHECKS, context=True)
        edits, per_wake = revisions.of(tx, row.id, None, MAX_CHECKS), history.mean_cost(tx, row.id, since)
    stored = parse(row)
    draft = _with_gate(stored, gate)
    app.gate.validate(draft)
    for refusal in app.tracker.unknown_columns([draft]).values():
        raise refusal
    # An error or a deferral uses up nothing, so a later check has the same changes; so does a failed run.
    decided = [
        Past.of(each, draft, edits)
        for each in reversed(records)
        if each["checked_at"] > since and each["context"] and _used_its_changes(each)
    ]
    pasts = [each for each in decided if set(draft.config.aliases) <= each.context.deltas.keys()]
    sleeps = defaultdict[str, Sleep](lambda: Sleep(app.settings.max_gate_rows))
    replayed = with_gate(app, lambda own_gate: _replay(own_gate, pasts, sleeps, models, progress))
    undecided = [each.context for each in replayed if each.outcome == "undecided"]
    tokens, usd = _estimate(app, draft, undecided)
    lost = [each.past.line.useful for each in replayed if each.really_woke and not each.woke]
    return Backtest(
        routine=Named(id=row.id, name=row.name),
        checks=len(pasts),
        first_checked_at=pasts[0].line.checked_at if pasts else None,
        last_checked_at=pasts[-1].line.checked_at if pasts else None,
        wakes_before=sum(each.really_woke for each in replayed),
        wakes_after=sum(each.woke for each in replayed),
        gained=sum(each.woke and not each.really_woke for each in replayed),
        lost=len(lost),
        lost_useful=lost.count(True),
        lost_wasted=lost.count(False),
        errors=sum(each.outcome == "error" for each in replayed),
        undecided=len(undecided),
        estimated_tokens=tokens,
        estimated_usd=usd,
        usd_per_wake=per_wake,
        gate_usd_before=sum(each.line.cost_usd for each in pasts),
        gate_usd_after=sum(each.cost for each in replayed),
        differences=[_divergence(e) for e in replayed if e.outcome == "error" or e.woke != e.really_woke],
        caveats=list(
            _caveats(stored, draft, replayed, len(decided) - len(pasts), len(records) == MAX_CHECKS)
        ),
    )


def _with_gate(routine: Routine, given: dict[str, Any]) -> Routine:
    gate = WakeGate.read(given | {"shadow": False}, "wakeGate")
    return replace(routine, config=routine.config.model_copy(update={"wake_gate": gate}))


def _used_its_changes(record: history.Record) -> bool:
    if record["outcome"] == "skip":
        return bool(record["decided_by_tier"] != "None")
    return record["outcome"] == "wake" and record["run_status"] not in ("Failed", "Cancelled")


async def _replay(
    own_gate: Gate, pasts: Sequence[Past], sleeps: Mapping[str, Sleep], models: bool, progress: Progress
) -> list[_Replayed]:
    replayed = []
    for past in pasts:
        sleep = sleeps[past.context.routine.state_id]
        context = replace(sleep.seen(past.context), was_true=sleep.was_true)
        replayed.append(each := await _decide(own_gate, past, context, models))
        if context.routine.config.wake_gate.only_when_becomes_true and not past.is_overruled:
            state = own_gate.start(context)
            sleep.was_true = sleep.was_true if state.true_step is None else bool(state.true_step)
        sleep.after(past.context.now, woke=each.woke, really_woke=each.really_woke)
        progress(len(replayed), len(pasts))
    return replayed


async def _decide(own_gate: Gate, past: Past, context: Context, models: bool) -> _Replayed:
    routine = context.routine
    if past.is_overruled:
        return _Replayed(past, context, "wake", past.line.reason)
    if routine.timing.is_overdue(context.last_woken_at or routine.created_at, context.now):
        return _Replayed(past, context, "wake", "forceWakeAfterMinutes has passed")
    verdict = own_gate.start(context).verdict
    gate, line = routine.config.wake_gate, past.line
    was_refused = (line.outcome, line.decided_by_tier) == ("skip", "Tier1")
    if (
        was_refused
        and past.gate
        and past.gate.expressions == gate.expressions
        and any(d.truncated for d in context.deltas.values())
    ):
        # The same expression said no to all the rows, of which the history has only some.
        return _Replayed(past, context, "skip", line.reason)
    if not verdict and models:
        verdict = await own_gate.explain(context, models=True)
    if verdict:
        outcome = (
            "error" if verdict.by_error else "undecided" if verdict.outcome == "deferred" else verdict.outcome
        )
        return _Replayed(past, context, outcome, verdict.reason, verdict.cost)
    if recalled := past.recall(routine.config.wake_gate):
        return _Replayed(past, context, *recalled, past.line.cost_usd)
    return _Replayed(past, context, "undecided", "a model would decide")


def _estimate(app: App, draft: Routine, contexts: Sequence[Context]) -> tuple[int, float | None]:
    if not contexts:
        return 0, 0

    tokens, costs = 0, []
    for tier in ModelTiers(app.models).of(draft):
        chain = tier.chain
        pages = [page for each in contexts for page in summarise(chain.visible(each), chain.page_chars).pages]
        read = sum(len(page.text) + len(tier.definition) for page in pages) // CHARS_PER_TOKEN
        tokens += read + ANSWER_TOKENS * len(pages)
        # Priced as one call of the mean size, since some models charge more for a long one.
        cost = cost_of(
            chain.candidates[0].settings, Usage(input_tokens=read // len(pages), output_tokens=ANSWER_TOKENS)
        )
        costs.append(None if cost is None else cost * len(pages))
    return tokens, None if None in costs else sum(filter(None, costs))


def _divergence(each: _Replayed) -> Divergence:
    line = each.past.line
    return Divergence(
        check_id=line.id,
        checked_at=line.checked_at,
        effect="error" if each.outcome == "error" else "gained" if each.woke else "lost",
        reason=each.reason,
        recorded_reason=line.reason,
        changed_count=line.changed_count,
        run_id=line.run_id,
        useful=line.useful,
    )


def _caveats(
    stored: Routine, draft: Routine, replayed: Sequence[_Replayed], left_out: int, is_cut: bool
) -> Iterator[str]:
    then, gate = stored.config.wake_gate, draft.config.wake_gate
    if not replayed:
        yield "No check of this routine is retained for that time. Skips at tier 0 leave no record."
    elif then.skip_if_unchanged and (
        (
            not skips_when_quiet(gate)
            and (gate.always_wake_if, gate.skip_if_unchanged) != (then.always_wake_if, True)
        )
        or gate.force_wake_after_minutes
    ):
        yield "Checks that found no change left no record, and the draft could have woken on some of them."
    if any(each.woke != each.really_woke for each in replayed):
        yield "Other wakes would have left another resumeState and other rows; it uses the real ones."
        yield "After a difference, pendingCount is rebuilt from samples, and no limit on wakes is applied."
    if any(delta.truncated for each in replayed for delta in each.context.deltas.values()):
        yield "The history keeps max_gate_rows of a check's rows; where more changed, no new gate can say no."
    if any(each.past.line.count > 1 for each in replayed):
        yield "Checks in a row that ended alike were kept as one, and are replayed as one."
    if any(each.outcome == "undecided" for each in replayed):
        yield "Checks that no model has decided count as they were recorded."
    if left_out:
        yield f"{left_out:,} checks are left out, as they were made before the routine had all its watches."
    if is_cut:
        yield f"Only the latest {MAX_CHECKS:,} checks are read."
