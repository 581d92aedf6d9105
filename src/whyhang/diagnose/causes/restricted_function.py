"""A decorator such as `rank_zero_only` is such a branch, and so is Lightning's `prepare_data`."""

from whyhang.diagnose import describe
from whyhang.diagnose.case import Case
from whyhang.diagnose.waits import is_gone
from whyhang.model import words
from whyhang.model.code import Stack
from whyhang.model.finding import Evidence, Finding, Kind
from whyhang.source import restrictions
from whyhang.source.module import Function
from whyhang.source.origins import Tracer
from whyhang.source.restrictions import Restriction

KIND = Kind.DIVERGENT_BRANCH


def find(job: Case) -> Finding | None:
    may_yet_call = any(n in job.ranks and not is_gone(job.ranks[n]) for n in job.roots)
    if may_yet_call or not (job.mismatch or job.in_trouble):
        return None
    calls = job.unpaired
    for ranks in describe.by_behaviour(calls, lambda number: calls[number].stack):
        call, stack = calls[ranks[0]].call, calls[ranks[0]].stack
        others = set(call.lane.members) - set(ranks) if call and not call.lane.is_pairwise else ()
        for point in job.locate(stack) if others else ():
            if only := restrictions.to_some_ranks(job.project, point.function, Tracer(job.project)):
                return _finding(job, point.function, only, stack, ranks, sorted(others))
    return None


def _finding(
    job: Case,
    function: Function,
    only: Restriction,
    call: Stack,
    ranks: list[int],
    others: list[int],
) -> Finding:
    span, written = function.module.span(only.syntax), describe.code(job, call)
    return Finding(
        kind=KIND,
        culprits=tuple(ranks),
        cause=span,
        summary=f"only {words.ranks(ranks)} ran `{function.name}`, in which "
        f"{f'`{written}`' if written else 'a collective'} needs {words.ranks(others)} too",
        fix=only.fix,
        evidence=Evidence(
            describe.excerpt(job, span, only.label, below=1)
            + describe.excerpt(job, describe.span_of(job, call), "needs every rank"),
            describe.table(job, ranks),
            describe.why(job, "its test", only.trail),
        ),
    )
