"""Python stacks as logs print them: tracebacks, faulthandler's, and that of a timed-out call."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from whyhang.evidence import calls, frames
from whyhang.evidence.records.facts import JobFacts, Recorded
from whyhang.model.code import Frame, Stack, passes_through
from whyhang.model.process import Raised, Thread
from whyhang.model.snapshot import Topic

_CALL_FRAME = re.compile(r"#\d+\s*(\S+?)\s*from\s*(.+):(\d{1,9})\s*$")
_FILE_FRAME = re.compile(r'File\s*"([^"]+)",\s*line\s*(\d{1,9}),\s*in\s*(\S+)')
_DUMPED_FRAME = re.compile(r'File "([^"]+)", line (\d{1,9}) in (\S+)')
_ERROR = re.compile(r"\s?((?:\w+\.)*\w*(?:Error|Exception|Interrupt|Exit))(?::|$)")
_OF_A_VICTIM = ("DistBackendError", "DistNetworkError", "DistStoreError")
_NO_FAULT = ("KeyboardInterrupt", "SignalException", "ChildFailedError", "ProcessExitedException")
_MOST_FRAMES = 200


@dataclass
class _Open:
    rank: int | None
    frames: list[Frame] = field(default_factory=list)


class StackTexts:
    def __init__(self, said: JobFacts) -> None:
        self._said = said
        self._of_calls: dict[str, _Open] = {}
        self._tracebacks: dict[tuple[str, int | None], list[Frame]] = {}
        self._ignored: set[tuple[str, int | None]] = set()
        self._dumps: dict[tuple[str, int | None], Stack] = {}
        self._is_fatal: set[tuple[str, int | None]] = set()
        self._errors = 0

    def take(self, text: str, stream: str, rank: int | None, topic: Topic | None) -> None:
        if self._take_dump(text, stream, rank):
            return
        if "Exception ignored in" in text:
            self._ignored.add((stream, rank))
        elif text.replace(" ", "").endswith("Stacktraceofthefailedcollective:"):
            self._of_calls[stream] = _Open(rank)
        elif (call := self._of_calls.get(stream)) and (match := _CALL_FRAME.match(text.strip())):
            call.frames.append(frames.frame(match[2], match[1], int(match[3])))
            self._give_to_call(call)
        elif "Traceback (most" in text:
            self._tracebacks[stream, rank] = []
        elif match := _FILE_FRAME.search(text):
            listed = self._tracebacks.setdefault((stream, rank), [])
            listed[:] = [*listed[-_MOST_FRAMES:], frames.frame(match[1], match[3], int(match[2]))]
        elif (stream, rank) in self._tracebacks and (error := _ERROR.match(text)):
            stack = tuple(self._tracebacks.pop((stream, rank)))
            if (stream, rank) not in self._ignored:
                self._give_to_rank(rank, error[1].rpartition(".")[2], stack, topic)
            self._ignored.discard((stream, rank))

    def _take_dump(self, text: str, stream: str, rank: int | None) -> bool:
        """faulthandler lists the main thread last, and each from its innermost frame."""
        if "Fatal Python error" in text:
            self._is_fatal.add((stream, rank))  # which tells where it ended, not where it waits
        elif text.rstrip().endswith("(most recent call first):"):
            self._dumps[stream, rank] = ()
        elif (stream, rank) in self._dumps and (match := _DUMPED_FRAME.search(text)):
            outer = frames.frame(match[1], match[3], int(match[2]))
            stack = self._dumps[stream, rank] = (outer, *self._dumps[stream, rank])[-_MOST_FRAMES:]
            if rank is not None and (stream, rank) not in self._is_fatal:
                self._said.of(rank).threads = (Thread(0, stack, is_main=True, still=True),)
        else:
            return False
        return True

    def _give_to_call(self, call: _Open) -> None:
        if call.rank is None or len(call.frames) > _MOST_FRAMES:
            return
        own = self._said.of(call.rank).calls
        if not own:
            own.append(Recorded(None, None))
        own[0].stack = tuple(reversed(call.frames))
        if not own[0].spelled:
            own[0].op = calls.awaited_in(own[0].stack) or calls.UNKNOWN

    def _give_to_rank(
        self, rank: int | None, kind: str, stack: tuple[Frame, ...], topic: Topic | None
    ) -> None:
        is_launchers = passes_through(stack[-1:], "torch/distributed/launcher/")
        if rank is None or kind in _NO_FAULT or is_launchers:
            return
        facts = self._said.of(rank)
        if kind in _OF_A_VICTIM or topic in (Topic.LOST_PEER, Topic.TIMEOUT, Topic.NEVER_MET):
            facts.cut_off_in = facts.cut_off_in or stack
        elif facts.calls and calls.awaited_in(stack):
            facts.calls[0].stack = facts.calls[0].stack or stack
        elif not facts.cut_off_in:
            self._errors += 1
            facts.raised = Raised(kind, stack, "process", self._errors)
