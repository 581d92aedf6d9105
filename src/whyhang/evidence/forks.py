"""A forked child still has its parent's frames: they tell where it was made, not what it does."""

from collections.abc import Iterable

from whyhang.model.code import Stack, passes_through
from whyhang.model.process import Fork, Thread


def own_part(stack: Stack) -> Stack:
    for at in range(len(stack) - 1, -1, -1):
        if stack[at].is_in("multiprocessing/process.py", "_bootstrap"):
            return stack[at:]
    return stack


def fork_in(stack: Stack, parents_threads: Iterable[Thread]) -> Fork | None:
    """For a child of multiprocessing. The threads that its parent has now stand for those then."""
    inherited = stack[: len(stack) - len(own_part(stack))]
    if not passes_through(inherited[-2:], "multiprocessing/popen_fork.py"):
        return None
    lost = (thread.stack for thread in parents_threads if not thread.is_main)
    return Fork(own_part(inherited), tuple(lost))
