"""The ranks' calls differ in operation, size, type, root or reduction.

The backend pairs calls by their order and does not compare them. gloo hangs or aborts on a mismatch;
NCCL hangs, or completes with garbage.
"""

from whyhang.diagnose import describe
from whyhang.diagnose.case import Case
from whyhang.diagnose.pairing import Slot, wire
from whyhang.model import words
from whyhang.model.finding import Evidence, Finding, Kind

KIND = Kind.COLLECTIVE_MISMATCH
_FIXES = {
    "operation": "make the same collective calls, in the same order, on every rank",
    "root": "pass the same `src` or `dst` on every rank: it names the one rank that sends or receives, not the caller",
    "type": "convert the tensor to one dtype on every rank before the call, as in `tensor.float()`",
    "reduction": "pass the same `op` on every rank",
    "splits": "exchange the sizes first, so that what each rank expects from another is what that one sends",
    "size": "pass tensors of one size on every rank. If the sizes have to differ, pad them to the "
    "largest, or use `dist.all_gather_object`, which takes any",
}


def find(job: Case) -> Finding | None:
    slot = job.mismatch
    if slot is None:
        return None
    if not slot.is_mismatch:
        return _forgotten(slot)
    calls = slot.calls
    groups = sorted(describe.by_behaviour(calls, lambda rank: wire(calls[rank])), key=len)
    has_majority = len(groups) > 1 and len(groups[-1]) > len(groups[-2])
    culprits = sorted(set(calls) - set(groups[-1]) if has_majority else calls)
    odd, usual = slot.events[groups[0][0]], slot.events[groups[-1][0]]
    aspect = _aspect(slot)
    summary = f"{words.ranks(groups[0])} called {describe.call(odd)} where {words.ranks(groups[-1])} called {describe.call(usual)}"
    if aspect == "splits":
        summary = (
            f"the split sizes that {words.ranks(calls)} passed to all_to_all do not fit each other"
        )
    span, other_span = describe.span_of(job, odd.stack), describe.span_of(job, usual.stack)
    excerpts = describe.excerpt(
        job, span, f"the {aspect} differs" if span == other_span else words.ranks(groups[0])
    )
    if span != other_span:
        excerpts += describe.excerpt(job, other_span, words.ranks(groups[-1]))
    return Finding(
        kind=KIND,
        culprits=tuple(culprits),
        cause=span,
        summary=summary,
        fix=_FIXES[aspect],
        evidence=Evidence(
            excerpts,
            describe.table(job, culprits),
            notes=(f"reached through {describe.callers(job, odd.stack)}",),
        ),
    )


def _aspect(slot: Slot) -> str:
    calls = slot.calls.values()
    for aspect, field in (
        ("operation", "op"),
        ("root", "peer"),
        ("type", "dtype"),
        ("reduction", "reduce_op"),
    ):
        if len({getattr(call, field) for call in calls}) > 1:
            return aspect
    return "splits" if any(call.op == "all_to_all" for call in calls) else "size"


def _forgotten(slot: Slot) -> Finding:
    return Finding(
        kind=KIND,
        summary=f"the calls of {words.ranks(slot.events)} differed at some point before collective "
        f"{slot.position + 1:,}, longer ago than the journal reaches",
        fix="run the job again with TORCH_DISTRIBUTED_DEBUG=DETAIL, which stops at the first call that differs",
    )
