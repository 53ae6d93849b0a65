"""A dry run, how well a gate does, and how well a draft would have."""

from collections.abc import Iterator
from typing import Any

from wakegate.cli import terminal
from wakegate.cli.terminal import (
    Cell,
    clock,
    coloured,
    count,
    dollars,
    label,
    notes,
    pairs,
    tier,
    value,
    when,
)
from wakegate.cli.views import routines
from wakegate.operations.backtest import Backtest
from wakegate.operations.detail import Quality
from wakegate.operations.evidence import SeenCheck
from wakegate.operations.explain import Explanation
from wakegate.operations.learning import Learning
from wakegate.operations.results import Page

_SAMPLES = 3
_WOULD = {"wake": "wake", "skip": "skip", "deferred": "wait", "error": "fail"}
_TIERS = {"skipIfUnchanged": "0", "tier1Expression": "1", "tier2Decision": "2", "tier3WakePromptId": "3"}


def explanation(found: Explanation) -> None:
    by = f" at {tier(found.decided_by_tier)}" if tier(found.decided_by_tier) else ""
    verb = (_WOULD[found.outcome], f"bold {coloured(found.outcome)[1]}")
    until = f", until {when(found.retry_at)}" if found.retry_at else ""
    terminal.say((found.routine.name, "bold"), ", checked now, would ", verb, f"{by}: {found.reason}{until}")
    notes(
        note.model_copy(update={"detail": f"it is not due until {when(found.next_check_at)}"})
        if note.kind == "notDue"
        else note
        for note in found.notes
    )
    if found.context and (found.context["deltas"] or found.context["signals"]) and found.tiers:
        terminal.heading("Since its last verdict")
        terminal.fields(_changes(found.context), 2)
    if found.steps:
        overruled = found.tiers and found.tiers.reason != found.reason
        terminal.heading("What the tiers would say" if overruled else "Tiers")
        terminal.fields(_steps(found), 2)
    if found.tokens:
        terminal.say(label(f"  The models took {count(found.tokens, 'token')}, {dollars(found.cost_usd)}."))
    if last := found.last_check:
        terminal.heading("Last check")
        terminal.say(f"  {when(last.checked_at)}: ", coloured(last.outcome), f", {last.reason}")
    if found.checks_with_changes:
        terminal.heading("The last checks that saw a change")
        terminal.fields((line for each in found.checks_with_changes for line in _seen(each)), 2)
    if found.checks:
        terminal.heading("Recorded checks")
        routines.check_table(found.checks, 2)
    if found.learning:
        terminal.heading("The learned gate")
        terminal.say(f"  {learning(found.learning)}")
        latest = next((each for each in found.checks if each.decided_by_tier == "Learned"), None)
        for each in dict(latest.steps[-1].values)["nearestRefused"] if latest else ():
            terminal.say(
                f"  Its latest skip was like this refused row (cosine {each['cosine']}): {each['text']}"
            )


def _seen(check: SeenCheck) -> Iterator[tuple[Cell, Cell, Cell]]:
    yield clock(check.checked_at), coloured(check.outcome), check.reason
    for row in check.rows:
        shown = pairs(row.read) or (value(row.record) if row.record else "removed")
        yield "", "", label(f"{row.alias} {value(row.key)}: {shown}")
    yield "", "", label(pairs(check.values))
    for doubt in check.doubts:
        yield "", "", f"doubt: {doubt}"


def _changes(context: dict[str, Any]) -> Iterator[tuple[Cell, Cell]]:
    for alias, delta in context["deltas"].items():
        kinds = (
            f"{delta[key]:,} {kind}"
            for kind in ("added", "updated", "removed")
            if delta[key := f"{kind}Count"]
        )
        pending = f"; {delta['pendingCount']:,} changed since the last wake" if delta["pendingCount"] else ""
        yield (
            alias,
            f"{', '.join(kinds) or 'no change'} ({delta['totalMatchingCount']:,} in the watch{pending})",
        )
        for doubt in delta["doubts"]:
            yield "", f"doubt: {doubt['detail']}"
        for record in delta["sampleRecords"][:_SAMPLES]:
            yield "", label(value(record))
        if delta["removedKeys"]:
            yield "", label(f"removed: {value(delta['removedKeys'])}")
    if signals := context["signals"]:
        yield "signals", f"{len(signals):,} undelivered"
        for signal in signals[-_SAMPLES:]:
            yield "", label(value(signal["payload"]))


