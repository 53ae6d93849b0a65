"""Asks the database which logged versions meet which conditions, many of each in one statement."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from wakegate.watch.capture.log import Log, Version
from wakegate.watch.capture.plans import EVERY_ROW
from wakegate.watch.errors import QueryError
from wakegate.watch.matching import MANY, NUMBER
from wakegate.watch.sources.table import ALIAS

_CONDITIONS_AT_ONCE = 250


@dataclass
class Verdicts:
    log: Log
    reads: Collection[str]
    """The columns that the conditions read."""
    met: dict[str, set[Version]] = field(default_factory=dict)
    failed: set[str] = field(default_factory=set)

    def ask(self, wanted: Mapping[str, Collection[Version]]) -> None:
        """Each condition is tried only on its own versions, since on others it might raise an error."""
        self.met.update((each, set(wanted[each] if each == EVERY_ROW else ())) for each in wanted)
        conditions = [each for each, versions in wanted.items() if versions and each != EVERY_ROW]
        waiting = _split(conditions, _CONDITIONS_AT_ONCE)
        while waiting:
            batch = waiting.pop()
            try:
                self._ask(batch, wanted)
            except QueryError:
                if len(batch) == 1:
                    self.failed.add(batch[0])
                else:
                    waiting += _split(batch, -(-len(batch) // MANY))

    def _ask(self, batch: Sequence[str], wanted: Mapping[str, Collection[Version]]) -> None:
        distinct = {id(wanted[each]): wanted[each] for each in batch}
        versions = list({version for each in distinct.values() for version in each})
        numbers = {version: str(number) for number, version in enumerate(versions, 1)}
        cases = []
        for place, condition in enumerate(batch):
            case = f"CASE WHEN ({condition}) THEN '{place} ' ELSE '' END"
            if len(wanted[condition]) < len(versions):
                own = ", ".join(numbers[each] for each in wanted[condition])
                case = f"CASE WHEN {ALIAS}.{NUMBER} IN ({own}) THEN {case} ELSE '' END"
            cases.append(case)
        columns = [each for each in self.log.entity.columns if each.name in self.reads]
        query = f"SELECT {NUMBER}, {' || '.join(cases)} FROM ({self.log.relation(versions, columns)}) {ALIAS}"
        for number, places in self.log.snapshot.rows(query):
            for each in places.split():
                self.met[batch[int(each)]].add(versions[number - 1])


def _split(conditions: Sequence[str], size: int) -> list[Sequence[str]]:
    return [conditions[start : start + size] for start in range(0, len(conditions), size)]
