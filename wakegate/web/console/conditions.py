"""Tier 1 expressions, written from a column, a comparison and a value."""

import json
import re

from wakegate.model.errors import Invalid

COMPARISONS = {
    "is": "{column} == {value}",
    "is not": "{column} != {value}",
    "contains": "String({column} ?? '').toLowerCase().includes({text})",
    "is more than": "{column} > {value}",
    "is less than": "{column} != null && {column} < {value}",
    "is empty": "({column} ?? '') === ''",
    "is not empty": "({column} ?? '') !== ''",
}


def _member(of: str, name: str) -> str:
    return f"{of}.{name}" if name.isascii() and name.isidentifier() else f"{of}[{_quoted(name)}]"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def row_test(column: str, comparison: str, value: str) -> str:
    if comparison not in COMPARISONS:
        raise Invalid(f"comparison: it is one of {', '.join(COMPARISONS)}")
    value = value.strip()
    is_literal = re.fullmatch(r"true|false|-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?", value)
    return COMPARISONS[comparison].format(
        column=_member("r", column),
        value=value if is_literal else _quoted(value),
        text=_quoted(value.lower()),
    )


def with_test(condition: str, alias: str, test: str) -> str:
    """Where the condition is one test of each row, the same row must pass the new one too."""
    start, condition = f"{_member('deltas', alias)}.sampleRecords.some(r => ", condition.strip()
    if not condition:
        return f"{start}{test})"
    body = condition.removeprefix(start)
    if body != condition and (loose := _outside_brackets(body.removesuffix(")"))) is not None:
        body = f"({body[:-1]})" if re.search(r"[|?,]", loose) else body[:-1]
        return f"{start}{body} && {test})"
    return f"({condition}) && {start}{test})"


def _outside_brackets(code: str) -> str | None:
    """What is left without its strings and all that is in brackets. None if the brackets do not pair up."""
    code, count = re.sub(r""""(\\.|[^"\\])*"|'(\\.|[^'\\])*'""", "", code), 1
    while count:
        code, count = re.subn(r"\([^()]*\)", "", code)
    return None if "(" in code or ")" in code else code
