"""Runs real jobs under the real command. WHYHANG_TEST_PYTHON names another Python for the jobs."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import psutil

from whyhang.model.finding import Edit
from whyhang.source import edits

PYTHON = os.environ.get("WHYHANG_TEST_PYTHON", sys.executable)
WHYHANG = [sys.executable, "-m", "whyhang"]
LAUNCH = str(Path(__file__).with_name("launch.py"))
ROOT = Path(__file__).parents[2]
LIMIT = 120
IMPORTS = """\
import concurrent.futures, contextlib, datetime, os, queue, signal, sys, threading, time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset
"""
SET_UP = """\
dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(nn.Linear(2, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def train_step(batch):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
    return batch.mean()

"""


def checked(report):
    """Every report that a test reads is held to the published schema."""
    jsonschema.validate(report, json.loads((ROOT / "docs" / "report.schema.json").read_text()))
    return report


def script(body):
    """The body with the usual imports and, unless it makes its own group, a model to train."""
    body = textwrap.dedent(body)
    return "\n".join((IMPORTS, "" if "init_process_group" in body else SET_UP, body))


def slug(name):
    return re.sub(r"\W+", "-", name.lower())


def marked_line(text, mark="# cause"):
    (line,) = (number for number, each in enumerate(text.split("\n"), 1) if each.endswith(mark))
    return line


@functools.cache
def gpus():
    count = "import torch; print(torch.cuda.device_count() * torch.distributed.is_nccl_available())"
    return int(subprocess.check_output([PYTHON, "-c", count])) if shutil.which("nvidia-smi") else 0


def torch_release():
    code = "from importlib.metadata import version; print(version('torch'))"
    return tuple(map(int, subprocess.check_output([PYTHON, "-c", code]).split(b".")[:2]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def errors(self):
        return [finding for finding in self.report["findings"] if finding["severity"] == "error"]

    @property
    def error(self):
        assert len(self.errors) == 1, self.stderr
        return self.errors[0]

    @property
    def verdict(self):
        cause = self.error["cause"]
        return self.error["kind"], self.error["culprits"], cause and cause["line"]

    def assert_healthy(self, ranks=2):
        assert (self.status, self.report["findings"], self.report["ranks"]) == (0, [], ranks), (
            self.stderr
        )
        assert "stopped watching" not in self.stderr


class Jobs:
    """One folder's jobs. Each process carries a token, by which strays are found and ended."""

    def __init__(self, folder):
        self.folder, self._token, self._runs = Path(folder), uuid.uuid4().hex, 0
        self.env = {}

    def write(self, text, name="train.py"):
        (self.folder / name).write_text(text)
        return name

    def forked(self, text, ranks=2):
        return [PYTHON, LAUNCH, str(ranks), self.write(text)]

    def one_after_another(self, texts, ranks=2):
        """Several jobs for the price of one import of torch."""
        names = [self.write(text, f"{slug(name)}.py") for name, text in texts.items()]
        return [PYTHON, LAUNCH, str(ranks), *names]

    def torchrun(self, text, ranks=2, *flags):
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return [
            PYTHON,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            *address,
            *flags,
            self.write(text),
        ]

    def plain(self, text):
        return [PYTHON, self.write(text)]

    def environment(self):
        return (
            os.environ
            | {
                "WHYHANG_TEST_JOB": self._token,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free_port()),
                "GLOO_SOCKET_IFNAME": "lo",
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": "1",
                "HF_HUB_OFFLINE": "1",
                "PYTHONDONTWRITEBYTECODE": "",
            }
            | self.env
        )

    @property
    def out(self):
        return self.folder / f"run-{self._runs}"

    def start(self, command, *flags, whyhang=WHYHANG, **options):
        self._runs += 1
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        } | options
        return subprocess.Popen(
            [*whyhang, "run", "--out", str(self.out), *flags, "--", *command],
            cwd=self.folder, env=self.environment(), text=True, start_new_session=True, **options,
        )  # fmt: skip

    def finish(self, process, stdin=None, limit=LIMIT):
        stdout, stderr = process.communicate(stdin, timeout=limit)
        return Result(process.returncode, stdout, stderr, self.report())

    def run(self, command, *flags, limit=LIMIT, **options):
        result = self.finish(self.start(command, *flags, **options), limit=limit)
        assert "bug of its own" not in result.stderr
        assert not self.processes(), "processes were left behind"
        return result

    def bare(self, command):
        return subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment(),
            capture_output=True,
            text=True,
            timeout=LIMIT,
        )

    def report(self):
        path = self.out / "report.json"
        return checked(json.loads(path.read_text())) if path.exists() else None

    def mended(self, finding, name="train.py"):
        """The script with the finding's edits applied, just as they are printed."""
        changes = [
            Edit(e["file"], e["line"], tuple(e["old"]), tuple(e["new"])) for e in finding["edits"]
        ]
        assert changes, finding["fix"]
        return edits.apply((self.folder / name).read_text(), changes)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("WHYHANG_TEST_JOB") == self._token:
                    found.append(process)
        return found

    def clean_up(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)


def read_until(stream, text):
    """Blocks until a line with the text comes, and returns all that was read."""
    seen = ""
    for line in stream:
        seen += line
        if text in line:
            return seen
    raise AssertionError(f"{text!r} never came in:\n{seen}")


def wait_until(has_happened):
    """For an event that gives no signal."""
    deadline = time.monotonic() + LIMIT
    while not has_happened():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
