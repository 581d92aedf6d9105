"""What is known on a rank when a branch's condition is worked out for it."""

from whyhang.diagnose.membership import Membership
from whyhang.model.process import Values
from whyhang.source.evaluate import Known
from whyhang.source.module import Function


def known(members: Membership, number: int, function: Function | None = None) -> Known:
    """With the variables of that function, if it is still running."""
    local = members.ranks[number].process.settings.get("LOCAL_RANK", "")
    values = _values(members, number, function) if function else {}
    return Known(number, members.world.size, values, int(local) if local.isdecimal() else None)


def _values(members: Membership, number: int, function: Function) -> Values:
    thread, module = members.working_thread(number), function.module
    frames = zip(thread.stack, thread.values, strict=False) if thread else ()
    found: Values = {}
    for frame, values in frames:
        is_named_so = (frame.file, frame.function) == (module.file, function.name)
        if is_named_so and module.function_at(frame.line, frame.function) is function:
            found = values
    return found
