"""Jinja2 that can change nothing, and whose time and memory are bounded."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, cast

from jinja2 import StrictUndefined, Template, TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_STEPS = 200_000
MAX_WORK = 20_000_000
"""Characters, over all the values that one rendering makes."""

# Each of these can make a huge value of a small one, in a single step.
_REMOVED_FILTERS = ("center", "pprint", "urlize")
_TAKE_A_WIDTH = ("batch", "slice", "indent", "tojson", "round")
_REPEAT_TEXT = ("replace", "join", "indent", "wordwrap", "tojson")
_BUILDERS = (nodes.Concat, nodes.List, nodes.Dict, nodes.Tuple)
_WIDE_FORMAT = re.compile(r"%(\(.*?\))?[-+ #\d.]*(\d{3}|\*)")
_TEXT_METHODS = (
    *("lower", "upper", "title", "capitalize", "strip", "lstrip", "rstrip"),
    *("split", "splitlines", "startswith", "endswith"),
)


@dataclass(slots=True)
class _Budget:
    steps: int = MAX_STEPS
    work: int = MAX_WORK


_budget: ContextVar[_Budget] = ContextVar("template_budget")


@contextmanager
def budgeted() -> Iterator[None]:
    token = _budget.set(_Budget())
    try:
        yield
    finally:
        _budget.reset(token)


def _spend(work: int = 0) -> None:
    budget = _budget.get()
    budget.steps -= 1
    budget.work -= max(work, 0)
    if budget.steps < 0:
        raise TemplateError(f"it takes more than the limit of {MAX_STEPS:,} steps")
    if budget.work < 0:
        raise TemplateError(f"it makes more than the limit of {MAX_WORK:,} characters on the way")


def _weight(value: Any) -> int:
    """About the length of its text. A list that holds another twice weighs double, as it would print."""
    total, pending = 0, [value]
    while pending and total <= MAX_WORK:
        each = pending.pop()
        total += 10 + (len(each) if isinstance(each, str) else each.bit_length() if type(each) is int else 0)
        if isinstance(each, dict):
            pending += [*each, *each.values()]
        elif isinstance(each, list | tuple):
            pending += each
    return total


def _weighed(value: Any) -> Any:
    _spend(_weight(value))
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend()
        yield item


def _require_narrow(text: Any) -> None:
    if isinstance(text, str) and _WIDE_FORMAT.search(text):
        raise TemplateError("a format is wider than the limit of 99 characters")


def _bounded(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(original, "jinja_pass_arg")

    @wraps(original)
    def bounded(*given: Any, **named: Any) -> Any:
        value, *rest = given[skipped:]
        if isinstance(value, Iterator):
            value = list(_counted(value))
        options = (*rest, *named.values())
        if name in _TAKE_A_WIDTH and any(isinstance(each, int) and abs(each) > 100 for each in options):
            raise TemplateError(f"{name}: a width is above the limit of 100")
        if name in _REPEAT_TEXT:
            places = len(value) if isinstance(value, list | range) and name == "join" else _weight(value)
            _spend(
                places
                * max((len(each) if isinstance(each, str) else _weight(each) for each in options), default=0)
            )
        if name == "format":
            _require_narrow(str(value))
        _spend(len(value) if isinstance(value, range) else 0)
        return _weighed(original(*given[:skipped], value, *rest, **named))

    return bounded


def through(name: str, node: nodes.Expr) -> nodes.Expr:
    """The expression, passed through a function of the environment that no template can name."""
    return nodes.Filter(node, f"wakegate {name}", [], [], None, None, lineno=node.lineno)


class _Metering(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = through("counted", cast(nodes.Expr, node.iter))
        elif isinstance(node, nodes.Output):
            node.nodes = [through("weighed", each) for each in node.nodes]
        elif isinstance(node, _BUILDERS):
            return through("weighed", node) if getattr(node, "ctx", "load") == "load" else node
        return node


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%", "+"])

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, optimized=False)
        del self.globals["lipsum"]
        kept = (name for name in self.filters if name not in _REMOVED_FILTERS)
        self.filters = {name: _bounded(name, self.filters[name]) for name in kept}
        self.offer("weighed", _weighed)
        self.offer("counted", _counted)

    def offer(self, name: str, function: Callable[[Any], Any]) -> None:
        # Taking the context keeps Jinja from running it on constants while it compiles.
        def at_run_time(_: Context, value: Any) -> Any:
            return function(value)

        self.filters[f"wakegate {name}"] = pass_context(at_run_time)

    def metered(self, tree: nodes.Template) -> Template:
        with budgeted():
            return self.from_string(_Metering().visit(tree).set_environment(self))

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A column named "items" or "values" is the column, not the dict's method.
        return (
            obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)
        )

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float):
            return attr in _TEXT_METHODS
        return super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> None:
        """Jinja would allow `str.format` before it asks `is_safe_attribute`."""

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        _spend()
        return _weighed(super().call(__context, __obj, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _require_narrow(left)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _spend(abs(right) * left.bit_length() * 1000)
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(times, int):
                    _spend(
                        _weight(repeated)
                        * (times.bit_length() if isinstance(repeated, int | float) else times)
                    )
        return _weighed(super().call_binop(context, operator, left, right))
