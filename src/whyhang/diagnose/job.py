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
from whyhang.model.snapshot import Condition, Rank, Snapshot, Witness, World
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
        is_anyone_outside = not all(rank.events for rank in self.ranks.values())
        if self.world.witness is Witness.STACKS and is_anyone_outside:
            return (
                None  # the calls that differ may be in different groups, all waiting for that rank
            )
        return self.pairing.first_mismatch(completed=not self.in_trouble)

    @cached_property
    def waits(self) -> dict[int, Wait]:
        waits = Waits(self.ranks, self.world, self.pairing)
        found = {
            number: waits.of(number) for number, rank in self.ranks.items() if not has_left(rank)
        }
        return {number: wait for number, wait in found.items() if wait}

    @cached_property
    def unpaired(self) -> dict[int, Event]:
        """The calls that do not match; failing those, the ones that wait for an absent rank."""
        waiting = {number: wait.event for number, wait in self.waits.items() if wait.needs}
        return self.mismatch.events if self.mismatch else waiting

    @cached_property
    def deadlocked(self) -> frozenset[int]:
        return deadlocked(self.ranks, self.waits)

    @cached_property
    def cycle(self) -> list[int]:
        """The ranks that wait for each other, without those that merely wait for them."""
        if not self.world.witness.has_history and (self.roots or self.left_behind):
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
    def left_behind(self) -> dict[int, Event]:
        """By a record: the ranks whose oldest unfinished call another member has finished."""
        if self.world.witness is not Witness.RECORDS:
            return {}
        oldest = {
            n: next((e for e in r.events if e.state is State.ENTERED), None)
            for n, r in self.ranks.items()
        }
        calls = {n: (event, event.call) for n, event in oldest.items() if event and event.call}
        places = {
            (call.lane, call.position) for _, call in calls.values() if not call.lane.is_pairwise
        }
        finished = {place for place in places if self.pairing.was_finished_by_one(*place)}
        return {n: e for n, (e, call) in calls.items() if (call.lane, call.position) in finished}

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
        process = self.ranks[number].process
        return [other for other in self._others_on.get(process.host, ()) if other.is_below(process)]

    @cached_property
    def _others_on(self) -> dict[str, list[Process]]:
        found: dict[str, list[Process]] = {}
        for other in self.snapshot.others:
            found.setdefault(other.host, []).append(other)
        return found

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
