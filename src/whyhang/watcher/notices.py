"""Diagnoses of silences that prove nothing, which are taken back if the job moves on."""

from collections.abc import Hashable
from dataclasses import dataclass

from whyhang.diagnose.stall import Stall
from whyhang.model import words
from whyhang.model.finding import Finding
from whyhang.watcher.verdicts import Verdicts

AFTER = 60.0
SOONEST = 45.0  # for ranks that agree, so that they are told within the minute
_FAR_LONGER = 3


def after(stall: Stall) -> float:
    return min(SOONEST, AFTER) if (stall.agreed_for or 0.0) >= SOONEST else AFTER


class Longest:
    """A wait that has once ended by itself is announced again only when it lasts far longer."""

    def __init__(self) -> None:
        self._by_place: dict[Hashable, float] = {}

    def note(self, place: Hashable, lasted: float) -> None:
        self._by_place[place] = max(lasted, self._by_place.get(place, 0.0))

    def is_outlasted(self, place: Hashable, seconds: float, least: float) -> bool:
        return seconds >= max(least, _FAR_LONGER * self._by_place.get(place, 0.0))


@dataclass
class _Notice:
    place: Hashable
    lasted: float
    displaced: list[Finding]


class Notices:
    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._standing: dict[int, _Notice] = {}
        self._longest = Longest()

    @property
    def worlds(self) -> list[int]:
        return list(self._standing)

    def is_due(self, world: int, place: Hashable, seconds: float, least: float) -> bool:
        if notice := self._standing.get(world):
            if seconds >= notice.lasted:
                notice.lasted = seconds
                return False
            self.withdraw(world)
        return self._longest.is_outlasted(place, seconds, least)

    def post(self, world: int, place: Hashable, seconds: float) -> None:
        """To be called before the diagnosis is recorded."""
        self._standing[world] = _Notice(place, seconds, self._verdicts.of(world))

    def withdraw(self, world: int) -> None:
        if notice := self._standing.pop(world, None):
            self._longest.note(notice.place, notice.lasted)
            self._verdicts.record(world, notice.displaced)
            lasted = words.duration(notice.lasted)
            self._verdicts.say(
                f"the job has moved on after {lasted}; the notice above is withdrawn"
            )

    def supersede(self, world: int) -> bool:
        """Tells whether a notice was standing."""
        return self._standing.pop(world, None) is not None
