"""Reads one text file, in which logs, tracebacks and py-spy's output may be mixed."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator

from whyhang.evidence.records import lines
from whyhang.evidence.records.facts import MOST_RANKS, JobFacts, Unreadable
from whyhang.evidence.records.lines import Line
from whyhang.evidence.records.nccl_messages import Messages
from whyhang.evidence.records.other_messages import OtherMessages
from whyhang.evidence.records.py_spy import PySpy
from whyhang.evidence.records.stack_texts import StackTexts
from whyhang.model.snapshot import Topic

_RANK_IN_PATH = re.compile(r"(?:rank\D?|attempt_\d+/)(\d{1,6})(?!\d)", re.IGNORECASE)
_OF_A_JOB = re.compile(
    r"NCCL|gloo|torch[./]distributed|torchrun|c10d|\[rank\d|world_size|NET/IB|NVRM: Xid|Root Cause"
    r"|most recent call first"
)
_NAMES_A_CALL = re.compile(r"NCCL|Rank|collective|^\[[EWIF]")
_LONGEST_MESSAGE = 4000  # of a line that is longer, such as a glued progress bar, the end is read
_TASK = re.compile(r"task=\d+")
_MOST_HELD = 5000
_LARGEST_JSON = 2**26


class Logs:
    def __init__(self, said: JobFacts) -> None:
        self._said = said
        self._messages, self._others = Messages(said), OtherMessages(said)
        self._stacks, self._py_spy = StackTexts(said), PySpy()

    def read(self, name: str, blocks: Iterator[str]) -> None:
        in_path = _RANK_IN_PATH.findall(name)
        self._rank_of_file = int(in_path[-1]) if in_path else None
        self._unfinished: dict[str, tuple[str, int | None]] = {}
        self._ranks_of_streams: dict[str, int] = {}
        self._unplaced: collections.deque[tuple[Line, bool]] = collections.deque(maxlen=_MOST_HELD)
        self._tasks: set[tuple[str, int]] = set()
        self._is_evidence = self._is_after_timeout = False
        self._py_spy.begin_file(self._rank_of_file)
        first = next(blocks, "")
        if re.match(r'\s*\[\s*\{\s*"pid"', first):
            whole = first + "".join(itertools.islice(blocks, _LARGEST_JSON // len(first)))
            if not self._py_spy.take_json(whole):
                raise Unreadable("is py-spy's JSON, but cut off or corrupt")
            return
        if first.count("\N{REPLACEMENT CHARACTER}") > len(first) / 10:
            raise Unreadable(BINARY)
        for block in lines.worth_reading(itertools.chain([first], blocks)):
            self._is_evidence = self._is_evidence or bool(_OF_A_JOB.search(block))
            for line in lines.of(block):
                self._take(line)
        self._others.end_file()
        self._place_tasks()
        if not self._is_evidence:
            raise Unreadable(BINARY if "\0" in first else UNRELATED)

    def close(self) -> None:
        self._py_spy.testify(self._said)

    def _take(self, line: Line) -> None:
        text = line.text[-_LONGEST_MESSAGE:]
        rank = self._rank_of(line)
        if self._py_spy.take(text, line.rank):
            self._is_evidence = True
            return
        self._take_message(text, line.stream, rank)
        if _TASK.fullmatch(line.stream) and rank is None:
            self._unplaced.append((line._replace(text=text), self._is_after_timeout))
        elif _TASK.fullmatch(line.stream) and rank is not None:
            self._tasks.add((line.stream, rank))
        topic = self._others.take(text, rank, after_timeout=self._is_after_timeout)
        self._is_after_timeout |= topic is Topic.TIMEOUT
        self._is_evidence |= topic is not None
        # torch labels a rank's tracebacks only in later releases, and a launcher by the local rank.
        self._stacks.take(text, line.stream, line.local_rank if rank is None else rank, topic)

    def _place_tasks(self) -> None:
        """If srun's tasks have turned out to be the ranks, its labels tell whose an error is."""
        if len(self._tasks) < 2 or any(stream != f"task={rank}" for stream, rank in self._tasks):
            return
        for line, after_timeout in self._unplaced:
            if (rank := int(line.stream.removeprefix("task="))) < MOST_RANKS:
                topic = self._others.take_complaint(line.text, rank, after_timeout=after_timeout)
                self._stacks.take(line.text, line.stream, rank, topic)

    def _rank_of(self, line: Line) -> int | None:
        if line.rank is None or line.rank >= MOST_RANKS:
            is_one_rank = line.stream.startswith(("local", "pid")) or " local" in line.stream
            known = self._ranks_of_streams.get(line.stream) if is_one_rank else None
            return self._rank_of_file if known is None else known
        self._said.heard.add(line.rank)
        self._ranks_of_streams[line.stream] = line.rank
        return line.rank

    def _take_message(self, text: str, stream: str, rank: int | None) -> None:
        """A message may have been cut anywhere, and go on in the stream's next line."""
        begun, owner = self._unfinished.pop(stream, ("", None))
        if begun and not lines.begins_a_record(text) and rank in (None, owner):
            rank = owner
        elif _NAMES_A_CALL.search(text):
            begun = ""
        else:
            return
        squeezed = begun + "".join(text.split())
        if not self._messages.take(squeezed, rank) and len(squeezed) < _LONGEST_MESSAGE:
            self._unfinished[stream] = squeezed, rank


BINARY = "is binary, and neither a log nor a dump"
UNRELATED = "has no line of torch.distributed, NCCL, gloo or py-spy"
