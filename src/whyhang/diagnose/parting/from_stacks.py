"""Why the ranks parted, when only their present stacks and the source are known.

One rank waits in a call that another is not in. Every branch over that call, whose condition can
differ by rank, is a candidate; the one with most support is taken.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Container, Iterator, Mapping

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.membership.ranks import has_left
from whyhang.diagnose.pairing import Pairing
from whyhang.diagnose.parting import variables
from whyhang.diagnose.parting.fork import Deed, Fork, Walker
from whyhang.diagnose.parting.inferred import standing_at
from whyhang.diagnose.waiting.graph import WaitGraph
from whyhang.model.code import user_frames
from whyhang.model.events import Event
from whyhang.source import evaluate, handlers
from whyhang.source.flow import TAKEN, Node, Role
from whyhang.source.jumps import jump_on, loops_around
from whyhang.source.knowledge import Origin
from whyhang.source.locate import Path, Point, locate
from whyhang.source.origins import trace, trace_branch
from whyhang.source.project import Project

_MOST_PLACES = 4
# Only their order matters.
_UNDER_A_RANK_TEST, _BORNE_OUT, _TRACED, HANDLED, _SHORTER_LOOP, _BY_CHANCE, _OVER_DATA = (
    9, 8, 6, 5, 4, 3, 2,
)  # fmt: skip


def find(project: Project, members: Membership, graph: WaitGraph) -> Fork | None:
    if not all(has_left(members.ranks[root]) for root in graph.roots if root in members.ranks):
        return None  # a rank that is still at work has skipped nothing yet
    events = {n: graph.waits[n].event if n in graph.waits else None for n in members.ranks}
    events |= {n: members.ranks[n].events[-1] for n in members.ranks if has_left(members.ranks[n])}
    return _best(project, members, events, graph.waits)


def at_the_mismatch(project: Project, members: Membership, pairing: Pairing) -> Fork | None:
    """For a journal whose routes tell nothing, as through generators and callbacks."""
    events = pairing.mismatch.events if pairing.mismatch else {}
    fork = _best(project, members, events, events)
    return fork if fork and fork.chain and fork.deed is not Deed.OTHER_CALL else None


def _best(
    project: Project,
    members: Membership,
    events: Mapping[int, Event | None],
    calling: Container[int],
) -> Fork | None:
    places = {user_frames(e.stack): standing_at(n, e) for n, e in events.items() if e and e.stack}
    pairs = itertools.permutations(list(places.values())[:_MOST_PLACES], 2)
    forks = (
        f
        for one, other in pairs
        if one.rank in calling
        for f in _forks(project, members, one, other)
    )
    return max(forks, key=lambda fork: (fork.support, len(fork.path)), default=None)


def _forks(project: Project, members: Membership, caller: Walker, absent: Walker) -> Iterator[Fork]:
    mine, theirs = (locate(project, walker.hop[0].stack) for walker in (caller, absent))
    for depth, point in enumerate(mine):
        beside = theirs[depth] if len(theirs) > depth and theirs[:depth] == mine[:depth] else None
        there = beside.node if beside and beside.function is point.function else None
        flow = point.function.flow
        for branch, edge in flow.guards(point.node):
            if there not in flow.arm(branch, edge):
                at = (*mine[:depth], Point(point.function, branch))
                is_across = there in flow.arm(branch, 1 - edge)
                yield from _weigh(
                    project, members, at, {edge: caller, 1 - edge: absent}, edge, is_across
                )
        for handler, block in handlers.skipping(point.function, point.node):
            if there is None or not handlers.is_inside(point.function, there, block):
                at = (*mine[:depth], Point(point.function, handler))
                yield Fork(at, Deed.CAUGHT, absent, caller, support=HANDLED)


def _weigh(
    project: Project,
    members: Membership,
    path: Path,
    walkers: dict[int, Walker],
    edge: int,
    is_across: bool,
) -> Iterator[Fork]:
    """`edge` leads to the call. With `is_across`, the other rank is seen on the other one."""
    point, caller, absent = path[-1], walkers[edge], walkers[1 - edge]
    callers = tuple(
        (p.function, p.node.syntax) for p in path[:-1] if isinstance(p.node.syntax, ast.Call)
    )
    chain = trace_branch(project, point.node, point.function, callers)
    if point.node.role is Role.LOOP:
        items = trace(project, _test(point.node), point.function, callers=callers)
        if chain or (items and items.origin is Origin.DATA):
            support = _SHORTER_LOOP if chain else _OVER_DATA
            yield Fork(path, Deed.RAN_OUT, absent, caller, 1 - edge, chain, support=support)
        return
    fits = [_fits(project, members, point, way, walker) for way, walker in walkers.items()]
    if chain is None or (chain.origin is Origin.RANK and (False in fits or is_across)):
        return
    jump, seen = jump_on(point, 1 - edge), all(fits)
    support = _BORNE_OUT if seen else _BY_CHANCE if chain.origin is Origin.RANDOM else _TRACED
    support -= 2 * fits.count(False)
    if is_across:
        yield Fork(path, Deed.OTHER_CALL, absent, caller, 1 - edge, chain, seen, support)
    elif _leaves_a_loop(point, jump):
        yield Fork(path, Deed.LEFT_LOOP, absent, caller, 1 - edge, chain, seen, support, jump)
    elif chain.origin is Origin.RANK:
        yield Fork(path, Deed.EXTRA_CALL, caller, absent, edge, chain, seen, _UNDER_A_RANK_TEST)
    else:
        yield Fork(path, Deed.SKIPPED, absent, caller, 1 - edge, chain, seen, support, jump)


def _fits(
    project: Project, members: Membership, point: Point, edge: int, walker: Walker
) -> bool | None:
    known = variables.known(members, walker.rank, point.function)
    truth = evaluate.truth(project, _test(point.node), point.function, known)
    return None if truth is None else truth is (edge == TAKEN)


def _leaves_a_loop(point: Point, jump: ast.stmt | None) -> bool:
    is_jump = jump is not None and not isinstance(jump, ast.Continue)
    return isinstance(point.node.syntax, ast.While) or (is_jump and bool(loops_around(point)))


def _test(branch: Node) -> ast.expr:
    assert branch.test is not None
    return branch.test
