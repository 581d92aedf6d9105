"""Between the same two calls, one rank ran more backward passes that averaged nothing."""

import ast
import itertools

from whyhang.diagnose.parting.pair import Pair
from whyhang.diagnose.parting.result import Deed, Differs, Parting, Side, Support
from whyhang.model.code import user_frames
from whyhang.model.events import Act, Event
from whyhang.source.flow import Role
from whyhang.source.locate import Point
from whyhang.source.origins import trace_branch
from whyhang.source.project import Project


def find(project: Project, pair: Pair, differs: Differs) -> Parting | None:
    """No line of the user's makes those calls, so the source is asked what can turn them off."""
    passes = [_reductions(pair.events(at)) for at in (0, 1)]
    differing = (both for both in zip(*passes, strict=False) if both[0] != both[1])
    is_whole = all(rank.events and rank.events[0].act is Act.INIT for rank in pair.ranks)
    if not is_whole or (first := next(differing, None)) is None:
        return None
    silent = first.index(False)
    odd, usual = (Side(pair.ranks[at].number, pair.stops[at]) for at in (silent, 1 - silent))
    for function in project.functions:
        for part in filter(_keeps_gradients_local, function.parts):
            for branch, edge in function.flow.guards(function.node_of(part)):
                path, chain = (Point(function, branch),), trace_branch(project, branch, function)
                seen = differs(path[0])
                if branch.role is Role.TEST and (seen or (chain and seen is None)):
                    return Parting(path, Deed.NO_GRADIENTS, odd, usual, Support.TRACED, edge, chain)
    return None


def _reductions(events: tuple[Event, ...]) -> list[bool]:
    """For each backward, whether it made a call."""
    own = [event for event in events if event.act not in (Act.UNUSED, Act.RAISED)]
    return [
        following.act is Act.CALL and user_frames(following.stack) == user_frames(event.stack)
        for event, following in itertools.pairwise(own)
        if event.act is Act.BACKWARD
    ]


def _keeps_gradients_local(part: ast.AST) -> bool:
    """`no_sync`, or a tensor that can stand in for a loss without depending on the model."""
    if isinstance(part, ast.Call):
        return any(keyword.arg == "requires_grad" for keyword in part.keywords)
    return isinstance(part, ast.Attribute) and part.attr in ("no_sync", "requires_grad_")
