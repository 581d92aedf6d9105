"""Decides whether ranks are deadlocked beyond doubt. Only this lets whyhang end a job unasked."""

from collections.abc import Mapping

from whyhang.diagnose.membership.ranks import is_gone
from whyhang.diagnose.waiting.waits import Wait
from whyhang.model.code import Stack, passes_through, user_frame
from whyhang.model.events import Act
from whyhang.model.process import Activity, Process
from whyhang.model.snapshot import Rank

SETTLED = 2.0  # seconds; long enough for a call that can complete to have done so
_DEBUGGERS = ("bdb.py", "pdb.py", "debugpy/", "pydevd", "_pydevd", "ipdb/", "pudb/")


def deadlocked(ranks: Mapping[int, Rank], waits: Mapping[int, Wait]) -> frozenset[int]:
    """The live ranks that nothing can release.

    A rank counts only if every rank that it needs is gone or deadlocked too. One such rank would do
    for an all-reduce, but a broadcast can complete without some of its members.
    """
    if any(rank.process.fault_tolerant for rank in ranks.values()):
        return frozenset()
    if any(event.act is Act.REPLAY for rank in ranks.values() for event in rank.events):
        return frozenset()  # a CUDA graph may have made the calls that seem to be missing
    gone = {number for number, rank in ranks.items() if _will_never_call(rank)}
    stuck = {number for number, wait in waits.items() if _is_blocked(ranks[number], wait)} - gone
    while True:
        hopeless = stuck | gone
        hopeful = {needs for needs in {waits[n].needs for n in stuck} if not needs <= hopeless}
        if not hopeful:
            return frozenset(stuck)
        stuck = {number for number in stuck if waits[number].needs not in hopeful}


def is_debugged(process: Process) -> bool:
    stopped = any(thread.activity is Activity.TRACED for thread in process.threads)
    return process.alive and (
        stopped or any(_in_debugger(thread.stack) for thread in process.threads)
    )


def _in_debugger(stack: Stack) -> bool:
    # A script that is merely started by a debugger has its frames at the outer end only.
    own = next((at for at, frame in enumerate(stack) if frame.library is None), len(stack))
    return any(passes_through(stack[own:], debugger) for debugger in _DEBUGGERS)


def _will_never_call(rank: Rank) -> bool:
    if not rank.process.alive:
        return not rank.blind and rank.quiet_for >= SETTLED
    return is_gone(rank) and not rank.blind and not is_debugged(rank.process)


def _is_blocked(rank: Rank, wait: Wait) -> bool:
    process, thread = rank.process, wait.thread
    if not (
        process.alive
        and process.answered
        and thread
        and thread.still
        and wait.needs
        and wait.is_certain
    ):
        return False
    if rank.blind or rank.quiet_for < SETTLED or wait.event.impatient or is_debugged(process):
        return False
    if not wait.call.lane.blocks_host and not _may_wait_for_device(thread.activity):
        return False
    callers = {event.thread for event in rank.events if event.call}
    return not any(
        other.timer or other.id in callers or user_frame(other.stack)
        for other in process.threads
        if other is not thread
    )


def _may_wait_for_device(activity: Activity) -> bool:
    """A host that is asleep or reading has merely not got to its next call yet."""
    return activity in (Activity.RUNNING, Activity.LOCK)
