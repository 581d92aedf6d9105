"""What is known on a rank when a branch's condition is worked out for it."""

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.parting.pair import Pair
from whyhang.model.process import Values
from whyhang.source import evaluate
from whyhang.source.evaluate import Known
from whyhang.source.flow import Role
from whyhang.source.knowledge import Origin
from whyhang.source.locate import Path, Point, callers_on
from whyhang.source.module import Function
from whyhang.source.origins import trace
from whyhang.source.project import Project


def known(members: Membership, number: int, function: Function | None = None) -> Known:
    """With the variables of that function, if it is still running."""
    local = members.ranks[number].process.settings.get("LOCAL_RANK", "")
    values = _values(members, number, function) if function else {}
    return Known(number, members.world.size, values, int(local) if local.isdecimal() else None)


def by_rank(project: Project, members: Membership, point: Point, pair: Pair) -> bool | None:
    """Whether the ranks' numbers alone send them different ways at a test."""
    if point.node.role is not Role.TEST or (test := point.node.test) is None:
        return None
    truths = {
        evaluate.truth(project, test, point.function, known(members, r.number)) for r in pair.ranks
    }
    return None if None in truths else len(truths) > 1


def is_data(project: Project, loop: Path) -> bool:
    items, function = loop[-1].node.test, loop[-1].function
    chain = trace(project, items, function, callers=callers_on(loop)) if items else None
    return chain is not None and chain.origin is Origin.DATA


def _values(members: Membership, number: int, function: Function) -> Values:
    thread, module = members.working_thread(number), function.module
    frames = zip(thread.stack, thread.values, strict=False) if thread else ()
    found: Values = {}
    for frame, values in frames:
        is_named_so = (frame.file, frame.function) == (module.file, function.name)
        if is_named_so and module.function_at(frame.line, frame.function) is function:
            found = values
    return found
