"""Names what a frame's current instruction does, such as `item` for `loss.item()`."""

import dis
import functools
import itertools
from types import CodeType

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME")
_IMPLIED = {
    "_IF_": "bool",
    "TO_BOOL": "bool",
    "UNARY_NOT": "bool",
    "WITH": "with",
}


@functools.lru_cache(maxsize=64)
def at(code: CodeType, offset: int) -> str:
    """Empty if it is nothing of note, or cannot be told."""
    done = list(itertools.takewhile(lambda each: each.offset <= offset, dis.get_instructions(code)))
    if not done:
        return ""
    if "CALL" not in done[-1].opname:
        return next((name for part, name in _IMPLIED.items() if part in done[-1].opname), "")
    return _callee(done) if hasattr(done[-1], "positions") else _method(done)


def _callee(done: list[dis.Instruction]) -> str:
    """What is called starts where the call does, and is the last thing loaded that starts there."""
    start = _start(done[-1])
    loads = (each for each in reversed(done) if each.opname in _LOADS and _start(each) == start)
    return next((str(each.argval) for each in loads), "")


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    place = getattr(instruction, "positions")  # noqa: B009 - not on Python 3.10
    return place.lineno, place.col_offset


def _method(done: list[dis.Instruction]) -> str:
    """Python 3.10 has no columns, but there a method's load and call nest like brackets."""
    depth = 0
    for each in reversed(done) if done[-1].opname == "CALL_METHOD" else ():
        depth += (each.opname == "CALL_METHOD") - (each.opname == "LOAD_METHOD")
        if depth == 0:
            return str(each.argval)
    return ""
