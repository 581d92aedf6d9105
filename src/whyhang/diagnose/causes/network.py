"""A job that had worked stopped with all ranks in the same collective, or the fabric reported an
error.

When every rank has made the same call, the code has done its part. Logs and dumps show this; under
`whyhang run` the verdict is `inconclusive`.
"""

from whyhang.diagnose import describe
from whyhang.diagnose.case import Case
from whyhang.model import words
from whyhang.model.finding import Blame, Evidence, Finding, Kind
from whyhang.model.snapshot import Witness

KIND = Kind.NETWORK
FIX = (
    "the code is not at fault, so a restart may help. Run with NCCL_DEBUG=INFO, and have the links "
    "and the hosts checked: `ibstat`, and `dmesg -T | grep -iE 'xid|mlx|link'`"
)


def find(job: Case) -> Finding | None:
    members = all_in_one_call(job)
    if not members:
        return None
    wait = job.waits[members[0]]
    return Finding(
        kind=KIND,
        blame=Blame.MACHINE,
        cause=describe.span_of(job, wait.event.stack),
        summary=f"all of {words.ranks(members)} are in the same {wait.call.op}, which does not "
        f"complete, after {words.amount(wait.call.position, 'call')} in that group did",
        fix=FIX,
        evidence=Evidence(table=describe.table(job)),
    )


def all_in_one_call(job: Case) -> tuple[int, ...]:
    """The members of a group that all wait in one call, and for which any other waiter waits."""
    world = job.world
    if world.witness is not Witness.RECORDS or job.roots or job.mismatch or not world.size_is_known:
        return ()
    places = {(wait.call.lane, wait.call.position) for wait in job.waits.values() if not wait.needs}
    for lane, position in sorted(
        places, key=lambda place: (-len(place[0].members), place[0].index)
    ):
        slot = job.pairing.slot(lane, position)
        if not world.is_excerpt and 1 < len(slot.events) == len(lane.members):
            return lane.members
    return ()
