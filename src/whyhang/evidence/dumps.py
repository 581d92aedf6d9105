"""Stacks of a process whose probe cannot answer: a thread keeps the GIL, or it is a bare fork."""

import ctypes
import platform
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from whyhang.evidence import procfs
from whyhang.model.code import Frame, Stack
from whyhang.model.process import Activity, Thread
from whyhang.probe import layout
from whyhang.probe.files import PROBE

_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}.get(platform.machine())
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_PATIENCE = 0.5
# A signal cuts a native sleep or poll short, but a lock or a child is waited for again.
_UNDISTURBED = (Activity.LOCK, Activity.RUNNING, Activity.CHILD)
_STOPPED = (Activity.STOPPED, Activity.TRACED)


def signal_for_stacks(
    pid: int,
    threads: set[int],
    dumps: Path,
    library_path: Callable[[str], str | None],
    *,
    may_disturb: bool,
) -> tuple[Thread, ...]:
    """Has faulthandler write each thread's own stack, with any frames from before a fork.

    One that does not come is left empty.
    """
    space = procfs.pid_space(pid)
    listens = procfs.catches(pid, signal.SIGURG) and procfs.has_open(pid, dumps)
    # Whether a process in a container has a handler of its own is not known.
    is_deaf = space != procfs.pid_space() or dumps.with_name(f"{pid}.{space}{layout.DEAF}").exists()
    found = []
    for thread in sorted(threads):
        activity, syscall = procfs.activity(pid, thread), procfs.syscall(pid, thread)
        safe = activity in _UNDISTURBED or procfs.is_sleeping_until(syscall)
        safe = safe or (may_disturb and activity not in _STOPPED)
        is_asked = listens and safe and not is_deaf
        found.append(
            Thread(
                thread,
                parse(_dump(pid, thread, dumps), library_path) if is_asked else (),
                is_main=thread == pid,
                activity=activity,
                native_library=procfs.library_of_syscall(pid, syscall),
                waits_for_sibling=procfs.waits_for_sibling(syscall),
            )
        )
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
