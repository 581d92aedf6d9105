"""Faults in the code, on NCCL: each is proven, and blamed on the line that made it."""

import pytest

from tests.gpu.support import needs_gpus, script
from tests.support.jobs import LIMIT, Jobs, marked_line, slug, torch_release
from tests.support.jobs import script as plain_script
from tools import cause_pages

pytestmark = [pytest.mark.gpu, pytest.mark.job]

FAULTS = {
    "the host is steps past the parting": ("divergent-branch", [1], """
for step, batch in enumerate(DataLoader(torch.ones(9, 2))):
    train_step(batch)
    if (batch.sum() * rank * step).item() > 3:  # cause
        break
for metric in range(3):
    dist.all_reduce(ones(7))
"""),
    "uneven inputs": ("uneven-inputs", [1], """
for batch in DataLoader(torch.ones(7, 2)[rank::2]):  # cause
    train_step(batch)
dist.barrier()
"""),
    "sizes differ, and the launch queue fills": ("collective-mismatch", [0, 1], """
dist.all_reduce(ones(1 + rank * 4_000_000))  # cause
for step in range(3000):
    train_step(torch.ones(4, 2, device=device))
"""),
    "splits that differ, and add up alike": ("collective-mismatch", [0, 1], """
dist.all_to_all_single(ones(4), ones(4), [2, 2], [2, 2])
dist.all_to_all_single(ones(4), ones(4), [2, 2], [2 - rank, 2 + rank])  # cause
"""),
    "coalesced tensors in another order": ("collective-mismatch", [0, 1], """
tensors = [ones(3), ones(2_000_000)]
dist.all_reduce_coalesced(tensors[::-1] if rank else tensors)  # cause
"""),
    "unused parameters": ("unused-parameters", [0], """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(2, 1), nn.Linear(2, 1)

    def forward(self, x):
        return self.body(x) + self.extra(x) if x.any() else self.body(x)  # cause

net = DDP(Net().to(device))
net(torch.full((4, 2), float(rank), device=device)).sum().backward()
dist.barrier()
"""),
    "groups in opposite order on one stream": ("wait-cycle", [0, 1], """
groups = [dist.new_group(), dist.new_group()]
for group in groups:
    dist.barrier(group)
for group in groups[::-1] if rank else groups:
    dist.all_reduce(ones(), group=group)  # cause
"""),
    "both send more than is buffered": ("wait-cycle", [0, 1], """
def pass_on(tensor, source):
    dist.send(tensor, 1 - rank) if rank == source else dist.recv(tensor, source)

pass_on(ones(), 0), pass_on(ones(), 1)
mine, theirs = ones(2**24), ones(2**24)
dist.send(mine, 1 - rank)  # cause
dist.recv(theirs, 1 - rank)
"""),
    "a batch of messages that one rank skips": ("divergent-branch", [1], """
for step in range(3):
    if step + rank < 3:  # cause
        messages = [dist.P2POp(op, ones(), 1 - rank) for op in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(messages):
            work.wait()
    synchronize()
dist.barrier()
"""),
    "buffers are broadcast by one rank alone": ("divergent-branch", [0], """
net = DDP(nn.BatchNorm1d(2).to(device))
net(torch.randn(4, 2, device=device)).sum().backward()
if rank == 0:  # cause
    with torch.no_grad():
        net(torch.randn(4, 2, device=device)).sum().item()
dist.barrier()
"""),
    "FSDP2 gathers on a side stream of one rank": ("divergent-branch", [0], """
from torch.distributed.fsdp import fully_shard
net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
for part in (*net, net):
    fully_shard(part)
for step in range(3):
    net(ones(8)).sum().backward()
    if rank == 0 and step == 1:  # cause
        net(ones(8)).sum().item()
    dist.barrier()
"""),
    "a compiled functional collective": ("divergent-branch", [0], """
import torch.distributed._functional_collectives as functional

@torch.compile(backend="aot_eager")
def total(x):
    return functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1

total(ones(5)).sum().item()
if rank == 0:  # cause
    total(ones(5)).sum().item()
dist.barrier()
"""),
    "a split that one rank leaves out": ("divergent-branch", [0], """
dist.init_process_group("nccl", device_id=device)
dist.all_reduce(ones())
if rank == 0:  # cause
    alone = dist.split_group(split_ranks=[[0]])
dist.barrier()
"""),
    "a group that its members name apart": ("divergent-branch", [0], """
if rank == 0:  # cause
    alone = dist.new_group([0])
dist.all_reduce(ones(), group=dist.new_group([0, 1]))
"""),
    "a metric inside join": ("join-misuse", [1], """
with model.join():
    for step in range(1 + rank):
        train_step(torch.ones(4, 2))
        dist.all_reduce(ones(9))  # cause
"""),
}  # fmt: skip
NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0", "TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}


def check(result, name):
    kind, culprits, body = FAULTS[name]
    own = [e for e in result.errors if e["cause"] and e["cause"]["file"] == f"{slug(name)}.py"]
    found = [(e["kind"], e["culprits"], e["cause"]["line"], e["proven"], e["blame"]) for e in own]
    assert found == [(kind, culprits, marked_line(script(body)), True, "code")], result.stderr


def run(jobs, names):
    texts = {name: script(FAULTS[name][-1]) for name in names}
    return jobs.run(jobs.one_after_another(texts), limit=LIMIT + 30 * len(names))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A CUDA build takes longer to import than most of these jobs take to be ended."""
    jobs = Jobs(tmp_path_factory.mktemp("sweep"))
    try:
        return run(jobs, FAULTS)
    finally:
        jobs.clean_up()


@pytest.mark.xdist_group("sweep")
@pytest.mark.parametrize("name", FAULTS)
def test_a_deadlock_is_proven_and_its_line_named(sweep, name):
    check(sweep, name)


@pytest.mark.parametrize(
    "settings", [NO_RECORDER, {"TORCH_NCCL_BLOCKING_WAIT": "1"}], ids=["no recorder", "blocking"]
)
def test_the_verdict_does_not_rest_on_the_recorder_or_the_watchdog(jobs, settings):
    jobs.env |= settings
    name = "the host is steps past the parting"
    check(run(jobs, [name]), name)


def test_a_barrier_is_followed_on_the_newer_backend_which_holds_the_host_only_in_its_wait(jobs):
    if torch_release() < (2, 14):
        pytest.skip("needs ProcessGroupNCCL2")
    jobs.env["TORCH_DIST_USE_NCCL2"] = "1"
    text = script("""
    dist.init_process_group("nccl")
    dist.all_reduce(ones(7))
    if rank == 0:  # cause
        dist.barrier()
    dist.all_reduce(ones(7))
    """)
    result = jobs.run(jobs.forked(text), "--timeout=20")
    assert result.verdict == ("divergent-branch", [0], marked_line(text)), result.stderr
    assert result.error["proven"], result.stderr


def test_ranks_that_all_use_the_first_gpu_are_told_so(jobs):
    faulty = plain_script(cause_pages.example("device-mismatch")[0])
    assert jobs.run(jobs.forked(faulty), "--timeout=20").verdict[:2] == ("device-mismatch", [0, 1])


def test_a_gpu_for_each_mends_that(jobs):
    needs_gpus(2)
    mended = plain_script(cause_pages.example("device-mismatch")[1])
    jobs.run(jobs.forked(mended)).assert_healthy()
