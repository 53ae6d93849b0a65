"""Regular expressions, on RE2, whose time is linear in the text and can so be paid for in advance."""

import re
from collections.abc import Iterator
from typing import Any

from wakegate.routine.expression.run import charge, refusal
from wakegate.routine.expression.values import UNDEFINED, WHITESPACE, from_units, to_text

_SPACES = "".join(rf"\x{{{ord(space):x}}}" for space in WHITESPACE)
_PIECE = re.compile(r"\\u[0-9a-fA-F]{4}|\\u\{[0-9a-fA-F]+\}|\\.|.", re.DOTALL)
# Characters times program size. RE2's usual path is far faster than this; its slowest is about this fast.
_WORK_A_STEP = 1024


class Pattern:
    def __init__(self, source: str, flags: str, offset: int) -> None:
        import re2

        if unknown := set(flags) - set("gimsu"):
            raise refusal(offset, f'the flag "{min(unknown)}" is not supported; g, i, m, s and u are')
        modes = "".join(f"(?{flag})" for flag in flags if flag in "ims")
        self._source = modes + "".join(_for_re2(source, "s" in flags))
        try:
            self._compiled()
        except re2.error as error:
            cause = error.args[0].decode(errors="replace")
            raise refusal(
                offset, f"regular expression: {cause} (lookaround and backreferences are not supported)"
            ) from None
        self.is_global = "g" in flags

    def _compiled(self) -> Any:
        """From re2's own small cache: kept here, thousands of routines could hold gigabytes of automata."""
        import re2

        options = re2.Options()
        options.log_errors = False
        options.max_mem = 1 << 18
        return re2.compile(self._source, options)

    def matches(self, text: str) -> Iterator[Any]:
        """The first match, or all of them under the g flag."""
        compiled = self._compiled()
        # Carrying captures through the slow path costs more for each group.
        weight = compiled.programsize * (1 + compiled.groups / 8) / _WORK_A_STEP
        charge(4 + compiled.programsize / 16 + len(text) * weight)
        for found in compiled.finditer(from_units(text, "replace")):
            yield found
            if not self.is_global:
                return
            charge(4 + (len(text) - found.end()) * weight)


def _for_re2(source: str, dot_is_all: bool) -> Iterator[str]:
    """Respell what the two dialects read differently."""
    in_class = False
    for piece in _PIECE.findall(source):
        if piece.startswith("\\u") and len(piece) > 2:
            yield rf"\x{{{piece[2:].strip('{}')}}}"
        elif in_class:
            yield {"\\s": _SPACES, "[": "\\["}.get(piece, piece)
        elif piece == "." and not dot_is_all:
            yield r"[^\n\r\x{2028}\x{2029}]"
        else:
            yield {"\\s": f"[{_SPACES}]", "\\S": f"[^{_SPACES}]"}.get(piece, piece)
        in_class = piece == "[" or (in_class and piece != "]")


def is_found(pattern: Pattern, value: Any) -> bool:
    return next(pattern.matches(to_text(value)), None) is not None


def match(text: str, pattern: Pattern) -> list[Any] | None:
    found = list(pattern.matches(text))
    if found and not pattern.is_global:
        return [found[0].group(), *found[0].groups(UNDEFINED)]
    return [each.group() for each in found] or None
