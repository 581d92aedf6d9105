"""One look at the threads of another process, by pystack or else py-spy."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from whyhang.evidence import calls, frames, procfs
from whyhang.evidence.outside import reader
from whyhang.model.code import Frame
from whyhang.model.process import Thread, Value, Values

_NUMBER = re.compile(r"True|False|None|-?(\d{1,19}(\.\d+)?(e[+-]\d+)?|inf|nan)")
_OBJECT = re.compile(r"<([\w.]+) at 0x")


class _Local(msgspec.Struct):
    name: str
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    columns: tuple[int, int] | None = None
    locals: list[_Local] | None = None


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    os_thread_id: int | None = None
    owns_gil: bool = False
    native: tuple[str, ...] = ()


@dataclass(frozen=True)
class Look:
    threads: tuple[Thread, ...]  # the main one first, continued on autograd's
    keeps_gil: bool
    fingerprint: int  # of the variables of the user's frames, which are otherwise dropped


def python(pid: int, folder: str) -> Look | None:
    """The process is never stopped for this."""
    py_spy = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    seen = _run([sys.executable, "-m", reader.__name__, str(pid)]) or _run(
        [py_spy, "dump", "--json", "--locals", "--nonblocking", f"--pid={pid}"]
    )
    seen = sorted((each for each in seen if each.frames), key=lambda each: each.os_thread_id != pid)
    if not seen:
        return None
    main, *others = (_thread(pid, each, folder) for each in seen)
    helper = next(
        (t for t in others if calls.working_stack(main.stack, [t.stack]) != main.stack), None
    )
    if helper is not None:
        others.remove(helper)
        main = replace(
            helper,
            id=pid,
            is_main=True,
            stack=main.stack + helper.stack,
            values=main.values + helper.values,
        )
    own = (f for f in seen[0].frames if frames.library_of(f.filename) is None)
    variables = tuple((each.name, each.repr) for frame in own for each in frame.locals or ())
    return Look((main, *others), seen[0].owns_gil, hash(variables))


def native(pid: int) -> dict[int, tuple[str, ...]]:
    """By thread. A process that somebody else has stopped is left alone."""
    if procfs.is_stopped(pid):
        return {}
    try:
        seen = _run([sys.executable, "-m", reader.__name__, str(pid), "--native"])
    finally:
        if procfs.is_stopped(pid):  # the reader and its keeper have both been killed
            os.kill(pid, signal.SIGCONT)
    return {each.os_thread_id or 0: each.native for each in seen}


def _run(command: list[str]) -> list[_Thread]:
    with contextlib.suppress(OSError, subprocess.SubprocessError, msgspec.MsgspecError):
        done = subprocess.run(
            command, capture_output=True, timeout=2 * reader.PATIENCE, start_new_session=True
        )
        return msgspec.json.decode(done.stdout, type=list[_Thread])
    return []


def _thread(pid: int, seen: _Thread, folder: str) -> Thread:
    own_id, outermost_first = seen.os_thread_id or pid, seen.frames[::-1]
    stack, syscall = (
        tuple(_frame(each, folder) for each in outermost_first),
        procfs.syscall(pid, own_id),
    )
    own = [frame.function for frame in stack if frame.library is None]
    return Thread(
        own_id,
        stack,
        name=own[0] if own else "",
        is_main=own_id == pid,
        daemon=not own,  # which cannot be read; but those of libraries nearly all are
        values=tuple(_values(each) for each in outermost_first),
        activity=procfs.activity(pid, own_id),
        native_library=procfs.library_of_syscall(pid, syscall),
        waits_for_sibling=procfs.waits_for_sibling(syscall),
    )


def _frame(seen: _Frame, folder: str) -> Frame:
    file = seen.filename if seen.filename.startswith("<") else os.path.join(folder, seen.filename)
    frame = frames.frame(os.path.normpath(file), seen.name, seen.line)
    if not seen.columns or not seen.columns[1]:
        return frame
    return replace(frame, end_line=seen.line, column=seen.columns[0], end_column=seen.columns[1])


def _values(seen: _Frame) -> Values:
    """Numbers, flags and types only."""
    found = {}
    for each in seen.locals or ():
        text = each.repr or ""
        if _NUMBER.fullmatch(text):
            found[each.name] = Value("float" if "." in text else "int", text)
        elif kind := _OBJECT.match(text):
            found[each.name] = Value(kind[1])
    return found
