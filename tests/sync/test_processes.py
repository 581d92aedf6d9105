"""`launch`, kills, and what `whyhang run` makes of a loop that does hang."""

import os
import signal
import subprocess

import psutil
import pytest
import torch

from tests.support.jobs import LIMIT, marked_line, read_until, script
from whyhang import sync

pytestmark = pytest.mark.job


def test_a_forgotten_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for call in (sync.rank, sync.Mean().compute, lambda: sync.shard([1])):
        with pytest.raises(RuntimeError, match="init_process_group"):
            call()


def test_launch_says_what_it_cannot_do():
    with pytest.raises(ValueError, match="nprocs"):
        sync.launch(print, nprocs=0)
    with pytest.raises(TypeError, match="inside the function"):
        sync.launch(print, (each for each in ()), nprocs=1)


def test_launch_raises_the_first_error_as_itself_and_ends_the_rest(capsys):
    class Local(Exception):
        pass

    def work():
        print("größe", sync.rank())
        sync.any(torch.backends.cudnn.benchmark)
        if sync.rank() == 1:
            raise Local("from afar")
        torch.distributed.barrier()

    with pytest.raises(Local, match="from afar") as caught:
        sync.launch(work, nprocs=2)
    assert 'raise Local("from afar")' in str(caught.value.__cause__)
    assert sorted(capsys.readouterr().out.splitlines()) == ["größe 0", "größe 1"]
    assert not psutil.Process().children()


def test_a_kill_during_save_leaves_the_old_checkpoint_and_no_rank(jobs):
    text = """
import os, signal
from whyhang import sync
class Slow:
    def __reduce__(self):
        print("writing", flush=True)
        signal.pause()
def work():
    sync.save("last.pt", {"epoch": 1})
    sync.save("last.pt", {"epoch": 2, "slow": Slow()})
sync.launch(work, nprocs=2)
"""
    jobs.env["TMPDIR"] = str(jobs.folder)
    with subprocess.Popen(
        jobs.plain(text), cwd=jobs.folder, env=jobs.environment(), stdout=subprocess.PIPE, text=True
    ) as caller:
        read_until(caller.stdout, "writing")
        os.kill(caller.pid, signal.SIGKILL)
        caller.communicate(timeout=LIMIT)  # until the ranks have let go of the pipe too
    assert torch.load(jobs.folder / "last.pt", weights_only=True)["epoch"] == 1


LOOP = """
from whyhang import sync
with sync.steps(DataLoader(torch.tensor({data})), model, optimizer) as loop:
    for batch in loop:{mark}
        {body}
        loop.backward(model(batch).sum())
        dist.all_reduce(batch)
"""


def test_a_raw_collective_is_explained_when_a_rank_runs_out(jobs):
    text = script(LOOP.format(data="[[1.0, 1]] * (2 + rank)", mark="  # cause", body=""))
    result = jobs.run(jobs.forked(text))
    assert result.verdict == ("uneven-inputs", [0], marked_line(text)), result.stderr
    assert "sync.Mean" in result.error["fix"]
    assert "all_reduce" in result.stderr


@pytest.mark.slow
def test_a_raw_collective_is_explained_when_a_rank_skips_it(jobs):
    body = "if not batch.any():  # cause\n            continue"
    text = script(LOOP.format(data="[[1.0, 1], [rank, 0], [1, 1]]", mark="", body=body))
    result = jobs.run(jobs.forked(text))
    assert result.verdict == ("divergent-branch", [0], marked_line(text)), result.stderr
