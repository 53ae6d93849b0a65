"""YAML and JSON, read as plain JSON values.

PyYAML follows YAML 1.1, in which `no` is false, `17:30` is 1050, `010` is 8 and a date is an object.
Here only JSON's own spellings of booleans and numbers are anything but text.
"""

import io
import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from wakegate.model.errors import Invalid, slip_near

MAX_DEPTH = 64
MAX_REPEATED = 5_000_000
"""Values that aliases may stand for: a few lines of them can stand for billions."""

_TAG = "tag:yaml.org,2002:"
_PLAIN = re.compile(
    r"(?P<null>~|null|Null|NULL|)|(?P<bool>true|True|TRUE|false|False|FALSE)|(?P<int>[-+]?(?:0|[1-9][0-9]*))"
    r"|(?P<float>[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
)
_VALUES: dict[str, Callable[[str], Any]] = {
    "null": lambda _: None,
    "bool": lambda text: text.lower() == "true",
    "int": int,
    "float": float,
}
_STARTS = yaml.MappingStartEvent, yaml.SequenceStartEvent
_YAML_1_1: Any = yaml.resolver.Resolver()


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def from_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_no_number)
    except json.JSONDecodeError as error:
        place, hint = f"line {error.lineno}, column {error.colno}", slip_near(text, error.lineno)
        raise Invalid(f"{place}: not valid JSON: {error.msg}{hint}") from None
    except RecursionError:
        raise Invalid(f"it is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise Invalid(str(error)) from None


def _no_number(word: str) -> None:
    raise Invalid(f"{word} is not valid JSON")


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise Invalid(f'the key "{key}" is given twice in one object')
        found[key] = value
    return found


def from_yaml(text: str) -> list[Any]:
    """Each of its documents."""
    try:
        return _Reader(text).documents()
    except yaml.MarkedYAMLError as error:
        raise Invalid(_placed(error, text)) from None
    except (yaml.YAMLError, ValueError) as error:
        raise Invalid(str(error).partition("\n")[0]) from None


class _Reader:
    """Builds values from libyaml's events. PyYAML's own way takes three passes, and has no limits."""

    def __init__(self, text: str) -> None:
        self._next: Callable[[], Any] = yaml.CSafeLoader(text).get_event
        self._lines = re.split("\r\n|[\r\n\x85\u2028\u2029]", text) if re.search(r"[ \t]#\w", text) else []
        self._anchors: dict[str, tuple[Any, int]] = {}
        """Each value, and how many values it holds."""
        self._count = self._repeated = 0

    def documents(self) -> list[Any]:
        found = []
        while event := self._next():
            if type(event) is yaml.DocumentStartEvent:
                self._anchors = {}
                found.append(self._value(self._next(), 0))
        return found

    def _value(self, event: Any, depth: int) -> Any:
        kind, start = type(event), self._count
        if kind is yaml.AliasEvent:
            return self._aliased(event)
        self._count += 1
        if event.tag:
            _check_tag(event)
        if kind is yaml.ScalarEvent:
            value = self._scalar(event)
        elif depth >= MAX_DEPTH:
            raise Invalid(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - start
        return value

    def _scalar(self, event: Any) -> Any:
        text, tag = event.value, event.tag and event.tag.removeprefix(_TAG)
        if tag == "str" or (event.style and not tag):
            return text
        if self._lines and " " in text:
            end = event.end_mark
            if end.line < len(self._lines) and re.match(r"[ \t]+#\w", self._lines[end.line][end.column :]):
                mend = "put the value in quotes, or a space after the # of a comment"
                raise Invalid(f"line {end.line + 1}: YAML drops the text from # on; {mend}")
        kind = (found := _PLAIN.fullmatch(text)) and found.lastgroup
        if tag and tag != kind and (tag, kind) != ("float", "int"):
            raise _at(event, "a value does not fit its !! tag")
        return _VALUES[tag or kind](text) if kind else text

    def _mapping(self, depth: int) -> dict[str, Any]:
        own, merged = dict[str, Any](), dict[str, Any]()
        while type(event := self._next()) is not yaml.MappingEndEvent:
            is_text = type(event) is yaml.ScalarEvent
            key = event.value if is_text and not (event.anchor or event.tag) else self._value(event, depth)
            value = self._value(self._next(), depth)
            if not isinstance(key, str):
                raise _at(event, "a key must be text; put a value that begins with { or [ in quotes")
            if key == "<<" and is_text and not event.style:
                for each in value if isinstance(value, list) else [value]:
                    if not isinstance(each, dict):
                        raise _at(event, "<< takes a mapping, or a list of them")
                    merged = each | merged
            elif key in own:
                raise _at(event, f'the key "{key}" is given twice')
            else:
                own[key] = value
        return merged | own if merged else own

    def _aliased(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _at(event, "no value before it has this anchor (if * is text, put the value in quotes)")
        value, size = self._anchors[event.anchor]
        self._count, self._repeated = self._count + size, self._repeated + size
        if self._repeated > MAX_REPEATED:
            raise Invalid(f"its aliases stand for more than the limit of {MAX_REPEATED:,} values")
        return value


def _check_tag(event: Any) -> None:
    if event.tag == "!":
        raise _at(event, "YAML drops a ! before a value; put the value in quotes")
    if not (event.tag.startswith(_TAG) and event.tag.removeprefix(_TAG) in (*_VALUES, "str", "map", "seq")):
        raise _at(event, "not valid YAML: the tag that ! begins is unknown (put the value in quotes)")


def _at(event: Any, cause: str) -> Invalid:
    return Invalid(f"line {event.start_mark.line + 1}: {cause}")


def _placed(error: yaml.MarkedYAMLError, text: str) -> str:
    if not (mark := error.problem_mark):
        return f"not valid YAML: {error.problem}"
    line, hint = "".join(text.splitlines()[mark.line : mark.line + 1]), slip_near(text, mark.line + 1)
    if re.match(r" *\t", line):
        hint = " (indent with spaces, not tabs)"
    elif not hint and re.search(r":\s+([*@!{%`]|[^'\"].*: )", line):
        hint = " (put the value in quotes)"
    return f"line {mark.line + 1}, column {mark.column + 1}: not valid YAML: {error.problem}{hint}"


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def to_yaml(value: Any) -> str:
    text = io.StringIO()
    emit: Callable[[yaml.Event], None] = yaml.CSafeDumper(text, allow_unicode=True, width=1_000_000).emit
    mapping, sequence = (kind(None, None, True, flow_style=False) for kind in _STARTS)
    mapping_end, sequence_end = yaml.MappingEndEvent(), yaml.SequenceEndEvent()

    def write(each: Any) -> None:
        if isinstance(each, dict):
            emit(mapping)
            for key, item in each.items():
                emit(_scalar_event(key))
                write(item)
            emit(mapping_end)
        elif isinstance(each, list | tuple):
            emit(sequence)
            for item in each:
                write(item)
            emit(sequence_end)
        else:
            emit(_scalar_event(each))

    emit(yaml.StreamStartEvent())
    emit(yaml.DocumentStartEvent())
    write(value)
    emit(yaml.DocumentEndEvent())
    emit(yaml.StreamEndEvent())
    return text.getvalue()


@lru_cache(maxsize=4096, typed=True)
def _scalar_event(value: Any) -> yaml.ScalarEvent:
    if not isinstance(value, str):
        return yaml.ScalarEvent(None, None, (True, False), json.dumps(value))
    # Quoted is whatever either YAML 1.1 or the reader above would not take for text.
    is_text = (
        not _PLAIN.fullmatch(value)
        and _YAML_1_1.resolve(yaml.ScalarNode, value, (True, False)) == f"{_TAG}str"
    )
    # Only in double quotes does an escape stand for an unprintable character.
    style = '"' if not value.replace("\n", "").isprintable() else "|" if "\n" in value else None
    return yaml.ScalarEvent(None, None, (is_text, True), value, style=style)
