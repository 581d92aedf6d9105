"""What it means that two ranks went different ways at a branch, and which of them is at fault."""

import ast
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from whyhang.diagnose.parting.pair import Pair
from whyhang.diagnose.parting.result import Deed, Parting, Side, Support
from whyhang.model.code import user_frames
from whyhang.model.process import Raised
from whyhang.source import fetches
from whyhang.source.flow import NOT_TAKEN, TAKEN, Role
from whyhang.source.handlers import is_inside
from whyhang.source.jumps import jump_on, loops_around
from whyhang.source.knowledge import Origin
from whyhang.source.locate import Path, Point, callers_on, locate
from whyhang.source.origins import trace_branch
from whyhang.source.project import Project


def at_branch(
    project: Project, path: Path, sides: dict[int, Side], calling: Collection[int], support: Support
) -> Parting:
    """`sides` is by edge, and `calling` the edges under which a rank made its next call."""
    point = path[-1]
    chain = trace_branch(project, point.node, point.function, callers_on(path))
    calling = {1 - e if _only_goes_round(project, point, e, sides[e]) else e for e in calling}
    deed, edge, jump = _deed(point, calling, chain is not None and chain.origin is Origin.RANK)
    parting = Parting(path, deed, sides[edge], sides[1 - edge], support, edge, chain, jump)
    if deed is Deed.LEFT_LOOP and (fetch := fetches.tested_by(point.function, point.node)):
        return replace(parting, deed=Deed.RAN_OUT, fetch=fetch)
    return parting


def at_handler(
    project: Project, path: Path, catcher: Side, other: Side, support: Support, error: Raised | None
) -> Parting:
    fetch = fetches.ended_by(project, path[-1].function, path[-1].node)
    deed = Deed.RAN_OUT if fetch else Deed.CAUGHT
    return Parting(path, deed, catcher, other, support, fetch=fetch, error=error)


def against_the_routine(parting: Parting, pair: Pair) -> Parting:
    """A call that both ranks used to make was skipped, and one that few make now is an extra."""
    is_extra = parting.deed is Deed.EXTRA_CALL
    call = parting.caller.call
    if call is None or parting.deed not in (Deed.EXTRA_CALL, Deed.SKIPPED):
        return parting
    made = Counter(user_frames(a.stack) for a, b in pair.paired if a.stack == b.stack)
    visited = [{user_frames(event.stack) for event in pair.events(at)} for at in (0, 1)]
    is_usual = all(user_frames(call.stack) in each for each in visited)
    at = pair.index(parting.caller.rank)
    is_usual |= pair.answer_to(at) is not None
    has_looped = max(made.values(), default=0) > 2 and any(map(loops_around, parting.path))
    is_new = not is_usual and parting.jump is None and (has_looped or parting.chain is None)
    is_new &= pair.company[at] <= pair.company[1 - at]
    if is_usual if is_extra else is_new:
        return replace(
            parting,
            deed=Deed.SKIPPED if is_extra else Deed.EXTRA_CALL,
            culprit=parting.other,
            other=parting.culprit,
            culprit_edge=1 - parting.culprit_edge,
        )
    return parting


def _only_goes_round(project: Project, point: Point, edge: int, side: Side) -> bool:
    """It took a `continue`, and so got to its call in a later turn."""
    path = locate(project, side.call.stack) if side.call else ()
    block, function = point.node.syntax, point.function
    is_under = any(
        p.function is function and block and is_inside(function, p.node, block) for p in path
    )
    is_alone = point.node.role is Role.TEST and jump_on(point, 1 - edge) is None
    jump = jump_on(point, edge) if is_alone else None
    return isinstance(jump, ast.Continue) and function.module.parent(jump) is block and not is_under


def _deed(
    point: Point, calling: Collection[int], is_by_rank: bool
) -> tuple[Deed, int, ast.stmt | None]:
    if point.node.role is Role.LOOP:
        return Deed.RAN_OUT, NOT_TAKEN, None
    block = point.node.syntax
    if isinstance(block, ast.While):
        return Deed.LEFT_LOOP, NOT_TAKEN, None
    jumps = {edge: jump_on(point, edge) for edge in (TAKEN, NOT_TAKEN)}
    for edge, jump in jumps.items():
        is_certain = jump is not None and point.function.module.parent(jump) is block
        leaves = jump is not None and not isinstance(jump, ast.Continue) and loops_around(point)
        if leaves and 1 - edge in calling and (is_certain or edge not in calling):
            return Deed.LEFT_LOOP, edge, jump
    if len(calling) > 1:
        return Deed.OTHER_CALL, TAKEN, None
    (edge,) = calling
    if is_by_rank:
        return Deed.EXTRA_CALL, edge, jumps[1 - edge]
    return Deed.SKIPPED, 1 - edge, jumps[1 - edge]
