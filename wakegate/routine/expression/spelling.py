"""Decides which spelling a text is in. It is JavaScript unless only Python can read it."""

import ast
import re

from wakegate.routine.errors import Invalid
from wakegate.routine.expression import javascript, python
from wakegate.routine.expression.run import refusal

_QUOTED = re.compile(r"""(["'`])(?:\\.|(?!\1)[^\\])*+\1""", re.DOTALL)
_ONLY_PYTHON = re.compile(r"(?<![\w.$])(?:and|or|not|is|lambda|for(?! *\()|if(?! *\())(?![\w$])")
_ONLY_JAVASCRIPT = re.compile(r"===|!==|=>|&&|\|\||\?\?|\?\.|\?|!(?!=)|\btypeof\b|\bnew\b")
_CONSTANTS = re.compile(r"\b(?:true|false|null|undefined)\b")


def read(text: str) -> tuple[ast.expr, bool]:
    """The tree, and whether it was spelt in Python."""
    code = _QUOTED.sub(lambda found: " " * len(found[0]), text)
    word, sign = _ONLY_PYTHON.search(code), _ONLY_JAVASCRIPT.search(code)
    try:
        return javascript.read(text, could_be_python=not (sign or _CONSTANTS.search(code))), False
    except Invalid as error:
        as_javascript = error
    try:
        tree = python.parse(text)
    except SyntaxError as error:
        if word and sign:
            mix = f'Python\'s "{word[0]}" and JavaScript\'s "{sign[0]}" cannot be mixed: keep to one spelling'
            raise refusal(max(word.start(), sign.start()), mix) from None
        raise (refusal(error.offset or 0, f"syntax error: {error.msg}") if word else as_javascript) from None
    if isinstance(as_javascript, javascript.Ambiguous) and not word:
        raise as_javascript
    return python.rewrite(tree), True
