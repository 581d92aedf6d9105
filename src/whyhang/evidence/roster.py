"""Keeps track of a run's journals: which processes there are, and which of them form a world."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from whyhang.evidence import procfs
from whyhang.evidence.journal import Journal, Membership
from whyhang.model.process import Process
from whyhang.probe import files, layout


@dataclass(eq=False)
class Member:
    """A process that has a journal."""

    pid: int
    journal: Journal
    started: int
    died_at: float | None = None  # when that was noticed
    exit_status: int | None = None
    seated: int = 0  # how many of its memberships have been given to a world

    @property
    def alive(self) -> bool:
        return self.died_at is None

    def process(self, sighting: Process | None = None) -> Process:
        noted = self.journal.process or Process(self.pid)
        return replace(
            sighting or noted,
            failures=noted.failures,
            exited_at=noted.exited_at,
            alive=self.alive,
            exit_status=self.exit_status,
        )


@dataclass(frozen=True)
class Seat:
    member: Member
    membership: Membership

    @property
    def is_current(self) -> bool:
        return self.member.alive and self.membership.until is None


@dataclass(eq=False)
class Rendezvous:
    index: int
    key: tuple[str, int]  # the address and the launcher's attempt
    seats: list[Seat] = field(default_factory=list)

    @property
    def size(self) -> int:
        return max(seat.membership.size for seat in self.seats)

    @property
    def is_live(self) -> bool:
        return any(seat.is_current for seat in self.seats)

    @property
    def pids(self) -> list[int]:
        return [seat.member.pid for seat in self.seats if seat.is_current]

    @property
    def ended_well(self) -> bool:
        processes = (seat.member.process() for seat in self.seats if seat.membership.until is None)
        return all(process.exited_at is not None and not process.fatal for process in processes)

    def admits(self, seat: Seat) -> bool:
        """An address is used again by the next trial or the next launch, which is another world."""
        if any(taken.member is seat.member for taken in self.seats):
            return False
        began = seat.membership.note.time
        present = [s for s in self.seats if s.member.died_at is None or s.member.died_at > began]
        full = len(self.seats) >= self.size > 0
        return (
            bool(present)
            and not full
            and not any(
                taken.membership.rank == seat.membership.rank >= 0 and taken not in present
                for taken in self.seats
            )
        )


class Roster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names: set[str] = set()
        self.members: list[Member] = []
        self.worlds: list[Rendezvous] = []

    def refresh(self, now: float, reaped: dict[int, int]) -> None:
        """`now` is by the host's monotonic clock, as the journals' times are."""
        for file in self._new_files():
            pid = int(file.name.partition("-")[0])
            self.members.append(Member(pid, Journal(file), procfs.status(pid).started))
        fresh: list[Seat] = []
        for member in self.members:
            if member.alive:
                status = procfs.status(member.pid)
                member.journal.refresh()
                if not status.alive or status.started != member.started:
                    member.died_at, member.exit_status = (
                        now,
                        reaped.get(member.pid, status.exit_status),
                    )
                fresh += (
                    Seat(member, each) for each in member.journal.memberships[member.seated :]
                )
                member.seated = len(member.journal.memberships)
        for seat in sorted(fresh, key=lambda seat: seat.membership.note.time):
            self._seat(seat)
        self._drop_bystanders()

    @property
    def live_worlds(self) -> list[Rendezvous]:
        return [world for world in self.worlds if world.is_live]

    def library_path(self, file: str) -> str | None:
        """As the probe would tell it, for a file on a stack that did not come from the probe."""
        known = (member.journal.libraries for member in self.members)
        return next((paths[file] for paths in known if file in paths), None) or self._by_root(file)

    def _by_root(self, file: str) -> str | None:
        if any(file in member.journal.user_files for member in self.members):
            return None
        roots = {
            path.removesuffix(inside)
            for m in self.members
            for path, inside in m.journal.libraries.items()
        }
        inside = [file.removeprefix(root) for root in roots if root and file.startswith(root)]
        return min(inside, key=len, default=None) or files.library_path(file)

    def most_ranks_at_once(self) -> int:
        """Ranks that a launcher restarts count once, and so does a process that joins many worlds."""
        lives = [
            (member.journal.memberships[0].note.time, member.died_at or float("inf"))
            for member in self.members
            if member.journal.memberships
        ]
        at_once = (sum(start <= moment < end for start, end in lives) for moment, _ in lives)
        return max((*at_once, *(len(world.seats) for world in self.worlds)), default=0)

    def _new_files(self) -> Iterator[Path]:
        try:
            names = set(os.listdir(self._folder))
        except OSError:
            return
        for name in sorted(names - self._names):
            if name.endswith(layout.NOTES):
                self._names.add(name)
                yield self._folder / name

    def _seat(self, seat: Seat) -> None:
        key = (seat.membership.note.address, seat.membership.note.attempt)
        last_own = max(
            (w.index for w in self.worlds if any(s.member is seat.member for s in w.seats)),
            default=-1,
        )
        later = (world for world in self.worlds[last_own + 1 :] if world.key == key)
        world = next((world for world in later if world.admits(seat)), None)
        if world is None:
            world = Rendezvous(len(self.worlds), key)
            self.worlds.append(world)
        world.seats.append(seat)

    def _drop_bystanders(self) -> None:
        """Spawned loader workers come and go with every epoch, and would fill the folder."""
        for member in [member for member in self.members if not member.alive]:
            process = member.process()
            meant_as_rank = "RANK" in process.settings and not any(
                other.pid == process.parent and other.journal.memberships for other in self.members
            )
            if not (member.journal.memberships or process.fatal or meant_as_rank):
                self.members.remove(member)
                member.journal.file.unlink(missing_ok=True)
                self._names.discard(member.journal.file.name)
