"""The ranks agree, and no collective has ever completed: the machine is at fault, not the code.

Peer-to-peer copies or InfiniBand can be advertised and yet not work, and NCCL can pick an interface
that leads nowhere. Logs and dumps show this; under `whyhang run` the verdict is `inconclusive`.
"""

from whyhang.diagnose import describe
from whyhang.diagnose.case import Case
from whyhang.diagnose.causes.network import all_in_one_call
from whyhang.model import words
from whyhang.model.finding import Blame, Evidence, Finding, Kind

KIND = Kind.TRANSPORT


def find(job: Case) -> Finding | None:
    members = all_in_one_call(job)
    queues = (queue for rank in job.ranks.values() for queue in rank.queues.values())
    if not members or job.waits[members[0]].call.position or any(q.completed > 0 for q in queues):
        return None
    return Finding(
        kind=KIND,
        blame=Blame.MACHINE,
        summary=f"all of {words.ranks(members)} are in their first collective, "
        f"{job.waits[members[0]].call.op}, and it does not complete",
        fix=(
            "the code is not at fault. Try a script with one all_reduce under NCCL_DEBUG=INFO, "
            "then with each of NCCL_SOCKET_IFNAME, NCCL_IB_DISABLE=1 and NCCL_P2P_DISABLE=1 in "
            "turn"
        ),
        evidence=Evidence(table=describe.table(job)),
    )
