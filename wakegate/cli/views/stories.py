"""A row's story."""

from collections.abc import Iterator

from wakegate.cli import terminal
from wakegate.cli.terminal import Cell, clock, coloured, label, pairs, value, when
from wakegate.operations.row_events import RowEvent
from wakegate.operations.row_keys import as_typed
from wakegate.operations.row_story import RowStory, WatchStory


def story(found: RowStory) -> None:
    for place, each in enumerate(found.watches):
        if place:
            terminal.say()
        _watch(each, found)


def _watch(watch: WatchStory, found: RowStory) -> None:
    terminal.say((f"Row {value(watch.key)} of {watch.entity_name}", "bold"), label(f" (watch {watch.alias})"))
    terminal.say(watch.summary)
    if watch.state == "unchanged" and watch.began_at:
        terminal.say(label(f"The watch began, or was last edited, at {when(watch.began_at)}."))
    if watch.state == "waiting" and found.next_check_at:
        terminal.say(label(f"The next check is due at {when(found.next_check_at)}."))
    terminal.notes(found.notes)
    for caveat in watch.caveats:
        terminal.say(("! ", "yellow"), caveat)
    if watch.suggestions:
        terminal.heading("Rows with these words, by key")
        terminal.fields(
            ((as_typed(each.key), label(each.text or "no text")) for each in watch.suggestions), 2
        )
    if watch.filter:
        terminal.heading("The filter")
        for part in watch.filter:
            answer = coloured("yes" if part.holds else "no")
            terminal.fields(
                [((answer[0].ljust(3), answer[1]), part.condition), ("", label(pairs(part.values)))], 2
            )
    if watch.events:
        terminal.heading("Its changes")
        terminal.fields((line for each in watch.events for line in _event(each)), 2)
    if watch.record:
        terminal.heading("The row now")
        terminal.fields(((label(name), value(each)) for name, each in watch.record.items()), 2)


def _event(event: RowEvent) -> Iterator[tuple[Cell, Cell, Cell]]:
    yield clock(event.found_at) or "since the last scan", event.kind, event.detail
    if event.key is not None:
        yield "", "", label(f"key {value(event.key)}")
    if event.check:
        yield "", "", event.check.reason
    yield "", "", label(pairs(event.values))
    for doubt in event.doubts:
        yield "", "", f"doubt: {doubt}"
