"""`whyhang doctor`, with real trials."""

import json
import re
import subprocess

import pytest

from tests.support.jobs import LIMIT, PYTHON, WHYHANG, read_until, wait_until
from tests.support.programs import patched

pytestmark = pytest.mark.job
DOCTOR = ["doctor", f"--python={PYTHON}"]
HANGS_BUT_ON_LOOPBACK = """
import os, signal, sys
if "rank" in sys.orig_argv and os.environ["GLOO_SOCKET_IFNAME"] != "lo":
    print("{}", flush=True)
    signal.pause()
"""


@pytest.mark.versions
def test_an_interface_that_does_not_exist_gets_a_value_that_works(jobs):
    jobs.env |= {"GLOO_SOCKET_IFNAME": "nowhere0", "CUDA_VISIBLE_DEVICES": ""}
    broken = jobs.bare([*WHYHANG, *DOCTOR])
    assert broken.returncode == 3, broken
    jobs.env["GLOO_SOCKET_IFNAME"] = re.search(r"export GLOO_SOCKET_IFNAME=(\S+)", broken.stdout)[1]
    mended = jobs.bare([*WHYHANG, *DOCTOR])
    assert (mended.returncode, "NCCL was not tried" in mended.stdout) == (0, True), mended
    assert not jobs.processes()


def with_hanging_trials(jobs):
    jobs.write(HANGS_BUT_ON_LOOPBACK, "sitecustomize.py")
    jobs.env |= {
        "PYTHONPATH": str(jobs.folder),
        "GLOO_SOCKET_IFNAME": "nowhere0",
        "CUDA_VISIBLE_DEVICES": "",
    }


@pytest.mark.slow
def test_a_trial_that_hangs_is_ended_at_its_limit(jobs):
    with_hanging_trials(jobs)
    result = jobs.bare(
        [*patched("doctor.checkup", "_LIMITS['gloo'] = 4"), *DOCTOR, "--format=json"]
    )
    trials = json.loads(result.stdout)["trials"]
    assert [(each["setting"], each["failure"]) for each in trials] == [
        ("", "hung for 4 s while connecting"),
        ("GLOO_SOCKET_IFNAME=lo", ""),
    ]
    assert not jobs.processes()


def test_killing_doctor_takes_its_processes_along(jobs):
    announce = "_Checkup._try = lambda *_: (print('courier is up', flush=True), input())"
    process = subprocess.Popen(
        [*patched("doctor.checkup", announce), *DOCTOR],
        env=jobs.environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
    )  # fmt: skip
    read_until(process.stdout, "courier is up")
    (courier,) = (each for each in jobs.processes() if each.pid != process.pid)
    process.kill()
    process.wait(LIMIT)
    wait_until(lambda: courier not in jobs.processes())
