"""Runs the user's command as if whyhang were not there: same terminal, files and signals."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_PASSED_ON = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_SET_CHILD_SUBREAPER = 36
_FROM_KERNEL = 0x80


@dataclass(frozen=True)
class Received:
    number: signal.Signals
    from_terminal: bool  # then the job, which shares the terminal, has got it too


class Command:
    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        """Raises OSError if it cannot start. From here on, signals arrive only through `wait`."""
        # Orphans become our children, so that ranks in sessions of their own can still be found.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._heard = {
            signal.SIGCHLD,
            *(s for s in _PASSED_ON if signal.getsignal(s) != signal.SIG_IGN),
        }
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._heard)
        self.status: int | None = None  # as a shell gives it
        try:
            self._process = subprocess.Popen(
                words, env=environment, close_fds=False, preexec_fn=self._unblock
            )
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        while signal.sigtimedwait(self._heard, 0):
            pass
        self._unblock()

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def wait(self, seconds: float) -> Received | None:
        """Returns early when a signal comes or a child ends."""
        info = signal.sigtimedwait(self._heard, seconds)
        if info is None or info.si_signo not in _PASSED_ON:
            return None
        keyed = info.si_code == _FROM_KERNEL and info.si_signo in (signal.SIGINT, signal.SIGQUIT)
        return Received(signal.Signals(info.si_signo), from_terminal=keyed)

    def reap(self) -> dict[int, int]:
        """Collects the children that have ended, with their statuses, negative for a signal."""
        ended: dict[int, int] = {}
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        if (code := ended.get(self._process.pid)) is not None and self.status is None:
            self._process.returncode = code
            self.status = 128 - code if code < 0 else code
        return ended

    def pass_on(self, received: Received) -> None:
        if self.status is None and not received.from_terminal:
            os.kill(self._process.pid, received.number)
