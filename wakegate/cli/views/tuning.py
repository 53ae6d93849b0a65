"""How well a gate does, and how well a draft would have."""

from wakegate.cli import screen
from wakegate.cli.views.words import clock, coloured, count, dollars, label
from wakegate.operations.backtesting import Backtest
from wakegate.operations.quality import Quality
from wakegate.operations.results import Page

_MOST = 50
_USEFUL = {True: ("useful", "green"), False: ("not useful", "dim"), None: ("", "")}


def backtest(found: Backtest) -> None:
    span = f", from {clock(found.first_checked_at)} to {clock(found.last_checked_at)}" if found.checks else ""
    screen.say((found.routine.name, "bold"), f": replayed {count(found.checks, 'check')}{span}")
    if found.checks:
        screen.say()
        screen.fields(((label(name), fact) for name, fact in _facts(found).items()), 2)
    if found.differences:
        screen.heading("Where the draft differs")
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
        screen.table(("checked", "wake", "changes", "rated", "the draft's reason"), rows, 2)
        if found.differences[_MOST:]:
            screen.say(
                label(f"  These are the last {_MOST} of {len(found.differences):,}; --json has them all.")
            )
    if found.caveats:
        screen.heading("What a replay cannot know")
        screen.fields((("-", caveat) for caveat in found.caveats), 2)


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
        screen.table(("routine", "wakes", "rated", "wasted", "wasted cost", "shadow skips", "missed"), rows)
    if not any(each.rated for each in page.items):
        screen.say(label('No wake is rated. A target rates one by replying {"useful": true} or false.'))
