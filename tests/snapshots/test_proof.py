"""When a job may be ended unasked. Each test takes one thing away from a real proof."""

import pytest
from msgspec.structs import replace

from tests.support.snapshots import (
    FILE,
    changed,
    findings,
    stalled,
    with_last_event,
    with_process,
    with_thread,
)
from whyhang.diagnose.stall import assess
from whyhang.diagnose.verdict import of_the_calls
from whyhang.model.code import Frame
from whyhang.model.events import Act, Call, Event, Lane, State
from whyhang.model.process import Thread
from whyhang.watcher.silence import Silence

CYCLE = """
group = dist.new_group([0, 1])
dist.barrier()
dist.all_reduce(group=group if rank else None)
"""
PAIR_CYCLE = (
    "other = dist.new_group([0, 1])\nrank < 2 and dist.all_reduce(group=other if rank else pair)"
)
MISMATCH = "dist.barrier()\ndist.all_reduce([0] * (1 + rank))"
OWN = (Frame(FILE, "feed", None, 1),)
IDLE = (Frame("/lib/threading.py", "wait", "threading.py", 1),)
LOOP = (Frame("/lib/asyncio/base_events.py", "run_forever", "asyncio/base_events.py", 1),)
BAR = (Frame("/lib/tqdm/_monitor.py", "run", "tqdm/_monitor.py", 1), *IDLE)
RESULT = (Frame("/lib/concurrent/futures/_base.py", "result", "concurrent/futures/_base.py", 1),)
PDB = (Frame("/lib/pdb.py", "interaction", "pdb.py", 1),)


def graph(snapshot):
    return of_the_calls(snapshot, snapshot.worlds[0]).graph


def silent_for(snapshot):
    return assess(snapshot, snapshot.worlds[0]).silent_for


def beside(rank, thread):
    return with_process(rank, threads=(*rank.process.threads, thread))


def parked(stack):
    return Thread(2, stack, still=True, waits_for_sibling=True)


def after(rank, event):
    return replace(rank, events=(event, *rank.events))


DOUBTS = {
    "it has only just blocked": lambda rank: replace(rank, quiet_for=1.0),
    "its stack has moved": lambda rank: with_thread(rank, still=False),
    "it has no probe": lambda rank: None,
    "its probe has stopped": lambda rank: replace(rank, blind=True),
    "it did not answer": lambda rank: with_process(rank, answered=False),
    "it has not begun to wait": lambda rank: with_thread(
        with_last_event(rank, state=State.ISSUED), stack=OWN
    ),
}
# Each with a phrase of the reason that is given.
UNKNOWNS = {
    "torchft": lambda rank: with_process(rank, helpers=("torchft",)),
    "aborted or shrunk": lambda rank: with_process(rank, features=("aborts",)),
    "CUDA graph": lambda rank: with_process(rank, features=("captures",)),
    "torchcomms": lambda rank: with_process(rank, features=("torchcomms",)),
    "backend ProcessGroupUCC": lambda rank: with_process(rank, features=("backend ProcessGroupUCC",)),
    "torch 3.0.0": lambda rank: with_process(rank, torch="3.0.0"),
    "does not work in full": lambda rank: with_process(rank, missed_hooks=("torch:x",)),
    "container": lambda rank: with_process(rank, is_identified=False),
    "thread in `feed`": lambda rank: beside(rank, Thread(2, OWN + IDLE, still=True)),
    "thread in `run_forever` (asyncio/base_events.py)": lambda rank: beside(rank, Thread(2, LOOP, still=True)),
    "in `feed` of rank 1": lambda rank: beside(rank, parked(OWN + RESULT + IDLE)),
    "a timer": lambda rank: beside(rank, Thread(2, IDLE, timer=True)),
    "debugger": lambda rank: with_thread(rank, stack=OWN + PDB),
    "timeout under two minutes": lambda rank: with_last_event(rank, impatient=True),
}  # fmt: skip


@pytest.mark.parametrize("body", [CYCLE, MISMATCH])
@pytest.mark.parametrize("thread", [parked(OWN + IDLE), Thread(2, BAR)], ids=["log writer", "tqdm"])
def test_blocked_ranks_that_need_each_other_are_deadlocked_despite_a(thread, body):
    assert graph(changed(stalled(body, 2), 1, lambda r: beside(r, thread))).deadlocked == {0, 1}


@pytest.mark.parametrize("body", [CYCLE, MISMATCH])
@pytest.mark.parametrize("reason", UNKNOWNS)
def test_what_is_not_understood_withholds_the_proof_and_is_named(body, reason):
    snapshot = changed(stalled(body, 2), 1, UNKNOWNS[reason])
    finding, stall = findings(snapshot)[0], assess(snapshot, snapshot.worlds[0])
    assert (finding.proven, stall.deadlocked_for, stall.stuck_for) == (False, None, 5.0)
    assert reason in finding.evidence.basis


