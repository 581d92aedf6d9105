"""Healthy jobs must end as they do bare, whatever happens to the probe or the watcher."""

import signal
import subprocess
import sys

import pytest

from tests.support.jobs import LIMIT, read_until, script

pytestmark = pytest.mark.job


@pytest.mark.versions
def test_results_random_state_threads_and_compiled_graphs_are_those_of_a_bare_run(jobs):
    text = script("""
    torch.manual_seed(rank)
    net = DDP(nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout()))
    adam = torch.optim.Adam(net.parameters())
    compiled = torch.compile(net, backend="aot_eager")

    @torch.compile(backend="aot_eager")
    def step(batch):
        loss = net(batch).square().sum()
        loss.backward()
        adam.step()
        total = loss.detach() * 2
        dist.all_reduce(total)
        dist.barrier()
        return total + 1

    for batch in DataLoader(torch.randn(12, 2), batch_size=4, shuffle=True):
        compiled(batch).sum().backward()
        total = step(batch)
    counters = torch._dynamo.utils.counters
    graphs = dict(counters["stats"]), sum(counters["graph_break"].values())
    seen = total.item(), net.module[0].weight.tolist(), torch.rand(1).item(), threading.active_count(), graphs
    if rank == 0:
        print(counters["frames"]["total"], seen, sep="\\n")
    """)
    watched = jobs.run(jobs.forked(text), "--trace")
    watched.assert_healthy()
    assert "unique_graphs" in watched.stdout
    # Some releases of gloo print a line for each rank first.
    frames, seen = watched.stdout.splitlines()[-2:]
    bare_frames, bare_seen = jobs.bare(jobs.forked(text)).stdout.splitlines()[-2:]
    assert seen == bare_seen
    assert int(frames) <= int(bare_frames)  # so the compiler has met none of the probe's callees


def test_no_tensor_or_model_is_kept_alive_even_after_variables_were_read(jobs):
    text = script("""
    import gc, weakref
    gc.disable()

    def main():
        reduced, held = torch.ones(4), torch.ones(4)
        net = DDP(nn.Linear(2, 1))
        net(torch.ones(1, 2)).sum().backward()
        dist.all_reduce(reduced, async_op=True).wait()
        for _ in range(4):
            dist.barrier()  # gloo's threads let go of their last work
        refs = [weakref.ref(each) for each in (reduced, held, net)]
        if rank == 0:
            sys.stdin.readline()
        dist.barrier()
        del reduced, held, net
        gc.collect()
        assert [ref() for ref in refs] == [None] * 3

    sys.stdin = open(0, closefd=False)
    main()
    """)
    process = jobs.start(jobs.torchrun(text), whyhang=impatient_whyhang(), stdin=subprocess.PIPE)
    notice = read_until(process.stderr, "left running")
    assert "(not proven)" in notice
    assert jobs.report()["outcome"] == "running"
    result = jobs.finish(process, "go on\n")
    assert "withdrawn" in result.stderr
    result.assert_healthy()


def impatient_whyhang():
    """The command, with the notice due after three seconds in place of a minute."""
    code = "from whyhang.watcher import decision; decision.AFTER = 3; from whyhang.cli import main; main()"
    return [sys.executable, "-c", code]


@pytest.mark.slow
def test_the_job_outlives_the_watcher_and_says_so_once(jobs):
    text = script("""
    train_step(torch.ones(4, 2))
    print("ready", flush=True)
    if rank == 0:
        open(0, closefd=False).readline()
    train_step(torch.ones(4, 2))
    print("finished", flush=True)
    """)
    process = jobs.start(jobs.torchrun(text), stdin=subprocess.PIPE)
    read_until(process.stdout, "ready")
    process.send_signal(signal.SIGKILL)
    said = read_until(process.stderr, "no longer watched")
    process.stdin.write("go on\n")
    process.stdin.close()
    assert process.stdout.read().count("finished") == 2
    assert (said + process.stderr.read()).count("no longer watched") <= 2
    process.wait(LIMIT)


def test_a_hook_that_fails_switches_itself_off_and_nothing_is_ended(jobs):
    text = script("""
    if rank == 1:
        sys.modules["_whyhang_probe.wire"].flatten = None
    for step in range(3):
        train_step(torch.ones(4, 2))
    if rank == 1:
        time.sleep(4)
    dist.barrier()
    """)
    result = jobs.run(jobs.forked(text), "--timeout", "2")
    assert result.status == 0
    assert result.stderr.count("stopped watching collectives") == 1
    assert [(f["kind"], f["severity"]) for f in result.report["findings"]] == [
        ("not-watched", "warning")
    ]


def test_on_a_torch_that_cannot_be_hooked_stacks_still_name_the_line(jobs):
    text = script("""
    del torch._C._dispatch_keyset_full_after
    dist.init_process_group("gloo")
    dist.barrier()
    print("ready", flush=True)
    if dist.get_rank() == 1:
        open(0, closefd=False).readline()
    dist.barrier()
    """)
    process = jobs.start(jobs.forked(text), whyhang=impatient_whyhang(), stdin=subprocess.PIPE)
    notice = read_until(process.stderr, "left running")
    assert "stopped watching collectives" in notice
    assert "rank 1 is stuck" in notice
    result = jobs.finish(process, "go on\n")
    assert (result.status, result.errors) == (0, [])


def test_an_exception_from_a_signal_handler_is_never_swallowed(jobs):
    text = script("""
    dist.init_process_group("gloo")
    wire = sys.modules["_whyhang_probe.wire"]

    def alarm(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, alarm)
    wire.flatten = lambda tensors: signal.raise_signal(signal.SIGALRM)
    try:
        dist.barrier()
    except TimeoutError:
        print("reached the job")
    """)
    assert "reached the job" in jobs.run(jobs.forked(text, ranks=1)).stdout


