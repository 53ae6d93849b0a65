"""The geometry of the charts, in percent, so that they stretch to any width and their text does not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

_LABELS = 4


class Piece(NamedTuple):
    series: str
    y: float
    height: float


class Column(NamedTuple):
    x: float
    pieces: list[Piece]
    label: str
    """Empty for most, so that those that are shown fit a phone."""
    caption: str
    values: list[str]


@dataclass(frozen=True, slots=True)
class Chart:
    series: Sequence[str]
    columns: list[Column]
    width: float
    """Of one column, with its gaps."""
    marks: list[tuple[float, str]]


def stacked(
    starts: Sequence[datetime], series: dict[str, list[float]], show: Callable[[float], str], least: float
) -> Chart | None:
    """A column for each period; None when all are zero. `least` is the smallest step of the scale."""
    stacks = list(zip(*series.values(), strict=True))
    if not (highest := max(map(sum, stacks))):
        return None
    top, width = 2 * _round_up(max(highest / 2, least)), 100 / len(starts)
    short = "%H:%M" if (starts[-1] - starts[0]).days == 0 else "%b %d"
    every, columns = math.ceil(len(starts) / _LABELS), []
    for place, (start, stack) in enumerate(zip(starts, stacks, strict=True)):
        pieces, y = [], 100.0
        for name, value in zip(series, stack, strict=True):
            if value:
                height = max(100 * value / top, 0.8)
                pieces.append(Piece(name, round(y := y - height, 2), round(height, 2)))
        label = start.strftime(short) if place % every == every // 2 else ""
        columns.append(Column(place * width, pieces, label, f"{start:%b %d, %H:%M}", list(map(show, stack))))
    return Chart(list(series), columns, width, [(0, show(top)), (50, show(top / 2)), (100, show(0))])


def logarithmic(count: int, most: int) -> float:
    """A funnel's bar. On a plain scale, tier 0 would leave nothing to see of the rest."""
    return round(100 * math.log1p(count) / math.log1p(most), 2)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 5, 6, 8, 10, 20) if step * power >= value)
