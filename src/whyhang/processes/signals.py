"""Takes signals at moments of our choosing, with their sender."""

import signal
from dataclasses import dataclass

_MEANT_FOR_THE_JOB = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_FROM_KERNEL = 0x80


@dataclass(frozen=True)
class Received:
    number: signal.Signals
    from_terminal: bool  # then the job, which shares the terminal, has got it too


class Signals:
    """From here on, they arrive only through `wait`."""

    def __init__(self) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        heeded = (each for each in _MEANT_FOR_THE_JOB if signal.getsignal(each) != signal.SIG_IGN)
        self._heard = {signal.SIGCHLD, *heeded}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._heard)

    def close(self) -> None:
        while signal.sigtimedwait(self._heard, 0):
            pass
        self.unblock()

    def unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def wait(self, seconds: float) -> Received | None:
        """Returns early when a signal comes or a child ends."""
        info = signal.sigtimedwait(self._heard, seconds)
        if info is None or info.si_signo not in _MEANT_FOR_THE_JOB:
            return None
        keyed = info.si_code == _FROM_KERNEL and info.si_signo in (signal.SIGINT, signal.SIGQUIT)
        return Received(signal.Signals(info.si_signo), from_terminal=keyed)
