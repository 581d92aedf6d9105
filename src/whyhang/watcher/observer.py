"""Follows a running job, and takes snapshots of it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from whyhang.diagnose.proof import is_debugged
from whyhang.evidence import dumps, live, procfs
from whyhang.evidence.roster import Member, Rendezvous, Roster, Seat
from whyhang.evidence.sources import Sources
from whyhang.model.process import Activity, Process, Thread
from whyhang.model.snapshot import Condition, Rank, Snapshot, World
from whyhang.probe import layout
from whyhang.processes import tree
from whyhang.watcher.silence import Silence

GLANCE = 256  # events per rank: enough to see who waits for whom


class Observer:
    def __init__(self, folder: Path, program: str, now: float) -> None:
        self.roster, self.silence = Roster(folder), Silence(now)
        self.sources = Sources()
        self.saw_torch = False
        self._probes, self._program, self._folder = live.Probes(folder), program, os.getcwd()
        self._heads: dict[Member, int] = {}
        self._sightings: dict[int, Process] = {}
        self._modules: dict[str, str] = {}

    def close(self) -> None:
        self._probes.close()

    def poll(self, now: float, reaped: dict[int, int]) -> None:
        self.roster.refresh(now, reaped)
        self.silence.tick(now, paused=any(map(is_debugged, self._live_sightings())))
        self.saw_torch |= bool(self.roster.members)
        for member in self.roster.members:
            self.sources.keep(member.journal.user_files)
            if self._heads.get(member) != member.journal.head:
                self._heads[member] = member.journal.head
                self.silence.progress([member.pid])
                self._sightings.pop(member.pid, None)
        self._heads = {member: self._heads[member] for member in self.roster.members}
        for pid in self._probes.pulsed():
            self._credit(pid)

    def _credit(self, pid: int) -> None:
        """An import is progress for the rank above it, or for a world that still lacks a rank."""
        worlds = self.roster.live_worlds
        ranks = {rank for world in worlds for rank in world.pids}
        above = [each for each in (pid, *tree.ancestors(pid)) if each in ranks][:1]
        lacking = [rank for world in worlds if len(world.seats) < world.size for rank in world.pids]
        self.silence.progress(above or lacking)

    def _live_sightings(self) -> list[Process]:
        return [
            self._sightings[m.pid]
            for m in self.roster.members
            if m.alive and m.pid in self._sightings
        ]

    def glance(self) -> None:
        """Reads the ranks' stacks. This cannot disturb them."""
        ranks = {pid for world in self.roster.live_worlds for pid in world.pids}
        if not ranks:
            ranks = {member.pid for member in self.roster.members if member.alive}
        self._sight(ranks, in_full=False)

    def examine(self, *, may_disturb: bool, keep_earlier: bool = False) -> None:
        """Reads every process's stacks and variables, by a signal where the GIL is kept.

        With `keep_earlier`, a process that has moved since the last glance is left as it was seen then.
        """
        earlier = dict(self._sightings)
        probed = {member.pid for member in self.roster.members if member.alive}
        forked = {
            each.pid for each in tree.descendants(probed) if procfs.has_open(each.pid, self._dumps)
        }
        for pid in self._sight(probed | forked, in_full=True):
            self._sightings[pid] = self._signalled(pid, may_disturb)
        for pid, before in earlier.items() if keep_earlier else ():
            now = self._sightings.get(pid)
            if before.answered and not (now and now.main_thread and now.main_thread.still):
                self._sightings[pid] = before
        threads = (thread for process in self._sightings.values() for thread in process.threads)
        stacks = [thread.stack for thread in threads] + [
            p.fork.stack for p in self._sightings.values() if p.fork
        ]
        self.sources.keep(
            frame.file for stack in stacks for frame in stack if frame.library is None
        )
        self.sources.keep(self._modules.values())

    def _sight(self, pids: set[int], *, in_full: bool) -> set[int]:
        """Returns the live processes that did not answer."""
        answers = self._probes.ask(pids, in_full=in_full)
        for pid, answer in answers.items():
            self._sightings[pid] = live.sighted(answer, self._sightings.get(pid))
            self._modules |= answer.modules
        mute = {pid for pid in pids - set(answers) if procfs.status(pid).alive}
        for pid in mute:
            thread = Thread(pid, (), is_main=True, activity=procfs.activity(pid, pid))
            self._sightings[pid] = replace(self._identity(pid), threads=(thread,))
        return mute

    def _identity(self, pid: int) -> Process:
        noted = next(
            (m.journal.process for m in self.roster.members if m.pid == pid and m.alive), None
        )
        return noted or Process(pid, parent=next(iter(tree.ancestors(pid)), 0))

    def _signalled(self, pid: int, may_disturb: bool) -> Process:
        callers = {e.thread for w in self.roster.live_worlds for s in w.seats if s.member.pid == pid
                   for e in s.member.journal.events(s.membership, GLANCE)}  # fmt: skip
        threads = dumps.signal_for_stacks(
            pid, {pid} | callers & set(procfs.thread_ids(pid)), self._dumps,
            self.roster.library_path, may_disturb=may_disturb,
        )  # fmt: skip
        stopped = any(thread.activity is Activity.STOPPED for thread in threads)
        return replace(self._identity(pid), threads=threads, keeps_gil=not stopped)

    @property
    def _dumps(self) -> Path:
        return self._probes.folder / layout.DUMPS

    def sees_everything(self) -> bool:
        """False if a process uses torch without the probe, since its progress would go unseen."""
        if any(
            member.alive and member.journal.memberships and member.journal.blind
            for member in self.roster.members
        ):
            return False
        probed = {member.pid for member in self.roster.members if member.alive}
        strangers = (each.pid for each in tree.descendants() if each.pid not in probed)
        unseen = (
            pid
            for pid in strangers
            if procfs.has_loaded(pid, "libtorch_python") and not procfs.has_open(pid, self._dumps)
        )
        return self.saw_torch and not any(unseen)

    def world(
        self, rendezvous: Rendezvous, condition: Condition, latest: int = layout.RECORD_SLOTS
    ) -> World:
        ranks = tuple(self._rank(seat, latest) for seat in rendezvous.seats)
        address, attempt = rendezvous.key
        return World(rendezvous.index, rendezvous.size, ranks, condition, address, attempt)

    def resighted(self, world: World, earlier: World) -> World:
        """The world as it was `earlier`, with the longer history of `world` and the latest stacks."""
        ranks = []
        for rank, before in zip(world.ranks, earlier.ranks, strict=False):
            began = before.events[0].time if before.events else 0.0
            history = tuple(event for event in rank.events if event.time < began) + before.events
            sighting = self._sightings.get(before.process.pid, before.process)
            process = replace(
                before.process, threads=sighting.threads, keeps_gil=sighting.keeps_gil
            )
            ranks.append(replace(before, events=history, process=process))
        return replace(earlier, ranks=tuple(ranks))

    def _rank(self, seat: Seat, latest: int) -> Rank:
        member, membership = seat.member, seat.membership
        return Rank(
            membership.rank,
            member.process(self._sightings.get(member.pid)),
            member.journal.events(membership, latest),
            member.journal.counts(membership),
            self.silence.of(member.pid),
            member.journal.blind,
            moved_on=membership.until is not None,
        )

    def snapshot(self, worlds: Iterable[World]) -> Snapshot:
        members = self.roster.members
        others = [
            m.process(self._sightings.get(m.pid)) for m in members if not m.journal.memberships
        ]
        noted = {member.pid for member in members}
        others += [
            p for pid, p in self._sightings.items() if pid not in noted and procfs.status(pid).alive
        ]
        modules = {
            name: file for member in members for name, file in member.journal.modules.items()
        }
        return Snapshot(
            tuple(worlds),
            tuple(others),
            self.sources.texts,
            modules | self._modules,
            self._program,
            self._folder,
        )
