"""`whyhang attach`, on jobs that were started bare."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.jobs import LIMIT, WHYHANG, marked_line, read_until, script
from whyhang.evidence.outside import jobs as finding_jobs
from whyhang.evidence.outside import reader
from whyhang.evidence.outside.jobs import Member

EARLY_STOP = """
def fit():
    for batch in DataLoader(torch.full((4, 2), float(rank))):
        score = train_step(batch).item()
        if score < 0.5:  # cause
            break
    print("ready", flush=True)
    dist.barrier()
fit()
"""


def started(jobs, command, **options):
    process = subprocess.Popen(
        command,
        cwd=jobs.folder,
        env=jobs.environment(),
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )
    read_until(process.stdout, "ready")
    return process


def attach(jobs, pid, *, before=()):
    done = jobs.bare([*before, *WHYHANG, "attach", str(pid), "--format=json"])
    report = json.loads(done.stdout)
    assert done.returncode == 3 * any(f["severity"] == "error" for f in report["findings"])
    assert not [each for each in jobs.processes() if "stop" in each.status()]
    return report["findings"]


@pytest.mark.job
@pytest.mark.versions
def test_a_deadlock_is_explained_from_any_process_and_with_any_right(jobs):
    text = script(EARLY_STOP)
    launcher = started(jobs, jobs.torchrun(text))
    rank = psutil.Process(launcher.pid).children()[1]
    (finding,) = attach(jobs, rank.pid)
    assert (finding["kind"], finding["culprits"]) == ("divergent-branch", [0])
    assert (finding["cause"]["line"], finding["proven"]) == (marked_line(text), False)

    powerless = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    if shutil.which("setpriv") and jobs.bare([*powerless, "true"]).returncode == 0:
        (finding,) = attach(jobs, launcher.pid, before=powerless)
        assert finding["kind"] == "inconclusive"
        assert all(word in finding["fix"] for word in ("docker", "Kubernetes", "ptrace_scope"))
    assert launcher.poll() is None


@pytest.mark.job
@pytest.mark.slow
def test_a_rank_that_is_slow_is_no_error_and_outlives_readers_that_are_killed(jobs):
    text = script("""
    def evaluate():
        print("ready", flush=True)
        for batch in DataLoader(torch.ones(100_000, 2)):
            time.sleep(0.05)
            if os.path.exists("enough"):
                break
    if rank == 0:
        evaluate()
    dist.barrier()
    """)
    launcher = started(jobs, jobs.forked(text))
    (finding,) = attach(jobs, launcher.pid)
    assert (finding["kind"], finding["severity"], finding["culprits"]) == (
        "straggler",
        "warning",
        [0],
    )

    waiting = psutil.Process(launcher.pid).children()[1]
    keeper = psutil.Popen([WHYHANG[0], "-m", reader.__name__, str(waiting.pid), "--native"])
    while "stop" not in waiting.status() and keeper.poll() is None:
        pass
    for child in keeper.children() if keeper.poll() is None else ():
        child.send_signal(signal.SIGKILL)
    keeper.wait(LIMIT)
    (jobs.folder / "enough").touch()
    assert launcher.wait(LIMIT) == 0


def test_processes_are_grouped_into_jobs_by_descent_and_by_meeting_place():
    port = {"MASTER_PORT": "5", "RANK": "0", "WORLD_SIZE": "2"}
    every = finding_jobs.grouped([
        Member(10, (2, 1), ("python", "torchrun")),
        Member(11, (10, 2, 1), environment=port, has_group=True),
        Member(12, (11, 10, 2, 1), environment=port),
        Member(20, (3, 1), environment=port, has_group=True),
        Member(21, (4, 1), environment=port, has_group=True),
        Member(30, (5, 1), ("python", "unrelated.py")),
    ])  # fmt: skip

    def pids(*arguments):
        return [[m.pid for m in job] for job in finding_jobs.chosen(every, *arguments)]

    assert pids(None) == [[10, 11, 12], [20, 21]]
    assert pids(12) == pids(2) == pids(99, (11, 10, 2, 1)) == [[10, 11, 12]]
    assert pids(98, (1,)) == []
