"""Hard treatment of a healthy job, which must end as it does bare, with the same bits."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.jobs import LIMIT, ROOT, WHYHANG, Jobs, read_until, script
from tests.support.programs import patched

pytestmark = [pytest.mark.job, pytest.mark.stress]
# DDP inside a function, with dynamo imported before init: the shape that can deadlock at exit.
TRAINING = """
import hashlib, torch._dynamo

def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    net = DDP(nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 1)))
    adam = torch.optim.Adam(net.parameters())
    for step, batch in enumerate(DataLoader(torch.randn(160, 8), 8, shuffle=True)):
        net(batch).square().mean().backward()
        adam.step()
        adam.zero_grad()
        if step == 10 and rank == 0:
            midway()
    if rank == 0:
        bits = repr([each.tolist() for each in net.state_dict().values()] + [torch.rand(1).item()])
        print("result", hashlib.sha256(bits.encode()).hexdigest(), flush=True)
    dist.destroy_process_group()
"""
PAUSE = """
def midway():
    print("midway", flush=True)
    open(0, closefd=False).readline()
"""


def training(midway="midway = int", end="main()"):
    return script(f"{TRAINING}\n{midway}\n{end}\n")


def results(stdout):
    return [line for line in stdout.splitlines() if line.startswith("result")]


@pytest.fixture(scope="module")
def bits(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("bare"))
    # Bare torch can deadlock as it drops the model, so that is left out here.
    end = "dist.destroy_process_group = lambda: os._exit(0)\nmain()"
    (line,) = results(jobs.bare(jobs.forked(training(end=end))).stdout)
    return [line]


def paused(jobs, *flags, **options):
    process = jobs.start(jobs.forked(training(PAUSE)), *flags, stdin=subprocess.PIPE, **options)
    read_until(process.stdout, "midway")
    return process


def assert_unharmed(result, bits):
    assert (result.status, results(result.stdout)) == (0, bits), result.stderr
    assert result.report is None or not result.errors, result.stderr


def test_two_hundred_runs_in_a_row(jobs, bits):
    """Each is a fresh fork that exits through Python's own shutdown, as a torchrun worker does."""
    text = training(end="""
for run in range(int(sys.argv[1])):
    children = []
    for number in "01":
        if not (pid := os.fork()):
            os.environ.update(RANK=number, WORLD_SIZE="2")
            torch.set_num_threads(1)
            main()
            sys.exit()
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0], run
""")  # fmt: skip
    for _ in range(8):
        result = jobs.run([*jobs.plain(text), "25"], "--timeout=30")
        assert_unharmed(result, bits * 25)


def test_the_watcher_is_killed(jobs, bits):
    process = paused(jobs)
    process.kill()
    assert results(jobs.finish(process, "\n").stdout) == bits


def test_the_watcher_is_stopped_until_the_job_is_over(jobs, bits):
    process = paused(jobs, "--timeout=5")
    process.send_signal(signal.SIGSTOP)
    print(file=process.stdin, flush=True)
    assert results(read_until(process.stdout, "result")) == bits
    process.send_signal(signal.SIGCONT)
    assert_unharmed(jobs.finish(process), [])


def test_the_stack_reader_is_killed_in_the_middle_of_a_read(jobs, bits):
    process = paused(jobs)
    ranks = [each for each in jobs.processes() if each.pid != process.pid]
    command = [*WHYHANG, "attach", str(ranks[-1].pid)]
    attach = psutil.Popen(command, env=jobs.environment(), stdout=subprocess.DEVNULL)
    kills = 0
    while kills < 3 and attach.poll() is None:
        tracers = {_tracer(rank) for rank in ranks} - {0}
        for reader in attach.children(recursive=True) if tracers else ():
            with contextlib.suppress(psutil.Error):
                reader.kill()
                kills += 1
    attach.wait(LIMIT)
    assert kills, "no read was caught in the act"
    assert_unharmed(jobs.finish(process, "\n"), bits)


def _tracer(process):
    with open(f"/proc/{process.pid}/status") as status:
        return int(status.read().partition("TracerPid:")[2].split()[0])


@pytest.mark.parametrize("room", ["64k", "4m"])
def test_the_disk_is_full(jobs, bits, room):
    """Too small for the journals from the start, or filled up midway."""
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    mount = f'mkdir run-1 && mount -t tmpfs -o size={room} none run-1 && exec "$@"'
    fill = (
        "def midway():\n    os.system('cat /dev/zero >run-1/filler 2>/dev/null')\n    time.sleep(3)"
    )
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", *WHYHANG]
    assert_unharmed(jobs.run(jobs.forked(training(fill)), whyhang=inside), bits)


def test_the_run_folder_is_deleted(jobs, bits):
    remove = "def midway():\n    __import__('shutil').rmtree('run-1', True)\n    time.sleep(4)"
    assert_unharmed(jobs.run(jobs.forked(training(remove))), bits)


