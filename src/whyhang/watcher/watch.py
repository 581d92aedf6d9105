"""The loop of `whyhang run`, from starting the job to the exit status."""

from __future__ import annotations

import os
import shutil
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from whyhang.model import words
from whyhang.model.finding import Outcome, Report
from whyhang.model.snapshot import World
from whyhang.probe import layout
from whyhang.processes import tree
from whyhang.processes.command import Command, Received
from whyhang.watcher.ending import Ending
from whyhang.watcher.lookout import Hang, Lookout, Options
from whyhang.watcher.observer import Observer
from whyhang.watcher.run_folder import RunFolder
from whyhang.watcher.verdicts import NO_WORLD, Verdicts

FOUND = 3
_TICK = 0.2
_LAUNCHER_NOISE = 1.5  # a verdict waits this long, to stand below the launcher's own traceback
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_BOOT = Path(layout.__file__).with_name("boot")


class Watch:
    def __init__(self, command: Sequence[str], folder: RunFolder, options: Options) -> None:
        """Starts the job. Raises OSError if that cannot be done."""
        self._folder = folder
        self._observer = Observer(folder.journal, os.path.basename(command[0]))
        self._roster = self._observer.roster
        self._verdicts = Verdicts(folder, self._roster)
        self._lookout = Lookout(self._observer, self._verdicts, options)
        self._ending = Ending()
        self._told_to_stop = False
        self._interrupted: list[int] = []
        self._kept: list[World] = []
        self._show_at: float | None = None
        self._worlds_seen = 0
        self._verdicts.save(Outcome.RUNNING)
        path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
        self._command = Command(
            command, os.environ | {"PYTHONPATH": path, layout.FOLDER_VARIABLE: str(folder.journal)}
        )

    def run(self) -> tuple[Report, int]:
        """Returns the report and the exit status."""
        try:
            self._watch()
            return self._conclude()
        except Exception as error:
            return self._stand_by(error)
        finally:
            self._observer.close()
            self._command.close()

    def _watch(self) -> None:
        # A script may start its ranks in the background, and end before they do.
        while self._command.status is None or (self._roster.live_worlds and not self._told_to_stop):
            if received := self._command.wait(_TICK):
                self._on_signal(received)
            self._observer.poll(self._command.reap())
            self._lookout.close_past_worlds(told_to_stop=self._told_to_stop)
            for hang in self._lookout.look(time.monotonic()):
                self._on_hang(hang)
            if len(self._roster.worlds) > self._worlds_seen:
                self._worlds_seen = len(self._roster.worlds)
                self._ending.call_off()
                self._verdicts.show()
            self._ending.follow(time.monotonic(), has_work=bool(self._lookout.open_worlds))
            if self._show_at is not None and time.monotonic() >= self._show_at:
                self._show_at = None
                self._verdicts.show()
        self._observer.poll(self._command.reap())
        self._lookout.close_past_worlds(told_to_stop=self._told_to_stop, job_is_over=True)

    def _on_hang(self, hang: Hang) -> None:
        if self._lookout.may_end:
            self._verdicts.say(
                f"{hang.reason}; ending {'them' if self._lookout.open_worlds else 'the job'}"
            )
            self._ending.end(hang.world, time.monotonic())
            self._show_at = time.monotonic() + _LAUNCHER_NOISE
            return
        self._verdicts.show()
        ranks = sorted(hang.world.ranks, key=lambda rank: rank.number)
        pids = words.listed((f"rank {rank.number} is pid {rank.process.pid}" for rank in ranks), 8)
        self._verdicts.say(
            f"{hang.reason}; the job is left as it is" + (f": {pids}" if pids else "")
        )
        self._kept.append(hang.world)

    def _on_signal(self, received: Received) -> None:
        if received.number in _STOPPING and not self._told_to_stop:
            self._told_to_stop = True
            hung = self._lookout.interrupt()
            self._verdicts.show()
            self._interrupted = [world.index for world in hung]
            if received.number is signal.SIGINT and (hung or self._kept):
                self._ending.end_unless_busy(hung + self._kept, time.monotonic())
        self._command.pass_on(received)

    def _stand_by(self, error: Exception) -> tuple[Report, int]:
        """A bug of ours must not cost the user the job."""
        self._observer.close()
        self._verdicts.say(
            f"stopped watching after a bug of its own ({error!r}); the job is unaffected"
        )
        while self._command.status is None:
            if received := self._command.wait(1.0):
                self._command.pass_on(received)
            self._command.reap()
        return self._finish(self._outcome())

    def _outcome(self) -> Outcome:
        ended = self._ending.ended
        if ended & {len(self._roster.worlds) - 1, NO_WORLD} or (ended and self._command.status):
            return Outcome.ENDED
        return Outcome.FAILED if self._command.status else Outcome.FINISHED

    def _conclude(self) -> tuple[Report, int]:
        outcome = self._outcome()
        for index in self._interrupted:
            # It was only slow, and has wound up in good order, as on a scheduler's warning.
            if outcome is Outcome.FINISHED and (
                index == NO_WORLD or self._roster.worlds[index].ended_well
            ):
                self._verdicts.record(index, [])
                self._verdicts.say("the job has ended in good order; the notice above is withdrawn")
        report, status = self._finish(outcome)
        if self._ending.ended or (report.has_error and outcome is Outcome.FAILED):
            tree.end()
            self._command.reap()
        if outcome is Outcome.FINISHED and not report.has_error:
            shutil.rmtree(self._folder.journal, ignore_errors=True)
        self._verdicts.show()
        self._verdicts.say(_last_word(report, self._folder))
        return report, status

    def _finish(self, outcome: Outcome) -> tuple[Report, int]:
        if outcome is Outcome.ENDED:
            return self._verdicts.save(outcome), FOUND
        report = self._verdicts.save(outcome, self._command.status)
        return report, self._command.status or (FOUND if report.has_error else 0)


def _last_word(report: Report, folder: RunFolder) -> str:
    if report.findings:
        return f"full report: {folder.report}"
    watched = f"watched {words.amount(report.ranks, 'rank')}"
    if report.outcome is Outcome.FAILED:
        return f"{watched} and saw no hang; the job failed with status {report.job_status}"
    return f"{watched} and found nothing wrong"
