"""Verdicts on NCCL, from the snapshots of a simulated machine."""

from dataclasses import replace as replace_field

import pytest
from msgspec.structs import replace

from benchmarks.proofs import tally
from tests.simulation.programs import LARGE, Program, Step
from tests.simulation.simulator import Machine
from tests.simulation.snapshots import FILE, snapshot_of
from tests.support.nodes import spread
from tests.support.snapshots import changed, findings, with_last_event, with_process, with_thread
from whyhang.diagnose.phrases import devices
from whyhang.diagnose.stall import assess
from whyhang.diagnose.verdict import of_the_calls
from whyhang.evidence.nodes import views
from whyhang.evidence.nodes.merging import merge
from whyhang.model.code import Frame
from whyhang.model.events import State
from whyhang.model.process import Activity
from whyhang.model.snapshot import Devices
from whyhang.source.project import Project

GROUPS = (("nccl", (0, 1)), ("nccl", (0, 1)), ("gloo", (0, 1)))
FIRST, SECOND, ON_HOST = (Step("all_reduce", group) for group in range(3))
KERNEL, READ, BARRIER, SIDE = (
    Step("kernel"),
    Step("read"),
    Step("barrier"),
    Step("stream", stream=1),
)
MAIN, GATHER = Step("stream"), Step("all_gather")


def send(peer, size=16):
    return Step("send", size=size, peer=peer)


def recv(peer, size=16):
    return Step("recv", size=size, peer=peer)


def standing(zero, one, is_warm=True, **options):
    """As it stands once both ranks have got as far as they can without a delay ending."""
    warm = [FIRST, SECOND, READ] * is_warm
    ranks = (
        (*warm, *[send(1), recv(1)] * is_warm, *zero),
        (*warm, *[recv(0), send(0)] * is_warm, *one),
    )
    return snapshot_of(next(Machine(Program(GROUPS, ranks, **options)).states(0)))


def verdict(snapshot):
    (finding,) = findings(snapshot)
    return finding.kind, finding.blame, finding.proven


CYCLE, MISMATCH = ("wait-cycle", "code", True), ("collective-mismatch", "code", True)
DEADLOCKS = {
    "two groups in opposite order": (CYCLE, [FIRST, SECOND], [SECOND, FIRST]),
    "the same, on two streams that are chained": (
        CYCLE, [FIRST, SIDE, Step("wait_stream"), SECOND], [SECOND, SIDE, Step("wait_stream"), FIRST],
    ),
    "receive against receive": (CYCLE, [recv(1), send(1)], [recv(0), send(0)]),
    "sends too large to buffer": (CYCLE, [send(1, LARGE), recv(1, LARGE)], [send(0, LARGE), recv(0, LARGE)]),
    "a message shorter than its receive": (MISMATCH, [send(1, 8), BARRIER], [recv(0), READ]),
    "a read before a call on gloo": (CYCLE, [FIRST, READ, ON_HOST], [ON_HOST, FIRST]),
    "calls that differ": (MISMATCH, [FIRST], [GATHER]),
}  # fmt: skip


@pytest.mark.parametrize("options", [{}, {"has_recorder": False}, {"is_eager": True}], ids=str)
@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_fault_in_the_code_is_proven_and_never_blamed_on_the_machine(name, options):
    expected, *ranks = DEADLOCKS[name]
    assert verdict(standing(*ranks, **options)) == expected


def test_a_batched_message_against_a_single_one_gets_a_fix_that_says_so():
    batched = Step("batch", parts=(send(1, LARGE),))
    (finding,) = findings(standing([batched, READ], [recv(0, LARGE), READ]))
    assert (finding.kind, finding.proven) == ("wait-cycle", True)
    assert "at both ends, or at neither" in finding.fix


def test_a_first_call_holds_its_host_until_every_member_comes():
    assert verdict(standing([SECOND, FIRST], [FIRST, SECOND], is_warm=False)) == CYCLE


