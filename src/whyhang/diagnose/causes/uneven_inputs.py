"""One rank's loop ran out of data before the others'.

Each turn of the loop makes a collective, usually in `backward`. The rank with fewer batches goes on
to whatever follows the loop, and the others wait for it in a turn that it never takes.
"""

from whyhang.diagnose import describe, sides
from whyhang.diagnose.agreement import Dialect
from whyhang.diagnose.case import Case
from whyhang.diagnose.forks import Deed
from whyhang.diagnose.parting import Parting
from whyhang.model import words
from whyhang.model.events import State
from whyhang.model.finding import Evidence, Finding, Kind, Row
from whyhang.source.flow import NOT_TAKEN, TAKEN

KIND = Kind.UNEVEN_INPUTS


def find(job: Case) -> Finding | None:
    parting = job.parting
    if parting is None or parting.fork.deed is not Deed.RAN_OUT:
        return None
    fork, point = parting.fork, parting.fork.point
    assert point.node.test is not None
    span = point.function.module.span(point.node.test)
    last = fork.culprit.hop[0].event
    rows = sides.value_rows(job, point, None, {NOT_TAKEN: parting.culprits, TAKEN: parting.others})
    lack = "items"
    if last is not None and last.state is State.EXHAUSTED:
        lack = f"data after {words.amount(last.batch - 1, 'batch', 'batches')}"
        rows = [Row("batches", (f"{last.batch - 1}", f"{last.batch} or more"))]
    label = f"ended on {words.ranks(parting.culprits)}, but not on {words.ranks(parting.others)}"
    return Finding(
        kind=KIND,
        culprits=parting.culprits,
        cause=span,
        summary=f"{words.ranks(parting.culprits)} ran out of {lack} while {words.ranks(parting.others)} had more",
        fix=_fix(job, parting),
        evidence=Evidence(
            excerpts=describe.excerpt(job, span, label, below=1),
            table=sides.table(job, parting, rows),
            why=describe.why(job, "the loop's length", fork.trail),
            notes=sides.slip_note(job, parting),
        ),
    )


def _fix(job: Case, parting: Parting) -> str:
    stayer = job.ranks[parting.others[0]]
    wait = job.waits.get(stayer.number)
    if wait and describe.purpose(wait.event.stack) in ("gradients", "buffers", "DDP's forward"):
        return (
            "give every rank the same number of batches, as DistributedSampler does, or let DDP stand "
            "in for a rank that has run out, if the loop makes no collective of its own:\n"
            "    with model.join():\n        for batch in loader: ..."
        )
    dialect = Dialect.of(job, parting.fork.point.function.module)
    lines = [
        *dialect.vote("turns", "len(items)", "MIN"),
        "for item in itertools.islice(items, turns.item()): ...",
    ]
    text = "move the collective after the loop, or make the loop equally long on every rank:\n"
    return text + "\n".join(f"    {line}" for line in lines)
