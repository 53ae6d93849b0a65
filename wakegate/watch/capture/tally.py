"""What a scan has found for each watch. A million changes over many watches share one file on disk."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from wakegate.store.changes import Change

_BYTES_IN_MEMORY = 24 * 2**20
_BYTES_A_CHANGE = 300


@dataclass(slots=True, eq=False)
class Tally:
    """It iterates over its changes."""

    shelf: "Shelf"
    gain: int = 0
    """Rows that entered the watch less those that left it, by anyone's hand."""
    newest: Any = None
    count: int = 0
    sampled: int = 0
    held: list[Change] = field(default_factory=list)
    shelved: list[tuple[int, int]] = field(default_factory=list)

    def add(self, change: Change) -> None:
        self.held.append(change)
        self.count += 1
        self.shelf.weigh(_BYTES_A_CHANGE + len(change.sample or "") + len(change.diffs or ""))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Change]:
        for place in self.shelved:
            yield from self.shelf.take(*place)
        yield from self.held


class Shelf:
    def __init__(self) -> None:
        self._tallies: list[Tally] = []
        self._weight = 0
        self._file: IO[bytes] | None = None

    def tally(self) -> Tally:
        self._tallies.append(Tally(self))
        return self._tallies[-1]

    def weigh(self, size: int) -> None:
        self._weight += size
        if self._weight < _BYTES_IN_MEMORY:
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        for tally in self._tallies:
            if tally.held:
                packed = pickle.dumps(list(map(tuple, tally.held)))
                tally.shelved.append((self._file.tell(), self._file.write(packed)))
                tally.held = []
        self._file.flush()
        self._weight = 0

    def take(self, start: int, size: int) -> Iterator[Change]:
        if self._file:
            yield from map(Change._make, pickle.loads(os.pread(self._file.fileno(), size, start)))
