"""The wait-for graph of host threads and device work, and the knots in it.

First the devices are let run as far as the calls made so far allow. What is left waits for
something: an earlier task, a peer's task, or a call that a peer's host has yet to make. A node from
which no way leads to anything that can move is deadlocked. That asks for all of a node's ways to be
closed, which is more than an all-reduce needs, but a broadcast can complete without some members.

A strict graph has only what is observed or must hold on any NCCL. The other has what is likely.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from whyhang.diagnose.membership.ranks import is_forming, is_gone
from whyhang.diagnose.waiting import doubts, reach, threads
from whyhang.diagnose.waiting.hosts import Edge, HostWait
from whyhang.diagnose.waiting.peers import Meeting, Peers, union
from whyhang.diagnose.waiting.tasks import Backlog, Task
from whyhang.model.events import Call, State
from whyhang.source import budget

_BUFFERED = 4 * 2**20  # bytes, by default, of a connection's buffer
_NEED_EVERY_PEER = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "recv")
_MOST_CALLBACKS = 8


class _Host(NamedTuple):
    rank: int
    is_to_call: bool  # a call of its is needed; else only that it does not give up


_Ways = tuple[Sequence[Hashable], str]  # what a node waits for, or why it may move by itself


class Blocking:
    def __init__(
        self,
        peers: Peers,
        backlogs: Mapping[int, Backlog],
        hosts: Mapping[int, Sequence[HostWait]],
        *,
        is_strict: bool,
    ) -> None:
        self._peers, self._ranks, self._backlogs = peers, peers.ranks, backlogs
        self._hosts, self._is_strict = hosts, is_strict
        # A call has not been launched while its host waits to connect.
        self._held = {w.tasks[0]: w.hosts for each in hosts.values() for w in each if w.hosts}
        self._arrived: set[Task] = set()
        self._drained: set[Task] = set()
        self._needs: dict[Meeting, frozenset[int]] = {}
        self._drain([task for each in backlogs.values() for task in each.tasks if task.is_queued])

    def _drain(self, tasks: list[Task]) -> None:
        """Only tasks that nothing is known of: one that is seen to be unfinished stays."""
        followers = reach.reversed_edges({task: task.behind for task in tasks})
        open_ended = [task for task in tasks if task.finished is None and not self._may_pass(task)]
        attendees = reach.reversed_edges({task: self._peers.meetings(task) for task in open_ended})
        expecting = reach.reversed_edges({m: m.queued for m in attendees})
        missing = {m: len(m.queued) + (not m.is_whole) for m in attendees}
        ahead = {task: len(task.behind) for task in tasks}
        unmet = {t: sum(missing[m] > 0 for m in self._peers.meetings(t)) for t in open_ended}
        pending = [task for task in tasks if not task.behind]
        while pending:
            task = pending.pop()
            if ahead[task] or task.started is False or task in self._drained or task in self._held:
                continue
            for meeting in () if task in self._arrived else expecting.get(task, ()):
                missing[meeting] -= 1
                for attendee in () if missing[meeting] else attendees[meeting]:
                    unmet[attendee] -= 1
                    pending.append(attendee)
            self._arrived.add(task)
            if task.finished is None and not unmet.get(task):
                self._drained.add(task)
                for follower in followers.get(task, ()):
                    ahead[follower] -= 1
                    pending.append(follower)

    def _may_pass(self, task: Task) -> bool:
        """Whether it is taken to complete whatever its peers do."""
        if self._is_strict:
            return not self._cannot_finish(task, self._peers.meetings(task))
        return bool(task.started) and all(_may_be_buffered(task.rank, call) for call in task.calls)

    def _cannot_finish(self, task: Task, meetings: Iterable[Meeting]) -> bool:
        """Though it is not itself seen to be outstanding, and given that it lacks a peer.

        A rank that keeps the GIL cannot tell of its GPU, so the other side of a mismatch does.
        """
        is_mute = self._ranks[task.rank].process.keeps_gil
        return any(
            is_mute and any(t.is_running and t.rank in meeting.differing for t in meeting.queued)
            if meeting.differing
            else call.op in _NEED_EVERY_PEER and not call.is_dropped
            for call, meeting in zip(task.calls, self._peers.meetings(task), strict=True)
            if meeting in meetings
        )

    def holding(self, wait: HostWait) -> list[Task]:
        """Those of its tasks that keep it waiting."""
        tasks = [task for task in wait.tasks if task not in self._drained]
        if not tasks and not self._is_strict:
            tasks = [task for task in wait.otherwise if task not in self._drained]
        # The journal does not show which of the calls that gloo is given together have finished.
        return [task for task in tasks if task.is_queued or self.needs(task)] or tasks

    def heads(self, tasks: Iterable[Task]) -> list[Task]:
        """The tasks at the front of the queues that these are in, oldest first."""
        found, seen, pending = [], set(tasks), list(tasks)
        while pending:
            task = pending.pop()
            ahead = [each for each in task.behind if each not in self._drained]
            found += [task] if task.events and not ahead else []
            pending += (each for each in ahead if each not in seen)
            seen.update(ahead)
        return sorted(found, key=lambda task: (task.events[0].serial, task.events[0].time))

    def needs(self, task: Task) -> frozenset[int]:
        """The ranks without which this task, at the front of its queue, cannot finish."""
        return union(map(self._lacking, self._peers.meetings(task)))

    def _lacking(self, meeting: Meeting) -> frozenset[int]:
        if meeting not in self._needs:
            late = frozenset(task.rank for task in self._late(meeting))
            self._needs[meeting] = union((meeting.absent, meeting.differing, meeting.lost, late))
        return self._needs[meeting]

    def _late(self, meeting: Meeting) -> Iterator[Task]:
        return (task for task in meeting.queued if task not in self._arrived)

    def releases(self, numbers: Iterable[int]) -> dict[int, str]:
        """For each of these ranks, what may yet release it; empty if nothing can."""
        starts = [_Host(number, False) for number in numbers]
        edges: dict[Hashable, Sequence[Hashable]] = {}
        hopes: list[tuple[Hashable, str]] = []
        pending: list[Hashable] = [*starts]
        while pending:
            if (node := pending.pop()) not in edges:
                edges[node], hope = self._ways(node)
                budget.spend(5 + len(edges[node]))
                hopes += [(node, hope)] if hope else []
                pending += edges[node]
        hopes.sort(key=lambda hope: "only just" in hope[1])  # a lasting reason tells more
        hopeful = reach.spread(reach.reversed_edges(edges), hopes)
        return {start.rank: hopeful.get(start, "") for start in starts}

    def _ways(self, node: Hashable) -> _Ways:
        match node:
            case _Host():
                return self._of_host(node)
            case Task():
                return self._of_task(node)
            case Meeting():
                late = list(self._late(node))
                involved = (*node.differing, *node.lost, *(task.rank for task in late))
                return [node.absent, *late, *(_Host(number, False) for number in involved)], ""
        assert isinstance(node, frozenset)
        return [_Host(number, True) for number in node], ""

    def _of_host(self, host: _Host) -> _Ways:
        rank, waits = self._ranks.get(host.rank), self._hosts.get(host.rank, ())
        if rank is None:
            return (), f"nothing is known of rank {host.rank}"
        if is_gone(rank) and (host.is_to_call or not waits or not rank.process.alive):
            return (), doubts.of_one_that_is_gone(rank) if self._is_strict else ""
        main, waiting = rank.process.main_thread, {w.thread.id for w in waits if w.thread}
        is_main_free = main and waiting and main.id not in waiting and not threads.is_parked(main)
        if not waits or is_main_free or is_forming(rank):
            return (), f"rank {host.rank} is not waiting for another rank"
        if self._is_strict and (doubt := self._doubt(host, waits)):
            return (), doubt
        ways: list[Hashable] = []
        for wait in waits:
            if not (own := [wait.hosts] if wait.hosts else self.holding(wait)):
                return (), f"nothing shows that what rank {host.rank} waits for is outstanding"
            ways += own
        return ways + self._with_callbacks(host.rank), ""

    def _doubt(self, host: _Host, waits: Sequence[HostWait]) -> str:
        if host.is_to_call and any(wait.edge is not Edge.OBSERVED for wait in waits):
            return f"rank {host.rank} is only assumed to wait for its earlier calls"
        if any(wait.hosts and wait.tasks[0].events[0].impatient for wait in waits):
            return _gives_up(host.rank)
        # After calls that did not match, whatever it has yet to start may release a peer.
        if any(map(self._is_next_on_a_busy_device, self._backlogs[host.rank].tasks)):
            return _is_busy(host.rank)
        return doubts.of_one_that_waits(self._ranks[host.rank], waits)

    def _is_next_on_a_busy_device(self, task: Task) -> bool:
        return task.started is False and self._drained.issuperset(task.behind)

    def _with_callbacks(self, number: int) -> list[Hashable]:
        """gloo runs a future's callback on a thread of its own, once that call completes."""
        tasks = self._backlogs[number].tasks[-_MOST_CALLBACKS:] if self._is_strict else []
        unwaited = (t for t in tasks if not t.is_queued and t.events[0].state is State.ISSUED)
        return [
            m for t in unwaited if not t.calls[0].lane.is_pairwise for m in self._peers.meetings(t)
        ]

    def _of_task(self, task: Task) -> _Ways:
        if task in self._held:
            return [_Host(task.rank, False)], ""
        if ahead := [each for each in task.behind if each not in self._drained]:
            is_impatient = self._is_strict and any(event.impatient for event in task.events)
            return ahead, _gives_up(task.rank) if is_impatient else ""
        if task.started is False:
            return (), _is_busy(task.rank)
        meetings = zip(task.calls, self._peers.meetings(task), strict=True)
        lacking = [(call, meeting) for call, meeting in meetings if self._lacking(meeting)]
        if not lacking:
            return (), f"the call that rank {task.rank} waits for has all that it needs"
        ways = [meeting for _, meeting in lacking]
        return ways, self._may_complete(task, lacking) if self._is_strict else ""

    def _may_complete(self, task: Task, lacking: list[tuple[Call, Meeting]]) -> str:
        if any(event.impatient for event in task.events):
            return _gives_up(task.rank)
        if not task.is_queued:
            return ""
        if task.started is None and not self._ranks[task.rank].process.keeps_gil:
            return f"whyhang cannot see how far the GPU of rank {task.rank} has got"
        is_necessary = self._cannot_finish(task, [meeting for _, meeting in lacking])
        # A first call that nobody has got out of may only be slow to connect.
        call, has_returned = lacking[0][0], task.events[-1].state is not State.ENTERED
        is_launched = has_returned or call.position > 0 or self._peers.has_one_returned(call)
        is_hung = task.finished is False and any(meeting.differing for _, meeting in lacking)
        if is_necessary or ((task.is_running or is_hung) and is_launched):
            return ""
        return f"nothing shows that the {call.op} of rank {task.rank} is outstanding"


def _is_busy(number: int) -> str:
    return f"the GPU of rank {number} is still busy with earlier work"


def _gives_up(number: int) -> str:
    return f"the wait of rank {number} has a timeout under two minutes, so the job may count on it"


def _may_be_buffered(number: int, call: Call) -> bool:
    sending = ("broadcast", "scatter") if call.peer == number else ("reduce", "gather")
    return call.op in ("send", *sending) and call.size <= _BUFFERED
