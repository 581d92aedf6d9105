"""Under a framework, the branch is often in the framework's own loop.

whyhang then reads the framework's source too, and names the line of yours that steered it: a
callback that sets `should_stop` on one rank, a Trainer's argument that depends on the rank, or a
`log(..., sync_dist=True)` whose keys differ by rank.
"""

from whyhang.diagnose import describe, frameworks, sides, steering
from whyhang.diagnose.case import Case
from whyhang.diagnose.fork import Deed
from whyhang.diagnose.parting import Parting
from whyhang.diagnose.steering import Lever
from whyhang.model import words
from whyhang.model.code import user_frames
from whyhang.model.finding import Evidence, Finding, Kind
from whyhang.source import evaluate
from whyhang.source.flow import TAKEN
from whyhang.source.knowledge import Origin

KIND = Kind.DIVERGENT_BRANCH
_AGREE = (
    "make that value the same on every rank, with an all_reduce or a broadcast, before the "
    "library tests it"
)


def find(job: Case) -> Finding | None:
    is_stuck = job.mismatch or job.deadlocked or (job.waits and job.in_trouble)
    if not is_stuck or not job.snapshot.libraries:
        return None
    syncing = steering.ranks_syncing_logs(job)
    if syncing and len(syncing) < len(job.ranks) and (lever := steering.uneven_log(job)):
        return _logged_unevenly(job, lever, syncing)
    parting = job.with_libraries.parting
    if parting is not None and parting.fork.deed in (Deed.CAUGHT, Deed.OTHER_CALL):
        parting = None
    stopped = parting.culprits if parting else _no_longer_training(job)
    if stopped and (lever := steering.flag_behind(job, parting)):
        return _flag_set_unevenly(job, lever, stopped, parting)
    fork = parting.fork if parting else None
    is_sure = fork is not None and (fork.seen or (fork.deed is Deed.LEFT_LOOP and fork.trail))
    is_inside = len({user_frames(event.stack) for event in job.unpaired.values()}) == 1
    if job.mismatch and is_inside and (lever := steering.uneven_setting(job)):
        return _set_up_unevenly(job, lever)
    return _inside_library(job, parting) if parting and is_sure else None


def _set_up_unevenly(job: Case, lever: Lever) -> Finding:
    def holds(number: int) -> bool | None:
        return evaluate.truth(job.project, lever.decider, lever.function, job.known(number))

    span = lever.function.module.span(lever.decider)
    culprits = tuple(filter(holds, job.ranks))
    return Finding(
        kind=KIND,
        culprits=culprits,
        cause=span,
        summary="the Trainer is set up differently by rank, so its collectives differ",
        fix="give the Trainer the same callbacks, logger and limits on every rank. It sees to it "
        "that only rank 0 writes",
        evidence=Evidence(
            describe.excerpt(job, span, "differs by rank", below=1),
            describe.table(job, culprits),
            describe.why(job, "the setting", lever.trail),
            notes=("the line is inferred from the source",),
        ),
    )


def _no_longer_training(job: Case) -> tuple[int, ...]:
    """The ranks that wait elsewhere while the others wait in a forward or a backward."""
    training = {
        n for n, event in job.unpaired.items() if describe.purpose(event.stack) in describe.TRAINING
    }
    return tuple(sorted(set(job.ranks) - training)) if training and job.mismatch else ()


def _logged_unevenly(job: Case, lever: Lever, syncing: list[int]) -> Finding:
    module, rest = lever.function.module, sorted(set(job.ranks) - set(syncing))
    culprits = syncing if lever.trail.origin is Origin.RANK else rest
    span = module.span(lever.decider)
    excerpts = describe.excerpt(job, span, "differs by rank")
    if span.line != lever.action.lineno:
        excerpts += describe.excerpt(job, module.span(lever.action), "one collective for each key")
    return Finding(
        kind=KIND,
        culprits=tuple(culprits),
        cause=span,
        summary=(
            f"{words.ranks(syncing)} logged more keys with `sync_dist=True` than "
            f"{words.ranks(rest)}"
        ),
        fix=(
            "log the same keys on every rank, with a placeholder where a rank has nothing; or "
            "log this value with `rank_zero_only=True` and no `sync_dist`"
        ),
        evidence=Evidence(
            excerpts,
            describe.table(job, culprits),
            describe.why(job, "what is logged", lever.trail),
            notes=(
                "Lightning reduces each key later, on its own; the line is inferred from the "
                "source",
            ),
        ),
    )


def _flag_set_unevenly(
    job: Case, lever: Lever, stopped: tuple[int, ...], parting: Parting | None
) -> Finding:
    module, framework = lever.function.module, frameworks.in_use(job)
    flag, span = module.quote(lever.action), module.span(lever.decider)
    excerpts = describe.excerpt(job, span, "differs by rank")
    if span.line != lever.action.lineno:
        excerpts += describe.excerpt(job, module.span(lever.action), "so only some ranks set this")
    if parting and (test := parting.fork.point.node.test):
        excerpts += describe.excerpt(
            job, parting.fork.point.function.module.span(test), "and the library acts on it"
        )
    return Finding(
        kind=KIND,
        culprits=stopped,
        cause=span,
        summary=(
            f"`{flag}` was set on some ranks only, so {words.ranks(stopped)} went another way "
            f"than {words.ranks(set(job.ranks) - set(stopped))}"
        ),
        fix=framework.agree if framework else _AGREE,
        evidence=Evidence(
            excerpts,
            describe.table(job, stopped),
            describe.why(job, f"`{flag}`", lever.trail),
            notes=("the line is inferred from the source, since its function has returned",),
        ),
    )


def _inside_library(job: Case, parting: Parting) -> Finding:
    fork, deep = parting.fork, job.with_libraries
    assert fork.point.node.test is not None
    edges = {fork.culprit_edge: parting.culprits, 1 - fork.culprit_edge: parting.others}
    branch = fork.point.function.module.span(fork.point.node.test)
    stack = fork.culprit.hop[0].stack
    entry = next((at for at, frame in enumerate(stack) if frame.file == branch.file), len(stack))
    span = describe.span_of(job, stack[: entry + 1])
    label = f"true on {words.ranks(edges[TAKEN])}, false on {words.ranks(edges[1 - TAKEN])}"
    return Finding(
        kind=Kind.UNEVEN_INPUTS if fork.deed is Deed.RAN_OUT else KIND,
        culprits=parting.culprits,
        cause=span,
        summary=(
            f"{words.ranks(parting.culprits)} and {words.ranks(parting.others)} parted at a "
            f"branch inside {describe.file(job, branch.file)}"
        ),
        fix=_AGREE,
        evidence=Evidence(
            describe.excerpt(job, span, "calls the library")
            + describe.excerpt(deep, branch, label, below=1),
            sides.table(deep, parting, sides.value_rows(deep, fork.point, fork.trail, edges)),
            describe.why(deep, "the test", fork.trail),
            notes=() if fork.seen else (sides.INFERRED,),
        ),
    )
