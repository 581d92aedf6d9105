"""The output of `py-spy dump`, as text or JSON, for any number of processes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import msgspec

from whyhang.evidence import calls, frames
from whyhang.evidence.records.facts import JobFacts
from whyhang.model.code import Frame, Stack, passes_through
from whyhang.model.process import Activity, Process, Thread

_PROCESS = re.compile(r"\s*(Parent )?Process (\d{1,9})\b")
_THREAD = re.compile(r'\s*Thread (\w{1,20}) \((?!most )(\w+)[^)]*\)(?:: "(.*)")?')
_FRAME = re.compile(r"\s+(\S[^(]{0,300}?)\s*\((\S[^()]*\.py|<[^>]+>):(\d{1,9})\)\s*$")
_HEADING = re.compile(r"(?:\b|_)rank\W{0,3}(\d{1,6})\b", re.IGNORECASE)
_LAUNCHERS = ("torch/distributed/elastic/agent/", "torch/distributed/launcher/")
_LONGEST_HEADING = 300
_MOST_FRAMES = 200


@dataclass
class _Thread:
    name: str
    is_active: bool
    frames: list[Frame] = field(default_factory=list)  # innermost first

    @property
    def stack(self) -> Stack:
        return tuple(reversed(self.frames[:_MOST_FRAMES]))


@dataclass
class _Dumped:
    rank: int | None
    pid: int = 0
    parent: int = 0
    threads: list[_Thread] = field(default_factory=list)


class _JsonFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _JsonThread(msgspec.Struct):
    pid: int
    frames: list[_JsonFrame]
    thread_name: str | None = None
    active: bool = False


class PySpy:
    """One for all files, since only together do they show which rank each process is."""

    def __init__(self) -> None:
        self._dumps: list[_Dumped] = []
        self._heading: int | None = None
        self._current: _Dumped | None = None

    def begin_file(self, rank: int | None) -> None:
        self._heading, self._current = rank, None

    def take(self, text: str, rank: int | None) -> bool:
        """Tells whether the line was one of py-spy's."""
        current: _Dumped | None = self._current
        if (match := _FRAME.match(text)) and current and current.threads:
            current.threads[-1].frames.append(frames.frame(match[2], match[1], int(match[3])))
            return True
        if match := _THREAD.match(text):
            is_another = match[3] == "MainThread" and current and current.threads
            if current is None or (is_another and _has_main(current)):
                current = self._begin(rank)
            current.threads.append(_Thread(match[3] or "", match[2].startswith("active")))
            return True
        heading = _HEADING.search(text[:_LONGEST_HEADING])
        if (match := _PROCESS.match(text)) and match[1] and current:
            current.parent = int(match[2])
        elif match and ":" in text:
            self._begin(int(heading[1]) if heading and self._heading is None else rank).pid = int(
                match[2]
            )
        elif heading and not text.startswith("  "):
            self._heading, self._current = int(heading[1]), None
        return False

    def take_json(self, text: str) -> bool:
        try:
            threads = msgspec.json.decode(text, type=list[_JsonThread])
        except (msgspec.MsgspecError, RecursionError, UnicodeError):
            return False
        for thread in threads:
            if self._current is None or self._current.pid != thread.pid:
                self._begin(None).pid = thread.pid
            listed = [frames.frame(f.filename, f.name, f.line) for f in thread.frames if f.line]
            self._dumps[-1].threads.append(_Thread(thread.thread_name or "", thread.active, listed))
        return bool(threads)

    def _begin(self, rank: int | None) -> _Dumped:
        self._dumps.append(_Dumped(self._heading if rank is None else rank))
        self._heading, self._current = None, self._dumps[-1]
        return self._dumps[-1]

    def testify(self, said: JobFacts) -> None:
        ranks: dict[object, _Dumped] = {}
        for at, dump in enumerate(
            each for each in self._dumps if any(t.frames for t in each.threads)
        ):
            process = Process(dump.pid, dump.parent, threads=_threads(dump))
            stack = process.threads[0].stack
            if passes_through(stack, "torch/utils/data/_utils/worker.py"):
                owner = next(reversed(ranks.values()), dump)
                said.others.append(
                    msgspec.structs.replace(process, parent=dump.parent or owner.pid)
                )
            elif not any(
                passes_through(stack, launcher) for launcher in _LAUNCHERS
            ) and not _spawns(stack):
                ranks[dump.pid or (dump.rank if dump.rank is not None else -1 - at)] = dump
        labels = [dump.rank for dump in ranks.values() if dump.rank is not None]
        if len(set(labels)) < len(ranks):
            said.numbers_are_guessed = True
            labels = list(range(len(ranks)))
            ranks = dict(sorted(ranks.items(), key=lambda item: item[1].pid))
        for rank, dump in zip(labels, ranks.values(), strict=True):
            facts = said.of(rank)
            facts.threads, facts.pid = _threads(dump), dump.pid


def _has_main(dump: _Dumped) -> bool:
    return any(thread.name == "MainThread" for thread in dump.threads)


def _spawns(stack: Stack) -> bool:
    is_child = passes_through(stack, "torch/multiprocessing/spawn.py", "_wrap")
    return passes_through(stack, "torch/multiprocessing/spawn.py", "join") and not is_child


def _threads(dump: _Dumped) -> tuple[Thread, ...]:
    """The main thread first."""
    main, *others = sorted(dump.threads, key=lambda thread: thread.name != "MainThread")
    stack = calls.working_stack(main.stack, [other.stack for other in others])
    activity = Activity.RUNNING if main.is_active else Activity.UNKNOWN
    rest = (Thread(at, t.stack, t.name, daemon=True) for at, t in enumerate(others, 1))
    return Thread(0, stack, main.name, is_main=True, activity=activity), *rest
