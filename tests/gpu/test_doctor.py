"""`whyhang doctor`, with real trials of NCCL."""

import json

import pytest

from tests.gpu.support import virtual_only
from tests.support.jobs import PYTHON, WHYHANG
from tests.support.programs import patched

pytestmark = [pytest.mark.gpu, pytest.mark.job]
DOCTOR = ["doctor", f"--python={PYTHON}", "--format=json"]


def test_a_healthy_machine_takes_one_trial_of_each_backend(jobs):
    report = json.loads(jobs.bare([*WHYHANG, *DOCTOR]).stdout)
    trials = [(each["backend"], each["passed"]) for each in report["trials"]]
    assert (trials, report["findings"]) == ([("gloo", True), ("nccl", True)], [])


@virtual_only
def test_the_setting_that_nccl_needs_is_found(jobs):
    jobs.env |= {"VGPU_NEEDS": "NCCL_P2P_DISABLE=1", "CUDA_VISIBLE_DEVICES": "0,1"}
    done = jobs.bare([*patched("doctor.checkup", "_LIMITS['nccl'] = 5"), *DOCTOR])
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["proven"]) == (3, True)
    assert "    export NCCL_P2P_DISABLE=1\n" in finding["fix"]
    assert not jobs.processes()


@virtual_only
def test_a_first_init_may_take_longer_than_a_transfer(jobs):
    slow = """
import sys, time
if "rank" in sys.orig_argv and '"nccl"' in sys.orig_argv[-1]:
    import torch.distributed as dist
    init = dist.init_process_group
    dist.init_process_group = lambda *given, **named: (time.sleep(8), init(*given, **named))
"""
    jobs.write(slow, "sitecustomize.py")
    jobs.env |= {"PYTHONPATH": str(jobs.folder), "CUDA_VISIBLE_DEVICES": "0,1"}
    done = jobs.bare([*patched("doctor.checkup", "_LIMITS['nccl'] = 5"), *DOCTOR])
    assert [each["passed"] for each in json.loads(done.stdout)["trials"]] == [True, True]
