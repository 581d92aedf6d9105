"""The programs in examples/, run as their readers would."""

import signal
import subprocess

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.jobs import LIMIT, read_until
from tests.sync.examples import FOLDER, assert_learns, assert_notebook_learns, command

pytestmark = pytest.mark.job


@pytest.mark.slow
def test_mixed_precision_logs_histograms_through_an_overflow(jobs):
    assert_learns(jobs.run(command("mixed_precision", 2)), 2)
    events = EventAccumulator(str(jobs.folder / "runs" / "mixed_precision")).Reload()
    assert events.Scalars("loss scale")[0].value < 2**24
    assert "gradients/0.weight" in events.Tags()["histograms"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        (name, ranks)
        for name in ("mixed_precision", "segmentation", "custom_operator")
        for ranks in (1, 3)
    ]
    + [("grid_search", 2), ("grid_search", 3)],
)
def test_each_script_learns_on_the_other_numbers_of_ranks(jobs, name, ranks):
    assert_learns(jobs.run(command(name, ranks)), ranks)


@pytest.mark.slow
def test_grid_search_keeps_the_best_trial_and_not_the_last(jobs):
    assert_learns(jobs.run(command("grid_search", 1)), 1)
    best = torch.load(jobs.folder / "runs" / "grid_search" / "best.pt", weights_only=True)
    assert (best["width"], best["lr"]) != (128, 0.1)


@pytest.mark.slow
def test_custom_operator_under_torchrun(jobs):
    assert_learns(jobs.run(jobs.torchrun((FOLDER / "custom_operator.py").read_text(), 2)), 2)


@pytest.mark.slow
def test_segmentation_resumes_after_a_kill_to_the_same_weights(jobs):
    assert_learns(jobs.run(command("segmentation", 2, "--out=unbroken")), 2)
    again = command("segmentation", 2, "--out=broken")
    environment = jobs.environment() | {"TMPDIR": str(jobs.folder)}
    with subprocess.Popen(
        again, cwd=jobs.folder, env=environment, stderr=subprocess.PIPE, text=True
    ) as first:
        read_until(first.stderr, " 5/")
        first.send_signal(signal.SIGKILL)
        first.communicate(timeout=LIMIT)
    assert "resuming after epoch" in jobs.bare(again).stdout
    for name in ("last.pt", "best.pt"):
        files = (jobs.folder / run / name for run in ("unbroken", "broken"))
        models = (torch.load(file, weights_only=True)["model"] for file in files)
        torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.slow
def test_the_notebook_learns_features_in_a_real_kernel(jobs):
    assert_notebook_learns(jobs)
