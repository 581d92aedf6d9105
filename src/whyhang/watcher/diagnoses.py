"""Diagnoses run beside the watch, so that signals, `--timeout` and ending a job wait for none."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence

from msgspec.structs import replace

from whyhang.diagnose.causes import inconclusive
from whyhang.diagnose.verdict import diagnose
from whyhang.model.finding import Finding
from whyhang.model.snapshot import Snapshot, World

# Seconds, for a slow machine or a loop that the stages' own budgets do not count.
PATIENCE = 45.0
_GRACE = 2.0  # for one that is called off to give what it has
Then = Callable[[Sequence[Finding]], object]


class _Diagnosis:
    """It tries the source, then the calls alone, and at worst says that the job stood still."""

    def __init__(self, snapshot: Snapshot, world: World, then: Then) -> None:
        # The watcher goes on adding to these.
        self._snapshot = replace(
            snapshot, sources={**snapshot.sources}, libraries={**snapshot.libraries}
        )
        self._world, self.then = world, then
        self.deadline = time.monotonic() + PATIENCE
        self._findings: Sequence[Finding] | None = None
        self._threads = [self._start(self._snapshot, "")]

    def _start(self, snapshot: Snapshot, note: str) -> threading.Thread:
        def run() -> None:
            found = diagnose(snapshot, self._world, lambda: time.monotonic() >= self.deadline)
            self._findings = [each.with_note(note) for each in found] if note else found

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread

    def result(self, seconds: float) -> Sequence[Finding] | None:
        self._threads[-1].join(seconds)
        late = time.monotonic() - self.deadline
        if self._findings is None and late >= _GRACE and len(self._threads) == 1:
            note = "whyhang ran out of time while reading the source, so this rests on the calls"
            self._threads.append(self._start(replace(self._snapshot, sources={}), note))
        if self._findings is None and late >= _GRACE * (2 + len(self._world.ranks) / 1000):
            return inconclusive.out_of_time(self._world)
        return self._findings


class Diagnoses:
    """What is to be done with a result is done on the watch's own thread, in `collect`."""

    def __init__(self) -> None:
        self._pending: dict[Hashable, _Diagnosis] = {}
        self._afterwards: list[Callable[[], object]] = []

    def __contains__(self, key: Hashable) -> bool:
        return key in self._pending

    def __bool__(self) -> bool:
        return bool(self._pending)

    def start(self, key: Hashable, snapshot: Snapshot, world: World, then: Then) -> None:
        """It replaces one of the same key."""
        self.cancel(key)
        self._pending[key] = _Diagnosis(snapshot, world, then)

    def cancel(self, key: Hashable) -> None:
        if diagnosis := self._pending.pop(key, None):
            diagnosis.deadline = 0.0

    def hurry(self, seconds: float) -> None:
        for diagnosis in self._pending.values():
            diagnosis.deadline = min(diagnosis.deadline, time.monotonic() + seconds)

    def afterwards(self, act: Callable[[], object]) -> None:
        """Once none is pending."""
        self._afterwards.append(act)
        self.collect()

    def collect(self, seconds: float = 0.0) -> None:
        """In the order in which they were started, waiting so long for each."""
        for key, diagnosis in list(self._pending.items()):
            if (findings := diagnosis.result(seconds)) is None:
                return
            if self._pending.pop(key, None):
                diagnosis.then(findings)
        while self._afterwards and not self._pending:
            self._afterwards.pop(0)()
