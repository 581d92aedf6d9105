"""The kernel's end of the line to the watcher: cells go out, and verdicts come back to be shown.

The cells travel on a socket, not through the run folder, since people type secrets into them.
"""

import _thread
import contextlib
import json
import linecache
import select
import socket
import sys
import threading
from typing import Any

from whyhang.probe import layout

_POLL = 0.2
_PATIENCE = 5.0


def kernel_shell() -> Any:
    """IPython's shell, if that is what runs this process."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


class Notebook:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._line, self.far_end = socket.socketpair()
        self._sent: dict[str, str] = {}
        self._lock, self._caught_up = threading.Lock(), threading.Event()

    def connect(self) -> None:
        self.far_end.close()
        self._shell.events.register("post_run_cell", self._after_cell)
        # The kernel ties a threading.Thread's output to the cell that started it, for good.
        _thread.start_new_thread(self._relay, ())

    def _relay(self) -> None:
        pending = b""
        with contextlib.suppress(OSError):
            while True:
                self._send_cells()
                if not select.select([self._line], [], [], _POLL)[0]:
                    continue
                if not (received := self._line.recv(2**16)):
                    break
                whole, newline, pending = (pending + received).rpartition(b"\n")
                self._show((whole + newline).decode(errors="replace"))
        self._shell.events.unregister("post_run_cell", self._after_cell)

    def _show(self, text: str) -> None:
        sys.stderr.write(text.replace(layout.CAUGHT_UP, ""))
        sys.stderr.flush()
        if layout.CAUGHT_UP in text:
            self._caught_up.set()

    def _send_cells(self) -> None:
        for file in list(linecache.cache):
            name = self._shell.compile.format_code_name(file)
            if name is not None and self._sent.get(file) != (label := " ".join(name)):
                self._sent[file] = label
                self._send([file, label, "".join(linecache.getlines(file))])

    def _send(self, message: object) -> None:
        with self._lock:
            self._line.sendall(json.dumps(message).encode() + b"\n")

    def _after_cell(self, result: Any) -> None:
        """The verdict on a cell that crashed or was interrupted belongs in that cell's output."""
        if result is not None and result.error_in_exec is not None:
            self._caught_up.clear()
            with contextlib.suppress(OSError):
                self._send(None)
                self._caught_up.wait(_PATIENCE)
