"""What has been found so far, world by world, and telling the user of it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from whyhang.model.finding import Finding, Outcome, Report, Severity
from whyhang.report.terminal import Terminal
from whyhang.watcher.run_folder import RunFolder


class Verdicts:
    def __init__(self, folder: RunFolder, count_ranks: Callable[[], int]) -> None:
        self._folder, self._count_ranks = folder, count_ranks
        self._terminal = Terminal(sys.stderr)
        self._by_world: dict[int, list[Finding]] = {}
        self._unshown: list[Finding] = []
        self._can_write = True

    def of(self, world: int) -> list[Finding]:
        return self._by_world.get(world, [])

    def record(
        self, world: int, findings: Iterable[Finding], sources: dict[str, str] | None = None
    ) -> None:
        """Replaces what was known of the world, and saves the report. `show` prints what is new."""
        before, self._by_world[world] = self.of(world), list(findings)
        told = {_gist(finding) for finding in before}
        self._unshown += [finding for finding in self.of(world) if _gist(finding) not in told]
        if before or self.of(world):
            self.save(Outcome.RUNNING)
        if sources and self.of(world):
            with contextlib.suppress(OSError):
                self._folder.write_sources(sources)

    def soften(self, world: int) -> None:
        """For a fault that a restart got over."""
        self._by_world[world] = [
            replace(finding, severity=Severity.WARNING) for finding in self.of(world)
        ]

    def show(self) -> bool:
        unshown, self._unshown = self._unshown, []
        with contextlib.suppress(OSError):  # a closed terminal must not end the watch
            for finding in unshown:
                self._terminal.show(finding)
        return bool(unshown)

    def say(self, message: str) -> None:
        with contextlib.suppress(OSError):
            self._terminal.say(message)

    def save(self, outcome: Outcome, job_status: int | None = None) -> Report:
        findings = [
            finding for world in sorted(self._by_world) for finding in self._by_world[world]
        ]
        findings.sort(key=lambda finding: finding.severity is not Severity.ERROR)
        report = Report(
            ranks=self._count_ranks(),
            outcome=outcome,
            job_status=job_status,
            findings=tuple(findings),
        )
        try:
            self._folder.write_report(report)
        except OSError as error:
            if self._can_write:
                self.say(f"cannot write {self._folder.report} ({error.strerror}); the job goes on")
            self._can_write = False
        return report


def _gist(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.culprits, finding.cause, finding.proven
