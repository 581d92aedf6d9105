"""Verdicts that a log gives almost by itself, and notes on the lines that only seem to."""

import re
from typing import NamedTuple

from whyhang.diagnose.case import Case
from whyhang.diagnose.causes import device_mismatch, network
from whyhang.diagnose.phrases import describe
from whyhang.model import words
from whyhang.model.finding import Blame, Evidence, Finding, Kind
from whyhang.model.snapshot import Complaint, Topic


class _Meaning(NamedTuple):
    kind: Kind
    blame: Blame
    summary: str
    fix: str


_MEANINGS = {
    Topic.HARDWARE: _Meaning(
        Kind.DEVICE_STALL, Blame.MACHINE, "a GPU reported a hardware error",
        "restart without that GPU, and give its host's `nvidia-smi -q` to the administrator",
    ),
    Topic.SHARED_GPU: _Meaning(
        Kind.DEVICE_MISMATCH, Blame.CODE, "two ranks use one GPU", device_mismatch.FIX
    ),
    Topic.UNUSED: _Meaning(
        Kind.UNUSED_PARAMETERS, Blame.CODE, "some parameters got no gradient, which DDP waits for",
        "pass `find_unused_parameters=True` to DDP; under `whyhang run`, they are named",
    ),
    Topic.SIZES: _Meaning(
        Kind.COLLECTIVE_MISMATCH, Blame.CODE, "the ranks passed one collective different sizes",
        "run the job under `whyhang run`, which names the two calls",
    ),
    Topic.MODELS: _Meaning(
        Kind.MODEL_MISMATCH, Blame.CODE, "the ranks wrap different models in DDP",
        "build the same model on every rank; `whyhang run` names the first difference",
    ),
    Topic.FABRIC: _Meaning(
        Kind.NETWORK, Blame.MACHINE, "the network reported an error", network.FIX
    ),
    Topic.NEVER_MET: _Meaning(
        Kind.RENDEZVOUS, Blame.LAUNCH, "the process group never formed",
        (
            "check that the job starts as many processes as its world size, on every node, and "
            "that all can reach MASTER_ADDR and MASTER_PORT"
        ),
    ),
}  # fmt: skip
_MAY_BE_AN_EFFECT = (Topic.MODELS, Topic.FABRIC, Topic.NEVER_MET)


def plain(case: Case) -> Finding | None:
    """What came before any timeout, and cannot follow from a rank's death or absence."""
    has_death = any(
        rank.process.has_died and not rank.events and rank.process.exit_status != -15
        for rank in case.ranks.values()
    )
    for topic in _MEANINGS:
        is_doubtful = topic in _MAY_BE_AN_EFFECT and has_death
        is_doubtful |= topic is Topic.MODELS and bool(case.waits)
        if not is_doubtful and (
            finding := _of(case, topic, only_early=topic is not Topic.HARDWARE)
        ):
            return finding
    return None


def last_resort(case: Case) -> Finding | None:
    return _of(case, Topic.FABRIC, only_early=False) or _of(case, Topic.NEVER_MET, only_early=False)


def _of(case: Case, topic: Topic, *, only_early: bool) -> Finding | None:
    made = [c for c in case.world.complaints if c.topic is topic and (c.is_early or not only_early)]
    if not made:
        return None
    meaning = _MEANINGS[topic]
    ranks = sorted({rank for complaint in made for rank in complaint.ranks})
    is_own = topic in (Topic.HARDWARE, Topic.SHARED_GPU, Topic.UNUSED)
    errors = (case.ranks[rank].process.fatal for rank in ranks if rank in case.ranks)
    return Finding(
        kind=meaning.kind,
        blame=meaning.blame,
        culprits=tuple(ranks) if is_own else _unheard(case, made[0], ranks),
        cause=next((describe.span_of(case, error.stack) for error in errors if error), None),
        summary=f"{meaning.summary}: {made[0].quote}",
        fix=meaning.fix,
        evidence=Evidence(
            table=describe.table(case, ranks) if case.waits else None,
            notes=(f"it was logged by {words.ranks(ranks)}",) if ranks else (),
        ),
    )


def _unheard(case: Case, complaint: Complaint, ranks: list[int]) -> tuple[int, ...]:
    """If as many ranks have complained as are said to have joined, the rest are the missing."""
    joined = re.search(
        r"(?:worker_count|workers_joined)=(\d{1,7})|(\d{1,7})/\d+ clients", complaint.quote
    )
    is_all = joined is not None and int(joined[1] or joined[2]) == len(ranks)
    return tuple(sorted(set(range(case.world.size)) - set(ranks))) if is_all else ()


def notes(case: Case, finding: Finding) -> tuple[str, ...]:
    said = {complaint.topic: complaint for complaint in reversed(case.world.complaints)}
    found = []
    if (first := said.pop(Topic.FIRST_EXIT, None)) and set(first.ranks).isdisjoint(
        finding.culprits
    ):
        role = "a victim" if finding.culprits else "not thereby at fault"
        found.append(
            f'the launcher\'s "Root Cause", {words.ranks(first.ranks)}, is {role}: it was only '
            "the first to exit"
        )
    if bar := said.pop(Topic.PROGRESS_BAR, None):
        found.append(
            f"a progress bar kept moving ({bar.quote}), so the rank that draws it was alive, and "
            "outside the collective"
        )
    said.pop(Topic.TIMEOUT, None)
    others = (each for each in said.values() if each.quote not in finding.summary)
    found += [
        f"{words.ranks(each.ranks) if each.ranks else 'a process'} also logged: {each.quote}"
        for each in others
    ]
    return tuple(found)
