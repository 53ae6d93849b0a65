"""Finding changes in the log. A watch keeps a position and a count, and no list of its members."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from wakegate.store.watches import Watch
from wakegate.watch.capture.kinds import open_log
from wakegate.watch.capture.log import Log, Position, position_of
from wakegate.watch.capture.members import Members, lags, split_state
from wakegate.watch.capture.plans import Plan, Plans
from wakegate.watch.capture.recount import checked, counted, started_over
from wakegate.watch.capture.sweep import Sweep, later
from wakegate.watch.look import Look
from wakegate.watch.scanner import Outcome, Scanner

LAG_SECONDS = 60
"""How far a quiet watch's saved position may fall behind."""
_WATCHES_A_LAG = 1000
"""Moving them all is a write for each, so the more there are, the less often it is done."""


class Capture:
    def __init__(self, watermark: Scanner) -> None:
        self._watermark = watermark
        self.plans: dict[tuple[str, str | None], Plans] = {}
        """By the entity's case-folded name and the role."""

    def scan(self, look: Look, watches: Sequence[Watch]) -> Iterator[Outcome]:
        log = open_log(look.snapshot, look.entity)
        plans = self._plans_for(log)
        plans.learn(look, log, watches)
        lag = self.lag_seconds(look.entity.name)
        logged: dict[Plan, Watch] = {}
        by_members: dict[Plan, Watch] = {}
        for watch in watches:
            if plan := plans.by_spec.get(watch.spec_text):
                plan.watch_id = watch.id
                (by_members if plan.reads_members or log.bypasses_policies else logged)[plan] = watch
        yield from _Scan(look, log, plans, logged, lag).run()
        if by_members:
            yield from Members(look, log, self._watermark, lag).scan(by_members)

    def _plans_for(self, log: Log) -> Plans:
        place = (log.entity.name.casefold(), log.entity.role)
        plans = self.plans.get(place)
        if plans is None or plans.entity is not log.entity or plans.exact != log.exact:
            plans = self.plans[place] = Plans(log.entity, log.exact)
        return plans

    def lag_seconds(self, entity_name: str) -> float:
        plans = self.plans.get((entity_name.casefold(), None))
        return LAG_SECONDS * (1 + (len(plans.by_spec) if plans else 0) // _WATCHES_A_LAG)

    def forget_all_but(self, entity_name: str, specs: Collection[str]) -> None:
        for place, plans in tuple(self.plans.items()):
            if place[0] == entity_name.casefold() and not all(each in specs for each in tuple(plans.by_spec)):
                self.plans[place] = plans.only(specs)


@dataclass(frozen=True)
class _Scan:
    look: Look
    log: Log
    plans: Plans
    watches: dict[Plan, Watch]
    lag_seconds: float

    def run(self) -> Iterator[Outcome]:
        look, log, now = self.look, self.log, self.log.now
        since, new, lost = self._positions()
        continuity = log.continuity(set(since.values())) if since else {}
        if "lost" in continuity.values():
            lost += [self.watches[plan] for plan, each in since.items() if continuity[each] == "lost"]
            since = {plan: each for plan, each in since.items() if continuity[each] != "lost"}
        sweep = Sweep(log, self.plans, since, look.max_rows)
        sweep.run()
        # If the filter fails on the table too, the count says so. If not, the logged row would fail for ever.
        lost += [self.watches[plan] for plan in sweep.stuck]
        doubtful = []
        for plan, position in since.items():
            if plan in sweep.stuck:
                continue
            watch, outcome = self.watches[plan], self._outcome(plan, sweep) if plan in sweep.tallies else None
            if continuity[position] == "doubtful":
                doubtful.append((outcome or self._unchanged(watch), position))
            elif outcome:
                yield outcome
            else:
                plan.quiet = (watch.state, now)
                if lags(position_of(watch.state or ""), now, self.lag_seconds):
                    yield self._unchanged(watch)
        if doubtful:
            yield from checked(look, log, doubtful)
        yield from started_over(look, counted(look, lost, now.text))
        yield from counted(look, new, now.text)

    def _positions(self) -> tuple[dict[Plan, Position], list[Watch], list[Watch]]:
        since, new, lost = {}, [], []
        for plan, watch in self.watches.items():
            state, position = plan.quiet
            if position and state == watch.state:
                since[plan] = position
            elif watch.state is None:
                new.append(watch)
            elif split_state(watch.state)[1] is None:
                since[plan] = position_of(watch.state)
            else:
                lost.append(watch)
        # Another thread may have looked later than we did. The saved position is never ahead in that way.
        if ahead := {each for each in set(since.values()) if each.is_after(self.log.now)}:
            since |= {
                p: position_of(self.watches[p].state or "") for p, each in since.items() if each in ahead
            }
        return since, new, lost

    def _outcome(self, plan: Plan, sweep: Sweep) -> Outcome | None:
        watch, tally = self.watches[plan], sweep.tallies[plan]
        total = watch.total + tally.gain
        newest = later(watch.max_updated_at, tally.newest) if total else None
        if not tally and (total, newest) == (watch.total, watch.max_updated_at):
            return None
        return Outcome(watch, self.log.now.text, total, newest, tally)

    def _unchanged(self, watch: Watch) -> Outcome:
        return Outcome(watch, self.log.now.text, watch.total, watch.max_updated_at)
