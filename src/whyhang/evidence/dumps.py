"""Stacks of a process whose probe cannot answer, since one of its threads keeps the GIL."""

import ctypes
import platform
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from whyhang.evidence import procfs
from whyhang.evidence.journal import own_part
from whyhang.model.code import Frame, Stack
from whyhang.model.process import Activity, Thread
from whyhang.probe import layout
from whyhang.probe.files import PROBE

_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}.get(platform.machine())
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_PATIENCE = 0.5
# A signal cuts a native sleep or poll short, but a lock is waited for again.
_UNDISTURBED = (Activity.LOCK, Activity.RUNNING)
_STOPPED = (Activity.STOPPED, Activity.TRACED)


def signal_for_stacks(
    pid: int,
    threads: set[int],
    dumps: Path,
    library_path: Callable[[str], str | None],
    *,
    may_disturb: bool,
) -> tuple[Thread, ...]:
    """Has faulthandler write each thread's own stack. One that does not come is left empty."""
    listens = procfs.catches(pid, signal.SIGURG) and procfs.has_open(pid, dumps)
    listens = listens and not dumps.with_name(f"{pid}{layout.DEAF}").exists()
    found = []
    for thread in sorted(threads):
        activity = procfs.activity(pid, thread)
        safe = activity in _UNDISTURBED or (may_disturb and activity not in _STOPPED)
        stack = parse(_dump(pid, thread, dumps), library_path) if listens and safe else ()
        found.append(Thread(thread, own_part(stack), is_main=thread == pid, activity=activity))
    return tuple(found)


def parse(dump: str, library_path: Callable[[str], str | None]) -> Stack:
    text = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), dump)
    frames = (
        Frame(file, name, library_path(file), int(line))
        for file, line, name in _FRAME.findall(text)
    )
    return tuple(frame for frame in frames if not frame.file.startswith(PROBE))[::-1]


def _dump(pid: int, thread: int, dumps: Path) -> str:
    if _TGKILL is None:
        return ""
    with dumps.open() as file:
        file.seek(0, 2)
        if ctypes.CDLL(None).syscall(_TGKILL, pid, thread, int(signal.SIGURG)) != 0:
            return ""
        text, deadline = "", time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.03)
            more = file.read()
            if text and not more:
                break
            text += more
        return text
