"""The job is stuck, and the evidence does not show why.

`rank-missing` names the ranks that the others wait for; `inconclusive` cannot even do that.
"""

from whyhang.diagnose import describe
from whyhang.diagnose.case import Case
from whyhang.model import words
from whyhang.model.finding import Blame, Evidence, Finding, Kind
from whyhang.model.snapshot import Witness

KIND = Kind.INCONCLUSIVE
_RUN_AGAIN = "put `whyhang run --` before the job's command, which names the line next time"
_BY_COUNTERS = "their own records show that call as never issued, and no other as unfinished"
_BY_SILENCE = "nearly all ranks reported an unfinished call, so silence is a sign"
_COLLECT = {
    Witness.PROBE: "run the job again with `whyhang run --keep`, and take each rank's stack with "
    "`py-spy dump --native --pid PID`",
    Witness.JOURNALS: "run the job again with `--timeout`, so that whyhang reads the stacks first",
    Witness.NODES: "run the job again with one `--out` for all nodes, on a shared file system",
    Witness.STACKS: f"take the stacks of every rank, on every node; or {_RUN_AGAIN}",
    Witness.RECORDS: "collect every rank's whole log, and the Flight Recorder's dumps "
    "(TORCH_NCCL_TRACE_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1); or, while it hangs, run "
    f"`whyhang attach`; or {_RUN_AGAIN}",
}


def find(job: Case) -> Finding | None:
    if not job.is_stalled:
        return None
    known = [number for number in job.roots if number in job.ranks]
    if missing := known or ([] if job.world.is_excerpt else job.roots):
        return _missing(job, missing)
    fix = _COLLECT[job.world.witness]
    if job.world.witness.has_history and job.waits and len(job.waits) == len(job.ranks):
        fix = "the calls agree, so look at the network and the devices: run `whyhang doctor`"
    return Finding(
        kind=KIND,
        blame=Blame.UNKNOWN,
        summary=_what_is_known(job),
        fix=fix,
        evidence=Evidence(table=describe.table(job)),
    )


def _what_is_known(job: Case) -> str:
    if not job.waits:
        return "the job made no progress, and the evidence does not show why"
    calls = words.listed(sorted({wait.call.op for wait in job.waits.values()}))
    waiting = f"{words.ranks_do(job.waits, 'waits')} in {calls}"
    if job.world.is_excerpt:
        return f"{waiting}, but too many ranks are left out of the evidence to blame one"
    return f"{waiting}, and nothing singles out one rank"


def _missing(job: Case, missing: list[int]) -> Finding:
    is_known, witness = missing[0] in job.ranks, job.world.witness
    awaited = (wait for wait in job.waits.values() if missing[0] in wait.needs)
    call = min(awaited, key=lambda wait: (wait.call.lane.is_pairwise, wait.event.time)).call
    events = job.ranks[missing[0]].events if is_known else ()
    span = describe.span_of(job, events[-1].stack) if events else None
    fix = f"find out what {words.ranks(missing)} did instead: {_COLLECT[witness]}"
    if not is_known and witness is Witness.PROBE:
        fix = (
            "if they run on other nodes, pass the run folders of all nodes to `whyhang explain`. "
            "Next time, give `whyhang run` on each node the same `--out`, on a shared file system"
        )
    why = ""
    if witness is Witness.RECORDS:
        why = _BY_COUNTERS if is_known else _BY_SILENCE
    return Finding(
        kind=Kind.RANK_MISSING,
        blame=Blame.UNKNOWN,
        culprits=tuple(missing),
        cause=span,
        summary=f"{words.ranks(missing)} never came to {call.op}"
        + (f" ({call.label})" if call.label else "")
        + describe.while_others_wait(job, missing).partition(" in ")[0],
        fix=fix,
        evidence=Evidence(
            describe.excerpt(job, span, "the last that is known of it"),
            describe.table(job, missing),
            why,
        ),
    )
