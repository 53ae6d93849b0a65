"""Writing for a terminal. Whatever passes through here stays text: never markup, never an escape sequence."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from json import dumps
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text
lazy from pydantic import BaseModel
lazy from rich.progress import Progress

from wakegate.operations.results import Note

Cell = str | tuple[str, str]
"""Text, or text and its style."""

# Control characters, and those that reorder what a reader sees.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_GAP, _NARROWEST = 2, 12


def _harmless(text: str) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _split(cell: Cell) -> tuple[str, str]:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return _harmless(text.replace("\r\n", "\n").replace("\t", " ")), style


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(*cells: Cell) -> None:
    _console().print(Text.assemble(*map(_split, cells)))


def aside(text: str) -> None:
    """On standard error, so that a pipe gets only the result."""
    _console(stderr=True).print(Text(*_split((text, "dim"))))


def print_error(text: str, label: str = "error") -> None:
    heading = (f"{label}: ", "bold red" if label == "error" else "bold yellow")
    _console(stderr=True).print(Text.assemble(heading, _split(text)))


def heading(text: str) -> None:
    say("\n", (text, "bold"))


def document(text: str) -> None:
    """JSON or YAML, in UTF-8, in which the escapes mean the characters that they stand for."""
    sys.stdout.flush()
    sys.stdout.buffer.write(_harmless(text).encode())


def json(result: BaseModel) -> None:
    document(result.model_dump_json(indent=2) + "\n")


def fields(rows: Iterable[Sequence[Cell]], indent: int = 0) -> None:
    """Rows in columns, of which the last wraps. A row whose last cell is empty is left out."""
    shown = [list(map(_split, row)) for row in rows if _split(row[-1])[0]]
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*shown, strict=True)][:-1]
    console, margin = _console(), indent + sum(widths) + _GAP * len(widths)
    for *labels, (text, style) in shown:
        lead = [
            (set_cell_size(label, width + _GAP), own)
            for (label, own), width in zip(labels, widths, strict=True)
        ]
        room = console.width - margin
        body = Text(text, style)
        lines = body.wrap(console, room) if console.is_terminal and room > 20 else body.split()
        for line in lines:
            line.rstrip()
        console.print(Text.assemble(" " * indent, *lead, Text("\n" + " " * margin).join(lines)))


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]], indent: int = 0) -> None:
    """One line a row, cut to fit a terminal. Rich's own Table takes over a second for a thousand rows."""
    titles = [(each.upper(), "dim") for each in headers]
    lines = [
        [(text.replace("\n", " "), style) for text, style in map(_split, row)] for row in (titles, *rows)
    ]
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*lines, strict=True)]
    console = _console()
    if console.is_terminal:
        widths = _fitted(widths, console.width - indent - _GAP * (len(widths) - 1))
    segments = []
    for line in lines:
        segments.append(Segment(" " * indent))
        for place, ((text, style), width) in enumerate(zip(line, widths, strict=True), 1):
            cut = text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"
            padded = cut + "\n" if place == len(widths) else set_cell_size(cut, width + _GAP)
            segments.append(Segment(padded, Style.parse(style) if style else None))
    console.print(Segments(segments), end="")


def _fitted(widths: list[int], room: int) -> list[int]:
    """The widest columns give way first."""
    widest = min(max(widths), room)
    while widest > _NARROWEST and sum(min(each, widest) for each in widths) > room:
        widest -= 1
    return [min(each, max(widest, _NARROWEST)) for each in widths]


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of how many are done, and of how many. It shows only on a terminal."""
    console = _console(stderr=True)
    if not console.is_terminal:
        yield lambda done, total: None
        return

    with Progress(console=console, transient=True, redirect_stdout=False) as bars:
        task = bars.add_task(title, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)


_STYLES = {
    **dict.fromkeys(("active", "wake", "success", "yes", "ok", "create", "gained"), "green"),
    **dict.fromkeys(
        ("paused", "deferred", "pending", "running", "unread", "warning", "update", "lost"), "yellow"
    ),
    **dict.fromkeys(("held", "failing", "error", "failed", "problem", "delete"), "red"),
    **dict.fromkeys(("skip", "no"), "cyan"),
    **dict.fromkeys(("disabled", "ended", "cancelled"), "dim"),
}


def coloured(word: str | None) -> Cell:
    return word or "", _STYLES.get((word or "").lower(), "")


def label(text: str) -> Cell:
    return text, "dim"


def clock(moment: datetime | None) -> str:
    """In the zone of whoever is reading."""
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def distance(moment: datetime | None) -> str:
    if not moment:
        return ""
    seconds = (moment - datetime.now(UTC)).total_seconds()
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    unit, size = next(((unit, size) for unit, size in units if abs(seconds) >= 2 * size), ("s", 1))
    amount = f"{round(abs(seconds) / size)} {unit}"
    return "now" if abs(seconds) < 1 else f"in {amount}" if seconds > 0 else f"{amount} ago"


def when(moment: datetime | None) -> str:
    return f"{clock(moment)} {moment.astimezone():%Z} ({distance(moment)})" if moment else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "cost unknown"
    return f"${amount:,.4f}" if 0 < amount < 0.1 else f"${amount:,.2f}"


def tier(name: str | None) -> str:
    return (
        "" if name in (None, "None") else "the learned gate" if name == "Learned" else f"tier {str(name)[-1]}"
    )


def value(given: Any, most: int = 200) -> str:
    text = dumps(given, ensure_ascii=False, default=str)
    return text if len(text) <= most else text[: most - 1] + "…"


def pairs(values: Iterable[tuple[str, Any]]) -> str:
    return ", ".join(f"{name} = {value(each)}" for name, each in values)


def notes(given: Iterable[Note]) -> None:
    for note in given:
        mend = label(f" ({note.mend})" if note.mend else "")
        say(("! ", "yellow"), note.detail[0].upper() + note.detail[1:], mend)
