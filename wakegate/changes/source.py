"""What a source must do for its entities to be watched.

A source reads rows and says how they differ from what a watch saw last. It writes nothing to the store, and
knows nothing of routines, cursors or gates.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from wakegate.changes.entity import Entity, View
from wakegate.changes.spool import Spool, SpoolFile
from wakegate.model.config import WatchedEntity
from wakegate.model.delta import MAX_CHARS_READ, MAX_ROWS_READ, Doubt
from wakegate.model.errors import Finding, Invalid, WakegateError
from wakegate.settings.root import Settings, named
from wakegate.store.buckets import Bucket
from wakegate.store.changes import Change
from wakegate.store.subscriptions import Subscription
from wakegate.store.watches import Watch

LAST_LANE = 3
"""Scans run in lanes, from 0. A source may give a filter little time in an early lane, so that a slow one
delays no other. The last lane has no such limit."""


Reason = Literal["denied", "locked"] | None


class SourceError(WakegateError):
    """A source is down, locked or altered. That is not the routine's fault, so it holds no routine."""

    def __init__(self, cause: str, *, mend: str = "", reason: Reason = None) -> None:
        super().__init__(cause, mend=mend)
        self.reason = reason


class QueryError(SourceError):
    """One watch's query failed or ran out of time. The scan is still good for others."""


class Busy(SourceError):
    """Someone else is writing the same rows of the store. Try again."""


class GaveWay(SourceError):
    """The scan was ended so as not to hold up the application. A new one may well last."""


class Slow(SourceError):
    """A filter needs more time than this scan gave it."""

    def __init__(self, lane: int) -> None:
        super().__init__("the filter needs a later lane")
        self.lane = lane
        """Where to scan it."""


def tries() -> Iterator[None]:
    """A turn for each try at work that gives way. The pauses let a migration of several steps finish."""
    for pause in (0, 0, 0.1, 0.25, 0.5, 1, 2, 4):
        time.sleep(pause)
        yield


def persistently[T](work: Callable[[], T]) -> T:
    for _ in tries():
        try:
            return work()
        except GaveWay as error:
            last = error
    raise last


Failure = Invalid | SourceError

UNKNOWN, PRESENT = "?", "*"
"""In place of a row's hash, and unlike any: it was there before, or it is there now."""


_BYTES_A_CHANGE = 300


