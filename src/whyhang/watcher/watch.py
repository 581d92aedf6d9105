"""The loop of `whyhang run`: what is done about each world, and when."""

from __future__ import annotations

import os
import shutil
import signal
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from whyhang.diagnose.causes import not_watched
from whyhang.diagnose.job import Job
from whyhang.diagnose.proof import SETTLED
from whyhang.diagnose.verdict import diagnose
from whyhang.evidence.roster import Rendezvous
from whyhang.model import words
from whyhang.model.finding import Finding, Outcome, Report
from whyhang.model.snapshot import Condition, World
from whyhang.probe import layout
from whyhang.processes import tree
from whyhang.processes.command import Command, Received
from whyhang.watcher.aftermath import Aftermath
from whyhang.watcher.observer import GLANCE, Observer
from whyhang.watcher.run_folder import RunFolder
from whyhang.watcher.silence import Patience, silent_for
from whyhang.watcher.verdicts import Verdicts

FOUND = 3
_TICK = 0.2
_FIRST_GLANCE = 0.9  # of silence; two glances fit into the time that a proof has to wait anyway
_AUDIT_EVERY = 10.0
_LAUNCHER_NOISE = 2.0  # the verdict waits this long, to stand below the launcher's own traceback
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_NO_WORLD = -1
_BOOT = Path(layout.__file__).with_name("boot")


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    keep: bool = False
    notice_after: float = 60.0


@dataclass
class _Stall:
    """A silence that has been announced, and is withdrawn if the job moves on."""

    place: Hashable
    lasted: float
    earlier: list[Finding]


