"""The program that reads one process's stacks with pystack, whose engine may crash or hang.

    python reader.py PID [--native]

Python stacks are read while the process runs on. Native ones need it stopped for a moment, so that
is done by a child, in a session of its own: whichever is killed, the process is not left stopped.
"""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

PATIENCE = 20
_MOST_FRAMES = 200


def main(pid: int, is_native: bool) -> None:
    if is_native and (child := os.fork()):
        status = os.waitpid(child, 0)[1]
        if status and Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "Tt":
            os.kill(pid, signal.SIGCONT)
        sys.exit(bool(status))
    signal.alarm(PATIENCE)
    from pystack.engine import NativeReportingMode, get_process_threads

    mode = NativeReportingMode.ALL if is_native else NativeReportingMode.OFF
    threads = get_process_threads(
        pid, stop_process=is_native, native_mode=mode, locals=not is_native
    )
    json.dump([_thread(thread) for thread in threads], sys.stdout)


def _thread(thread: Any) -> dict[str, object]:
    return {
        "os_thread_id": thread.tid,
        "owns_gil": thread.holds_the_gil > 0,
        "frames": [_frame(frame) for frame in list(thread.frames)[::-1][:_MOST_FRAMES]],
        "native": [frame.symbol[:200] for frame in thread.native_frames[-_MOST_FRAMES:]],
    }


def _frame(frame: Any) -> dict[str, object]:
    """In the form of py-spy's JSON, innermost first."""
    variables, place = frame.arguments | frame.locals, frame.code.location
    return {
        "name": frame.code.scope,
        "filename": frame.code.filename,
        "line": place.lineno,
        "columns": [place.column, place.end_column] if place.end_lineno == place.lineno else None,
        "locals": [{"name": name, "repr": text} for name, text in variables.items()],
    }


if __name__ == "__main__":
    main(int(sys.argv[1]), "--native" in sys.argv)
