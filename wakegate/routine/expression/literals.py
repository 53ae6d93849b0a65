"""The values of JavaScript's number and string literals."""

import re

from wakegate.routine.expression.run import refusal

_ESCAPE = re.compile(
    r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|u\{([0-9a-fA-F]+)\}|(0(?![0-9])|\r\n|.))", re.S
)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "v": "\v", "0": "\0", "\n": "", "\r\n": ""}


def number(literal: str, offset: int) -> int | float:
    """A whole number stays exact, so that it can be compared with a 64-bit key."""
    if literal.endswith("n") or re.match("0[0-9]", literal):
        raise refusal(offset, f"write {literal} as a plain number, with no leading 0 and no n")
    try:
        return int(literal, 0)
    except ValueError:
        return float(literal)


def text(literal: str, offset: int) -> str:
    def unescape(found: re.Match[str]) -> str:
        code, plain = found[1] or found[2] or found[3], found[4]
        if code and int(code, 16) <= 0x10FFFF:
            return chr(int(code, 16))
        if code or plain in "xu123456789" or re.match(r"\\0[0-9]", literal[found.start() :]):
            raise refusal(offset, f"{found[0]} is not a valid escape")
        return _ESCAPED.get(plain, plain)

    # Two escapes may be the halves of one character.
    return _ESCAPE.sub(unescape, literal).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
