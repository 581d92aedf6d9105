"""How long each rank has gone without progress, and when that is long enough to speak up."""

from collections.abc import Iterable

_LONGEST_TICK = 2.0  # a longer gap means that we were suspended, probably along with the job


class Silence:
    """A clock that runs only while the job could be making progress."""

    def __init__(self, now: float) -> None:
        self._last_tick = now
        self.elapsed = 0.0
        self._progress: dict[int, float] = {}
        self._latest = 0.0

    def tick(self, now: float, *, paused: bool) -> None:
        if not paused:
            self.elapsed += min(now - self._last_tick, _LONGEST_TICK)
        self._last_tick = now

    def progress(self, pids: Iterable[int] = ()) -> None:
        self._latest = self.elapsed
        self._progress.update(dict.fromkeys(pids, self.elapsed))

    def of(self, pid: int) -> float:
        return self.elapsed - self._progress.setdefault(pid, self.elapsed)

    @property
    def of_job(self) -> float:
        return self.elapsed - self._latest
