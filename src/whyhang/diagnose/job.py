"""One world of a snapshot, with the analyses that several causes share."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from whyhang.diagnose import latecomers
from whyhang.diagnose.pairing import Pairing, Slot
from whyhang.diagnose.proof import deadlocked
from whyhang.diagnose.waits import Wait, Waits, has_left, thread_of
from whyhang.model.code import Stack
from whyhang.model.events import Act, Event, State
from whyhang.model.process import Process, Thread, Values
from whyhang.model.snapshot import Condition, Rank, Snapshot, World
from whyhang.source.evaluate import Known
from whyhang.source.locate import Path, locate
from whyhang.source.module import Function
from whyhang.source.project import Project


class Job:
    def __init__(self, snapshot: Snapshot, world: World, *, reads_libraries: bool = False) -> None:
        self.snapshot, self.world, self._reads_libraries = snapshot, world, reads_libraries
        ranks = sorted(
            (*world.ranks, *latecomers.find(snapshot, world)), key=lambda rank: rank.number
        )
        self.ranks: dict[int, Rank] = {rank.number: rank for rank in ranks}
        self._paths: dict[tuple[Stack, str], Path] = {}

    @property
    def in_trouble(self) -> bool:
        return self.world.condition in (Condition.STALLED, Condition.CRASHED)

    @property
    def is_stalled(self) -> bool:
        return self.world.condition is Condition.STALLED

    @cached_property
    def project(self) -> Project:
        skipped = () if self._reads_libraries else self.snapshot.libraries
        sources = {
            file: text for file, text in self.snapshot.sources.items() if file not in skipped
        }
        return Project(sources, self.snapshot.modules, tuple(self.snapshot.cells))

    @cached_property
    def pairing(self) -> Pairing:
        return Pairing(self.ranks)

    @cached_property
    def mismatch(self) -> Slot | None:
        return self.pairing.first_mismatch(completed=not self.in_trouble)

    @cached_property
    def waits(self) -> dict[int, Wait]:
        waits = Waits(self.ranks, self.world.size, self.pairing)
        found = {
            number: waits.of(number) for number, rank in self.ranks.items() if not has_left(rank)
        }
        return {number: wait for number, wait in found.items() if wait}

    @cached_property
    def deadlocked(self) -> frozenset[int]:
        return deadlocked(self.ranks, self.waits)

    @cached_property
    def cycle(self) -> list[int]:
        """The ranks that wait for each other, without those that merely wait for them."""
        ranks = {
            number for number in self.waits if not self.deadlocked or number in self.deadlocked
        }
        while True:
            needed = {peer for number in ranks for peer in self.waits[number].needs}
            kept = {number for number in ranks & needed if self.waits[number].needs & ranks}
            if kept == ranks:
                return sorted(ranks)
            ranks = kept

    @cached_property
    def holdups(self) -> list[int]:
        """The ranks that others wait for and that do not wait; failing those, all that do not."""
        free = [number for number in self.ranks if number not in self.waits]
        needed = {number for wait in self.waits.values() for number in wait.needs}
        return [number for number in free if number in needed] if needed else free

    def waiting_for(self, numbers: Iterable[int]) -> list[int]:
        """The ranks that wait for these, directly or through others."""
        causes, found = set(numbers), set[int]()
        while (
            more := {n for n, wait in self.waits.items() if wait.needs & (causes | found)} - found
        ):
            found |= more
        return sorted(found - causes)

    def working_thread(self, number: int) -> Thread | None:
        """The thread that makes the rank's collective calls."""
        rank = self.ranks[number]
        last = next(
            (event for event in reversed(rank.events) if event.act in (Act.CALL, Act.INIT)), None
        )
        return (last and thread_of(rank, last)) or rank.process.main_thread

    def open_event(self, number: int, act: Act) -> Event | None:
        """The rank's latest event of this kind, if it has not returned."""
        last = next(
            (event for event in reversed(self.ranks[number].events) if event.act is act), None
        )
        return last if last and last.state is State.ENTERED else None

    def descendants(self, number: int) -> list[Process]:
        pid = self.ranks[number].process.pid
        return [other for other in self.snapshot.others if pid in (other.parent, *other.ancestors)]

    def locate(self, stack: Stack, inside: str = "") -> Path:
        if (stack, inside) not in self._paths:
            self._paths[stack, inside] = locate(self.project, stack, inside)
        return self._paths[stack, inside]

    def known(self, number: int, function: Function | None = None) -> Known:
        """What is known on a rank, with the variables of that function if it is still running."""
        local = self.ranks[number].process.settings.get("LOCAL_RANK", "")
        values = self._values(number, function) if function else {}
        return Known(number, self.world.size, values, int(local) if local.isdecimal() else None)

    def _values(self, number: int, function: Function) -> Values:
        thread = self.working_thread(number)
        frames = zip(thread.stack, thread.values, strict=False) if thread else ()
        found: Values = {}
        for frame, values in frames:
            module = function.module
            if (frame.file, frame.function) == (module.file, function.name):
                found = (
                    values if module.function_at(frame.line, frame.function) is function else found
                )
        return found
