"""Partings between the stages of a pipeline, whose code differs by design and cannot be compared.

Here the question is put to one rank alone: what can have kept it from one more send or receive?
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from whyhang.diagnose.forks import Deed, Fork, Walker, jump_on
from whyhang.diagnose.job import Job
from whyhang.diagnose.segments import Mark
from whyhang.diagnose.waits import is_gone
from whyhang.model.events import Act, Event, State
from whyhang.source.flow import Role
from whyhang.source.knowledge import Origin
from whyhang.source.locate import Point
from whyhang.source.origins import trace_branch


def find(job: Job) -> Fork | None:
    for waiter, wait in job.waits.items():
        if not (job.in_trouble and wait.call.lane.is_pairwise and wait.needs == {wait.call.peer}):
            continue
        peer, its_wait = job.ranks.get(wait.call.peer), job.waits.get(wait.call.peer)
        has_gone_on = (
            not its_wait.call.lane.is_pairwise
            if its_wait
            else peer and is_gone(peer) and not peer.process.has_died
        )
        messages = (
            [
                e
                for e in peer.events
                if e.call
                and e.call.peer == waiter
                and e.call.lane.is_pairwise
                and e.call.op != wait.call.op
            ]
            if peer
            else []
        )
        if peer and has_gone_on and messages:
            walkers = (
                Walker(n, (Mark.of(e), Mark.of(e)))
                for n, e in ((peer.number, messages[-1]), (waiter, wait.event))
            )
            if fork := max(
                _forks(job, messages[-1], *walkers), key=lambda fork: fork.support, default=None
            ):
                return fork
    return None


def _forks(job: Job, message: Event, culprit: Walker, other: Walker) -> Iterator[Fork]:
    path = job.locate(message.stack)
    batches = _shortfall(job, culprit.rank, other.rank)
    for depth, point in enumerate(path):
        for branch, edge in point.function.flow.guards(point.node):
            trail = trace_branch(job.project, branch, point.function)
            if trail is None or trail.origin is Origin.RANK:
                continue  # a test on the rank only gives each stage its part
            at = (*path[:depth], Point(point.function, branch))
            if branch.role is Role.LOOP:
                support = 0 if batches is None else 2
                yield Fork(
                    at,
                    Deed.RAN_OUT,
                    culprit,
                    other,
                    1 - edge,
                    trail,
                    bool(support),
                    support,
                    batches=batches,
                )
            else:
                jump = jump_on(at[-1], 1 - edge)
                deed = Deed.LEFT_LOOP if isinstance(jump, ast.Break) else Deed.SKIPPED
                yield Fork(at, deed, culprit, other, 1 - edge, trail, support=1, jump=jump)


def _shortfall(job: Job, culprit: int, other: int) -> int | None:
    """The batches that the culprit's loader gave, if it ran out before the other's."""
    ended, going = (
        next((e for e in reversed(job.ranks[n].events) if e.act is Act.BATCH), None)
        for n in (culprit, other)
    )
    is_short = (
        ended
        and going
        and ended.state is State.EXHAUSTED
        and going.state is State.DONE
        and going.batch >= ended.batch
    )
    return ended.batch - 1 if ended and is_short else None
