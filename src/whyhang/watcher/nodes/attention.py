"""When a node reads the shared folder, which a healthy job should leave alone."""

from collections.abc import Hashable

from whyhang.diagnose.waiting.doubts import SETTLED
from whyhang.watcher.nodes.inquiry import MUTE_AFTER

_IDLE_READ = MUTE_AFTER / 2 - 1
_ALERT_FOR = 3.0
_MOST_PATIENCE = 30.0


class Attention:
    def __init__(self, now: float, timeout: float | None) -> None:
        self._most = min(_MOST_PATIENCE, timeout or _MOST_PATIENCE)
        self._spells: dict[int, tuple[Hashable, float]] = {}  # the latest, by world
        self._longest: dict[Hashable, float] = {}
        self._worried_until = self._alert_until = 0.0
        self._next_read = now + _IDLE_READ

    def note_silence(self, world: int, place: Hashable, seconds: float, now: float) -> None:
        """A wait that has ended by itself before is no worry until it lasts twice as long."""
        before, lasted = self._spells.get(world, (place, 0.0))
        if before != place or seconds < lasted:
            self._longest[before] = max(lasted + SETTLED, self._longest.get(before, 0.0))
        self._spells[world] = place, seconds
        usual = self._longest.get(place, 0.0)
        if seconds >= min(max(SETTLED, 2 * usual), self._most):
            self.worry(now)

    def worry(self, now: float) -> None:
        self._worried_until = now + _ALERT_FOR

    def note_company(self, now: float) -> None:
        """A rank here has made another call among all ranks, so no node is stuck."""
        self._next_read, self._worried_until = now + _IDLE_READ, 0.0

    def stay_alert(self, now: float) -> None:
        self._alert_until = now + _ALERT_FOR

    def is_worried(self, now: float) -> bool:
        return now < self._worried_until

    def is_read_due(self, now: float) -> bool:
        is_due = now >= self._next_read or now < max(self._worried_until, self._alert_until)
        self._next_read = now + _IDLE_READ if is_due else self._next_read
        return is_due
