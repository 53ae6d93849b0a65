"""Compiling an expression once, and evaluating it at each check."""

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, reduce
from typing import Any

from wakegate.routine.errors import Invalid
from wakegate.routine.expression import spelling
from wakegate.routine.expression.access import member_from_end
from wakegate.routine.expression.evaluator import JAVASCRIPT, PYTHON, Evaluator
from wakegate.routine.expression.lowering import Lowering, Path
from wakegate.routine.expression.plain import to_plain
from wakegate.routine.expression.run import MAX_STEPS, ExpressionError, Run, current, refusal
from wakegate.routine.expression.syntax import TOO_DEEP
from wakegate.routine.expression.values import UNDEFINED, nullish

__all__ = ["Expression", "ExpressionError", "Result", "compile_expression"]

MAX_LENGTH = 2000


@dataclass(frozen=True, slots=True)
class Result:
    value: Any
    """As plain JSON: undefined, NaN and Infinity are None."""
    truthy: bool
    read_truncated: bool
    """The evaluation touched a list that was cut short, so a false is not a considered no."""


@dataclass(frozen=True, slots=True)
class Expression:
    text: str
    _tree: ast.expr
    _evaluator: Evaluator
    _paths: tuple[Path, ...]

    def evaluate(self, variables: Mapping[str, Any], now: datetime) -> Result:
        """Raises `ExpressionError`. The variables are plain JSON, and are never changed."""
        run = Run(self.text, variables, now)
        token = current.set(run)
        try:
            value = self._evaluator.eval(self.text, self._tree)
            if type(value) is bool:
                return Result(value, value, run.read_truncated)
            read_truncated, run.steps_left = run.read_truncated, MAX_STEPS
            return Result(to_plain(value), self._evaluator.is_true(value), read_truncated)
        except RecursionError:
            raise ExpressionError("a value is nested too deeply") from None
        finally:
            current.reset(token)

    def explain(self, variables: Mapping[str, Any], now: datetime) -> list[tuple[str, Any]]:
        """The text and value of each variable path in the expression, in order. A missing one is None."""
        token = current.set(Run(self.text, variables, now, steps_left=math.inf))
        try:
            found = {
                self.text[path.start : path.end]: reduce(_step, path.keys, dict(variables))
                for path in self._paths
            }
        finally:
            current.reset(token)
        return [(text, None if value is UNDEFINED else value) for text, value in found.items()]


def _step(holder: Any, key: Any) -> Any:
    return None if nullish(holder) else member_from_end(holder, key)


@lru_cache(maxsize=16_384)
def compile_expression(text: str, aliases: tuple[str, ...]) -> Expression:
    """Raises `Invalid`, with the column. `aliases` are the keys of `deltas`."""
    if len(text) > MAX_LENGTH:
        raise Invalid(f"an expression may have {MAX_LENGTH:,} characters at most, and this has {len(text):,}")
    if unreadable := re.search("[\0\ud800-\udfff]", text):
        raise refusal(unreadable.start(), "this character must be written as an escape")
    if not (code := text.rstrip().removesuffix(";")).strip():
        raise refusal(0, "the expression is empty")
    try:
        tree, is_python = spelling.read(code)
        lowering = Lowering(aliases, is_python)
        lowered = lowering.lower(tree).node
    except RecursionError:
        raise refusal(0, TOO_DEEP) from None
    paths = tuple(sorted(lowering.paths, key=lambda path: (path.start, path.end)))
    return Expression(text, lowered, PYTHON if is_python else JAVASCRIPT, paths)