class Watch:
    def __init__(self, words: Sequence[str], folder: RunFolder, options: Options) -> None:
        """Starts the job. Raises OSError if that cannot be done."""
        self._folder, self._options = folder, options
        self._observer = Observer(folder.journal, os.path.basename(words[0]), time.monotonic())
        self._roster, self._silence = self._observer.roster, self._observer.silence
        self._verdicts = Verdicts(folder, self._roster.most_ranks_at_once)
        self._patience = Patience(options.notice_after)
        self._stalls: dict[int, _Stall] = {}
        self._hung: dict[int, World] = {}  # as last seen, if that was in a silence
        self._settled: set[int] = set()  # worlds whose verdict is final
        self._ended: set[int] = set()
        self._aftermath: Aftermath | None = None
        self._told_to_stop = False
        self._next_glance = self._next_audit = self._show_by = 0.0
        self._verdicts.save(Outcome.RUNNING)
        path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
        self._command = Command(
            words, os.environ | {"PYTHONPATH": path, layout.FOLDER_VARIABLE: str(folder.journal)}
        )

    def run(self) -> tuple[Report, int]:
        """Returns the report and the exit status."""
        try:
            self._watch()
        except Exception as error:
            self._observer.close()
            self._verdicts.say(
                f"stopped watching after a bug of its own ({error!r}); the job goes on"
            )
            self._stand_by()
            return self._verdicts.save(
                self._outcome(), self._command.status
            ), self._command.status or 0
        finally:
            self._command.close()
        self._observer.close()
        return self._conclude()

    def _watch(self) -> None:
        while self._command.status is None or self._has_ranks_to_watch():
            if received := self._command.wait(_TICK):
                self._on_signal(received)
            now = time.monotonic()
            self._observer.poll(now, self._command.reap())
            self._judge_past_worlds()
            self._look(now)
            self._follow_aftermath(now)
            if now >= self._show_by and self._command.status is None:
                self._verdicts.show()
        self._observer.poll(time.monotonic(), self._command.reap())
        self._judge_past_worlds(job_is_over=True)

    def _stand_by(self) -> None:
        while self._command.status is None:
            if received := self._command.wait(1.0):
                self._command.pass_on(received)
            self._command.reap()

    def _has_ranks_to_watch(self) -> bool:
        """A script may start its ranks in the background, and end before they do."""
        return bool(self._roster.live_worlds) and not self._told_to_stop

    def _look(self, now: float) -> None:
        worlds = [world for world in self._roster.live_worlds if world.index not in self._settled]
        quiet = {w.index: max(map(self._silence.of, w.pids)) for w in worlds}
        if not self._roster.live_worlds and _NO_WORLD not in self._settled:
            quiet[_NO_WORLD] = self._silence.of_job
        for index in {*self._stalls, *self._hung}:
            if quiet.get(index, 0.0) < _FIRST_GLANCE and index not in self._settled:
                self._moved_on(index)
        if any(seconds >= _FIRST_GLANCE for seconds in quiet.values()) and now >= self._next_glance:
            self._observer.glance()
            self._next_glance = now + (1.1 if max(quiet.values()) < 10 else 2.0)
            self._observer.poll(time.monotonic(), self._command.reap())
            for world in worlds:
                if world.is_live and quiet[world.index] >= _FIRST_GLANCE:
                    self._assess(world)
            if _NO_WORLD in quiet and not self._roster.live_worlds:
                self._assess_job()
        if now >= self._next_audit:
            self._next_audit = now + _AUDIT_EVERY
            for world in worlds:
                self._audit(world)

    def _glimpse(self, rendezvous: Rendezvous, condition: Condition, latest: int = GLANCE) -> Job:
        world = self._observer.world(rendezvous, condition, latest)
        return Job(self._observer.snapshot([world]), world)

    def _assess(self, rendezvous: Rendezvous) -> None:
        index, job = rendezvous.index, self._glimpse(rendezvous, Condition.STALLED)
        seconds = silent_for(job)
        place = frozenset(rank.events[-1].stack for rank in job.world.ranks if rank.events)
        if index in self._stalls and seconds < self._stalls[index].lasted:
            self._moved_on(index)
        self._hung.pop(index, None)
        if seconds >= SETTLED:
            self._hung[index] = job.world
        if job.deadlocked:
            self._observer.examine(may_disturb=False)
            self._observer.poll(time.monotonic(), self._command.reap())
            job = self._glimpse(rendezvous, Condition.STALLED, layout.RECORD_SLOTS)
            if job.deadlocked:
                self._end(job.world, rendezvous.pids, "the ranks are deadlocked")
        elif self._is_overdue(seconds):
            self._observer.examine(may_disturb=self._may_end())
            world = self._observer.world(rendezvous, Condition.STALLED)
            self._end(world, rendezvous.pids, f"no progress for {words.duration(seconds)}")
        elif self._should_announce(index, place, seconds):
            self._observer.examine(may_disturb=False)
            self._announce(self._observer.world(rendezvous, Condition.STALLED), place, seconds)

    def _assess_job(self) -> None:
        """Before the first rank, between two worlds, or after the last."""
        seconds, nobody = self._silence.of_job, World(_NO_WORLD, 0, (), Condition.STALLED)
        if self._aftermath is not None:
            return
        if self._is_overdue(seconds):
            self._observer.examine(may_disturb=self._may_end())
            self._end(nobody, None, f"no progress for {words.duration(seconds)}")
        elif not self._roster.worlds and self._should_announce(_NO_WORLD, (), seconds):
            self._observer.examine(may_disturb=False)
            self._announce(nobody, (), seconds)

    def _is_overdue(self, seconds: float) -> bool:
        timeout = self._options.timeout
        return timeout is not None and seconds >= timeout and self._observer.sees_everything()

    def _should_announce(self, index: int, place: Hashable, seconds: float) -> bool:
        if index in self._stalls:
            self._stalls[index].lasted = seconds
            return False
        return self._patience.is_spent(place, seconds)

    def _announce(self, world: World, place: Hashable, seconds: float) -> None:
        self._stalls[world.index] = _Stall(place, seconds, self._verdicts.of(world.index))
        self._record(world)
        self._verdicts.show()
        if self._verdicts.of(world.index):
            hint = (
                ""
                if self._options.timeout
                else "; to end it, press Ctrl-C, or next time give --timeout"
            )
            self._verdicts.say(f"the job is left running{hint}")

    def _moved_on(self, index: int) -> None:
        self._hung.pop(index, None)
        if stall := self._stalls.pop(index, None):
            self._patience.ended(stall.place, stall.lasted)
            self._verdicts.record(index, stall.earlier)
            self._verdicts.say(
                f"the job has moved on after {words.duration(stall.lasted)}; the notice above is withdrawn"
            )

    def _audit(self, rendezvous: Rendezvous) -> None:
        """Calls that did not match may complete all the same. That is reported, and ends nothing."""
        if (
            not self._verdicts.of(rendezvous.index)
            and self._glimpse(rendezvous, Condition.RUNNING).mismatch
        ):
            self._record(self._observer.world(rendezvous, Condition.RUNNING))

    def _record(self, world: World) -> None:
        snapshot = self._observer.snapshot([world])
        if world.index == _NO_WORLD and not self._observer.sees_everything():
            findings = [not_watched.find_for_job(snapshot, saw_torch=self._observer.saw_torch)]
        else:
            findings = diagnose(snapshot, replace(world, index=max(world.index, 0)))
        shown = {
            os.path.join(snapshot.folder, e.file)
            for finding in findings
            for e in finding.evidence.excerpts
        }
        self._verdicts.record(
            world.index, findings, {file: snapshot.sources[file] for file in shown}
        )

    def _may_end(self) -> bool:
        return not self._options.keep and not any(
            member.process().notebook for member in self._roster.members
        )

    def _end(self, world: World, pids: list[int] | None, reason: str) -> None:
        self._stalls.pop(world.index, None)
        self._settled.add(world.index)
        self._record(world)
        if not self._may_end():
            self._verdicts.show()
            kept = ", ".join(
                f"rank {rank.number} is pid {rank.process.pid}" for rank in world.ranks[:8]
            )
            self._verdicts.say(
                f"{reason}; the job is left as it is" + (f" ({kept})" if kept else "")
            )
            return
        self._verdicts.say(
            f"{reason}; ending {'them' if len(self._roster.live_worlds) > 1 else 'the job'}"
        )
        self._ended.add(world.index)
        tree.end(pids)
        self._aftermath = Aftermath(time.monotonic())
        self._show_by = time.monotonic() + _LAUNCHER_NOISE

    def _follow_aftermath(self, now: float) -> None:
        aftermath = self._aftermath
        if aftermath is None:
            return
        if any(world.index not in self._settled for world in self._roster.live_worlds):
            return
        if aftermath.is_idle(now):
            self._ended |= {world.index for world in self._roster.live_worlds}
            tree.end(aftermath.pids)
            self._aftermath = Aftermath(now) if aftermath.pids else None

    def _on_signal(self, received: Received) -> None:
        if received.number in _STOPPING and not self._told_to_stop:
            self._told_to_stop = True
            if (
                not self._hung
                and not self._roster.live_worlds
                and self._silence.of_job >= SETTLED
                and self._observer.sees_everything()
            ):
                self._hung[_NO_WORLD] = World(_NO_WORLD, 0, (), Condition.STALLED)
            hung = {
                index: world for index, world in self._hung.items() if index not in self._settled
            }
            if hung:
                # A terminal's Ctrl-C has reached the ranks already, so what was seen before counts.
                worlds = [
                    self._observer.world(self._roster.worlds[i], Condition.STALLED) if i >= 0 else w
                    for i, w in hung.items()
                ]
                self._observer.examine(may_disturb=False, keep_earlier=True)
                for world in worlds:
                    self._settled.add(world.index)
                    self._stalls.pop(world.index, None)
                    self._record(self._observer.resighted(world, hung[world.index]))
                self._verdicts.show()
            if received.number is signal.SIGINT and self._hung:
                pids = [
                    pid
                    for world in self._roster.live_worlds
                    if world.index in self._hung
                    for pid in world.pids
                ]
                self._aftermath = Aftermath(time.monotonic(), pids or None)
        self._command.pass_on(received)

    def _judge_past_worlds(self, *, job_is_over: bool = False) -> None:
        for rendezvous in self._roster.worlds:
            if rendezvous.index not in self._settled and (job_is_over or not rendezvous.is_live):
                self._settled.add(rendezvous.index)
                condition = Condition.FINISHED if rendezvous.ended_well else Condition.CRASHED
                if self._told_to_stop:
                    condition = Condition.RUNNING
                self._stalls.pop(rendezvous.index, None)
                self._record(self._observer.world(rendezvous, condition))
                self._show_by = time.monotonic() + _LAUNCHER_NOISE

    def _outcome(self) -> Outcome:
        latest = self._roster.worlds[-1].index if self._roster.worlds else _NO_WORLD
        if self._ended & {latest, _NO_WORLD} or (self._ended and self._command.status):
            return Outcome.ENDED
        return Outcome.FAILED if self._command.status else Outcome.FINISHED

    def _conclude(self) -> tuple[Report, int]:
        outcome, status = self._outcome(), self._command.status
        worlds = self._roster.worlds
        if outcome is Outcome.FINISHED:
            for world in worlds:
                if world.key[1] < worlds[-1].key[1]:
                    self._verdicts.soften(world.index)
        if _NO_WORLD in self._stalls:
            self._verdicts.record(_NO_WORLD, [])
        if not worlds and not self._verdicts.of(_NO_WORLD):
            unwatched = not_watched.find_for_job(
                self._observer.snapshot([]), saw_torch=self._observer.saw_torch
            )
            self._verdicts.record(_NO_WORLD, [unwatched])
        report = self._verdicts.save(outcome, None if outcome is Outcome.ENDED else status)
        if report.has_error and outcome is not Outcome.FINISHED or self._ended:
            tree.end()
            self._command.reap()
        self._verdicts.show()
        if outcome is Outcome.FINISHED and not report.findings:
            shutil.rmtree(self._folder.journal, ignore_errors=True)
        self._verdicts.say(_last_word(report, self._folder))
        if outcome is Outcome.ENDED:
            return report, FOUND
        return report, status or (FOUND if report.has_error else 0)


def _last_word(report: Report, folder: RunFolder) -> str:
    if report.findings:
        return f"full report: {folder.report}"
    watched = f"watched {words.amount(report.ranks, 'rank')}"
    if report.outcome is Outcome.FAILED:
        return f"{watched} and saw no hang; the job failed with status {report.job_status}"
    return f"{watched} and found nothing wrong"
