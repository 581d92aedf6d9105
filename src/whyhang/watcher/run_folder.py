"""The folder of one run: its report, its journals, and the source that the report refers to."""

import contextlib
import itertools
import os
import shutil
from datetime import datetime
from pathlib import Path

import msgspec

from whyhang.model.finding import Report
from whyhang.report import json

DEFAULT_PARENT = Path("whyhang-runs")


class UnusableFolder(Exception):
    """The message names the cause and the next step."""


class RunFolder:
    def __init__(self, out: Path | None) -> None:
        """Claims the folder, which is made private to its owner if it is new."""
        wanted = (out or DEFAULT_PARENT).absolute()
        self._made = [each for each in (wanted, *wanted.parents) if not os.path.exists(each)]
        try:
            self.path = _new_folder() if out is None else out
            self._made[:0] = [self.path] if out is None else []
            self.journal = self.path.absolute() / "journal"
            self.report = self.path / "report.json"
            self._report = self.report.absolute()
            if any(map(os.path.lexists, (self.report, self.journal, self.path / "sources.json"))):
                raise UnusableFolder(
                    f"{self.path} already holds a run; give --out another folder, or delete that "
                    "one"
                )
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.journal.mkdir(mode=0o700)
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UnusableFolder(
                f"cannot write to {out or DEFAULT_PARENT} ({reason}); give --out a folder that "
                "you can write to"
            ) from error

    def abandon(self) -> None:
        """Undoes the claim, for a job that could not be started."""
        shutil.rmtree(self.journal, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._report.unlink(missing_ok=True)
            for folder in self._made:
                folder.rmdir()

    def write_report(self, report: Report) -> None:
        self._write(self._report, json.render(report))

    def write_sources(self, texts: dict[str, str]) -> None:
        self._write(self._report.with_name("sources.json"), msgspec.json.encode(texts))

    @staticmethod
    def _write(path: Path, content: bytes) -> None:
        """A reader sees the old file or the new one. The folder may have been deleted meanwhile."""
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.touch(mode=0o600)
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _new_folder() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    stamp = datetime.now().strftime("%Y-%m-%dT%H-%M-%S")
    for attempt in itertools.count(1):
        path = DEFAULT_PARENT / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode=0o700)
            break
    return path
