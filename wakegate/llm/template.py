"""A prompt's template, compiled so that whatever it prints of rows and signals is marked as data."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import nodes

from wakegate.llm.sandbox import Sandbox, budgeted, through
from wakegate.llm.summary import compact
from wakegate.routine.errors import Invalid

MAX_OUTPUT = 200_000
_DATA = frozenset(["deltas", "watermarks", "signals"])
_IMPLICIT = frozenset(["loop", "caller", "varargs", "kwargs"])

_mark: ContextVar[Callable[[str], str]] = ContextVar("mark_data")


def _text(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return compact(value)
    return "" if value is None else value


def _data(value: Any) -> Any:
    return _text(value) if value is None or isinstance(value, int | float) else _mark.get()(str(_text(value)))


_SANDBOX = Sandbox()
_SANDBOX.offer("text", _text)
_SANDBOX.offer("data", _data)


@dataclass(frozen=True, slots=True)
class Template:
    compiled: jinja2.Template
    needs: frozenset[str]
    """The names that it reads, other than under `default` or `is defined`."""

    def render(self, variables: Mapping[str, Any], mark: Callable[[str], str]) -> str:
        """`mark` is given each piece of data that the template prints, and returns what stands for it."""
        token, pieces, size = _mark.set(mark), [], 0
        try:
            with budgeted():
                for piece in self.compiled.generate(variables):
                    pieces.append(piece)
                    if (size := size + len(piece)) > MAX_OUTPUT:
                        raise jinja2.TemplateError(
                            f"its output is past the limit of {MAX_OUTPUT:,} characters"
                        )
        # A template can make Python raise anything: by dividing by zero, or by sorting a number.
        except Exception as error:
            raise Invalid(str(error)[:300] or type(error).__name__) from None
        finally:
            _mark.reset(token)
        return "".join(pieces)


@lru_cache(maxsize=256)
def compile_template(source: str) -> Template:
    try:
        tree = _SANDBOX.parse(source)
        for node in tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport)):
            raise jinja2.TemplateSyntaxError("a template cannot load another; use `children`", node.lineno)
        needs = _needs(tree)
        _mark_outputs(tree)
        return Template(_SANDBOX.metered(tree), needs)
    except jinja2.TemplateSyntaxError as error:
        raise Invalid(f"line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise Invalid("it is nested too deeply") from None


def _names(node: nodes.Node, *uses: str) -> set[str]:
    found = (node, *node.find_all((nodes.Name, nodes.NSRef)))
    return {
        each.name
        for each in found
        if isinstance(each, nodes.Name | nodes.NSRef) and getattr(each, "ctx", "store") in uses
    }


def _needs(tree: nodes.Template) -> frozenset[str]:
    optional = {
        each.node.name
        for each in tree.find_all((nodes.Filter, nodes.Test))
        if each.name in ("default", "d", "defined", "undefined") and isinstance(each.node, nodes.Name)
    }
    own = _names(tree, "store", "param") | {macro.name for macro in tree.find_all(nodes.Macro)}
    return frozenset(_names(tree, "load") - own - optional - _IMPLICIT - _SANDBOX.globals.keys())


def _bindings(tree: nodes.Template) -> Iterator[tuple[set[str], set[str]]]:
    """The names that a statement sets, and those that it sets them from."""
    for loop in tree.find_all(nodes.For):
        yield _names(loop.target, "store") | {"loop"}, _names(loop.iter, "load")
    for assign in tree.find_all(nodes.Assign):
        yield _names(assign.target, "store"), _names(assign.node, "load")
    for block in tree.find_all(nodes.With):
        for target, value in zip(block.targets, block.values, strict=True):
            yield _names(target, "store", "param"), _names(value, "load")
    for macro in tree.find_all((nodes.Macro, nodes.CallBlock)):
        yield _names(macro, "param") | {"varargs", "kwargs"}, _names(tree, "load")


def _mark_outputs(tree: nodes.Template) -> None:
    data, bindings = set(_DATA), list(_bindings(tree))
    while derived := {name for bound, read in bindings if read & data for name in bound} - data:
        data |= derived
    for output in tree.find_all(nodes.Output):
        output.nodes = [
            each
            if isinstance(each, nodes.TemplateData)
            else through("data" if _names(each, "load") & data else "text", each)
            for each in output.nodes
        ]
