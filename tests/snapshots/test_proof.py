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
from whyhang.model.events import Act, Event, State
from whyhang.model.process import Activity, Thread
from whyhang.model.snapshot import Queue
from whyhang.watcher.silence import Silence

CYCLE = """
group = dist.new_group([0, 1])
dist.barrier()
dist.all_reduce(group=group if rank else None)
"""
MISMATCH = "dist.barrier()\ndist.all_reduce([0] * (1 + rank))"
OWN = (Frame(FILE, "feed", None, 1),)
IDLE = (Frame("/lib/threading.py", "wait", "threading.py", 1),)
PDB = (Frame("/lib/pdb.py", "interaction", "pdb.py", 1),)


def graph(snapshot):
    return of_the_calls(snapshot, snapshot.worlds[0]).graph


def silent_for(snapshot):
    return assess(snapshot, snapshot.worlds[0]).silent_for


def beside(rank, thread):
    return with_process(rank, threads=(*rank.process.threads, thread))


def after(rank, event):
    return replace(rank, events=(event, *rank.events))


DOUBTS = {
    "it has only just blocked": lambda rank: replace(rank, quiet_for=1.0),
    "its stack has moved": lambda rank: with_thread(rank, still=False),
    "it has no probe": lambda rank: None,
    "its probe has stopped": lambda rank: replace(rank, blind=True),
    "it did not answer": lambda rank: with_process(rank, answered=False),
    "its wait will time out": lambda rank: with_last_event(rank, impatient=True),
    "it has not begun to wait": lambda rank: with_thread(
        with_last_event(rank, state=State.ISSUED), stack=OWN
    ),
    "torchft is loaded": lambda rank: with_process(rank, fault_tolerant=True),
    "another thread is in the user's code": lambda rank: beside(rank, Thread(2, OWN)),
    "a timer is pending": lambda rank: beside(rank, Thread(2, IDLE, timer=True)),
    "another thread has made calls": lambda rank: beside(
        after(rank, replace(rank.events[1], thread=2)), Thread(2, IDLE)
    ),
    "it is in a debugger": lambda rank: with_thread(rank, stack=OWN + PDB),
    "it replays a CUDA graph": lambda rank: after(rank, Event(Act.REPLAY, State.DONE, ())),
}


@pytest.mark.parametrize("body", [CYCLE, MISMATCH])
def test_blocked_ranks_that_need_each_other_are_deadlocked_despite_idle_threads(body):
    assert graph(
        changed(stalled(body, 2), 1, lambda rank: beside(rank, Thread(2, IDLE)))
    ).deadlocked == {0, 1}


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


def on_nccl(body, change):
    snapshot = stalled(body, 2, "nccl")
    return changed(changed(snapshot, 0, change), 1, change)


def with_queue(rank, outstanding, started=-1):
    lane = rank.events[-1].call.lane
    count = rank.counts[lane]
    return replace(rank, queues={lane: Queue(count, started, count - outstanding)})


@pytest.mark.parametrize(
    ("change", "is_proof"),
    [
        (lambda rank: with_queue(rank, 1), True),
        (lambda rank: with_queue(rank, 0), False),
        (lambda rank: with_thread(with_queue(rank, 1), activity=Activity.SLEEPING), False),
        (lambda rank: with_thread(rank, activity=Activity.RUNNING), True),
        (lambda rank: rank, False),
    ],
    ids=[
        "unfinished",
        "completed with garbage",
        "host asleep",
        "no counters, host spins",
        "no counters",
    ],
)
def test_on_nccl_a_mismatch_is_proof_only_while_it_is_unfinished(change, is_proof):
    assert bool(graph(on_nccl(MISMATCH, change)).deadlocked) == is_proof


def test_on_nccl_a_send_may_have_completed_without_its_receiver():
    sends = "dist.send([1], 1 - rank)"
    assert not graph(
        on_nccl(sends, lambda rank: with_thread(rank, activity=Activity.RUNNING))
    ).deadlocked
    assert graph(on_nccl(sends, lambda rank: with_queue(rank, 1))).deadlocked


def all_waiting(backend="nccl"):
    """Every rank waits in the same all-reduce."""
    snapshot = stalled(MISMATCH, 2, backend)
    call = snapshot.worlds[0].ranks[0].events[-1].call
    return changed(snapshot, 1, lambda rank: with_last_event(rank, call=call))


def test_a_gpu_that_has_not_started_a_call_that_the_others_have_is_stalled():
    snapshot = changed(all_waiting(), 0, lambda rank: with_queue(rank, 1, started=2))
    (finding,) = findings(changed(snapshot, 1, lambda rank: with_queue(rank, 1, started=1)))
    assert (finding.kind, finding.culprits, finding.blame, finding.proven) == (
        "device-stall",
        (1,),
        "unknown",
        False,
    )
    assert "CUDA_LAUNCH_BLOCKING=1" in finding.fix


def test_matching_calls_that_do_not_complete_blame_the_machine_and_no_rank():
    (finding,) = findings(all_waiting("gloo"))
    assert (finding.kind, finding.culprits, finding.blame) == ("network", (), "machine")
    assert not finding.proven


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        (({}, {}), "device-mismatch"),
        (({"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}), "network"),
    ],
)
def test_two_ranks_on_one_gpu_are_told_from_two_that_each_call_theirs_number_0(settings, kind):
    def on_first_gpu(rank):
        rank = with_last_event(
            rank, state=State.ENTERED, call=replace(rank.events[-1].call, device="cuda:0")
        )
        return with_process(rank, settings=settings[rank.number])

    (finding,) = findings(changed(changed(all_waiting(), 0, on_first_gpu), 1, on_first_gpu))
    assert finding.kind == kind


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
