"""Looks at each world when it falls silent or ends, and has it diagnosed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from whyhang.diagnose import stall
from whyhang.diagnose.causes import not_watched
from whyhang.diagnose.verdict import diagnose
from whyhang.diagnose.waiting.proof import SETTLED
from whyhang.evidence.roster import Rendezvous
from whyhang.model import words
from whyhang.model.snapshot import Condition, World
from whyhang.watcher import notices
from whyhang.watcher.nodes.delegate import Delegate
from whyhang.watcher.observer import GLANCE, Observer
from whyhang.watcher.options import DEADLOCKED, Options
from whyhang.watcher.verdicts import NO_WORLD, Verdicts

_FIRST_GLANCE = 0.9  # of silence; two glances fit into the time that a proof has to wait anyway
_GLANCE_EVERY, _LATER_GLANCE_EVERY, _LATER = 1.1, 2.0, 10.0
_AUDIT_EVERY = 10.0
_NOBODY = World(NO_WORLD, 0, (), Condition.STALLED)  # before the first rank, or after the last


@dataclass(frozen=True)
class Hang:
    """A world whose verdict is in, and which may now be ended."""

    world: World
    reason: str
    is_joint: bool = False  # judged for all nodes, perhaps by another


class Lookout:
    def __init__(
        self, observer: Observer, verdicts: Verdicts, options: Options, delegate: Delegate
    ) -> None:
        self._delegate = delegate
        self._observer, self._verdicts, self._options = observer, verdicts, options
        self._roster, self._silence = observer.roster, observer.silence
        self._notices = notices.Notices(verdicts)
        self._silent: dict[int, World] = {}  # as last seen
        self._settled: set[int] = set()  # worlds whose verdict is final
        self._next_glance = self._next_audit = 0.0

    @property
    def open_worlds(self) -> list[Rendezvous]:
        return [world for world in self._roster.live_worlds if world.index not in self._settled]

    @property
    def may_end(self) -> bool:
        return not self._options.keep and not self._in_notebook

    @property
    def _in_notebook(self) -> bool:
        return self._options.notebook or any(m.process().notebook for m in self._roster.members)

    def look(self, now: float) -> Iterator[Hang]:
        quiet = self._quiet()
        for index in {*self._notices.worlds, *self._silent} - set(quiet):
            self._silent.pop(index, None)
            self._notices.withdraw(index)
        if quiet and now >= self._next_glance:
            self._next_glance = now + (
                _GLANCE_EVERY if min(quiet.values()) < _LATER else _LATER_GLANCE_EVERY
            )
            self._observer.glance()
            for index in self._quiet():
                hang = (
                    self._assess_job()
                    if index == NO_WORLD
                    else self._assess(self._roster.worlds[index])
                )
                yield from [hang] if hang else []
        if now >= self._next_audit:
            self._next_audit = now + _AUDIT_EVERY
            for world in self.open_worlds:
                self._audit(world)
        for index, ruling in self._delegate.step(now):
            yield Hang(self._ruled(index), ruling.reason, is_joint=True)

    def _ruled(self, index: int) -> World:
        if index == NO_WORLD:
            self._settled.add(index)
            return _NOBODY
        return self._settle(self._observer.world(self._roster.worlds[index], latest=GLANCE))

    def interrupt(self) -> list[World]:
        """Gives the verdict on each world that was silent when the job was told to stop.

        A terminal's Ctrl-C has reached the ranks by now, so what was seen of them before counts.
        """
        histories = {
            i: self._observer.world(self._roster.worlds[i]) for i in self._silent if i != NO_WORLD
        }
        if self._silent:
            self._observer.examine(may_disturb=False, keep_earlier=True)
        hung = [self._observer.resighted(w, histories.get(i, w)) for i, w in self._silent.items()]
        for world in hung:
            self._settle(world)
        return hung

    def acquit(self, index: int) -> None:
        """Takes back the verdict of `interrupt`."""
        if index != NO_WORLD:
            self._delegate.keep(
                self._observer.world(self._roster.worlds[index], Condition.FINISHED)
            )
        if self._verdicts.of(index) and not self._delegate.shares(index):
            self._verdicts.record(index, [])
            self._verdicts.say("the job has ended in good order; the notice above is withdrawn")

    def close_past_worlds(self, *, told_to_stop: bool, job_is_over: bool = False) -> None:
        for world in self._roster.worlds:
            if world.index not in self._settled and (job_is_over or not world.is_live):
                condition = Condition.FINISHED if world.ended_well else Condition.CRASHED
                if condition is Condition.FINISHED:
                    self._notices.withdraw(world.index)
                self._settle(
                    self._observer.world(world, Condition.RUNNING if told_to_stop else condition)
                )
        if job_is_over:
            self._notices.withdraw(NO_WORLD)
            if not self._roster.worlds and not self._verdicts.of(NO_WORLD):
                self._record_unwatched()
        self._roster.release(
            world
            for world in self._roster.worlds
            if world.index in self._settled
            and not self._verdicts.of(world.index)
            and world.ended_well
        )

    def _quiet(self) -> dict[int, float]:
        """By world, the longest silence of one of its ranks, if that is worth a glance."""
        quiet = {world.index: max(map(self._silence.of, world.pids)) for world in self.open_worlds}
        if not (self._roster.live_worlds or NO_WORLD in self._settled or self._in_notebook):
            quiet[NO_WORLD] = self._silence.of_job
        return {index: seconds for index, seconds in quiet.items() if seconds >= _FIRST_GLANCE}

    def _stall(self, world: World) -> stall.Stall:
        return stall.assess(self._observer.snapshot([world]), world)

    def _assess(self, rendezvous: Rendezvous) -> Hang | None:
        world = self._observer.world(rendezvous, latest=GLANCE)
        seen = self._stall(world)
        if seen.deadlocked_for and not self._delegate.shares(rendezvous.index):
            # Reading variables takes a moment, so the proof is drawn again after it.
            self._observer.examine(may_disturb=False)
            world = self._observer.world(rendezvous)
            return (
                Hang(self._settle(world), DEADLOCKED) if self._stall(world).deadlocked_for else None
            )
        place = frozenset(rank.events[-1].stack for rank in world.ranks if rank.events)
        if self._delegate.shares(rendezvous.index):
            return self._pass_on(world, place, max(rank.quiet_for for rank in world.ranks))
        return self._assess_silence(world, place, seen.silent_for, notices.after(seen))

    def _assess_job(self) -> Hang | None:
        if self._delegate.shares(NO_WORLD):
            return self._pass_on(_NOBODY, (), self._silence.of_job)
        return self._assess_silence(_NOBODY, (), self._silence.of_job, notices.AFTER)

    def _remember(self, world: World, seconds: float) -> None:
        self._silent.pop(world.index, None)
        if seconds >= SETTLED and (world.ranks or self._observer.saw_torch):
            self._silent[world.index] = world

    def _pass_on(self, world: World, place: Hashable, seconds: float) -> Hang | None:
        """One node's silence is for the chair to weigh."""
        self._notices.withdraw(world.index)
        self._remember(world, seconds)
        self._delegate.note_silence(world.index, place, seconds)
        return None

    def _assess_silence(
        self, world: World, place: Hashable, seconds: float, notice_after: float
    ) -> Hang | None:
        self._remember(world, seconds)
        timeout = self._options.timeout
        if timeout is not None and seconds >= timeout and self._observer.sees_everything():
            examined = self._examined(world, may_disturb=self.may_end)
            if examined is not None:
                return Hang(self._settle(examined), f"no progress for {words.duration(seconds)}")
        elif self._notices.is_due(world.index, place, seconds, notice_after):
            examined = self._examined(world, may_disturb=False)
            if examined is not None:
                self._notices.post(world.index, place, seconds)
                self._record(examined)
                if self._verdicts.show():
                    sees_everything = self._observer.sees_everything()
                    self._verdicts.say(self._options.left_running(sees_everything=sees_everything))
        return None

    def _examined(self, world: World, *, may_disturb: bool) -> World | None:
        """None if the job turns out to be in a debugger, or moves on in the meantime."""
        self._observer.examine(may_disturb=may_disturb)
        if self._observer.is_paused():
            return None
        if world is _NOBODY:
            return world if NO_WORLD in self._quiet() else None
        now = self._observer.world(self._roster.worlds[world.index])
        moved = self._stall(now).silent_for < self._stall(world).silent_for
        return None if moved else now

    def _audit(self, rendezvous: Rendezvous) -> None:
        """Calls that did not match may complete anyway. That is reported, and ends nothing."""
        if not rendezvous.is_partial and not self._verdicts.has_error(rendezvous.index):
            world = self._observer.world(rendezvous, Condition.RUNNING, GLANCE)
            has_drifted = any(rank.process.unsynced for rank in world.ranks)
            is_news = has_drifted and not self._verdicts.of(rendezvous.index)
            if is_news or stall.has_mismatch(self._observer.snapshot([world]), world):
                self._record(self._observer.world(rendezvous, Condition.RUNNING))
                self._verdicts.show()

    def _settle(self, world: World) -> World:
        self._settled.add(world.index)
        self._silent.pop(world.index, None)
        self._silence.progress()
        self._delegate.keep(world)
        if world is not _NOBODY and self._delegate.shares(world.index, look_now=True):
            return world
        noticed = self._verdicts.of(world.index) if self._notices.supersede(world.index) else []
        self._record(world)
        if noticed and not self._verdicts.has_error(world.index):
            self._verdicts.record(world.index, noticed)  # the crash has wiped out the evidence
        return world

    def _record(self, world: World) -> None:
        if world is _NOBODY and not self._roster.worlds and not self._observer.sees_everything():
            self._record_unwatched()
            return
        last = len(self._roster.worlds) - 1
        if world is _NOBODY and last >= 0 and self._verdicts.has_error(last):
            return  # a launcher that lingers after that is only its effect
        snapshot = self._observer.full_snapshot([world])
        findings = diagnose(snapshot, replace(world, index=max(world.index, 0)))
        self._verdicts.record(world.index, findings)
        self._delegate.leave_for_explain(world)

    def _record_unwatched(self) -> None:
        """Unless a launcher has failed in a way that explains why there is no rank."""
        snapshot = self._observer.full_snapshot([])
        found = diagnose(snapshot, World(0, 0, (), Condition.CRASHED))
        unwatched = not_watched.find_for_job(snapshot, saw_torch=self._observer.saw_torch)
        self._verdicts.record(NO_WORLD, found or [unwatched])
