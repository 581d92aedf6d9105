"""Loops that are written with `next`: where they take an item, and from what."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from whyhang.source import definitions, handlers
from whyhang.source.chains import Aspect, Chain
from whyhang.source.flow import Node, spelling, within
from whyhang.source.module import Function
from whyhang.source.origins import Tracer
from whyhang.source.project import Project, Site

_DEEPEST = 3  # helpers within helpers
_STOPS = frozenset(("StopIteration", "StopAsyncIteration"))


@dataclass(frozen=True)
class Fetch:
    call: ast.Call  # in the loop's own function
    items: ast.expr
    function: Function  # that `items` is in, which may be a helper
    callers: tuple[Site, ...] = ()

    def length(self, tracer: Tracer) -> Chain | None:
        """What makes the number of items differ by rank."""
        return tracer.trace(self.items, self.function, Aspect.SIZE, self.callers)


def ends_the_data(handler: Node) -> bool:
    caught = handlers.caught_by(handler) - {"KeyboardInterrupt"}
    return bool(caught) and caught <= _STOPS


def ended_by(project: Project, function: Function, handler: Node) -> Fetch | None:
    """The call whose end this handler catches, if that is what it is for."""
    if handler.syntax is None or not ends_the_data(handler):
        return None
    body = getattr(function.module.parent(handler.syntax), "body", ())
    calls = [part for each in body for part in within(each) if isinstance(part, ast.Call)]
    for depth in range(_DEEPEST + 1):
        for call in calls:
            for items, inner, callers in _sources(project, function, call, depth):
                return Fetch(call, items, inner, callers)
    # It is a library's, or raises StopIteration by itself.
    return Fetch(calls[0], calls[0], function) if calls else None


def tested_by(function: Function, branch: Node) -> Fetch | None:
    """The `next(items, None)` whose default this branch looks for, if it does."""
    match branch.test:
        case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot()]):
            made, _ = definitions.reaching(spelling(left), branch, function)
            for value in (getattr(left, "value", left), *(v for each in made for v in each.values)):
                if (
                    isinstance(value, ast.Call)
                    and value.args[1:]
                    and spelling(value.func) == "next"
                ):
                    return Fetch(value, value.args[0], function)
    return None


def _sources(
    project: Project, function: Function, call: ast.Call, depth: int
) -> Iterator[tuple[ast.expr, Function, tuple[Site, ...]]]:
    """What the call takes an item from, exactly `depth` helpers down."""
    if depth:
        for helper in project.callees(call, function):
            for inner in helper.calls:
                for items, owner, callers in _sources(project, helper, inner, depth - 1):
                    yield items, owner, ((function, call), *callers)
    elif spelling(call.func) in ("next", "anext") and len(call.args) == 1:
        yield call.args[0], function, ()
    elif isinstance(call.func, ast.Attribute) and call.func.attr in ("next", "__next__"):
        yield call.func.value, function, ()
