"""Backends on which a call returns at once and the host blocks later, elsewhere.

Each test runs on the stand-in of `streams.cpp`, with and without the flight recorder's counters, and
on real NCCL if there is a GPU, which the ranks then share.
"""

import shutil
import subprocess

import pytest

from tests.support.jobs import PYTHON, ROOT, gpus, marked_line, script
from tools import cause_pages

pytestmark = pytest.mark.job

STAND_IN = """
sys.path.insert(0, {folder!r})
import json, streams
dist.Backend.register_backend("streams", streams.Streams, devices=["cpu"])
synchronize, device, backend = streams.synchronize, "cpu", "streams"

def spin_on_device(seconds):
    streams.spin(seconds)
"""
RECORDER = """
def dump(includeCollectives):
    names = [f"last_{name}_collective" for name in ("enqueued", "completed", "started")]
    statuses = {uid: dict(zip(names, map(str, (*counts, -1)))) for uid, counts in enumerate(streams.counters())}
    return json.dumps({"pg_status": statuses})

torch._C._distributed_c10d._dump_nccl_trace_json = dump
"""
NCCL = """
os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(0)
synchronize, device, backend = torch.cuda.synchronize, "cuda", "nccl"

def spin_on_device(seconds):
    torch.cuda._sleep(int(seconds * 2e9))
"""
TRAINING = """
dist.init_process_group(backend)
rank = dist.get_rank()
torch.manual_seed(0)
model = DDP(nn.Linear(2, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def train_step(batch):
    optimizer.zero_grad()
    model(batch.to(device)).sum().backward()
    optimizer.step()

for warm_up in range(2):
    train_step(torch.ones(4, 2))
synchronize()
"""


@pytest.fixture(scope="session")
def stand_in():
    if shutil.which("c++") is None:
        pytest.skip("the stand-in for NCCL needs a C++ compiler")
    folder = ROOT / "build" / "streams"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lock").unlink(missing_ok=True)
    build = (
        "import os, sys; os.environ['PATH'] += os.pathsep + os.path.dirname(sys.executable)\n"
        "from torch.utils.cpp_extension import load\n"
        "load('streams', [sys.argv[1]], build_directory=sys.argv[2])"
    )
    subprocess.run(
        [PYTHON, "-c", build, str(ROOT / "tests" / "support" / "streams.cpp"), str(folder)],
        check=True,
    )
    return STAND_IN.format(folder=str(folder))


@pytest.fixture(params=["stand-in", pytest.param("nccl", marks=pytest.mark.gpu)])
def run(request, jobs):
    if request.param == "nccl" and not gpus():
        pytest.skip("needs a GPU")

    def run(body, *flags, counters=True):
        jobs.env["TORCH_NCCL_TRACE_BUFFER_SIZE"] = jobs.env["TORCH_FR_BUFFER_SIZE"] = str(
            2000 * counters
        )
        head = (
            NCCL
            if request.param == "nccl"
            else request.getfixturevalue("stand_in") + RECORDER * counters
        )
        text = script(head + TRAINING + body + "\nsynchronize()\n")
        return jobs.run(jobs.forked(text), *flags), text

    return run


PROVABLE = {
    "the host is steps past the parting": ("divergent-branch", [1], """
for step, batch in enumerate(DataLoader(torch.ones(9, 2))):
    train_step(batch)
    if (batch.sum() * rank * step).item() > 3:  # cause
        break
for metric in range(3):
    dist.all_reduce(torch.ones(7, device=device))
"""),
    "uneven inputs": ("uneven-inputs", [1], """
for batch in DataLoader(torch.ones(7, 2)[rank::2]):  # cause
    train_step(batch)
dist.barrier()
"""),
    "sizes differ": ("collective-mismatch", [0, 1], """
dist.all_reduce(torch.ones(1 + rank * 4_000_000, device=device))  # cause
train_step(torch.ones(4, 2))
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
    "groups in opposite order": ("wait-cycle", [0, 1], """
groups = [dist.new_group(), dist.new_group()]
for group in groups:
    dist.barrier(group)
dist.all_reduce(torch.ones(1, device=device), group=groups[rank])  # cause
synchronize()
dist.all_reduce(torch.ones(1, device=device), group=groups[1 - rank])
"""),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "counters"),
    [*((name, True) for name in PROVABLE), ("the host is steps past the parting", False)],
)
def test_a_deadlock_is_proven_and_blamed_on_the_first_call_that_differs(run, name, counters):
    kind, culprits, body = PROVABLE[name]
    result, text = run(body, counters=counters)
    assert result.verdict == (kind, culprits, marked_line(text)), result.stderr
    assert (result.error["proven"], result.status) == (True, 3)


@pytest.mark.slow
def test_a_rank_stuck_on_the_host_is_blamed_though_its_own_calls_look_unfinished(run):
    result, text = run(
        "train_step(torch.ones(4, 2))\nif rank == 1:\n    queue.Queue().get()  # cause\ntrain_step(torch.ones(4, 2))",
        "--timeout",
        "3",
    )
    assert result.verdict == ("stuck-in-code", [1], marked_line(text)), result.stderr


def test_a_kernel_that_never_returns_is_a_device_stall_and_the_fix_mends_it(run):
    faulty, mended = cause_pages.example("device-stall")
    result, _ = run(faulty, "--timeout", "3")
    assert (result.verdict[:2], result.error["blame"]) == (("device-stall", [1]), "unknown"), (
        result.stderr
    )
    run(mended)[0].assert_healthy()


@pytest.mark.parametrize("counters", [True, False])
def test_a_first_collective_that_never_completes_is_the_machines_fault(jobs, stand_in, counters):
    body = """
dist.init_process_group(backend)
spin_on_device(seconds=3600)  # to the host, this is how a dead transport looks
dist.all_reduce(torch.ones(1))
synchronize()
"""
    result = jobs.run(jobs.forked(script(stand_in + RECORDER * counters + body)), "--timeout=3")
    assert (result.verdict, result.error["blame"]) == (("transport", [], None), "machine"), (
        result.stderr
    )
    assert "whyhang doctor" in result.error["fix"]


@pytest.mark.parametrize("counters", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_slow_device_and_a_slow_host_are_left_alone(run, counters):
    body = """
spin_on_device(seconds=4 * rank)
train_step(torch.ones(4, 2))
synchronize()
work = dist.all_reduce(torch.ones(1, device=device), async_op=True)
time.sleep(4 * (1 - rank))
work.wait()
dist.barrier()
"""
    run(body, counters=counters)[0].assert_healthy()


@pytest.mark.gpu
def test_ranks_that_all_use_the_first_gpu_are_told_so_and_the_fix_mends_it(jobs):
    if not gpus():
        pytest.skip("needs a GPU")
    jobs.env["NCCL_SOCKET_IFNAME"] = "lo"
    faulty, mended = map(script, cause_pages.example("device-mismatch"))
    assert jobs.run(jobs.forked(faulty), "--timeout", "20").verdict[:2] == (
        "device-mismatch",
        [0, 1],
    )
    if gpus() > 1:
        jobs.run(jobs.forked(mended)).assert_healthy()