@dataclass(slots=True, eq=False)
class Changes:
    """What a scan found in one watch: at most one for each key. It is false when there is none."""

    spool: Spool[Change]
    doubts: tuple[Doubt, ...] = ()
    """Those that bear on all of them."""
    gain: int = 0
    """Rows that entered the watch less those that left it, by anyone's hand."""
    newest: Any = None
    count: int = 0
    samples: int = 0
    chars: int = 0
    unsampled: dict[str, Change] = field(default_factory=dict)
    """They join the others once their rows have been read."""

    @property
    def has_room(self) -> bool:
        """Whether a check would read one more row."""
        return self.samples + len(self.unsampled) < MAX_ROWS_READ and self.chars < MAX_CHARS_READ

    def add(self, change: Change) -> None:
        size = change.size
        self.count += 1
        self.samples += change.sample is not None
        self.chars += size
        self.spool.append(change, _BYTES_A_CHANGE + size)

    def extend(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.add(change)

    def add_unsampled(self, change: Change) -> None:
        if change.after is not None and self.has_room:
            self.unsampled[change.key] = change
        else:
            self.add(change)

    def logged(self, *more: Doubt) -> Iterator[Change]:
        """The changes, of which the first carries the doubts of all."""
        changes = iter(self)
        if first := next(changes, None):
            yield first._replace(doubts=(*self.doubts, *more, *first.doubts))
            yield from changes

    def __len__(self) -> int:
        return self.count + len(self.unsampled)

    def __iter__(self) -> Iterator[Change]:
        yield from self.unsampled.values()
        yield from self.spool


NOTHING = Changes(Spool(SpoolFile()))


@dataclass(frozen=True, slots=True)
class WatchUpdate:
    """Where a scan leaves a watch. It is saved whole, and only if no other scan was saved meanwhile."""

    watch: Watch
    state: str
    """The source's own. It comes back as `watch.state`."""
    total: int
    max_updated_at: Any
    changes: Changes = NOTHING
    buckets: Iterable[Bucket] = ()
    """The hashes of its rows, for a source that has to remember them."""
    replaces_buckets: bool = False


class Scan(Protocol):
    """One consistent reading of an entity, as one role. It began after the watches were loaded."""

    @property
    def entity(self) -> Entity: ...

    @property
    def mode(self) -> str:
        """Names the form of the states that it gives. It comes back as `watch.mode`."""

    @property
    def failed(self) -> dict[int, Failure]:
        """By id, the watches that failed alone: one dict, which grows as the scan goes on.

        An error that is raised fails all that are not done.
        """

    def compare(self, watches: Sequence[Watch]) -> Iterator[WatchUpdate]:
        """A watch without a state takes its baseline and has no changes. A quiet one yields nothing."""

    def first_changes(self, new: Sequence[Subscription]) -> dict[int, Changes]:
        """By place in `new`, what a subscription begins with, if anything.

        That is all its rows with `include_existing`, and else what was written since it was saved.
        """

    def current_rows(self, watch: Watch, keys: Iterable[str]) -> Changes:
        """Those of the keys that are in the watch, with their rows."""

    def values_of(self, watch: Watch, columns: Sequence[str]) -> Iterable[tuple[str, str]]:
        """The key of every row of the watch, with a JSON object of these columns. It outlasts the scan."""

    def first_rows(self, watch: Watch, most: int) -> list[str]:
        """Some rows of a watch that need not be saved, as JSON text."""


CatchUp = Callable[[Collection[int]], bool]
"""Has the watches with these ids scanned. True if none failed."""


class Source(ABC):
    """All the entities of some kinds. Any thread may call it. It raises Invalid or SourceError."""

    @abstractmethod
    def describe(self, name: str, role: str | None) -> Entity:
        """An entity as this role sees it now."""

    @abstractmethod
    def last_described(self, name: str, role: str | None) -> Entity | None:
        """As the latest `describe` or `scan` saw it. It does no I/O."""

    @abstractmethod
    def validate(self, name: str, watched: WatchedEntity, role: str | None) -> None:
        """Refuse a watch that asks for more than the entity can do. It does no I/O."""

    @abstractmethod
    def try_watches(self, name: str, role: str | None, watches: Sequence[Watch]) -> dict[int, Failure]:
        """By id, those whose filters or columns do not fit the entity. It reads no rows."""

    @abstractmethod
    def scan(self, name: str, role: str | None, lane: int) -> AbstractContextManager[Scan]: ...

    @abstractmethod
    def examine(self) -> list[Finding]:
        """For `doctor`."""

    # The rest is optional.

    def affected_watches(self, name: str) -> set[int] | None:
        """The only watches that a poll need scan now. None for all."""
        return None

    def listen(self, callback: Callable[[str], None]) -> None:  # noqa: B027
        """Call back with an entity's name soon after it changes, until `close`. It only hastens a poll."""

    def maintain(self, catch_up: CatchUp) -> None:  # noqa: B027
        """One bounded step of its own pruning."""

    def close(self) -> None:  # noqa: B027
        """Free its connections and threads."""


@dataclass(frozen=True)
class Sources:
    """Finds an entity's source by the entity's name, in any case."""

    settings: Settings
    by_kind: Mapping[str, Source]

    def __iter__(self) -> Iterator[Source]:
        return iter(dict.fromkeys(self.by_kind.values()))

    def of(self, name: str) -> Source:
        return self.by_kind[named("entity", self.settings.entities, name)[1].kind]

    def scan(self, name: str, role: str | None, lane: int = LAST_LANE) -> AbstractContextManager[Scan]:
        return self.of(name).scan(name, role, lane)

    @contextmanager
    def scan_or_fail(self, name: str, role: str | None) -> Iterator[Scan]:
        """A scan in which no watch fails alone: the first failure is raised at its end."""
        with self.scan(name, role) as scan:
            yield scan
        for failure in scan.failed.values():
            raise failure

    def view(self, name: str, role: str | None) -> View:
        name, own = named("entity", self.settings.entities, name)
        known = self.by_kind[own.kind].last_described(name, role)
        listed = [each.name for each in known.columns or known.key] if known and role else own.columns
        return View(name, listed, known)
