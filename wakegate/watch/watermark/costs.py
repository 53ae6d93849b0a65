"""Whether a pass over a whole table is worth its time. It never decides what is found."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

Step = Literal["table", "value", "filter"]


@dataclass
class Costs:
    """Only trying tells a huge table whose filters have indexes from a small one whose filters have none."""

    seconds: dict[Step, float] = field(default_factory=dict)
    """What each step took the last time, for one watch."""

    @contextmanager
    def timing(self, step: Step, watches: int = 1) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[step] = (time.monotonic() - began) / watches

    def favour_table(self, watches: int, *instead_of: Step) -> bool:
        each = max((self.seconds[step] for step in instead_of if step in self.seconds), default=math.inf)
        return watches * each > self.seconds.get("table", 0)
