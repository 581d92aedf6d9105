"""The stage's result, rank by rank."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from whyhang.diagnose.waiting.waits import Wait
from whyhang.model.events import Event, State


@dataclass(frozen=True)
class WaitGraph:
    ranks: tuple[int, ...]
    waits: Mapping[int, Wait]
    # The calls that do not match; failing those, the ones that wait for an absent rank.
    unpaired: Mapping[int, Event]
    deadlocked: frozenset[int]
    # By a record: the ranks whose oldest unfinished call another member has finished.
    left_behind: Mapping[int, Event]
    has_history: bool

    @cached_property
    def cycle(self) -> list[int]:
        """The ranks that wait for each other, without those that merely wait for them."""
        if not self.has_history and (self.roots or self.left_behind):
            return []  # not every unfinished call blocks its rank, so a cycle is the weaker lead
        ranks = set(self.deadlocked or self.waits)
        while True:
            needs = {self.waits[number].needs for number in ranks}
            inside = {each for each in needs if not each.isdisjoint(ranks)}
            needed = ranks.intersection(frozenset().union(*needs))
            kept = {number for number in needed if self.waits[number].needs in inside}
            if kept == ranks:
                return sorted(ranks)
            ranks = kept

    @cached_property
    def needed(self) -> frozenset[int]:
        return frozenset().union(*{wait.needs for wait in self.waits.values()})

    @cached_property
    def roots(self) -> list[int]:
        """The ranks that others wait for and that do not wait, known or not."""
        return sorted(self.needed - self.waits.keys())

    @cached_property
    def holdups(self) -> list[int]:
        """The ranks that others wait for and that do not wait; failing those, all that do not."""
        free = [number for number in self.ranks if number not in self.waits]
        return [number for number in free if number in self.needed] if self.needed else free

    @cached_property
    def outwaited(self) -> frozenset[int]:
        """The ranks that another has timed out waiting for."""
        timed_out = (wait for wait in self.waits.values() if wait.event.state is State.TIMED_OUT)
        return frozenset().union(*{wait.needs for wait in timed_out})

    def waiting_for(self, numbers: Iterable[int]) -> list[int]:
        """The ranks that wait for these, directly or through others."""
        causes, waiters = set(numbers), dict[frozenset[int], list[int]]()
        for number, wait in self.waits.items():
            waiters.setdefault(wait.needs, []).append(number)
        found = set(causes)
        while reached := [needs for needs in waiters if not needs.isdisjoint(found)]:
            found.update(number for needs in reached for number in waiters.pop(needs))
        return sorted(found - causes)
