"""Weighs one branch as the place where two ranks parted, and tells which of them is at fault."""

from __future__ import annotations

import ast

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.parting import variables
from whyhang.diagnose.parting.fork import Deed, Fork, Walker
from whyhang.diagnose.parting.segments import Mark
from whyhang.model.code import below_user
from whyhang.model.events import Act, Event, State
from whyhang.source import evaluate
from whyhang.source.flow import NOT_TAKEN, TAKEN, Node, Role, reach
from whyhang.source.jumps import jump_on, loops_around
from whyhang.source.knowledge import Origin
from whyhang.source.locate import Path, Point, locate
from whyhang.source.origins import Chain, trace_branch
from whyhang.source.project import Project
from whyhang.source.routes import Map

# How much each kind of support counts. Only their order matters.
SEEN, CAUGHT, _TRACED, _TRACED_TO_CHANCE, HINT = 8, 7, 6, 4, 1


class Scales:
    def __init__(self, project: Project, members: Membership, known: Map) -> None:
        self._project, self._members, self._map = project, members, known

    def weigh(self, path: Path, walkers: dict[int, Walker], is_only_way: bool) -> Fork | None:
        calls = [self._map.has_collective(path, edge) for edge in (TAKEN, NOT_TAKEN)]
        point = path[-1]
        if not any(calls) or any(self.is_ruled_out(point, *way) for way in walkers.items()):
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
        chain = trace_branch(self._project, point.node, point.function, callers)
        traced = (
            0 if chain is None else _TRACED_TO_CHANCE if chain.origin is Origin.RANDOM else _TRACED
        )
        seen = agreeing == len(walkers)
        support = (
            traced + (SEEN if seen else agreeing * HINT) + HINT * (is_only_way + (not all(calls)))
        )
        if point.node.role is Role.LOOP and not (chain or seen):
            support -= HINT
        deed, edge, jump = self._deed(path, walkers, calls, chain)
        last = self._last_batch(path, walkers[edge]) if deed is Deed.RAN_OUT and seen else None
        batches = last.batch - 1 if last else None
        return Fork(
            path, deed, walkers[edge], walkers[1 - edge], edge, chain, seen, support, jump, batches
        )

    def is_ruled_out(self, point: Point, edge: int, walker: Walker) -> bool:
        """By a test on the rank alone, here or in a branch that leads here."""
        known = variables.known(self._members, walker.rank)
        around = [
            guard for guard in point.function.flow.guards(point.node) if guard[0] is not point.node
        ]
        return any(
            evaluate.truth(self._project, branch.test, point.function, known) is (way == NOT_TAKEN)
            for branch, way in [(point.node, edge), *around]
            if is_condition(branch) and branch.test
        )

    def _agreeing(self, point: Point, walkers: dict[int, Walker]) -> int:
        """How many ranks' values fit the way that they went, less those whose values do not."""
        if not is_condition(point.node) or point.node.test is None:
            return 0
        count = 0
        for edge, walker in walkers.items():
            known = variables.known(self._members, walker.rank, point.function)
            truth = evaluate.truth(self._project, point.node.test, point.function, known)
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
        if stayer and leaver and first_turn(Mark.of(leaver)) is not None:
            return None  # its loader had more to give
        assert point.node.test is not None
        lengths = [
            evaluate.length(
                self._project,
                point.node.test,
                point.function,
                variables.known(self._members, rank, point.function),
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
        self, path: Path, walkers: dict[int, Walker], calls: list[bool], chain: Chain | None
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
        if chain and chain.origin is Origin.RANK:
            return Deed.EXTRA_CALL, calling, jumps[1 - calling]
        return Deed.SKIPPED, 1 - calling, jumps[1 - calling]

    def _stays_in_loop(self, path: Path, walker: Walker) -> bool:
        end, depth = path_of(self._project, walker.hop[1]), len(path) - 1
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

    def _most_batches(self, rank: int, like: Event) -> int:
        events = self._members.ranks[rank].events
        fetched = (e for e in events if e.act is Act.BATCH and e.state is State.DONE)
        return max((event.batch for event in fetched if event.stack == like.stack), default=0)

    def _last_batch(self, loop: Path, walker: Walker) -> Event | None:
        """The last batch that this loop asked for before the end of the hop."""
        end = walker.hop[1].event
        for event in reversed(self._members.ranks[walker.rank].events):
            if event.act is Act.BATCH and (end is None or event.time <= end.time):
                path = path_of(self._project, Mark.of(event))
                fetch = path[len(loop) - 1].node if len(path) >= len(loop) else None
                if fetch and fetch.next == [loop[-1].node] and path[: len(loop) - 1] == loop[:-1]:
                    return event
        return None


def path_of(project: Project, mark: Mark) -> Path:
    return locate(project, mark.stack, "__next__" if mark.act is Act.BATCH else "")


def first_turn(mark: Mark) -> int | None:
    """A loader's wrapper may read ahead, so only a plain loop is sure to follow its batches."""
    is_plain = all(frame.is_in("tqdm/") for frame in below_user(mark.stack))
    if mark.event is None or mark.act is not Act.BATCH or not is_plain:
        return None
    return {State.DONE: TAKEN, State.EXHAUSTED: NOT_TAKEN}.get(mark.event.state)


def is_condition(branch: Node) -> bool:
    return branch.role is Role.TEST and not isinstance(branch.syntax, ast.match_case)
