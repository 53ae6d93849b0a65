"""The whole installation at a glance: the funnel through the tiers, wakes and spend, and trouble."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, get_args

from wakegate.engine.app import App
from wakegate.model.check import Tier
from wakegate.operations.entity_health import EntityHealth, failing_entities
from wakegate.store import replicas, status, tallies

LISTED = 6
GATE_USES = ("tier2", "tier3", "explain", "eval")


class Window(NamedTuple):
    """The latest `periods` of `hours` each, counted from midnight UTC. The last one is under way."""

    name: str
    periods: int
    hours: int

    def starts(self, now: datetime) -> list[datetime]:
        last = now.replace(hour=now.hour - now.hour % self.hours, minute=0, second=0, microsecond=0)
        return [last - timedelta(hours=self.hours * back) for back in reversed(range(self.periods))]


WINDOWS = {"24h": Window("24 hours", 24, 1), "7d": Window("7 days", 28, 6), "30d": Window("30 days", 30, 24)}


class Stage(NamedTuple):
    """What one tier stopped, and how many checks went on. Tier "None" is limits and active hours."""

    tier: Tier
    passed: int
    skipped: int
    deferred: int
    errors: int


@dataclass(slots=True)
class Period:
    start: datetime
    wakes: int = 0
    gate_dollars: float = 0
    target_dollars: float = 0


@dataclass(frozen=True, slots=True)
class Overview:
    now: datetime
    checks: int
    funnel: list[Stage]
    periods: list[Period]
    tokens: int
    unpriced_calls: int
    failed_runs: int
    backlog: status.Backlog
    replicas: int
    faults: dict[str, str]
    """The cause for each task that keeps failing in some daemon."""
    failing_entities: list[EntityHealth]
    troubles: list[status.Trouble]
    latest_wakes: list[status.RecentWake]

    @property
    def wakes(self) -> int:
        return self.funnel[-1].passed

    @property
    def dollars(self) -> float:
        return sum(period.gate_dollars + period.target_dollars for period in self.periods)


def overview(app: App, window: Window) -> Overview:
    failing = failing_entities(app)
    with app.store.read() as tx:
        periods = [Period(start) for start in window.starts(tx.now)]
        since = periods[0].start

        def period_of(hour: datetime) -> Period:
            return periods[min((hour - since) // timedelta(hours=window.hours), len(periods) - 1)]

        verdicts: Counter[tuple[str, str]] = Counter()
        for kind, checks in tallies.since(tx, since).items():
            verdicts[kind.tier, kind.outcome] += checks
            if kind.outcome == "wake":
                period_of(kind.hour).wakes += checks
        spend = status.spend_since(tx, since)
        for each in spend:
            if each.use in GATE_USES:
                period_of(each.hour).gate_dollars += each.dollars
            else:
                period_of(each.hour).target_dollars += each.dollars
        return Overview(
            now=tx.now,
            checks=verdicts.total(),
            funnel=_funnel(verdicts),
            periods=periods,
            tokens=sum(each.tokens for each in spend),
            unpriced_calls=sum(each.unpriced_calls for each in spend),
            failed_runs=status.failed_runs_since(tx, since),
            backlog=status.backlog(tx),
            replicas=replicas.count_alive(tx),
            faults=replicas.faults(tx),
            failing_entities=failing[:LISTED],
            troubles=status.troubles(tx, LISTED),
            latest_wakes=status.latest_wakes(tx, LISTED),
        )


def _funnel(verdicts: Mapping[tuple[str, str], int]) -> list[Stage]:
    """A wake counts as having passed every tier, also those that its routine lacks."""
    left, stages = sum(verdicts.values()), []
    for tier in get_args(Tier):
        stopped = [verdicts.get((tier, outcome), 0) for outcome in ("skip", "deferred", "error")]
        left -= sum(stopped)
        stages.append(Stage(tier, left, *stopped))
    return stages
