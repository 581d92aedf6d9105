"""Partings that no comparison of two ranks' routes can show.

The journal tells what one rank left out. The question is then put to the source alone: which
branch, on a value that differs by rank, can have kept that rank from it?
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from dataclasses import replace

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.membership.ranks import is_gone
from whyhang.diagnose.parting.fork import Deed, Fork, Walker
from whyhang.diagnose.parting.segments import Hop, Mark, Segment
from whyhang.diagnose.waiting.graph import WaitGraph
from whyhang.model.code import passes_through, user_frames
from whyhang.model.events import Act, Event, State
from whyhang.source.flow import NOT_TAKEN, Role
from whyhang.source.jumps import jump_on
from whyhang.source.knowledge import Origin
from whyhang.source.locate import Path, Point, locate
from whyhang.source.origins import trace_branch
from whyhang.source.project import Project

_SYNC_LOOP = "whyhang/sync/_steps.py"


def in_pipeline(project: Project, members: Membership, graph: WaitGraph) -> Fork | None:
    """A stage has gone on without one more send or receive. Stages run different code by design."""
    for waiter, wait in graph.waits.items() if members.in_trouble else ():
        peer = wait.call.peer
        if not (
            wait.call.lane.is_pairwise
            and wait.needs == {peer}
            and _has_gone_on(members, graph, peer)
        ):
            continue
        messages = [
            event
            for event in members.ranks[peer].events
            if event.call and event.call.lane.is_pairwise
            if event.call.peer == waiter and event.call.op != wait.call.op
        ]
        if not messages:
            continue
        culprit, other = standing_at(peer, messages[-1]), standing_at(waiter, wait.event)
        forks = list(_keeping_from(project, locate(project, messages[-1].stack), culprit, other))
        batches = _shortfall(members, peer, waiter)
        if batches is None:
            forks.sort(key=lambda fork: fork.deed is Deed.RAN_OUT)
        elif loops := [fork for fork in forks if fork.deed is Deed.RAN_OUT]:
            return replace(loops[-1], seen=True, batches=batches)
        if forks:
            return forks[0]
    return None


def in_sync_loop(project: Project, members: Membership, graph: WaitGraph) -> Fork | None:
    """One rank makes a raw call inside `sync.steps`, while another waits for the turn's end."""
    waits = graph.waits if members.in_trouble else {}
    meeting = [n for n, wait in waits.items() if passes_through(wait.event.stack, _SYNC_LOOP)]
    raw = [n for n, wait in waits.items() if n not in meeting and wait.needs.intersection(meeting)]
    if not raw:
        return None
    absent = min(waits[raw[0]].needs.intersection(meeting))
    culprit, other = (standing_at(n, waits[n].event) for n in (absent, raw[0]))
    path = locate(project, waits[absent].event.stack)
    if not passes_through(waits[absent].event.stack, _SYNC_LOOP, "_sit_out"):
        forks = _keeping_from(project, locate(project, waits[raw[0]].event.stack), culprit, other)
        return next((fork for fork in forks if fork.deed is not Deed.RAN_OUT), None)
    if not path or path[-1].node.role is not Role.FETCH:
        return None
    loop = (*path[:-1], Point(path[-1].function, path[-1].node.next[0]))
    return Fork(loop, Deed.RAN_OUT, culprit, other, NOT_TAKEN, seen=True)


def skipped_long_ago(project: Project, ahead: int, behind: int, call: Event) -> Fork | None:
    """Two ranks made one call at different batches, and the journal no longer shows since when."""
    culprit, other = standing_at(ahead, call), standing_at(behind, call)
    forks = _keeping_from(project, locate(project, call.stack), culprit, other)
    return next((fork for fork in forks if fork.deed is Deed.SKIPPED), None)


def silent_backward(project: Project, segments: dict[int, Segment]) -> Fork | None:
    """Between the same two calls, one rank ran more backward passes that averaged nothing."""
    passes = {
        rank: [hop for hop in itertools.pairwise(segment) if hop[0].act is Act.BACKWARD]
        for rank, segment in segments.items()
    }
    silent = {rank: [hop for hop in hops if not _reduces(hop)] for rank, hops in passes.items()}
    fewer, more = sorted(silent, key=lambda rank: len(silent[rank]))
    if len(silent[fewer]) == len(silent[more]) or len(silent[fewer]) == len(passes[fewer]):
        return None
    culprit, innocent = Walker(more, silent[more][-1]), Walker(fewer, passes[fewer][-1])
    for function in project.functions:
        for part in filter(_keeps_gradients_local, function.parts):
            for branch, edge in function.flow.guards(function.node_of(part)):
                if branch.role is Role.TEST and (chain := trace_branch(project, branch, function)):
                    path = (Point(function, branch),)
                    return Fork(path, Deed.NO_GRADIENTS, culprit, innocent, edge, chain)
    return None


def _reduces(hop: Hop) -> bool:
    backward, following = hop
    return following.act is Act.CALL and user_frames(following.stack) == user_frames(backward.stack)


def _keeps_gradients_local(part: ast.AST) -> bool:
    """`no_sync`, or a tensor that can stand in for a loss without depending on the model."""
    if isinstance(part, ast.Call):
        return any(keyword.arg == "requires_grad" for keyword in part.keywords)
    return isinstance(part, ast.Attribute) and part.attr in ("no_sync", "requires_grad_")


def standing_at(rank: int, event: Event) -> Walker:
    return Walker(rank, (Mark.of(event), Mark.of(event)))


def _has_gone_on(members: Membership, graph: WaitGraph, number: int) -> bool:
    if number in graph.waits:
        return not graph.waits[number].call.lane.is_pairwise
    rank = members.ranks.get(number)
    return rank is not None and is_gone(rank) and not rank.process.has_died


def _keeping_from(project: Project, path: Path, culprit: Walker, other: Walker) -> Iterator[Fork]:
    """The branches that the path is under. A test on the rank only gives each rank its part."""
    for depth, point in enumerate(path):
        for branch, edge in point.function.flow.guards(point.node):
            chain = trace_branch(project, branch, point.function)
            if chain is None or chain.origin is Origin.RANK:
                continue
            at = (*path[:depth], Point(point.function, branch))
            if branch.role is Role.LOOP:
                yield Fork(at, Deed.RAN_OUT, culprit, other, 1 - edge, chain)
            else:
                jump = jump_on(at[-1], 1 - edge)
                deed = Deed.LEFT_LOOP if isinstance(jump, ast.Break) else Deed.SKIPPED
                yield Fork(at, deed, culprit, other, 1 - edge, chain, jump=jump)


def _shortfall(members: Membership, culprit: int, other: int) -> int | None:
    """The batches that the culprit's loader gave, if it ran out before the other's."""
    ended, going = (
        next((e for e in reversed(members.ranks[n].events) if e.act is Act.BATCH), None)
        for n in (culprit, other)
    )
    if not (ended and going and (ended.state, going.state) == (State.EXHAUSTED, State.DONE)):
        return None
    return ended.batch - 1 if going.batch >= ended.batch else None
