"""Healthy jobs on NCCL. Each stands still for longer than a proof would need."""

import pytest

from tests.gpu.support import IS_VIRTUAL, needs_gpus, script
from tests.support.jobs import LIMIT, torch_release

pytestmark = [pytest.mark.gpu, pytest.mark.job]

JOBS = {
    "a slow GPU, then a slow host": """
spin_on_device(seconds=4 * rank)
train_step(torch.ones(4, 2))
synchronize()
work = dist.all_reduce(ones(), async_op=True)
time.sleep(4 * (1 - rank))
work.wait()
dist.barrier()
""",
    "groups in opposite order on two streams, behind a slow kernel": """
groups, streams = [dist.new_group(), dist.new_group()], [torch.cuda.Stream(), torch.cuda.Stream()]
tensors = [ones(), ones()]
for group in groups:
    dist.barrier(group)
for at in (rank, 1 - rank):
    with torch.cuda.stream(streams[at]):
        spin_on_device(seconds=4 * at * rank)
        dist.all_reduce(tensors[at], group=groups[at])
for stream in streams:
    torch.cuda.current_stream().wait_stream(stream)
assert sum(tensors).item() == 4
""",
    "join, with a rank that runs out early": """
with model.join():
    for step in range(1 + 2 * rank):
        time.sleep(4 * (step == 1))
        train_step(torch.ones(4, 2))
""",
    "gathers into one tensor, and empty calls of two types": """
gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
gather(ones(2), ones())
if hasattr(dist, "gather_single"):
    dist.gather_single(ones(), ones(2) if rank == 0 else None, dst=0)
dist.all_reduce(ones(0).to(torch.int64 if rank else torch.float32))
time.sleep(4 * rank)
dist.barrier()
""",
    "uneven gathers and splits, behind a slow kernel": """
spin_on_device(3 * rank)
dist.all_gather([ones(2), ones(5)], ones(2 + 3 * rank))
dist.all_to_all_single(ones(1 + 6 * rank), ones(4), [[1, 0], [3, 4]][rank], [1 - rank, 3 + rank])
dist.all_reduce_coalesced([ones(3), ones(9)])
""",
    "a group that is named apart and never used": """
alone = dist.new_group([0]) if rank == 0 else None
unused = dist.new_group([0, 1])
time.sleep(3 * rank)
dist.barrier()
""",
    "a restart in the process, after a call that the peer never made": """
if rank == 0:
    synchronize()
    dist.all_reduce(ones(), async_op=True)
time.sleep(4)
dist.distributed_c10d._abort_process_group()
dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
spin_on_device(seconds=4 * rank)
dist.barrier()
""",
}


def test_each_is_left_alone(jobs):
    texts = {name: script(body) + "print('done', flush=True)" for name, body in JOBS.items()}
    result = jobs.run(jobs.one_after_another(texts), limit=2 * LIMIT)
    result.assert_healthy()
    assert result.stdout.count("done") == 2 * len(JOBS)


def test_a_gpu_that_works_through_its_queue_makes_progress(jobs):
    text = script("""
    total = ones()
    for step in range(16):
        spin_on_device(seconds=0.5)
        dist.all_reduce(total)
    total.item()
    """)
    jobs.run(jobs.forked(text), "--timeout=4").assert_healthy()


def test_groups_that_are_split_off_and_shrunk_are_followed(jobs):
    text = script("""
    dist.init_process_group("nccl", device_id=device)
    ends = dist.split_group(split_ranks=[[0, 2]])
    if rank != 1:
        dist.all_reduce(ones(), group=ends)
    dist.barrier()
    if rank == 1:
        os._exit(0)
    if hasattr(dist, "shrink_group"):
        ends = dist.shrink_group([1])
    spin_on_device(seconds=2 * rank)
    dist.all_reduce(total := ones(), group=ends)
    assert total.item() == 2
    """)
    jobs.run(jobs.forked(text, ranks=3)).assert_healthy(ranks=3)


def test_ranks_with_two_gpus_each_may_use_them_in_either_order(jobs):
    if torch_release() >= (2, 15):
        pytest.skip("ProcessGroupNCCL2 refuses a second GPU")
    needs_gpus(4)
    text = script("""
    dist.init_process_group("nccl")
    halves = [torch.ones(3 + half, device=2 * rank + half) for half in (0, 1)]
    for order in (halves, halves[::-1] if rank else halves):
        time.sleep(2 * rank)
        for half in order:
            dist.all_reduce(half)
        [half.sum().item() for half in halves]
    time.sleep(4 * rank)
    dist.all_reduce(halves[0])
    halves[0].sum().item()
    """)
    jobs.run(jobs.forked(text)).assert_healthy()


CAPTURE = """
@contextlib.contextmanager
def captured():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        yield graph.replay
"""
# The virtual GPU has no graphs. There the call runs at once, as unseen as it is in a replay.
PRETENDED_CAPTURE = """
@contextlib.contextmanager
def captured():
    real, torch._C._cuda_isCurrentStreamCapturing = torch._C._cuda_isCurrentStreamCapturing, lambda: True
    yield lambda: None
    torch._C._cuda_isCurrentStreamCapturing = real
"""


def test_a_call_that_one_rank_replays_and_the_other_makes_is_no_fault(jobs):
    body = """
total = ones()
for recapture in range(2):
    synchronize()
    with captured() if rank else contextlib.nullcontext(lambda: None) as replay:
        dist.all_reduce(total)
    replay()
spin_on_device(seconds=4 * rank)
dist.broadcast(total, 0)
assert total.item() == 4
"""
    text = script((PRETENDED_CAPTURE if IS_VIRTUAL else CAPTURE) + body)
    jobs.run(jobs.forked(text)).assert_healthy()
