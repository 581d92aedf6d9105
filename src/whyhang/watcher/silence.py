"""How long each rank has gone without progress, and when that is long enough to speak up."""

from collections.abc import Iterable

from whyhang.diagnose.job import Job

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


def silent_for(job: Job) -> float:
    """The time without progress in the whole world, or in a wait and all the ranks behind it."""
    quiet = {number: rank.quiet_for for number, rank in job.ranks.items()}
    spells = [min(quiet.values(), default=0.0)]
    waiters: dict[frozenset[int], float] = {}  # ranks that need the same peers count as one
    for number, wait in job.waits.items():
        if wait.needs and job.ranks[number].process.alive:
            waiters[wait.needs] = max(quiet[number], waiters.get(wait.needs, 0.0))
    for needs, longest in waiters.items():
        reached, pending = {needs}, [needs]
        while pending:
            onward = {job.waits[peer].needs for peer in pending.pop() if peer in job.waits}
            pending += onward - reached
            reached |= onward
        spells.append(min(longest, *(quiet.get(peer, 0.0) for each in reached for peer in each)))
    return max(spells)