@pytest.mark.parametrize("with_watcher", [True, False])
def test_the_job_is_suspended_for_longer_than_the_timeout(jobs, bits, with_watcher):
    process = paused(jobs, "--timeout=4")
    stopped = [each for each in jobs.processes() if with_watcher or each.pid != process.pid]
    for each in stopped:
        each.suspend()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(8)
    for each in stopped:
        each.resume()
    assert_unharmed(jobs.finish(process, "\n"), bits)


def test_a_rank_is_in_a_debugger_for_longer_than_the_timeout(jobs, bits):
    debug = "def midway():\n    import pdb\n    print('midway', flush=True)\n    pdb.Pdb(stdin=open(0), stdout=sys.stdout, nosigint=True).set_trace()\n    return"
    process = jobs.start(jobs.forked(training(debug)), "--timeout=3", stdin=subprocess.PIPE)
    read_until(process.stdout, "midway")
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(7)
    result = jobs.finish(process, "continue\n")
    result.stdout = result.stdout.replace("(Pdb) ", "")
    assert_unharmed(result, bits)


def test_the_machine_is_overloaded(jobs, bits):
    process = paused(jobs)
    spin = [sys.executable, "-c", "while True: pass"]
    for _ in range(8 * os.cpu_count()):
        subprocess.Popen(spin, env=jobs.environment())
    assert_unharmed(jobs.finish(process, "\n"), bits)


def test_the_clock_is_stepped(jobs, bits):
    library = jobs.folder / "stepped_clock.so"
    source = ROOT / "tests" / "stress" / "stepped_clock.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    jobs.env["LD_PRELOAD"] = str(library)
    step = """
def midway():
    for size in (2, 0):
        before = time.time()
        with open("clock", "w") as file:
            file.truncate(size)
        assert abs(time.time() - before) > 80_000
        time.sleep(3)
"""
    assert_unharmed(jobs.run(jobs.forked(training(step)), "--timeout=20"), bits)


def test_another_sitecustomize_is_in_use(jobs, bits):
    jobs.write("import builtins\nbuiltins.customised = True", "sitecustomize.py")
    jobs.env["PYTHONPATH"] = str(jobs.folder)
    result = jobs.run(jobs.forked(training(end="assert customised\nmain()")))
    assert_unharmed(result, bits)
    assert result.report["ranks"] == 2


def test_coverage_measures_the_job(jobs, bits):
    measured = """
import coverage
measure = coverage.Coverage(data_file=None, include=[__file__])
with measure.collect():
    main()
assert len(measure.get_data().lines(os.path.abspath(__file__))) > 8
"""
    assert_unharmed(jobs.run(jobs.forked(training(end=measured))), bits)


def test_the_profiler_records_the_job(jobs, bits):
    profiled = """
with torch.profiler.profile(with_stack=True, record_shapes=True, profile_memory=True) as profile:
    main()
# As bytes, since bare torch too can garble the name of a module that was imported meanwhile.
profile.export_chrome_trace(trace := f"trace-{os.getpid()}.json")
assert open(trace, "rb").read().count(b'"gloo:all_reduce"') == 20
"""
    assert_unharmed(jobs.run(jobs.forked(training(end=profiled))), bits)


def test_the_jobs_own_signal_handlers_run_and_get_no_signal_of_ours(jobs, bits):
    handled = """
got = []
for number in (signal.SIGALRM, signal.SIGURG, signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda number, frame: got.append(number))
dist.init_process_group = (lambda begin: lambda *given: (begin(*given), signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)))(dist.init_process_group)
main()
signal.setitimer(signal.ITIMER_REAL, 0)
assert set(got) == {signal.SIGALRM}
"""
    keeps_gil = "def midway():\n    sum(range(3 * 10**8))"
    impatient = patched("watcher.decision", "AFTER = 2")
    assert_unharmed(jobs.run(jobs.forked(training(keeps_gil, handled)), whyhang=impatient), bits)


def test_a_job_is_untouched_when_another_beside_it_is_ended(jobs, bits):
    healthy = paused(jobs)
    other = Jobs(jobs.folder / "other")
    other.folder.mkdir()
    assert (
        other.run(
            other.forked(script("dist.barrier() if rank else train_step(torch.ones(4, 2))"))
        ).status
        == 3
    )
    assert_unharmed(jobs.finish(healthy, "\n"), bits)


def test_whyhang_runs_inside_whyhang(jobs, bits):
    slow = "def midway():\n    for batch in DataLoader(range(60), generator=torch.Generator()):\n        time.sleep(0.1)"
    inner = [*WHYHANG, "run", "--out=inner", "--", *jobs.forked(training(slow))]
    assert_unharmed(jobs.run(inner, "--timeout=3"), bits)
    assert json.loads((jobs.folder / "inner" / "report.json").read_text())["ranks"] == 2
