"""Weighs the branches that could have sent two ranks different ways from one point."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from whyhang.diagnose.job import Job
from whyhang.diagnose.segments import Hop, Mark, Segment
from whyhang.model.code import below_user, user_frames
from whyhang.model.events import Act, Event, State
from whyhang.source import counters, definitions, evaluate, handlers
from whyhang.source.communication import Communication
from whyhang.source.flow import NOT_TAKEN, TAKEN, Node, Role, reach, spelling
from whyhang.source.knowledge import Origin
from whyhang.source.locate import Path, Point
from whyhang.source.origins import Trail, trace_branch
from whyhang.source.routes import Leg, Map, Route

# How much each kind of support counts. Only their order matters.
_SEEN, _TRACED, _TRACED_TO_CHANCE, _CAUGHT, _HINT = 8, 6, 4, 7, 1
_ENOUGH = 2
_FEW = 6
_MOST_MARKS = 2000


class Deed(Enum):
    """What the culprit did at the branch."""

    LEFT_LOOP = auto()
    RAN_OUT = auto()
    EXTRA_CALL = auto()
    SKIPPED = auto()
    CAUGHT = auto()
    NO_GRADIENTS = auto()  # ran backward, but so that DDP averaged nothing
    OTHER_CALL = auto()  # both ways make calls, so neither rank is to blame for taking its own


@dataclass(frozen=True)
class Walker:
    rank: int
    hop: Hop


@dataclass(frozen=True)
class Fork:
    path: Path  # to the branch or the handler
    deed: Deed
    culprit: Walker
    other: Walker
    culprit_edge: int = TAKEN
    trail: Trail | None = None
    seen: bool = False  # captured values, batch counts or the rank's number bear it out
    support: int = 0
    jump: ast.stmt | None = None  # the break, continue or return that the culprit took
    batches: int | None = None  # that the culprit's loader gave, if it ran out

    @property
    def point(self) -> Point:
        return self.path[-1]

    @property
    def empty_next(self) -> ast.Call | None:
        """The `next(...)` that had nothing more for the culprit, if that is why it went its way."""
        function, node = self.point.function, self.point.node
        if self.deed is Deed.CAUGHT:
            return handlers.exhausted_at(function, node)
        match node.test if self.deed is Deed.LEFT_LOOP else None:
            case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot()]):
                made, _ = definitions.reaching(spelling(left), node, function)
                values = [getattr(left, "value", left), *(v for each in made for v in each.values)]
                calls = (
                    value for value in values if isinstance(value, ast.Call) and value.args[1:]
                )
                return next((call for call in calls if spelling(call.func) == "next"), None)
        return None


class Forks:
    def __init__(self, job: Job) -> None:
        self._job = job
        marks = {Mark.of(event) for rank in job.ranks.values() for event in rank.events}
        paths = {mark: self._path(mark) for mark in marks}
        self._map = Map(
            filter(None, paths.values()), (paths[m] for m in marks if m.act is Act.CALL)
        )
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
        possible = {f.path: f for f in forks if f.support >= _HINT and not _only_counts(f.point)}
        only = possible.popitem()[1] if len(possible) == 1 else None
        call = only and self._job.mismatch and self._job.mismatch.events.get(only.other.rank)
        if not only or not call or only.deed not in (Deed.LEFT_LOOP, Deed.SKIPPED, Deed.RAN_OUT):
            return None
        if len({self._path(mark) for mark in only.culprit.hop}) == 1:
            return None  # it may still be in one call into a library
        *callers, point = only.path
        arm = point.function.flow.arm(point.node, 1 - only.culprit_edge)
        way = self._job.locate(call.stack)[: len(only.path)]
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
                forks.append(self._weigh(path, walkers, len(ways) == len(others)))
        traced = (fork for fork in forks if fork and fork.trail)
        return max(traced, key=lambda fork: (fork.support, len(fork.path)), default=None)

    def _tests_in(self, rank: int, segment: Segment) -> dict[Path, dict[int, Walker]]:
        """Each test that the rank has passed, with the ways that it can have gone there."""
        found: dict[Path, dict[int, Walker]] = {}
        for hop in dict.fromkeys(itertools.pairwise(segment[-_MOST_MARKS:])):
            leg, walker = self._leg(hop), Walker(rank, hop)
            route = self._route(leg) if leg else None
            for path, edges in route.turns.items() if route else ():
                for edge in edges if _is_condition(path[-1].node) else ():
                    if not self._is_ruled_out(path[-1], edge, walker):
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
                    replace(f, support=f.support - _HINT) for f in self._along(one, other, *again)
                )

    def _in_the_call_anew(self, one: Walker, other: Walker, legs: list[Leg]) -> Iterator[Fork]:
        """One rank was done with a call into a library, so the other may have come round to it."""
        done = [each for each, leg in zip((one, other), legs, strict=True) if leg.start != leg.end]
        if legs[0].start == legs[1].start and len(done) == 1:
            for fork in self._along(one, other, *(replace(leg, may_stay=False) for leg in legs)):
                if fork.trail and fork.culprit is done[0]:
                    yield replace(fork, support=fork.support - _HINT)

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
            fork = self._weigh(path, {edge: one, 1 - edge: other}, len(edges) == len(others))
            if fork and self._was_passed(fork, {one.rank: my_leg, other.rank: their_leg}):
                yield fork
            is_unseen = my_leg.first_turn is None and their_leg.first_turn is None
            is_explained = fork is not None and (fork.seen or fork.trail is not None)
            if path[-1].node.role is Role.LOOP and is_unseen and not is_explained:
                # Nothing shows the loop to be shorter, so an exception may have cut its last turn.
                fetch = (*path[:-1], Point(path[-1].function, _fetch_of(path[-1])))
                turn = [Leg(fetch, leg.end, TAKEN) for leg in (my_leg, their_leg)]
                yield from self._caught(one, other, *turn)
            elif fork and fork.deed is Deed.SKIPPED and not fork.trail and _only_counts(path[-1]):
                # Both went in, and the counters differ because one has got out again.
                turn = [Leg(path, leg.end, 1 - fork.culprit_edge) for leg in (my_leg, their_leg)]
                yield from (
                    replace(caught, support=max(caught.support, fork.support + _HINT))
                    for caught in self._caught(one, other, *turn)
                )
        yield from self._caught(one, other, my_leg, their_leg)

    def _was_passed(self, fork: Fork, legs: dict[int, Leg]) -> bool:
        """A rank that skipped both barriers of "rank 0 first" never got to either test."""
        if fork.deed is not Deed.EXTRA_CALL:
            return True
        if self._owes_the_first_half(fork, legs[fork.other.rank]):
            return False
        is_ruled_out = functools.cache(functools.partial(self._is_ruled_out, walker=fork.other))
        route = self._map.route(legs[fork.other.rank], is_ruled_out)
        return route is None or fork.path in route.turns

    def _owes_the_first_half(self, fork: Fork, leg: Leg) -> bool:
        """Routes may enter a generator after its `yield`; a rank would have called before that."""
        function = fork.point.function
        if not function.is_generator or any(point.function is function for point in leg.start):
            return False
        communication = Communication(self._job.project)
        return any(
            branch is not fork.point.node
            and self._is_ruled_out(Point(function, branch), 1 - edge, fork.other)
            for call in function.calls
            if communication.of(call, function)
            for branch, edge in function.flow.guards(function.node_of(call))
        )

    def _by_rank_alone(self, path: Path, one: Walker, other: Walker) -> Iterator[Fork]:
        """Either way fits both ranks, but a test on the rank lets only one get to a jump."""
        for edge in (TAKEN, NOT_TAKEN) if _is_condition(path[-1].node) else ():
            walkers = {edge: one, 1 - edge: other}
            if all(self._is_ruled_out(path[-1], 1 - way, each) for way, each in walkers.items()):
                fork = self._weigh(path, walkers, is_only_way=False)
                if fork and fork.deed is Deed.LEFT_LOOP:
                    yield replace(fork, support=fork.support - _SEEN)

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
                        support=_CAUGHT + _has_raised(walker.hop) * _SEEN,
                    )
                    break

    def _weigh(self, path: Path, walkers: dict[int, Walker], is_only_way: bool) -> Fork | None:
        calls = [self._map.has_collective(path, edge) for edge in (TAKEN, NOT_TAKEN)]
        point = path[-1]
        if not any(calls) or any(self._is_ruled_out(point, *way) for way in walkers.items()):
            return None
        agreeing = (
            self._loop_ends_differ(path, walkers)
            if point.node.role is Role.LOOP
            else self._agreeing(point, walkers)
        )
        if agreeing is None:
            return None
        callers = tuple(
            (p.function, p.node.syntax) for p in path[:-1] if isinstance(p.node.syntax, ast.Call)
        )
        trail = trace_branch(self._job.project, point.node, point.function, callers)
        traced = (
            0 if trail is None else _TRACED_TO_CHANCE if trail.origin is Origin.RANDOM else _TRACED
        )
        seen = agreeing == len(walkers)
        support = (
            traced
            + (_SEEN if seen else agreeing * _HINT)
            + _HINT * (is_only_way + (not all(calls)))
        )
        if point.node.role is Role.LOOP and not (trail or seen):
            support -= _HINT
        deed, edge, jump = self._deed(path, walkers, calls, trail)
        last = self._last_batch(path, walkers[edge]) if deed is Deed.RAN_OUT and seen else None
        batches = last.batch - 1 if last else None
        return Fork(
            path, deed, walkers[edge], walkers[1 - edge], edge, trail, seen, support, jump, batches
        )

    def _is_ruled_out(self, point: Point, edge: int, walker: Walker) -> bool:
        """By a test on the rank alone, here or in a branch that leads here."""
        known = self._job.known(walker.rank)
        around = [
            guard for guard in point.function.flow.guards(point.node) if guard[0] is not point.node
        ]
        return any(
            evaluate.truth(self._job.project, branch.test, point.function, known)
            is (way == NOT_TAKEN)
            for branch, way in [(point.node, edge), *around]
            if _is_condition(branch) and branch.test
        )

    def _agreeing(self, point: Point, walkers: dict[int, Walker]) -> int:
        """How many ranks' values fit the way that they went, less those whose values do not."""
        if not _is_condition(point.node) or point.node.test is None:
            return 0
        count = 0
        for edge, walker in walkers.items():
            known = self._job.known(walker.rank, point.function)
            truth = evaluate.truth(self._job.project, point.node.test, point.function, known)
            count += 0 if truth is None else 1 if truth is (edge == TAKEN) else -1
        return count

    def _loop_ends_differ(self, path: Path, walkers: dict[int, Walker]) -> int | None:
        """Like `_agreeing`, or None if the loops are known to be equally long."""
        point = path[-1]
        stayer, leaver = (self._last_batch(path, walkers[edge]) for edge in (TAKEN, NOT_TAKEN))
        if stayer and leaver and leaver.state is State.EXHAUSTED:
            is_ahead = stayer.batch - (stayer.state is State.EXHAUSTED) >= leaver.batch
            # With no collective between epochs, the ranks may be in different ones by now.
            most = [self._most_batches(walkers[edge].rank, leaver) for edge in (TAKEN, NOT_TAKEN)]
            return len(walkers) if is_ahead or most[0] > most[1] else None
        if stayer and leaver and _first_turn(Mark.of(leaver)) is not None:
            return None  # its loader had more to give
        assert point.node.test is not None
        lengths = [
            evaluate.length(
                self._job.project,
                point.node.test,
                point.function,
                self._job.known(rank, point.function),
            )
            for rank in (walkers[TAKEN].rank, walkers[NOT_TAKEN].rank)
        ]
        if lengths[0] is None or lengths[1] is None:
            return 0
        if lengths[0] == lengths[1]:
            # Unless the loop is inside another, where the variable may be of a later turn by now.
            return -1 if loops_around(point)[1:] else None
        return len(walkers) if lengths[0] > lengths[1] else 0

    def _deed(
        self, path: Path, walkers: dict[int, Walker], calls: list[bool], trail: Trail | None
    ) -> tuple[Deed, int, ast.stmt | None]:
        point = path[-1]
        if point.node.role is Role.LOOP:
            return Deed.RAN_OUT, NOT_TAKEN, None
        if isinstance(point.node.syntax, ast.While):
            return Deed.LEFT_LOOP, NOT_TAKEN, None
        jumps = {edge: jump_on(point, edge) for edge in walkers}
        for edge, jump in jumps.items():
            stays = [self._stays_in_loop(path, walkers[way]) for way in (edge, 1 - edge)]
            leaves = jump is not None and not isinstance(jump, ast.Continue) and loops_around(point)
            if leaves and (stays == [False, True] or not calls[edge]):
                return Deed.LEFT_LOOP, edge, jump
        if all(calls):
            return Deed.OTHER_CALL, TAKEN, None
        calling = calls.index(True)
        if trail and trail.origin is Origin.RANK:
            return Deed.EXTRA_CALL, calling, jumps[1 - calling]
        return Deed.SKIPPED, 1 - calling, jumps[1 - calling]

    def _stays_in_loop(self, path: Path, walker: Walker) -> bool:
        end, depth = self._path(walker.hop[1]), len(path) - 1
        if (
            len(end) <= depth
            or end[:depth] != path[:depth]
            or end[depth].function is not path[-1].function
        ):
            return False
        loop = next(iter(loops_around(path[-1])), None)
        # From a call that comes just before a `break`, there is no way to another turn.
        outside = {
            node
            for node in path[-1].function.flow.nodes
            if node.syntax and loop not in loops_around(Point(path[-1].function, node))
        }
        return path[-1].node in reach([end[depth].node], outside)

    def _path(self, mark: Mark) -> Path:
        return self._job.locate(mark.stack, "__next__" if mark.act is Act.BATCH else "")

    def _leg(self, hop: Hop) -> Leg | None:
        start, end = hop
        if end.stack and not self._path(end):
            return None
        return Leg(
            self._path(start), self._path(end), _first_turn(start), _has_raised(hop), start != end
        )

    def _route(self, leg: Leg) -> Route | None:
        if leg not in self._routes:
            self._routes[leg] = self._map.route(leg)
        return self._routes[leg]

    def _most_batches(self, rank: int, like: Event) -> int:
        events = self._job.ranks[rank].events
        fetched = (e for e in events if e.act is Act.BATCH and e.state is State.DONE)
        return max((event.batch for event in fetched if event.stack == like.stack), default=0)

    def _last_batch(self, loop: Path, walker: Walker) -> Event | None:
        """The last batch that this loop asked for before the end of the hop."""
        end = walker.hop[1].event
        for event in reversed(self._job.ranks[walker.rank].events):
            if event.act is Act.BATCH and (end is None or event.time <= end.time):
                path = self._path(Mark.of(event))
                fetch = path[len(loop) - 1].node if len(path) >= len(loop) else None
                if fetch and fetch.next == [loop[-1].node] and path[: len(loop) - 1] == loop[:-1]:
                    return event
        return None


