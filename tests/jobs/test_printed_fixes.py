"""The faults from the forum threads, written another way: the printed edit makes each finish."""

import pytest

from tests.support.jobs import marked_line, script

pytestmark = pytest.mark.job


def check(jobs, body, kind, culprits, *flags, launch=None):
    launch = launch or jobs.forked
    text = script(body)
    result = jobs.run(launch(text), *flags)
    assert result.verdict == (kind, culprits, marked_line(text)), result.stderr
    jobs.run(launch(jobs.mended(result.error))).assert_healthy()
    return result


@pytest.mark.slow
def test_early_stopping_kept_in_an_object_is_decided_together(jobs):
    body = """
    class Stopper:
        def __init__(self):
            self.best, self.waited = 1e9, 0

        def __call__(self, loss):
            self.waited = 0 if loss < self.best else self.waited + 1
            self.best = min(self.best, loss)
            return self.waited >= 2

    def fit():
        stopper = Stopper()
        for epoch, batch in enumerate(DataLoader(torch.linspace(1, 0, 12).view(6, 2) * rank)):
            loss = train_step(batch).item()
            if stopper(loss):  # cause
                return
    fit()
    dist.barrier()
    """
    result = check(jobs, body, "divergent-branch", [0], launch=jobs.torchrun)
    assert (result.status, result.report["outcome"], result.error["proven"]) == (3, "ended", True)
    assert (
        result.stderr.index("ChildFailedError") < result.stderr.index("error[")
        or "ChildFailedError" not in result.stderr
    )


@pytest.mark.slow
def test_a_stop_that_only_rank_0_decides_is_passed_on(jobs):
    body = """
    for step in range(5):
        train_step(torch.ones(4, 2))
        if rank == 0:  # cause
            if step == 2:
                break
    dist.barrier()
    """
    check(jobs, body, "divergent-branch", [0])


@pytest.mark.slow
def test_a_while_loop_on_a_local_value_is_decided_together(jobs):
    body = """
    loss, batches = 9.0, iter(DataLoader(torch.linspace(4, 0, 16).view(8, 2) + rank))
    while loss > 2.0:  # cause
        loss = train_step(next(batches))
    dist.barrier()
    """
    check(jobs, body, "divergent-branch", [0])


@pytest.mark.slow
def test_a_batch_skipped_long_before_the_stall_is_found(jobs):
    body = """
    data = torch.ones(30, 2)
    data[3] = float("nan") if rank == 1 else 1.0
    for batch in DataLoader(data):
        if not batch.isfinite().all():  # cause
            continue
        train_step(batch)
    dist.barrier()
    """
    result = check(jobs, body, "divergent-branch", [1])
    assert "at batch 4" in result.stderr


@pytest.mark.slow
def test_a_metric_that_only_some_batches_have_gets_a_zero(jobs):
    body = """
    def measure(batch):
        found = {"mean": batch.mean()}
        if batch.max() > 0:  # cause
            found["peak"] = batch.max()
        return found

    for batch in DataLoader(torch.full((2, 2), float(rank))):
        train_step(batch)
        for value in measure(batch).values():
            dist.all_reduce(value)
        dist.barrier()
    """
    check(jobs, body, "divergent-branch", [0])


@pytest.mark.slow
def test_a_head_skipped_in_a_helper_is_named_though_ddp_raises(jobs):
    body = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Linear(2, 2)
            self.heads = nn.ModuleDict({"aux": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))})

        def extra(self, x):
            return self.heads["aux"](x).sum()

        def forward(self, x):
            loss = self.trunk(x).sum()
            if x.sum() == 0:  # cause
                return loss
            return loss + self.extra(x)

    net = DDP(
        Net(),
    )
    for step in range(3):
        net(torch.full((1, 2), float(rank != 1 or step != 1))).backward()
    """
    result = check(jobs, body, "unused-parameters", [1])
    assert "`heads.aux`" in result.error["summary"]


@pytest.mark.versions
@pytest.mark.slow
def test_a_native_lock_that_keeps_the_gil_is_released(jobs):
    body = """
    import ctypes
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)

    def clip(grad):
        libc.pthread_mutex_lock(mutex)  # cause
        if rank == 0:
            return grad
        libc.pthread_mutex_unlock(mutex)
        return grad.clamp(-1, 1)

    model.module.weight.register_hook(clip)
    for step in range(3):
        train_step(torch.ones(4, 2))
    """
    result = check(jobs, body, "stuck-in-code", [0], "--timeout", "3")
    assert "keeps the GIL" in result.stderr
    assert not result.error["proven"]


@pytest.mark.slow
def test_ranks_forked_after_openmp_are_spawned(jobs):
    body = """
    import multiprocessing

    def work(rank):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1_000_000).exp().sum())

    if __name__ == "__main__":
        torch.set_num_threads(2)
        torch.ones(1_000_000).exp()
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=work, args=(rank,)) for rank in range(2)]
        for process in ranks:
            process.start()  # cause
        for process in ranks:
            process.join()
    """
    maps = jobs.bare(jobs.plain("import torch; print(open('/proc/self/maps').read())")).stdout
    if "libgomp" not in maps:
        pytest.skip("this build of torch uses LLVM's OpenMP, which survives a fork")
    check(jobs, body, "fork-unsafe", [0, 1], "--timeout", "3", launch=jobs.plain)


def test_a_hook_that_waits_for_a_dead_task_shows_the_hidden_error(jobs):
    text = script("""
    requests, replies = queue.Queue(), queue.Queue()

    def serve():
        while True:
            replies.put(int(requests.get()))  # died

    def report(grad):
        requests.put(grad.sum().item())
        replies.get()  # cause

    scaler = torch.amp.GradScaler("cpu", init_scale=3e38)
    if rank == 1:
        concurrent.futures.ThreadPoolExecutor(1).submit(serve)
        model.module.weight.register_hook(report)
    scaler.scale(model(torch.ones(4, 2)).sum()).backward()
    """)
    result = jobs.run(jobs.forked(text), "--timeout", "3")
    assert result.verdict == ("stuck-in-code", [1], marked_line(text))
    assert f"train.py:{marked_line(text, '# died')} in serve" in result.stderr
    assert "OverflowError" in result.error["fix"]
    assert "isfinite" in result.error["fix"]


def test_a_metric_inside_join_that_completes_with_a_wrong_sum_is_still_an_error(jobs):
    text = script("""
    with model.join():
        for step in range(1 + rank):
            dist.all_reduce(train_step(torch.zeros(4, 2)))  # cause
    """)
    result = jobs.run(jobs.forked(text))
    assert result.verdict == ("join-misuse", [1], marked_line(text))
    assert result.status != 0


@pytest.mark.parametrize(
    "step",
    [
        "with model.no_sync() if not batch.any() else contextlib.nullcontext():  # cause\n        model(batch).sum().backward()",
        "loss = model(batch).sum()\n    if not batch.any():  # cause\n        loss = torch.zeros((), requires_grad=True)\n    loss.backward()",
    ],
    ids=["no_sync", "a constant loss"],
)
@pytest.mark.slow
def test_a_backward_that_averages_on_one_rank_only_is_traced_to_its_branch(jobs, step):
    data = "torch.tensor([[1.0, 1], [1, 1], [rank, 0], [1, 1]])"
    text = script(f"for batch in DataLoader({data}):\n    {step}\ndist.barrier()\n")
    result = jobs.run(jobs.forked(text))
    assert result.verdict == ("divergent-branch", [0], marked_line(text)), result.stderr
