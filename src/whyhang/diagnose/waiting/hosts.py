"""What a rank's host threads wait for: a call, a stream, or other hosts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from whyhang.diagnose.membership.ranks import is_gone, thread_of
from whyhang.diagnose.waiting import threads
from whyhang.diagnose.waiting.peers import Peers
from whyhang.diagnose.waiting.tasks import Backlog, Task
from whyhang.model.code import passes_through
from whyhang.model.events import Act, Event, State
from whyhang.model.process import Activity, Thread
from whyhang.model.snapshot import Rank

_IN_FLIGHT = 2  # the most calls that torch's C++ helpers issue before they wait
# Where a thread waits for some earlier call in C++, and the probe cannot see for which.
UNSEEN_WAITS = ("torch/distributed/", "torch/futures/", "torch/autograd/graph.py", "torch/_ops.py")


class Edge(Enum):
    OBSERVED = auto()
    ASSUMED = auto()  # the thread is blocked, and will be by this at the latest
    GUESSED = auto()  # good for a diagnosis only


@dataclass(frozen=True)
class HostWait:
    thread: Thread | None
    tasks: tuple[Task, ...]  # it goes on when all of them have finished
    edge: Edge = Edge.OBSERVED
    hosts: frozenset[int] = frozenset()  # that must first make a call of their own
    otherwise: tuple[Task, ...] = ()  # a guess, for when the tasks turn out not to hold it
    reads_device: bool = False


class Hosts:
    def __init__(self, rank: Rank, backlog: Backlog, peers: Peers, *, sees_streams: bool) -> None:
        """`sees_streams` is false where the job may switch them out of the probe's sight."""
        self._rank, self._backlog, self._peers = rank, backlog, peers
        self._sees_streams = sees_streams
        self._calls = [task for task in backlog.tasks if task.events]
        self._on_streams = _unfinished(backlog.streams.values())
        self._on_communicators = _unfinished(backlog.communicators.values())

    def waits(self) -> list[HostWait]:
        rank, process = self._rank, self._rank.process
        if rank.moved_on or (not self._calls and not self._backlog.by_serial):
            return []
        last = self._last_call()
        if not process.alive and process.fatal and last and last.state.is_failure:
            failed = (t for t in self._calls if t.events[0].state.is_failure)
            return [HostWait(None, tuple(t for t in failed if t.events[0].stack == last.stack))]
        found = list(self._inside_calls())
        if not (process.alive and process.answered):
            return found or self._out_of_sight()
        waiting = {wait.thread.id for wait in found if wait.thread}
        others = (thread for thread in process.threads if thread.id not in waiting)
        return found + list(filter(None, map(self._of_thread, others)))

    def behind_its_back(self) -> HostWait:
        """For a host that is busy elsewhere, while its GPU may well wait."""
        return HostWait(None, self._on_streams + self._on_communicators, Edge.GUESSED)

    def _last_call(self) -> Event | None:
        return next((event for event in reversed(self._rank.events) if event.call), None)

    def _inside_calls(self) -> Iterator[HostWait]:
        """The journal shows that these have not returned, or that their wait has not."""
        by_thread: dict[int, list[Task]] = {}
        for task in self._calls:
            state = task.events[-1].state
            if state is State.ENTERED or (state is State.AWAITED and not task.is_queued):
                by_thread.setdefault(task.events[-1].thread, []).append(task)
        for tasks in by_thread.values():
            last, thread = tasks[-1], thread_of(self._rank, tasks[-1].events[-1])
            if not last.is_queued:
                yield HostWait(thread, tuple(tasks))
            elif hosts := self._peers.awaited_to_connect(last):
                yield HostWait(thread, (last,), hosts=hosts)
            else:  # else the driver's queue may be full, or NCCL may be making a connection
                settings = self._rank.process.settings
                is_set = any(settings.get(name, "0") != "0" for name in _BLOCKING_WAIT)
                waits = is_set or last.calls[0].op == "barrier"
                yield HostWait(thread, tuple(tasks), Edge.OBSERVED if waits else Edge.ASSUMED)

    def _out_of_sight(self) -> list[HostWait]:
        """For a rank that is dead, keeps the GIL, or has left only its journal."""
        process, last = self._rank.process, self._last_issued()
        if process.alive and process.main_thread and not threads.may_wait(process.main_thread):
            return []
        if (thread := process.main_thread) and threads.copies_with_the_gil(process, thread):
            return [HostWait(thread, self._on_streams, Edge.ASSUMED)] if self._on_streams else []
        if process.exited_at is not None and not process.fatal:
            return []
        lacks = last and not all(meeting.is_whole for meeting in self._peers.meetings(last))
        tasks = self._on_streams + ((last,) if last and lacks else ())
        return [HostWait(None, tasks, Edge.GUESSED)] if tasks else []

    def _last_issued(self) -> Task | None:
        """If that is the last thing that the rank has done."""
        effects = (Act.RAISED, Act.DESTROY) if self._rank.process.fatal else (Act.RAISED,)
        last = next(event for event in reversed(self._rank.events) if event.act not in effects)
        issued = (task for task in reversed(self._calls) if task.events[-1] is last)
        return next(issued, None) if last.state is State.ISSUED else None

    def _of_thread(self, thread: Thread) -> HostWait | None:
        if thread.awaits is not None:
            awaited = _unfinished([self._backlog.by_serial.get(thread.awaits)])
            return HostWait(thread, awaited, reads_device=True)
        last = self._rank.events[-1]
        if last.act is Act.DESTROY and last.state is State.ENTERED and last.thread == thread.id:
            return HostWait(thread, self._on_communicators) if self._on_communicators else None
        return self._inside_torch(thread) or self._on_device(thread) or self._on_doomed(thread)

    def _inside_torch(self, thread: Thread) -> HostWait | None:
        """As DDP's constructor, which makes its calls and waits for them without leaving C++."""
        last = self._last_issued()
        in_backward = passes_through(thread.stack, "torch/autograd/graph.py")
        if (
            not last
            or in_backward
            or (last.events[0].thread, last.events[0].stack) != (thread.id, thread.stack)
        ):
            return None
        if last.is_queued and thread.still:
            last.finished = False
        alike = (t for t in self._calls[-_IN_FLIGHT:] if t.events[0].stack == thread.stack)
        return HostWait(thread, tuple(alike))

    def _on_device(self, thread: Thread) -> HostWait | None:
        if not self._backlog.by_serial or not threads.may_wait(thread):
            return None
        is_one_gpu = self._rank.devices.gpus <= 1
        unwaited = tuple(t for t in self._on_communicators if t.events[-1].state is State.ISSUED)
        if threads.synchronizes(thread) and is_one_gpu:
            return HostWait(thread, self._on_streams + self._on_communicators, reads_device=True)
        reads = threads.reads_device(thread)
        if reads and thread.streams and self._sees_streams and not threads.synchronizes(thread):
            current = _unfinished(map(self._backlog.streams.get, thread.streams))
            edge = Edge.OBSERVED if is_one_gpu else Edge.ASSUMED
            return HostWait(thread, current, edge, otherwise=unwaited, reads_device=True)
        is_caller = thread.is_main or any(t.events[0].thread == thread.id for t in self._calls)
        if reads or (is_caller and threads.is_in_one_native_call(thread)):
            return HostWait(
                thread, self._on_streams, Edge.ASSUMED, otherwise=unwaited, reads_device=reads
            )
        return None

    def _on_doomed(self, thread: Thread) -> HostWait | None:
        """In torch, for a call that it may be waiting for, and that can never complete anyway."""
        in_torch = any(frame.is_in(place) for frame in thread.stack[-1:] for place in UNSEEN_WAITS)
        if not in_torch or thread.activity is not Activity.LOCK:
            return None
        own = (t for t in self._calls if not t.is_queued and t.events[0].thread == thread.id)
        doomed = next(filter(self._is_doomed, own), None)
        return HostWait(thread, (doomed,), Edge.ASSUMED) if doomed else None

    def _is_doomed(self, task: Task) -> bool:
        call, ranks = task.calls[0], self._peers.ranks
        if call.lane.is_pairwise or task.events[0].state is not State.ISSUED:
            return False
        (meeting,) = self._peers.meetings(task)
        others = self._peers.calls_beside(call)
        return any(other.op != call.op for other in others) or any(
            number in ranks and is_gone(ranks[number]) for number in meeting.absent
        )


_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


def _unfinished(tasks: Iterable[Task | None]) -> tuple[Task, ...]:
    return tuple(task for task in tasks if task and not task.finished)