@pytest.mark.parametrize(
    ("line", "withholds"),
    [
        ("dist.distributed_c10d._abort_process_group()", True),
        ("dist.shrink_group([1])", True),
        ("dist.group.WORLD.abort()", True),
        ("group._get_backend(device).abort()", True),
        ("on_frame = ctypes.CFUNCTYPE(None)(receive)", True),
        ("os.abort()", False),
        ("pass  # no dist.shrink_group([1]) here", False),
    ],
)
def test_code_that_can_release_a_rank_unseen_withholds_the_proof(line, withholds):
    found = graph(stalled(f"{CYCLE}\ndef recover():\n    {line}", 2))
    assert (bool(found.deadlocked), "can release" in found.withheld) == (not withholds, withholds)


def test_ranks_that_may_be_of_two_worlds_prove_nothing_and_are_not_compared():
    snapshot = stalled(MISMATCH, 2)
    case = of_the_calls(snapshot, replace(snapshot.worlds[0], is_mixed=True))
    assert (case.graph.deadlocked, case.mismatch) == (set(), None)


def test_a_callback_may_break_a_cycle_while_its_call_can_still_complete():
    snapshot = stalled(
        f"side = dist.new_group([0, 2])\npair = dist.new_group([0, 1])\n{PAIR_CYCLE}"
    )
    assert graph(snapshot).deadlocked == {0, 1}
    free = changed(snapshot, 2, lambda rank: with_process(rank, alive=True, exited_at=None))
    side = Lane((0, 2), 0, "gloo")
    issued = Event(Act.CALL, State.ISSUED, OWN, 1, call=Call(side, 0, "all_reduce"))
    assert graph(free).deadlocked == {0, 1}
    assert not graph(changed(free, 0, lambda rank: after(rank, issued))).deadlocked


@pytest.mark.parametrize("body", [CYCLE, MISMATCH])
@pytest.mark.parametrize("doubt", DOUBTS)
def test_there_is_no_proof_if(body, doubt):
    assert not graph(changed(stalled(body, 2), 1, DOUBTS[doubt])).deadlocked


def test_a_receive_from_any_source_is_no_deadlock_while_one_sender_is_free():
    def from_any(rank):
        call = rank.events[-1].call
        return with_last_event(rank, call=replace(call, peer=-1, lane=replace(call.lane, peer=-1)))

    snapshot = changed(stalled("dist.recv([1], 0 if rank else 1)"), 0, from_any)
    assert graph(snapshot).deadlocked == {0, 1, 2}
    assert not graph(
        changed(snapshot, 2, lambda rank: replace(rank, events=rank.events[:-1]))
    ).deadlocked


def test_a_rank_that_has_exited_is_proof_only_for_those_that_need_it():
    assert graph(stalled("dist.barrier()\nrank and dist.barrier()")).deadlocked == {1, 2}
    assert not graph(stalled("dist.barrier()")).deadlocked


def all_waiting(backend):
    """Every rank waits in the same all-reduce."""
    snapshot = stalled(MISMATCH, 2, backend)
    call = snapshot.worlds[0].ranks[0].events[-1].call
    return changed(snapshot, 1, lambda rank: with_last_event(rank, call=call))


def test_matching_calls_that_do_not_complete_blame_the_machine_and_no_rank():
    (finding,) = findings(all_waiting("gloo"))
    assert (finding.kind, finding.culprits, finding.blame) == ("network", (), "machine")
    assert not finding.proven


def test_a_rank_that_nothing_is_known_of_is_named_as_missing():
    error, warning = findings(changed(all_waiting("gloo"), 1, lambda rank: None))
    assert (error.kind, error.culprits, warning.kind) == ("rank-missing", (1,), "not-watched")


def test_a_wait_is_silent_only_while_the_ranks_behind_it_are():
    snapshot = stalled("dist.barrier()\ndist.recv([1], 1)")
    for number in (1, 2):
        snapshot = changed(snapshot, number, lambda rank: replace(rank, events=rank.events[:-1]))
    assert silent_for(changed(snapshot, 2, lambda rank: replace(rank, quiet_for=0.0))) == 5.0
    assert silent_for(changed(snapshot, 1, lambda rank: replace(rank, quiet_for=0.5))) == 0.5


def test_time_spent_suspended_or_in_a_debugger_is_not_silence():
    silence = Silence(now=0.0)
    silence.progress([7])
    silence.tick(1.0, paused=False)
    silence.tick(2.0, paused=True)
    silence.tick(3600.0, paused=False)
    assert silence.of(7) == 3.0
