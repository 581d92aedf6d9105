"""A process of `in_job.py`, which is never waited for past a deadline."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_SCRIPT = Path(__file__).with_name("in_job.py")
_LONGEST_FAILURE = 120
_KILL_WAIT = 5.0  # a process that is stuck in a driver may not go at all
Answer = dict[str, Any]


class Helper:
    def __init__(
        self, python: str, role: str, given: object, settings: Mapping[str, str] | None = None
    ) -> None:
        # By runpy, so that the modules beside the script hide none of the job's.
        start = (
            "import runpy, sys; sys.path.pop(0); runpy.run_path(sys.argv.pop(1), {}, '__main__')"
        )
        self._process = subprocess.Popen(
            [python, "-c", start, str(_SCRIPT), role, json.dumps(given)],
            env={**os.environ, **(settings or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._unread = b""

    def __enter__(self) -> Helper:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_KILL_WAIT)

    def fileno(self) -> int:
        assert self._process.stdout is not None
        return self._process.stdout.fileno()

    def tell(self, message: object = None) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def read(self) -> Answer | None:
        """Once it is readable. None until a whole answer has come."""
        received = os.read(self.fileno(), 2**20)
        if not received:
            return {"failure": "crashed"}
        *lines, self._unread = (self._unread + received).split(b"\n")
        for line in lines:
            with contextlib.suppress(ValueError):  # a start-up script may print
                if isinstance(answer := json.loads(line), dict):
                    return (
                        answer | {"failure": _gist(answer["failure"])}
                        if "failure" in answer
                        else answer
                    )
        return None


def answers(helpers: Sequence[Helper], seconds: float, late: str) -> list[Answer]:
    """One from each; or the first failure alone, which is `late` if the time runs out."""
    found: dict[Helper, Answer] = {}
    deadline = time.monotonic() + seconds
    while pending := [helper for helper in helpers if helper not in found]:
        ready = select.select(pending, [], [], max(deadline - time.monotonic(), 0))[0]
        if not ready:
            return [{"failure": late}]
        for helper in ready:
            if (answer := helper.read()) is not None:
                if "failure" in answer:
                    return [answer]
                found[helper] = answer
    return [found[helper] for helper in helpers]


def _gist(message: str) -> str:
    """NCCL puts the reason last, and gloo puts its own source's path first."""
    kind, _, text = message.partition(": ")
    text = re.sub(r"\[[^\]]*\.(cc|cpp|h):\d+\] ?", "", text.rpartition("Last error:\n")[2])
    return f"{kind}: {text.strip().partition(chr(10))[0]}"[:_LONGEST_FAILURE].removesuffix(": ")
