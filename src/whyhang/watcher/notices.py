"""Diagnoses of silences that prove nothing, which are taken back if the job moves on."""

from collections.abc import Hashable
from dataclasses import dataclass

from whyhang.model import words
from whyhang.model.finding import Finding
from whyhang.watcher.verdicts import Verdicts

_FAR_LONGER = 3


@dataclass
class _Notice:
    place: Hashable
    lasted: float
    displaced: list[Finding]


class Notices:
    def __init__(self, verdicts: Verdicts, after: float) -> None:
        self._verdicts, self._after = verdicts, after
        self._standing: dict[int, _Notice] = {}
        self._longest: dict[Hashable, float] = {}

    @property
    def worlds(self) -> list[int]:
        return list(self._standing)

    def is_due(self, world: int, place: Hashable, seconds: float) -> bool:
        """A wait that has once ended by itself is announced again only when it lasts far longer."""
        if notice := self._standing.get(world):
            if seconds >= notice.lasted:
                notice.lasted = seconds
                return False
            self.withdraw(world)
        return seconds >= max(self._after, _FAR_LONGER * self._longest.get(place, 0.0))

    def post(self, world: int, place: Hashable, seconds: float) -> None:
        """To be called before the diagnosis is recorded."""
        self._standing[world] = _Notice(place, seconds, self._verdicts.of(world))

    def withdraw(self, world: int) -> None:
        if notice := self._standing.pop(world, None):
            self._longest[notice.place] = max(notice.lasted, self._longest.get(notice.place, 0.0))
            self._verdicts.record(world, notice.displaced)
            lasted = words.duration(notice.lasted)
            self._verdicts.say(
                f"the job has moved on after {lasted}; the notice above is withdrawn"
            )

    def supersede(self, world: int) -> bool:
        """Tells whether a notice was standing."""
        return self._standing.pop(world, None) is not None
