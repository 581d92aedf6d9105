"""Tries the causes in one order, and states what is proven of the first that fits."""

from msgspec.structs import replace

from whyhang.diagnose import complaints, describe, machines, overview
from whyhang.diagnose.case import Case
from whyhang.diagnose.causes import (
    collective_mismatch,
    dataloader_stall,
    device_mismatch,
    device_stall,
    divergent_branch,
    exit_hang,
    fork_unsafe,
    inconclusive,
    join_misuse,
    launch_settings,
    lost_node,
    model_mismatch,
    network,
    never_joined,
    not_watched,
    rank_died,
    rendezvous,
    restricted_function,
    split_stacks,
    steered_framework,
    straggler,
    stuck_in_code,
    swallowed_exception,
    taking_turns,
    transport,
    uneven_inputs,
    unsynced_gradients,
    unused_parameters,
    wait_cycle,
)
from whyhang.model import words
from whyhang.model.finding import Finding, Kind
from whyhang.model.snapshot import Condition, Snapshot, Witness, World

# A cause comes before the causes that its effects look like.
CAUSES = (
    lost_node,
    model_mismatch,
    join_misuse,
    swallowed_exception,
    unused_parameters,
    taking_turns,
    divergent_branch,
    uneven_inputs,
    restricted_function,
    steered_framework,
    collective_mismatch,
    device_mismatch,
    launch_settings,
    never_joined,
    straggler,
    rank_died,
    wait_cycle,
    fork_unsafe,
    dataloader_stall,
    exit_hang,
    device_stall,
    split_stacks,
    transport,
    network,
    stuck_in_code,
    rendezvous,
    inconclusive,
)
_SEEN_IN = {
    Witness.JOURNALS: "the run was killed before its verdict, so this rests on its journals alone",
    Witness.NODES: "each node was read at a moment of its own",
    Witness.RECORDS: "this is inferred from the logs or dumps",
    Witness.STACKS: "this is inferred from the stacks, which show no history",
}


def diagnose(snapshot: Snapshot, world: World) -> list[Finding]:
    """At most one error, the root cause; then any warnings."""
    try:
        return _findings(Case(snapshot, world))
    except Exception as error:  # source can be written in any way, and the calls still tell much
        note = f"whyhang could not use the source, after a bug of its own ({error!r})"
        return [
            replace(each, evidence=replace(each.evidence, notes=(*each.evidence.notes, note)))
            for each in _findings(Case(replace(snapshot, sources={}), world))
        ]


def _findings(job: Case) -> list[Finding]:
    finders = (complaints.plain, *(cause.find for cause in CAUSES))
    root = next(filter(None, (find(job) for find in finders)), None)
    if root is not None and root.kind is Kind.INCONCLUSIVE:
        root = complaints.last_resort(job) or root
    found = (
        root and _with_surroundings(job, _with_basis(job, root)),
        unsynced_gradients.find(job),
        not_watched.find_for_world(job.world) if job.world.witness.has_history else None,
    )
    return [_placed(job, finding) for finding in found if finding]


def _with_surroundings(job: Case, finding: Finding) -> Finding:
    links = () if finding.proven else machines.link_notes(job)
    notes = (*finding.evidence.notes, *links, *machines.differences(job))
    evidence = replace(finding.evidence, notes=notes)
    return replace(finding, evidence=evidence, overview=overview.of(job, finding.culprits))


def _placed(job: Case, finding: Finding) -> Finding:
    return replace(
        finding,
        world=job.world.index,
        whereabouts=machines.whereabouts(job, finding.culprits),
        cause=describe.relative(job, finding.cause),
        edits=tuple(replace(edit, file=describe.file(job, edit.file)) for edit in finding.edits),
    )


def _with_basis(job: Case, finding: Finding) -> Finding:
    if job.world.witness is not Witness.PROBE and not (
        job.mismatch and job.world.witness.has_history
    ):
        return _at_second_hand(job, finding)
    basis = _proof(job) or ("the ranks' journals show it" if finding.proven else "")
    if not basis and job.is_stalled:
        quiet = min(
            (rank.quiet_for for rank in job.ranks.values() if rank.process.alive), default=0
        )
        basis = "the job may yet move on" + (
            f"; it has been silent for {words.duration(quiet)}" if quiet >= 1 else ""
        )
    proven = finding.proven or bool(_proof(job))
    return replace(finding, proven=proven, evidence=replace(finding.evidence, basis=basis))


def _at_second_hand(job: Case, finding: Finding) -> Finding:
    is_on_record = job.world.witness is Witness.RECORDS and job.mismatch is not None
    basis = (
        "the records show calls that cannot pair" if is_on_record else _SEEN_IN[job.world.witness]
    )
    notes = (*finding.evidence.notes, *complaints.notes(job, finding))
    evidence = replace(finding.evidence, basis=basis, notes=notes)
    return replace(finding, proven=is_on_record, evidence=evidence)


def _proof(job: Case) -> str:
    if job.deadlocked and job.is_stalled and job.world.witness is Witness.PROBE:
        blocked = words.ranks_do(job.deadlocked, "is", "are")
        reason = "in calls that cannot pair" if job.mismatch else "on each other"
        if not job.mismatch and any(
            job.waits[number].needs - job.deadlocked for number in job.deadlocked
        ):
            reason = "on a rank that is gone"
        return f"{blocked} blocked {reason}, so this is a deadlock"
    if job.mismatch is None:
        return ""
    if job.world.condition in (Condition.RUNNING, Condition.FINISHED):
        return "calls that do not match were paired and completed, so their results are wrong"
    is_live = job.is_stalled and job.world.witness is not Witness.NODES
    return "" if is_live else "the ranks made calls that cannot pair"
