"""Scans on behalf of routines with `onChange`, between their checks."""

import time
from collections.abc import Collection

from wakegate.store import nudges, subscriptions
from wakegate.store.database import Tx
from wakegate.store.subscriptions import Standing
from wakegate.watch.errors import Busy, QueryError
from wakegate.watch.scanning import Scan, Scanning

_REST_SECONDS, _FRESH_SECONDS = 600, 1


class Poller:
    def __init__(self, scanning: Scanning) -> None:
        self._scanning = scanning
        self._failing: dict[str, float] = {}
        """For each routine whose last scan failed, when to poll for it again."""
        self._found: dict[str, tuple[set[str], float]] = {}

    def poll(self, entity_name: str, watch_ids: Collection[int] | None = None) -> bool:
        """With `watch_ids`, the entity's other watches are left out."""
        asked: set[str] = set()

        def load(tx: Tx) -> list[Standing]:
            now = time.monotonic()
            if watch_ids is None:
                polled = subscriptions.polled(tx, entity_name)
            else:
                polled = subscriptions.of_watches(tx, watch_ids, only_polled=True)
            due = [each for each in polled if self._failing.get(each.routine_id, 0) <= now]
            asked.update(each.routine_id for each in due)
            return due

        scan = self._scanning.run(load)
        # Before a failure asks for its check, which must then scan for itself to meet the error.
        if scan.changed or scan.failed:
            self._found[entity_name.casefold()] = scan.changed - scan.failed.keys(), time.monotonic()
        failed = {each: error for each, error in scan.failed.items() if not isinstance(error, Busy)}
        # Without a check, a routine that can no longer be polled would look quiet until its next tick.
        if untold := [each for each in failed if each not in self._failing]:
            with self._scanning.store.begin() as tx:
                nudges.ask(tx, untold, "change")
        for routine_id, error in failed.items():
            # A filter that fails may be slow about it, so it is left to its own routine's checks.
            rest = _REST_SECONDS if isinstance(error, QueryError) else 0
            self._failing[routine_id] = time.monotonic() + rest
        self.note(asked, scan)
        return bool(scan.changed or untold)

    def just_found(self, entity_name: str) -> Collection[str]:
        routine_ids, at = self._found.get(entity_name.casefold(), ((), 0))
        return routine_ids if time.monotonic() < at + _FRESH_SECONDS else ()

    def note(self, routine_ids: Collection[str], scan: Scan) -> None:
        """Poll again for the routines that a scan found sound."""
        for routine_id in routine_ids if self._failing else ():
            if routine_id not in scan.failed:
                self._failing.pop(routine_id, None)
