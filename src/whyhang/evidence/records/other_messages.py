"""What else a log can tell: errors that name a cause, the launcher's summary, the world's size."""

from __future__ import annotations

import re

from whyhang.evidence.records.facts import MOST_RANKS, JobFacts
from whyhang.model.snapshot import Complaint, Topic

_PEER = r"[\w.:-]{1,80}(?:<\d+>)?"
# Only what a pattern matches is ever quoted.
_PATTERNS = {
    Topic.FABRIC: rf"NET/IB ?: Got (?:completion from peer {_PEER} with (?:error |status=)\w+"
    r"|completion with error \d+|async event ?: [\w ]{1,40})"
    rf"|(?:socketProgress\w*|socketStartConnect|socketPollConnect) ?: [\w ]{{1,40}}{_PEER} "
    r"(?:failed|returned) ?: (?:Connection timed out|No route to host|Network is unreachable)",
    Topic.HARDWARE: r"Xid \(PCI:[\w:.]+\): (?:48|6[1-4]|7[49]|9[245]|119|120)\b"
    r"|uncorrectable (?:ECC|NVLink) error|GPU has fallen off the bus",
    Topic.NEVER_MET: r"Timed out after \d+ seconds waiting for clients\. \d+/\d+ clients joined"
    r"|Timed out initializing process group in store based barrier.{0,100}?worker_count=\d+"
    r"|client socket has (?:timed out after \w+ while trying to connect to"
    r"|failed to connect to any network address of) \([\w.:-]{1,80}, \d+\)"
    r"|server socket has failed to listen on any local network address|RendezvousTimeoutError",
    Topic.SHARED_GPU: r"Duplicate GPU detected ?: rank \d+ and rank \d+ both on CUDA device \w+",
    Topic.UNUSED: r"Expected to have finished reduction in the prior iteration",
    Topic.UNUSED_NAMES: r"Parameters which did not receive grad for rank \d+: [\w., ]{1,300}",
    Topic.MEMORY: r"(?:CUDA|HIP)(?: error:)? out of memory|Cannot allocate memory|oom[-_]kill",
    Topic.WORKER: r"DataLoader worker \(pid \d+\) (?:is killed by signal: (?!Terminated)[\w ]{1,20}"
    r"|exited unexpectedly)",
    Topic.SIZES: r"op\.preamble\.length <= op\.nbytes(?:\. \d+ vs \d+)?",
    Topic.MODELS: r"DDP expects same model across all ranks, but Rank \d+ has \d+ params, while "
    r"rank \d+ has inconsistent [1-9]\d* params"
    r"|params\[\d+\] in this process with sizes \[[\d, ]+\]",
    Topic.GIL: r"Could not acquire GIL within \d+ ms|watchdog got stuck for \d+ seconds"
    r"|Heartbeat monitor timed out",
    Topic.LOST_PEER: r"remote process exited or there was a network error"
    r"|NCCL communicator was aborted|Application timeout caused pair closure"
    r"|[Ff]ailed to recv, got 0 bytes|successfully reached monitoredBarrier"
    rf"|Connection (?:closed|reset) by (?:remote )?peer(?: {_PEER}(?<=>))?",
    Topic.TIMEOUT: r"Timed out waiting \d+ms for (?:recv|send) operation|Socket Timeout"
    r"|wait timeout after \d+ms|Watchdog caught collective operation timeout",
}
_COMPLAINTS = {topic: re.compile(pattern) for topic, pattern in _PATTERNS.items()}
_SIZE = re.compile(r"(?:nranks[= ]|world[_ ]size ?[=:] ?|clients\. \d+/)(\d{1,7})\b", re.IGNORECASE)
_SUMMARY = re.compile(r"^\s*(rank|exitcode)\s+: (-?\d{1,7}) \((?:local_rank|pid)")
_SPAWNED = re.compile(
    r"[Pp]rocess (\d{1,7}) terminated with (?:exit code (\d{1,3})|signal SIGKILL)"
)
_BAR = re.compile(r"\d+/\d+ \[\d[\d:]*<")
_ENDED_WELL = re.compile(
    r"destroy_process_group\(\) was not called|NOT been destroyed|Destroy COMPLETE"
)
_STORE_BARRIER = re.compile(
    r"Waiting in store based barrier to initialize process group for rank: (\d{1,7}), "
    r"key: [\w:]{1,40} \(world_size=\d+, (?:num_workers_joined|worker_count)=\d+"
)
_MOST_COMPLAINTS = 1000
_LAST_LINES = 50


class OtherMessages:
    def __init__(self, said: JobFacts) -> None:
        self._said = said
        self._seen: set[tuple[Topic, int | None]] = set()
        self._summarised: int | None = None
        self._is_root_cause = False
        self._bars: set[str] = set()
        self._in_store_barrier: dict[int, str] = {}
        self._lines_since = 0

    def end_file(self) -> None:
        """Ranks say every few seconds that they wait, which matters only if the log ends so."""
        for rank, quote in self._in_store_barrier.items():
            self._complain(Topic.NEVER_MET, quote, rank, True)
        self._in_store_barrier.clear()

    def take(self, text: str, rank: int | None, *, after_timeout: bool) -> Topic | None:
        self._take_exit(text)
        self._take_store_barrier(text)
        if size := _SIZE.search(text):
            self._said.size = max(self._said.size, min(int(size[1]), MOST_RANKS))
        self._said.has_ended_well |= bool(_ENDED_WELL.search(text))
        if after_timeout and (bar := _BAR.search(text)):
            self._bars.add(bar[0].partition(" ")[0])
            if len(self._bars) > 2:
                self._complain(Topic.PROGRESS_BAR, bar[0].partition(" ")[0], None, False)
        return self.take_complaint(text, rank, after_timeout=after_timeout)

    def take_complaint(self, text: str, rank: int | None, *, after_timeout: bool) -> Topic | None:
        for topic, pattern in _COMPLAINTS.items():
            if match := pattern.search(text):
                self._complain(topic, match[0], rank, not after_timeout)
                return topic
        return None

    def _complain(self, topic: Topic, quote: str, rank: int | None, is_early: bool) -> None:
        if (topic, rank) not in self._seen and len(self._seen) < _MOST_COMPLAINTS:
            self._seen.add((topic, rank))
            ranks = () if rank is None else (rank,)
            self._said.complaints.append(Complaint(topic, " ".join(quote.split()), ranks, is_early))

    def _take_store_barrier(self, text: str) -> None:
        self._lines_since += 1
        for waiting in _STORE_BARRIER.finditer(text):
            self._in_store_barrier[int(waiting[1])], self._lines_since = f"{waiting[0]})", 0
        if self._lines_since > _LAST_LINES or "Completed store-based barrier" in text:
            self._in_store_barrier.clear()

    def _take_exit(self, text: str) -> None:
        self._is_root_cause |= "Root Cause" in text
        if row := _SUMMARY.match(text):
            if row[1] == "rank" and 0 <= int(row[2]) < MOST_RANKS:
                self._summarised = int(row[2])
                if self._is_root_cause:
                    self._complain(Topic.FIRST_EXIT, "", self._summarised, False)
                self._is_root_cause = False
            elif self._summarised is not None:
                self._said.of(self._summarised).exit_status = int(row[2])
        elif (spawned := _SPAWNED.search(text)) and int(spawned[1]) < 1024:
            self._said.of(int(spawned[1])).exit_status = int(spawned[2] or -9)
