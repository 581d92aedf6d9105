"""The ranks agree, and no collective on this backend has ever completed: the machine is at fault,
not the code.

Peer-to-peer copies or InfiniBand can be advertised and yet not work, and NCCL can pick an interface
that leads nowhere. [`whyhang doctor`](../doctor.md) finds the setting under which they work.
"""

from whyhang.diagnose.case import Case
from whyhang.diagnose.causes.device_stall import waits_for_device
from whyhang.diagnose.causes.network import agreed_call
from whyhang.diagnose.phrases import describe
from whyhang.model import words
from whyhang.model.events import Act, Call, Carries, State
from whyhang.model.finding import Blame, Evidence, Finding, Kind

KIND = Kind.TRANSPORT
_FIRST_CALLS = 4  # DDP's constructor issues two before it waits, and a barrier may come first


def find(case: Case) -> Finding | None:
    call = first_call(case)
    if call is None:
        return None
    is_spread = len({rank.process.host for rank in case.ranks.values()}) > 1
    where = "on these nodes, under `srun` or with torchrun's node flags" if is_spread else "there"
    return Finding(
        kind=KIND,
        blame=Blame.MACHINE,
        summary=f"all of {words.ranks(call.lane.members)} are in their first collective, "
        f"{call.op}, and it does not complete",
        fix=f"the code is not at fault. To find the setting under which {call.lane.backend} works, "
        f"run this {where}:\n    whyhang doctor",
        evidence=Evidence(table=describe.table(case)),
    )


def first_call(case: Case) -> Call | None:
    wait = agreed_call(case)
    call = wait.call if wait else _uncounted(case)
    if call is None or call.lane.carries is Carries.CREATION:
        return None
    ranks = case.ranks.values()
    calls = (e for rank in ranks for e in rank.events if e.call and e.state is State.DONE)
    has_worked = any(e.call and e.call.lane.backend == call.lane.backend for e in calls) or any(
        queue.completed > 0 for rank in ranks for queue in rank.queues.values()
    )
    may_run_ahead = case.world.witness.has_history and not call.lane.blocks_host
    return None if has_worked or call.position >= (_FIRST_CALLS if may_run_ahead else 1) else call


def _uncounted(case: Case) -> Call | None:
    """Without the device's counters: every rank waits for it right after the same few calls."""
    ranks = case.ranks.values()
    if (
        not case.members.is_stalled
        or case.mismatch
        or case.graph.roots
        or not 1 < len(ranks) == case.world.size
    ):
        return None
    if any(rank.queues or e.act is Act.BACKWARD for rank in ranks for e in rank.events):
        return None
    if not all(number in case.waits or waits_for_device(case, number) for number in case.ranks):
        return None
    last = [rank.events[-1].call if rank.events else None for rank in ranks]
    places = {call and not call.lane.blocks_host and (call.lane, call.position) for call in last}
    return last[0] if len(places) == 1 and all(places) else None
