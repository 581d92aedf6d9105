"""whyhang itself never hangs: a stage that runs out or fails costs only what it would have added."""

import cProfile
import threading

import pytest

from tests.snapshots.test_nodes import HUNG
from tests.support.jobs import LIMIT
from tests.support.nodes import chained
from tests.support.snapshots import findings, stalled
from whyhang.diagnose import causes, parting, verdict, waiting
from whyhang.diagnose.causes import collective_mismatch
from whyhang.diagnose.stall import assess
from whyhang.evidence.nodes.merging import merge
from whyhang.source import budget
from whyhang.watcher import diagnoses

(WORLD,) = HUNG.worlds


def for_ever(*_):
    while True:
        budget.spend(10**5)


def broken(*_):
    raise KeyError("a bug")


@pytest.mark.parametrize(
    ("fault", "said"), [(for_ever, "ran out of time"), (broken, "bug of its own")]
)
@pytest.mark.parametrize(
    ("stage", "kind", "is_proven"),
    [
        (waiting, "divergent-branch", False),
        (parting, "collective-mismatch", True),
        (causes, "inconclusive", True),
    ],
    ids=["waiting", "parting", "causes"],
)
def test_the_report_holds_what_the_other_stages_found_and_says_so(
    monkeypatch, stage, kind, is_proven, fault, said
):
    monkeypatch.setattr(stage, "find", fault)
    (finding,) = verdict.diagnose(HUNG, WORLD)
    assert said in finding.evidence.notes[-1]
    assert (finding.kind, finding.proven) == (kind, is_proven)


def test_the_silence_is_still_measured_when_the_graph_cannot_be_built(monkeypatch):
    monkeypatch.setattr(waiting, "find", broken)
    stall = assess(HUNG, WORLD)
    assert (stall.silent_for, stall.deadlocked_for) == (5.0, None)


def test_a_real_search_stops_at_its_budget(monkeypatch):
    assert findings(HUNG)[0].kind == "divergent-branch"
    monkeypatch.setattr(verdict, "STEPS", 400)
    (finding,) = verdict.diagnose(HUNG, WORLD)
    assert (finding.kind, finding.proven) == ("collective-mismatch", True)


@pytest.mark.parametrize(
    ("stage", "kind"), [(parting, "collective-mismatch"), (causes, "inconclusive")]
)
def test_a_stage_that_counts_nothing_and_never_returns_is_left_behind(monkeypatch, stage, kind):
    never, pending, found = threading.Event(), diagnoses.Diagnoses(), []
    monkeypatch.setattr(stage, "find", lambda *_: never.wait(LIMIT) and broken())
    monkeypatch.setattr(diagnoses, "_GRACE", 0.5 if stage is causes else 2.0)
    pending.start(0, HUNG, WORLD, found.extend)
    pending.hurry(-2.0 if stage is parting else 0.0)
    while pending:
        pending.collect(0.1)
    never.set()
    assert [finding.kind for finding in found] == [kind]


@pytest.mark.parametrize(("first", "kind"), [("", "wait-cycle"), ("rank and ", "divergent-branch")])
def test_the_work_on_a_chain_of_receives_grows_with_its_length(first, kind):
    small = stalled(f"dist.barrier()\n{first}dist.recv([0], (rank - 1) % dist.get_world_size())")

    def calls_made(size):
        snapshot = merge(list(chained(small, size, 8)), str).snapshot
        with cProfile.Profile() as profile:
            (finding,) = findings(snapshot)
        assert (finding.kind, finding.proven) == (kind, True)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_made(512) < 4.2 * calls_made(128)


def test_a_tie_between_many_ranks_traces_each_call_site_once(monkeypatch):
    traced, trace = [], collective_mismatch.trace_branch
    monkeypatch.setattr(
        collective_mismatch, "trace_branch", lambda *given: traced.append(1) or trace(*given)
    )
    body = """
        if rank:
            dist.all_reduce([0] * rank)
        else:
            dist.all_reduce([0] * 99)
    """
    (finding,) = findings(stalled(body, size=12))
    assert (finding.kind, len(traced)) == ("collective-mismatch", 2)