def test_an_exception_that_another_thread_sends_is_never_swallowed(jobs):
    text = script("""
    import ctypes
    dist.init_process_group("gloo")
    send = ctypes.pythonapi.PyThreadState_SetAsyncExc
    main, kind = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeoutError)
    wire = sys.modules["_whyhang_probe.wire"]
    # Under the probe's file name, so that it arrives with no frame of the job's below the guard.
    wire.flatten = eval(compile("lambda _: [send(main, kind) for _ in range(9)]", wire.__file__, "eval"))
    try:
        dist.barrier()
    except TimeoutError:
        print("reached the job")
    """)
    assert "reached the job" in jobs.run(jobs.forked(text, ranks=1)).stdout


@pytest.mark.versions
def test_every_hook_takes_and_a_forked_child_has_one_thread(jobs):
    text = script("""
    train_step(torch.ones(4, 2))
    if (child := os.fork()) == 0:
        os._exit(len(os.listdir("/proc/self/task")))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    """)
    jobs.run(jobs.forked(text)).assert_healthy()  # a hook that missed would be a warning


@pytest.mark.versions
def test_calls_that_are_traced_refused_or_planned_to_time_out_raise_no_alarm(jobs):
    text = script("""
    from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
    if rank == 0:
        with FakeTensorMode(), contextlib.suppress(UnsupportedOperatorException):  # older torch
            dist.all_reduce(torch.ones(3))
        with contextlib.suppress(ValueError, RuntimeError):
            dist.all_gather([torch.ones(2)] * 5, torch.ones(2))
    dist.all_reduce(torch.ones(2, 3) if rank else torch.ones(6))
    spare = dist.new_group()
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            dist.irecv(torch.ones(1), 1, group=spare).wait(datetime.timedelta(seconds=4))
    dist.barrier()
    """)
    jobs.run(jobs.forked(text)).assert_healthy()


@pytest.mark.slow
def test_a_pending_timer_may_yet_break_a_cycle(jobs):
    text = script("""
    if rank == 0:
        threading.Timer(4, dist.send, (torch.ones(1), 1)).start()
    else:
        dist.recv(torch.ones(1), 0)
    dist.barrier()
    """)
    jobs.run(jobs.forked(text)).assert_healthy()


def test_an_alarm_may_yet_break_a_cycle_of_other_threads(jobs):
    text = script("""
    def train():
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        dist.barrier()

    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: dist.send(torch.ones(1), 1))
        signal.alarm(4)
    (trainer := threading.Thread(target=train)).start()
    trainer.join()
    """)
    jobs.run(jobs.forked(text)).assert_healthy()


def test_batches_and_steps_on_one_rank_count_as_progress(jobs):
    text = script("""
    if rank == 0:
        for batch in DataLoader(torch.ones(50, 2)):
            time.sleep(0.1)
    dist.barrier()
    """)
    jobs.run(jobs.forked(text), "--timeout", "3").assert_healthy()


@pytest.mark.slow
def test_a_debugger_pauses_the_timeout(jobs):
    text = script("""
    if rank == 0:
        import pdb
        class Slow:
            def readline(self):
                time.sleep(6)
                return "continue\\\n"
        pdb.Pdb(stdin=Slow(), stdout=sys.stdout, nosigint=True).set_trace()
    dist.barrier()
    """)
    jobs.run(jobs.forked(text), "--timeout", "3").assert_healthy()


@pytest.mark.versions
def test_models_can_be_dropped_after_their_group_fifty_times_over(jobs):
    """The reducer would otherwise join gloo's threads with the GIL held."""
    text = script("""
    def main(trial):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{trial}", rank=int(os.environ["RANK"]), world_size=2)
        net = DDP(nn.Linear(2, 1))
        net(torch.ones(1, 2)).sum().backward()
        dist.barrier()
        dist.destroy_process_group()

    for trial in range(50):
        main(trial)
    """)
    jobs.run(jobs.forked(text), "--timeout", "30").assert_healthy()


@pytest.mark.versions
def test_comm_hooks_zero_sharding_and_checkpointing_raise_no_alarm(jobs):
    text = script("""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.utils.checkpoint import checkpoint

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(2, 600), nn.Linear(600, 600)

        def forward(self, x):
            return checkpoint(self.second, self.first(x), use_reentrant=True)

    net = DDP(Net(), bucket_cap_mb=0.01)
    net.register_comm_hook(None, fp16_compress_hook)
    zero = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.01)
    with Join([net, zero]):
        for step in range(2 + 2 * rank):
            net(torch.ones(1, 2)).mean().backward()
            zero.step()
    with model.no_sync():
        model(torch.ones(1, 2)).sum().backward()
    dist.all_reduce(model.module.weight.grad)
    optimizer.step()
    """)
    jobs.run(jobs.forked(text)).assert_healthy()


def test_no_string_from_the_job_reaches_the_run_folder(jobs):
    secret = "hunter2-" + "secret"
    jobs.env["API_TOKEN"] = secret
    text = script("""
    token = os.environ["API_TOKEN"]
    password = "hunter2-secret"
    settings = {token: 1, "token": token}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int, token)
    if rank == 0 and token and settings["token"]:
        dist.barrier()
    train_step(torch.ones(4, 2))
    """)
    result = jobs.run([*jobs.forked(text), f"--token={secret}"])
    files = [file for file in jobs.out.rglob("*") if file.is_file()]
    assert result.error["kind"] == "divergent-branch"
    assert len(files) > 4
    assert not [file for file in files if secret.encode() in file.read_bytes()]
    assert jobs.out.stat().st_mode & 0o077 == 0
