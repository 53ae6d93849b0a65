"""Decides which spelling a text is in. It is JavaScript unless only Python can read it."""

import ast
import re

from wakegate.routine.errors import Invalid
from wakegate.routine.expression import javascript, python
from wakegate.routine.expression.run import refusal

_QUOTED = re.compile(r"""(["'`])(?:\\.|(?!\1)[^\\])*+\1""", re.DOTALL)
_ONLY_PYTHON = re.compile(r"(?<![\w.$])(?:and|or|not|is|lambda|for(?! *\()|if(?! *\())(?![\w$])")
_ONLY_JAVASCRIPT = re.compile(r"===|!==|=>|&&|\|\||\?\?|\?\.|\?|!(?!=)|\btypeof\b|\bnew\b")


def read(text: str) -> tuple[ast.expr, bool]:
    """The tree, and whether it was spelt in Python."""
    try:
        return javascript.read(text), False
    except Invalid as error:
        as_javascript = error
    try:
        tree = python.parse(text)
    except SyntaxError as error:
        raise _most_telling(text, as_javascript, error) from None
    # Python would read `a == b > c` as a chain, though nothing shows that Python was meant.
    if isinstance(as_javascript, javascript.Ambiguous) and not _ONLY_PYTHON.search(_unquoted(text)):
        raise as_javascript
    return python.rewrite(tree), True


def _unquoted(text: str) -> str:
    return _QUOTED.sub(lambda found: " " * len(found[0]), text)


def _most_telling(text: str, as_javascript: Invalid, as_python: SyntaxError) -> Invalid:
    code = _unquoted(text)
    word, sign = _ONLY_PYTHON.search(code), _ONLY_JAVASCRIPT.search(code)
    if word and sign:
        return refusal(
            max(word.start(), sign.start()),
            f'Python\'s "{word[0]}" and JavaScript\'s "{sign[0]}" cannot be mixed: keep to one spelling',
        )
    return refusal(as_python.offset or 0, f"syntax error: {as_python.msg}") if word else as_javascript
