"""The ways that a rank can have taken through the source between two things that it did.

Functions are entered only where some stack shows that they were. A point that is known to leave an
event in the journal costs something to pass in silence, and only the cheapest routes count.
"""

from __future__ import annotations

import ast
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from whyhang.source import budget
from whyhang.source.flow import Node, Role, within
from whyhang.source.locate import Path, Point
from whyhang.source.module import Function

_SILENCE, _EXCEPTION = 10, 9  # an exception explains one missing event better than nothing does
_MOST_STATES = 200_000

_State = tuple[Path, bool]  # a point with its callers, and whether it has run yet
_END: _State = ((), True)


@dataclass(frozen=True)
class Route:
    turns: dict[Path, frozenset[int]]  # the edges that it may have taken at each branch
    handlers: tuple[Path, ...]  # those that it cannot have avoided
    passed: frozenset[Path]  # the points that it may have run


@dataclass(frozen=True)
class Leg:
    start: Path
    end: Path  # empty for the end of the program
    first_turn: int | None = None  # where the start is a fetch or a test, and its outcome is known
    raised: bool = False  # the start is known to have ended in an exception
    may_stay: bool = False  # both events can come from one call into a library


class Map:
    def __init__(self, events: Iterable[Path], collectives: Iterable[Path]) -> None:
        self._eventful = set(events)
        self._callees: dict[Path, dict[Function, bool]] = {}
        for path in self._eventful:
            for depth in range(1, len(path)):
                self._callees.setdefault(path[:depth], {})[path[depth].function] = path[
                    depth
                ].direct
        self._collective = {
            path[:depth] for path in collectives for depth in range(1, len(path) + 1)
        }

    def has_collective(self, branch: Path, edge: int) -> bool:
        """Whether a collective was ever seen under this arm of the branch."""
        *callers, point = branch
        arm = point.function.flow.arm(point.node, edge)
        if any(node.role is Role.HALT for node in point.function.flow.arm(point.node, 1 - edge)):
            return True  # the other arm ends the process, so all that follows is under this one
        return any((*callers, Point(point.function, node)) in self._collective for node in arm)

    def route(
        self, leg: Leg, is_unlikely: Callable[[Point, int], bool] | None = None
    ) -> Route | None:
        """An edge of a branch that `is_unlikely` costs more than a silence does."""
        if not leg.start:
            return None
        start: _State = (leg.start, True)
        forward: dict[_State, list[tuple[_State, int]]] = {}

        def onward(state: _State) -> list[tuple[_State, int]]:
            forward[state] = list(self._steps(state, is_unlikely))
            return forward[state]

        origin = start
        turns: dict[Path, set[int]] = {}
        first = leg.start[-1].node
        branch = first.next[0] if first.role is Role.FETCH else first
        if leg.first_turn is not None and branch.is_branch:
            origin = (_beside(leg.start, branch.next[leg.first_turn]), False)
            turns[_beside(leg.start, branch)] = {leg.first_turn}
        elif leg.raised and (catcher := _catcher(leg.start)) is not None:
            origin = (catcher, False)
        known = set(turns)
        spent = _distances([origin], onward)
        goals = [(leg.end, False), *([(leg.end, True)] * leg.may_stay)] if leg.end else [_END]
        goals = [goal for goal in goals if goal in spent]
        if not goals:
            return None
        backward: dict[_State, list[tuple[_State, int]]] = {}
        for state, steps in forward.items():
            for following, cost in steps:
                backward.setdefault(following, []).append((state, cost))
        left = _distances(goals, lambda state: backward.get(state, []))
        best = left[origin]
        on_route = {state for state in left if spent[state] + left[state] == best}
        for path, ran in on_route:
            if path and ran and path[-1].node.is_branch and path not in known:
                ways = enumerate(path[-1].node.next)
                turns[path] = {
                    edge
                    for edge, to in ways
                    if left.get((_beside(path, to), False)) == left[path, ran]
                }
        handlers = [
            path for path, ran in on_route if path and ran and path[-1].node.role is Role.HANDLER
        ]
        handlers.sort(key=lambda path: (-len(path), getattr(path[-1].node.syntax, "lineno", 0)))
        return Route(
            {path: frozenset(edges) for path, edges in turns.items()},
            tuple(handlers),
            frozenset(path for path, ran in on_route if ran),
        )

    def _steps(
        self, state: _State, is_unlikely: Callable[[Point, int], bool] | None
    ) -> Iterator[tuple[_State, int]]:
        path, ran = state
        if not path:
            return
        point = path[-1]
        callees = self._callees.get(path, {})
        for callee, direct in callees.items():
            if not (ran and direct):  # a library may call back any number of times
                yield from (
                    (((*path, Point(callee, entry)), False), 0) for entry in _entries(callee)
                )
        if (catcher := _catcher(path)) is not None:
            yield (catcher, False), _EXCEPTION
        if not ran:
            yield (path, True), _SILENCE if path in self._eventful or any(callees.values()) else 0
        elif point.node.role is Role.HALT:
            yield _END, 0
        else:
            for edge, node in enumerate(point.node.next):
                is_dear = is_unlikely and point.node.is_branch and is_unlikely(point, edge)
                yield (_beside(path, node), False), 2 * _SILENCE if is_dear else 0
            if point.node is point.function.flow.exit or _yields(point):
                yield (path[:-1], True), 0


def _beside(path: Path, node: Node) -> Path:
    return (*path[:-1], Point(path[-1].function, node))


def _catcher(path: Path) -> Path | None:
    if path[-1].node.role not in (Role.CALL, Role.READ, Role.STATEMENT, Role.FETCH):
        return None
    for depth in range(len(path), 0, -1):
        if (handler := path[depth - 1].node.on_error) is not None:
            return _beside(path[:depth], handler)
    return None


def _yields(point: Point) -> bool:
    node = point.node
    if not point.function.is_generator or node.role is not Role.STATEMENT or node.syntax is None:
        return False
    return any(isinstance(part, ast.Yield | ast.YieldFrom) for part in within(node.syntax))


def _entries(function: Function) -> list[Node]:
    pauses = [node for node in function.flow.nodes if _yields(Point(function, node))]
    return [function.flow.entry, *(following for node in pauses for following in node.next)]


def _distances(
    starts: list[_State], steps: Callable[[_State], list[tuple[_State, int]]]
) -> dict[_State, int]:
    order = itertools.count()
    heap = [(0, next(order), start) for start in starts]
    found: dict[_State, int] = {}
    while heap and len(found) < _MOST_STATES:
        distance, _, state = heapq.heappop(heap)
        if state not in found:
            budget.spend(10 * len(state[0]))
            found[state] = distance
            for following, cost in steps(state):
                if following not in found:
                    heapq.heappush(heap, (distance + cost, next(order), following))
    return found