def _first_turn(mark: Mark) -> int | None:
    """A loader's wrapper may read ahead, so only a plain loop is sure to follow its batches."""
    is_plain = all(frame.is_in("tqdm/") for frame in below_user(mark.stack))
    if mark.event is None or mark.act is not Act.BATCH or not is_plain:
        return None
    return {State.DONE: TAKEN, State.EXHAUSTED: NOT_TAKEN}.get(mark.event.state)


def _has_raised(hop: Hop) -> bool:
    start, end = hop
    if start.event is not None and start.event.state.is_failure:
        return True
    callers = user_frames(start.stack)
    return start.act is Act.FORWARD and user_frames(end.stack)[: len(callers)] != callers


def _fetch_of(loop: Point) -> Node:
    return loop.function.flow.before(loop.node)[0]


def _is_condition(branch: Node) -> bool:
    return branch.role is Role.TEST and not isinstance(branch.syntax, ast.match_case)


def _only_counts(point: Point) -> bool:
    test = point.node.test if _is_condition(point.node) else None
    return test is not None and counters.only_counts(test, point.function)


def _line(node: Node) -> int:
    return int(getattr(node.test or node.syntax, "lineno", 0))


def loops_around(point: Point) -> list[ast.AST]:
    """Innermost first, with the loop whose head this is."""
    loops: list[ast.AST] = []
    syntax = point.node.syntax
    for part in (syntax, *point.function.module.ancestors(syntax)) if syntax else ():
        if part is point.function.syntax:
            break
        if isinstance(part, ast.For | ast.AsyncFor | ast.While):
            loops.append(part)
    return loops


def jump_on(point: Point, edge: int) -> ast.stmt | None:
    """The first statement that jumps, among those that only this edge leads to."""
    flow = point.function.flow
    own = flow.arm(point.node, edge) - flow.arm(point.node, 1 - edge)
    block = point.node.syntax
    if isinstance(block, ast.If):  # the only way out of a `while True` is on every way to the end
        side = block.body if edge == TAKEN else block.orelse
        own |= {node for each in side[-1:] if (node := flow.find(each, Role.STATEMENT))}
    inside = set(ast.walk(block)) if block else set()
    jumps = [
        node.syntax
        for node in own
        if isinstance(node.syntax, ast.stmt)
        and (
            node.role is Role.HALT or isinstance(node.syntax, ast.Break | ast.Continue | ast.Return)
        )
    ]
    # `if go_on: continue` followed by `break` has its jump outside the statement.
    nearby = [jump for jump in jumps if jump in inside] or (jumps if len(own) <= _FEW else [])
    return min(nearby, key=lambda jump: jump.lineno, default=None)
