"""Compares two ranks' routes through the source, for the branches that can have parted them."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.pairing import Pairing
from whyhang.diagnose.parting.fork import Deed, Fork, Walker
from whyhang.diagnose.parting.segments import Hop, Mark, Segment
from whyhang.diagnose.parting.weighing import (
    CAUGHT,
    HINT,
    SEEN,
    Scales,
    first_turn,
    is_condition,
    path_of,
)
from whyhang.model.code import user_frames
from whyhang.model.events import Act
from whyhang.source import counters
from whyhang.source.communication import Communication
from whyhang.source.flow import NOT_TAKEN, TAKEN, Node, Role
from whyhang.source.locate import Path, Point, locate
from whyhang.source.project import Project
from whyhang.source.routes import Leg, Map, Route

_ENOUGH = 2
_MOST_MARKS = 2000


class Forks:
    def __init__(self, project: Project, members: Membership, pairing: Pairing) -> None:
        self._project, self._members, self._pairing = project, members, pairing
        marks = {Mark.of(event) for rank in members.ranks.values() for event in rank.events}
        paths = {mark: path_of(self._project, mark) for mark in marks}
        self._map = Map(
            filter(None, paths.values()), (paths[m] for m in marks if m.act is Act.CALL)
        )
        self._scales = Scales(project, members, self._map)
        self._routes: dict[Leg, Route | None] = {}

    def best(self, one: Walker, other: Walker) -> Fork | None:
        forks = list(self._all(one, other))
        # Of equals, the one nearest to the jump or the call.
        return max(
            (fork for fork in forks if fork.support >= _ENOUGH),
            key=lambda fork: (fork.support, len(fork.path), _line(fork.point.node)),
            default=self._by_elimination(forks),
        )

    def _by_elimination(self, forks: list[Fork]) -> Fork | None:
        """Nothing shows why, but one branch alone can have led to the calls that do not pair."""
        possible = {f.path: f for f in forks if f.support >= HINT and not _only_counts(f.point)}
        only = possible.popitem()[1] if len(possible) == 1 else None
        call = (
            only and self._pairing.mismatch and self._pairing.mismatch.events.get(only.other.rank)
        )
        if not only or not call or only.deed not in (Deed.LEFT_LOOP, Deed.SKIPPED, Deed.RAN_OUT):
            return None
        if len({path_of(self._project, mark) for mark in only.culprit.hop}) == 1:
            return None  # it may still be in one call into a library
        *callers, point = only.path
        arm = point.function.flow.arm(point.node, 1 - only.culprit_edge)
        way = locate(self._project, call.stack)[: len(only.path)]
        return only if list(way[:-1]) == callers and way and way[-1].node in arm else None

    def across(self, segments: dict[int, Segment]) -> Fork | None:
        """Harmless differences, as one rank's evaluation, can put a test in different hops."""
        mine, theirs = (self._tests_in(rank, segment) for rank, segment in segments.items())
        forks = []
        for path, ways in mine.items():
            others = theirs.get(path)
            if ways and others and ways.keys() != others.keys():
                edge = min(ways) if len(ways) == 1 else 1 - min(others)
                walkers = {edge: ways[edge], 1 - edge: others[1 - edge]}
                forks.append(self._scales.weigh(path, walkers, len(ways) == len(others)))
        traced = (fork for fork in forks if fork and fork.chain)
        return max(traced, key=lambda fork: (fork.support, len(fork.path)), default=None)

    def _tests_in(self, rank: int, segment: Segment) -> dict[Path, dict[int, Walker]]:
        """Each test that the rank has passed, with the ways that it can have gone there."""
        found: dict[Path, dict[int, Walker]] = {}
        for hop in dict.fromkeys(itertools.pairwise(segment[-_MOST_MARKS:])):
            leg, walker = self._leg(hop), Walker(rank, hop)
            route = self._route(leg) if leg else None
            for path, edges in route.turns.items() if route else ():
                for edge in edges if is_condition(path[-1].node) else ():
                    if not self._scales.is_ruled_out(path[-1], edge, walker):
                        found.setdefault(path, {})[edge] = walker
        return found

    def _all(self, one: Walker, other: Walker) -> Iterator[Fork]:
        legs = [leg for walker in (one, other) if (leg := self._leg(walker.hop))]
        if len(legs) < 2:
            return
        yield from self._along(one, other, *legs)
        yield from self._in_the_call_anew(one, other, legs)
        # A point that one passed in silence, the other may have passed too, and come back to.
        for near, far in (legs, legs[::-1]):
            route = self._route(far)
            if route and near.end in route.passed and near.end != near.start:
                again = [Leg(near.end, leg.end) for leg in legs]
                yield from (
                    replace(f, support=f.support - HINT) for f in self._along(one, other, *again)
                )

    def _in_the_call_anew(self, one: Walker, other: Walker, legs: list[Leg]) -> Iterator[Fork]:
        """One rank was done with a call into a library, so the other may have come round to it."""
        done = [each for each, leg in zip((one, other), legs, strict=True) if leg.start != leg.end]
        if legs[0].start == legs[1].start and len(done) == 1:
            for fork in self._along(one, other, *(replace(leg, may_stay=False) for leg in legs)):
                if fork.chain and fork.culprit is done[0]:
                    yield replace(fork, support=fork.support - HINT)

    def _along(self, one: Walker, other: Walker, my_leg: Leg, their_leg: Leg) -> Iterator[Fork]:
        mine, theirs = self._route(my_leg), self._route(their_leg)
        if mine is None or theirs is None:
            return
        for path, edges in mine.turns.items():
            others = theirs.turns.get(path)
            if not edges or not others:
                continue
            if edges == others:
                yield from self._by_rank_alone(path, one, other) if len(edges) > 1 else ()
                continue
            edge = min(edges) if len(edges) == 1 else 1 - min(others)
            fork = self._scales.weigh(path, {edge: one, 1 - edge: other}, len(edges) == len(others))
            if fork and self._was_passed(fork, {one.rank: my_leg, other.rank: their_leg}):
                yield fork
            is_unseen = my_leg.first_turn is None and their_leg.first_turn is None
            is_explained = fork is not None and (fork.seen or fork.chain is not None)
            if path[-1].node.role is Role.LOOP and is_unseen and not is_explained:
                # Nothing shows the loop to be shorter, so an exception may have cut its last turn.
                fetch = (*path[:-1], Point(path[-1].function, _fetch_of(path[-1])))
                turn = [Leg(fetch, leg.end, TAKEN) for leg in (my_leg, their_leg)]
                yield from self._caught(one, other, *turn)
            elif fork and fork.deed is Deed.SKIPPED and not fork.chain and _only_counts(path[-1]):
                # Both went in, and the counters differ because one has got out again.
                turn = [Leg(path, leg.end, 1 - fork.culprit_edge) for leg in (my_leg, their_leg)]
                yield from (
                    replace(caught, support=max(caught.support, fork.support + HINT))
                    for caught in self._caught(one, other, *turn)
                )
        yield from self._caught(one, other, my_leg, their_leg)

    def _was_passed(self, fork: Fork, legs: dict[int, Leg]) -> bool:
        """A rank that skipped both barriers of "rank 0 first" never got to either test."""
        if fork.deed is not Deed.EXTRA_CALL:
            return True
        if self._owes_the_first_half(fork, legs[fork.other.rank]):
            return False
        is_ruled_out = functools.cache(
            functools.partial(self._scales.is_ruled_out, walker=fork.other)
        )
        route = self._map.route(legs[fork.other.rank], is_ruled_out)
        return route is None or fork.path in route.turns

    def _owes_the_first_half(self, fork: Fork, leg: Leg) -> bool:
        """Routes may enter a generator after its `yield`; a rank would have called before that."""
        function = fork.point.function
        if not function.is_generator or any(point.function is function for point in leg.start):
            return False
        communication = Communication(self._project)
        return any(
            branch is not fork.point.node
            and self._scales.is_ruled_out(Point(function, branch), 1 - edge, fork.other)
            for call in function.calls
            if communication.of(call, function)
            for branch, edge in function.flow.guards(function.node_of(call))
        )

    def _by_rank_alone(self, path: Path, one: Walker, other: Walker) -> Iterator[Fork]:
        """Either way fits both ranks, but a test on the rank lets only one get to a jump."""
        for edge in (TAKEN, NOT_TAKEN) if is_condition(path[-1].node) else ():
            walkers = {edge: one, 1 - edge: other}
            if all(
                self._scales.is_ruled_out(path[-1], 1 - way, each) for way, each in walkers.items()
            ):
                fork = self._scales.weigh(path, walkers, is_only_way=False)
                if fork and fork.deed is Deed.LEFT_LOOP:
                    yield replace(fork, support=fork.support - SEEN)

    def _caught(self, one: Walker, other: Walker, my_leg: Leg, their_leg: Leg) -> Iterator[Fork]:
        mine, theirs = self._route(my_leg), self._route(their_leg)
        if mine is None or theirs is None:
            return
        for walker, route, peer, peers in ((one, mine, other, theirs), (other, theirs, one, mine)):
            for path in route.handlers:
                if path not in peers.handlers and isinstance(
                    path[-1].node.syntax, ast.ExceptHandler | ast.With
                ):
                    yield Fork(
                        path,
                        Deed.CAUGHT,
                        walker,
                        peer,
                        support=CAUGHT + _has_raised(walker.hop) * SEEN,
                    )
                    break

    def _leg(self, hop: Hop) -> Leg | None:
        start, end = hop
        if end.stack and not path_of(self._project, end):
            return None
        return Leg(
            path_of(self._project, start),
            path_of(self._project, end),
            first_turn(start),
            _has_raised(hop),
            start != end,
        )

    def _route(self, leg: Leg) -> Route | None:
        if leg not in self._routes:
            self._routes[leg] = self._map.route(leg)
        return self._routes[leg]


def _has_raised(hop: Hop) -> bool:
    start, end = hop
    if start.event is not None and start.event.state.is_failure:
        return True
    callers = user_frames(start.stack)
    return start.act is Act.FORWARD and user_frames(end.stack)[: len(callers)] != callers


def _fetch_of(loop: Point) -> Node:
    return loop.function.flow.before(loop.node)[0]


def _only_counts(point: Point) -> bool:
    test = point.node.test if is_condition(point.node) else None
    return test is not None and counters.only_counts(test, point.function)


def _line(node: Node) -> int:
    return int(getattr(node.test or node.syntax, "lineno", 0))
