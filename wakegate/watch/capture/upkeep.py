"""Pruning the logs, and what `wakegate doctor` says of them."""

import time
from collections.abc import Iterator
from functools import partial

import structlog

from wakegate.routine.errors import Invalid
from wakegate.routine.finding import Finding
from wakegate.store import subscriptions, watches
from wakegate.store.watches import Watch
from wakegate.watch.capture.install import writing
from wakegate.watch.capture.kinds import open_log
from wakegate.watch.capture.log import Log, Position, position_of
from wakegate.watch.capture.members import lags, split_state
from wakegate.watch.capture.scanner import Capture
from wakegate.watch.catalog import Catalog
from wakegate.watch.errors import SourceError
from wakegate.watch.scanning import Scanning

log = structlog.get_logger()

GRACE_SECONDS = 60
"""A new watch's position is taken a moment before it is saved, and the log must still reach back to it."""
_STEP_SECONDS = 5
_OLD_SECONDS = 6 * 3600


class Upkeep:
    def __init__(self, catalog: Catalog, scanning: Scanning, capture: Capture) -> None:
        self._catalog, self._scanning, self._capture = catalog, scanning, capture
        self._entities = [name for name, each in catalog.settings.entities.items() if each.capture]
        self._due: dict[str, float] = {}

    def keep_house(self) -> None:
        for name in self._entities:
            if self._due.get(name, 0) <= time.monotonic():
                self._due[name] = time.monotonic() + self._capture.lag_seconds(name)
                try:
                    self._prune(name)
                except (Invalid, SourceError) as error:
                    log.warning("log_not_pruned", entity=name, cause=str(error))

    def examine(self) -> list[Finding]:
        return [finding for name in self._entities for finding in self._examine(name)]

    def _prune(self, name: str) -> None:
        """Have the watches that are seldom checked read the log, then delete what all have read."""
        saved = self._saved(name)
        self._capture.forget_all_but(name, {each.spec_text for each in saved})
        with self._catalog.open(name) as opened:
            change_log = open_log(*opened)
        now, lag = change_log.now, self._capture.lag_seconds(name)
        if behind := [each.id for each in saved if (at := _position(each)) and lags(at, now, lag)]:
            self._scanning.run(partial(subscriptions.of_watches, watch_ids=behind))
            saved = self._saved(name)
        if change_log.is_read_only:
            return
        positions = {at for each in saved if (at := _position(each))}
        pruning = change_log.pruning(positions, GRACE_SECONDS, self._catalog.settings.retention.days * 86400)
        deadline = time.monotonic() + _STEP_SECONDS
        while time.monotonic() < deadline:
            with writing(self._catalog.source(name)) as snapshot:
                deleted = snapshot.connection.execute(pruning).rowcount
            if deleted < change_log.PRUNED_AT_ONCE // 2:
                return
        self._due[name] = 0

    def _saved(self, name: str) -> list[Watch]:
        with self._scanning.store.read() as tx:
            return watches.of_entity(tx, name)

    def _examine(self, name: str) -> Iterator[Finding]:
        subject = f'capture of entity "{name}"'
        try:
            with self._catalog.open(name) as opened:
                yield from _findings(subject, open_log(*opened))
        except (Invalid, SourceError) as error:
            detail, _, mend = str(error).removeprefix(f'entity "{name}": ').partition("; ")
            yield Finding(subject, "problem", detail, mend)


def _findings(subject: str, change_log: Log) -> Iterator[Finding]:
    count, age = change_log.backlog()
    yield Finding(subject, "ok", f"the triggers are in force; entries in {change_log.table}: {count:,}")
    for detail, mend in change_log.warnings():
        yield Finding(subject, "warning", detail, mend)
    if age > _OLD_SECONDS:
        mend = "see that the daemon runs and may prune it, and mend this entity's failing or held routines"
        yield Finding(subject, "warning", f"the log reaches back {age / 3600:,.0f} hours", mend)


def _position(watch: Watch) -> Position | None:
    position = split_state(watch.state)[0] if watch.mode == "capture" and watch.state else None
    return position_of(position) if position else None
