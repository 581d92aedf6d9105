"""The job is stuck, and the evidence does not show why.

`rank-missing` names the ranks that the others wait for; `inconclusive` cannot even do that.
"""

from whyhang.diagnose import describe
from whyhang.diagnose.case import Case
from whyhang.model import words
from whyhang.model.finding import Blame, Evidence, Finding, Kind

KIND = Kind.INCONCLUSIVE
_COLLECT = (
    "run the job again with `whyhang run --keep`, and take each rank's stack with `py-spy dump "
    "--native --pid PID`"
)


def find(job: Case) -> Finding | None:
    if not job.is_stalled:
        return None
    needed = {number for wait in job.waits.values() for number in wait.needs}
    missing = sorted(needed - set(job.waits))
    evidence = Evidence(table=describe.table(job, missing))
    if missing:
        unseen = [number for number in missing if number not in job.ranks]
        return Finding(
            kind=Kind.RANK_MISSING,
            blame=Blame.UNKNOWN,
            culprits=tuple(missing),
            summary=f"{words.ranks(missing)} never came{describe.while_others_wait(job, missing)}",
            fix=(
                f"nothing is known of {words.ranks(unseen)}: put `whyhang run --` before the "
                "command on their node too"
            )
            if unseen
            else _COLLECT,
            evidence=evidence,
        )
    if job.waits and len(job.waits) == len(job.ranks):
        summary = "every rank has made the same call, and it does not complete"
        fix = (
            "the calls agree, so look at the network and the devices: run the job again with "
            "NCCL_DEBUG=INFO"
        )
    else:
        summary, fix = "the job makes no progress, and its stacks do not show why", _COLLECT
    return Finding(kind=KIND, blame=Blame.UNKNOWN, summary=summary, fix=fix, evidence=evidence)
