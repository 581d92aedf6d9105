"""A thread that answers the watcher's requests for stacks, and notices if the watcher dies."""

import _thread
import faulthandler
import fcntl
import itertools
import json
import mmap
import os
import signal
import sys
from collections.abc import Callable
from time import sleep

from . import layout, queues, threads
from .files import user_modules
from .guard import Guard, say
from .journal import Journal

_POLL = 0.2
_POLLS_PER_CHECK = 10


class Agent:
    def __init__(self, journal: Journal, guard: Guard, switch_off: Callable[[], None]) -> None:
        self._journal, self._guard, self._switch_off = journal, guard, switch_off
        self._control = os.path.join(journal.folder, layout.CONTROL)

    def install(self) -> None:
        with open(self._control, "rb") as file:
            self._requests = mmap.mmap(file.fileno(), layout.REQUEST.size, prot=mmap.PROT_READ)
        if signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
            # For when a thread keeps the GIL. Dumping all threads would crash a busy process.
            dumps = os.open(
                os.path.join(self._journal.folder, layout.DUMPS), os.O_WRONLY | os.O_APPEND
            )
            faulthandler.register(signal.SIGURG, dumps, all_threads=False)
        self.start()

    def start(self) -> None:
        # Not a threading.Thread, which programs that count or join their threads would see.
        _thread.start_new_thread(self._guard(self._serve), ())

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        answered = layout.REQUEST.unpack(self._requests[:])[0]
        is_deaf = False
        for poll in itertools.count(1):
            if not is_deaf and (is_deaf := signal.getsignal(signal.SIGURG) != signal.SIG_DFL):
                open(self._own_file(layout.DEAF), "w").close()
            sleep(_POLL)
            request, in_full = layout.REQUEST.unpack(self._requests[:])
            if request != answered and (in_full or self._journal.introduced):
                self._answer(request, in_full)
            answered = request
            if poll % _POLLS_PER_CHECK == 0 and not self._watcher_lives():
                self._switch_off()
                if self._journal.ring is not None:
                    say("is no longer watched, since whyhang has stopped")
                return

    def _answer(self, request: int, in_full: bool) -> None:
        answer = {
            "request": request,
            "identity": self._journal.identity(),
            "threads": threads.sight(with_values=in_full),
            "modules": user_modules() if in_full else {},
            "fault_tolerant": "torchft" in sys.modules,
            "queues": queues.read() if self._journal.ring is not None else {},
        }
        path = self._own_file(layout.ANSWER)
        with open(path + "~", "w") as file:
            file.write(json.dumps(answer))
        os.replace(path + "~", path)

    def _own_file(self, suffix: str) -> str:
        return os.path.join(self._journal.folder, f"{os.getpid()}{suffix}")

    def _watcher_lives(self) -> bool:
        """The watcher holds a lock on the control file for as long as it lives."""
        try:
            with open(self._control, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False