HEALTHY = {
    "a slow kernel before a small send that is received late": ([KERNEL, send(1), BARRIER], [BARRIER, recv(0)]),
    "a read of the main stream while a side stream waits": (
        [SIDE, FIRST, MAIN, KERNEL, READ, SECOND], [SIDE, SECOND, MAIN, KERNEL, READ, FIRST],
    ),
    "a host that sleeps while its stream waits": ([FIRST, Step("sleep"), ON_HOST], [ON_HOST, FIRST]),
    "a rank that has left after its buffered broadcast": (
        [Step("broadcast", peer=0)], [KERNEL, Step("broadcast", peer=0)],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", HEALTHY)
def test_nothing_is_proven_or_suspected_of(name):
    snapshot = standing(*HEALTHY[name])
    stall = assess(snapshot, snapshot.worlds[0])
    assert (stall.deadlocked_for, stall.stuck_for, stall.agreed_for) == (None, None, None)


def test_a_call_that_nothing_is_seen_to_wait_for_proves_nothing():
    started = Step("all_reduce", handle=1)
    assert not findings(standing([started, KERNEL, READ, SECOND], [SECOND, READ, FIRST]))[0].proven


@pytest.mark.parametrize("steps", [[KERNEL], []], ids=["after it", "and one before it"])
def test_a_mismatch_that_completes_proves_nothing_however_slow_a_kernel_is(steps):
    before = [] if steps else [KERNEL]
    snapshot = standing(
        [*before, FIRST, KERNEL, FIRST], [GATHER, KERNEL, FIRST], completes_mismatches=True
    )
    assert not findings(snapshot)[0].proven


HOST_NEEDED = DEADLOCKS["a read before a call on gloo"][1:]
NOT_OBSERVED = {
    "computes natively": lambda rank: with_thread(rank, operation="svd"),
    "polls in Python": lambda rank: with_thread(rank, woke=9),
    "may read another GPU": lambda rank: replace(rank, devices=replace(rank.devices, gpus=2)),
    "cannot tell of its GPU": lambda rank: replace(rank, devices=Devices()),
}


@pytest.mark.parametrize("doubt", NOT_OBSERVED)
def test_a_cycle_through_a_host_is_not_proven_if_that_host(doubt):
    assert not any(
        f.proven for f in findings(changed(standing(*HOST_NEEDED), 0, NOT_OBSERVED[doubt]))
    )


@pytest.mark.parametrize("activity", [Activity.RUNNING, Activity.LOCK])
def test_calls_that_cannot_pair_are_proven_wherever_a_full_queue_blocks_the_host(activity):
    def launching(rank):
        return with_thread(rank, operation="linear", activity=activity)

    assert verdict(changed(standing([FIRST], [GATHER]), 0, launching)) == MISMATCH


def test_a_rank_that_keeps_the_gil_in_a_copy_is_taken_at_its_peers_word():
    def saving(rank, library):
        stack = (*rank.process.threads[0].stack, Frame("/lib/x.py", "cpu", library, 1))
        rank = with_process(with_thread(rank, stack=stack), answered=False, keeps_gil=True)
        return replace(rank, devices=Devices(), queues={})

    snapshot = standing([FIRST], [GATHER])
    assert verdict(changed(snapshot, 0, lambda rank: saving(rank, "torch/storage.py"))) == MISMATCH
    assert not findings(changed(snapshot, 0, lambda rank: saving(rank, "pickle.py")))[0].proven


def test_the_gpu_that_has_not_started_a_call_is_named_though_its_host_has_made_it():
    (finding,) = findings(standing([FIRST, FIRST, READ], [KERNEL, FIRST, READ]))
    assert (finding.kind, finding.culprits, finding.proven) == ("device-stall", (1,), False)
    assert "CUDA_LAUNCH_BLOCKING=1" in finding.fix


def test_the_machine_is_blamed_once_every_gpu_has_started_the_same_call():
    snapshot = standing([FIRST, READ], [GATHER, READ])
    same = snapshot.worlds[0].ranks[0].events[-1].call
    assert verdict(changed(snapshot, 1, lambda rank: with_last_event(rank, call=same))) == (
        "network",
        "machine",
        False,
    )


@pytest.mark.parametrize(
    ("visible", "kind"), [(("0", "0"), "device-mismatch"), (("0", "1"), "transport")]
)
def test_two_ranks_on_one_gpu_are_told_from_two_that_each_call_theirs_number_0(visible, kind):
    def on_first_gpu(rank):
        call = replace(snapshot.worlds[0].ranks[0].events[-1].call, device="cuda:0")
        rank = with_last_event(rank, state=State.ENTERED, call=call)
        return with_process(rank, settings={"CUDA_VISIBLE_DEVICES": visible[rank.number]})

    snapshot = standing([FIRST], [GATHER], is_warm=False)
    assert verdict(changed(changed(snapshot, 0, on_first_gpu), 1, on_first_gpu))[0] == kind


def test_nodes_that_send_few_events_still_show_where_a_gpu_stands(monkeypatch):
    snapshot = standing([FIRST, *[SECOND] * 60], [GATHER, *[SECOND] * 60])
    monkeypatch.setattr(views, "events_per_rank", lambda size: 16)
    assert verdict(merge(spread(snapshot), str).snapshot) == MISMATCH


def test_of_generated_programs_no_healthy_one_is_proven_and_nearly_all_deadlocks_are():
    found = {outcome: len(seeds) for outcome, seeds in tally(10_000).items()}
    deadlocks = sum(count for (truth, _), count in found.items() if truth == "deadlocked")
    assert found[("healthy", "left alone")] > 4000
    assert ("healthy", "proven") not in found
    assert not [outcome for outcome in found if outcome[1] == "machine"]
    assert found["deadlocked", "proven"] >= 0.99 * deadlocks > 1000


@pytest.mark.parametrize(
    ("gpus", "local", "source", "spelled"),
    [
        ((0, 1), "01", "torch.cuda.set_device(gpu)", '"cuda"'),
        ((0, 0), "01", "", '"cuda"'),
        ((0, 1), "01", "# torch.cuda.set_device(gpu)", "dist.get_node_local_rank()"),
        ((0, 1), ("", ""), "", "dist.get_rank() % torch.cuda.device_count()"),
        ((2, 3), "01", "", "[2, 3][dist.get_rank() % 2]"),
    ],
)
def test_a_fix_makes_its_tensor_on_the_gpu_that_the_rank_uses(gpus, local, source, spelled):
    snapshot = replace(standing([FIRST], [GATHER]), sources={FILE: source})

    def placed(rank):
        device = f"cuda:{gpus[rank.number]}"
        events = (replace(e, call=e.call and replace(e.call, device=device)) for e in rank.events)
        return with_process(
            replace(rank, events=tuple(events)), settings={"LOCAL_RANK": local[rank.number]}
        )

    snapshot = changed(changed(snapshot, 0, placed), 1, placed)
    case = replace_field(
        of_the_calls(snapshot, snapshot.worlds[0]), project=Project(snapshot.sources)
    )
    assert devices.spelled(case, "torch", "dist") == spelled
