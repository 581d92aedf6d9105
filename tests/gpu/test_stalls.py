"""Hangs on NCCL that cannot be proven, or whose proof is withheld."""

import signal

import pytest

from tests.gpu.support import script, virtual_only
from tests.support.jobs import marked_line, read_until
from tools import cause_pages

pytestmark = [pytest.mark.gpu, pytest.mark.job]


def test_a_hook_that_is_stuck_on_autograds_thread_is_named(jobs):
    text = script("""
    def report(grad):
        queue.Queue().get()  # cause

    if rank == 1:
        model.module.weight.register_hook(report)
    train_step(torch.ones(4, 2))
    """)
    result = jobs.run(jobs.forked(text), "--timeout=4")
    assert result.verdict == ("stuck-in-code", [1], marked_line(text)), result.stderr


def test_a_kernel_that_never_returns_is_a_device_stall(jobs):
    faulty = script(cause_pages.example("device-stall")[0])
    result = jobs.run(jobs.forked(faulty), "--timeout=4")
    assert result.verdict[:2] == ("device-stall", [1]), result.stderr
    assert (result.error["blame"], result.error["proven"]) == ("unknown", False)


@virtual_only
@pytest.mark.parametrize(
    ("fault", "kind"),
    [({"VGPU_NEEDS": "NCCL_P2P_DISABLE=1"}, "transport"), ({"VGPU_STALL": "1:6"}, "network")],
    ids=["from the start", "later"],
)
def test_calls_that_agree_and_move_no_data_are_the_machines_fault(jobs, fault, kind):
    jobs.env |= fault
    text = script("""
    dist.init_process_group("nccl")
    for step in range(9):
        dist.all_reduce(x := ones())
        x.item()
    """)
    result = jobs.run(jobs.forked(text), "--timeout=4")
    assert (result.verdict[:2], result.error["blame"]) == ((kind, []), "machine"), result.stderr


WITHHELD = {
    "aborted or shrunk": """
spare = dist.new_group()
dist.barrier(spare)
getattr(spare, "abort")()
""",
    "timeout under two minutes": """
group = dist.group.WORLD
timed = getattr(group, "set_timeout", None) or group._get_backend(device)._set_default_timeout
timed(datetime.timedelta(seconds=100))
""",
}


@pytest.mark.parametrize("reason", WITHHELD)
def test_a_withheld_proof_is_told_with_its_reason_and_the_job_is_left_running(jobs, reason):
    text = script(WITHHELD[reason] + "dist.all_reduce(ones(1 + rank * 4_000_000))  # cause\n")
    process = jobs.start(jobs.forked(text))
    told = " ".join(read_until(process.stderr, "left running").split())
    assert ("(not proven)" in told, reason in told, "--timeout" in told) == (True,) * 3, told
    assert process.poll() is None
    process.send_signal(signal.SIGTERM)
    assert jobs.finish(process).verdict == ("collective-mismatch", [0, 1], marked_line(text))