def _steps(found: Explanation) -> Iterator[tuple[Cell, Cell, Cell]]:
    for step in found.steps:
        yield (
            f"tier {_TIERS[step.name]}"
            if step.name in _TIERS
            else "learned"
            if step.name == "learn"
            else "first",
            coloured(step.answer),
            step.detail,
        )
        for part, result in step.values:
            yield "", "", label(f"  {part} = {value(result)}")


_MOST = 50
_USEFUL = {True: ("useful", "green"), False: ("not useful", "dim"), None: ("", "")}


def backtest(found: Backtest) -> None:
    span = f", from {clock(found.first_checked_at)} to {clock(found.last_checked_at)}" if found.checks else ""
    terminal.say((found.routine.name, "bold"), f": replayed {count(found.checks, 'check')}{span}")
    if found.checks:
        terminal.say()
        terminal.fields(((label(name), fact) for name, fact in _facts(found).items()), 2)
    if found.differences:
        terminal.heading("Where the draft differs")
        rows = [
            (
                clock(each.checked_at),
                coloured(each.effect),
                str(each.changed_count),
                _USEFUL[each.useful],
                each.reason,
            )
            for each in found.differences[-_MOST:]
        ]
        terminal.table(("checked", "wake", "changes", "rated", "the draft's reason"), rows, 2)
        if found.differences[_MOST:]:
            terminal.say(
                label(f"  These are the last {_MOST} of {len(found.differences):,}; --json has them all.")
            )
    if found.caveats:
        terminal.heading("What a replay cannot know")
        terminal.fields((("-", caveat) for caveat in found.caveats), 2)


def _facts(found: Backtest) -> dict[str, str]:
    rated = f" ({found.lost_useful:,} rated useful, {found.lost_wasted:,} not useful)"
    asking = f"about {count(found.estimated_tokens, 'token')}" + (
        ", at no known price" if found.estimated_usd is None else f", {dollars(found.estimated_usd)}"
    )
    woken = ""
    if found.usd_per_wake:
        before, after = (
            dollars(found.usd_per_wake * wakes) for wakes in (found.wakes_before, found.wakes_after)
        )
        woken = f"{before} as it was, about {after} under the draft"
    gated = f"{dollars(found.gate_usd_before)} as it was, {dollars(found.gate_usd_after)} under the draft"
    return {
        "Wakes": f"{found.wakes_before:,} as it was, {found.wakes_after:,} under the draft",
        "Gained": f"{found.gained:,}",
        "Lost": f"{found.lost:,}{rated if found.lost_useful or found.lost_wasted else ''}",
        "Errors": f"the draft fails in {count(found.errors, 'check')}" if found.errors else "",
        "Undecided": f"{count(found.undecided, 'check')} would go to a model; --models asks, for {asking}"
        if found.undecided
        else "",
        "Cost of wakes": woken,
        "Cost of the gate": gated if found.gate_usd_before or found.gate_usd_after else "",
    }


def learning(found: Learning) -> str:
    low, high = found.miss_rate_interval
    said = f"{found.labels:,} labels, of which {found.positives:,} matter."
    if found.skipped:
        said += f" It skipped {found.skipped:,} rows, which saved {dollars(found.saved_usd)}."
        said += f" By {found.audits:,} audits it missed {found.miss_rate:.1%} ({low:.1%} to {high:.1%})."
    return f"{said} It skips nothing now: {found.why_not}." if found.why_not else said


def quality(page: Page[Quality]) -> None:
    rows = [
        (
            each.routine_name,
            *(f"{number:,}" for number in (each.wakes, each.rated, each.wasted)),
            dollars(each.wasted_usd),
            f"{each.shadow_skips:,} of {each.shadowed:,}" if each.shadowed else "",
            (f"{each.missed:,}", "red" if each.missed else "") if each.shadowed else "",
        )
        for each in page.items
    ]
    if rows:
        terminal.table(("routine", "wakes", "rated", "wasted", "wasted cost", "shadow skips", "missed"), rows)
    for each in page.items:
        if each.learning:
            terminal.say(f"{each.routine_name}: {learning(each.learning)}")
    if not any(each.rated or each.learning for each in page.items):
        terminal.say(label('No wake is rated. A target rates one by replying {"useful": true} or false.'))
