"""The latest look at the threads of each process, for as long as that process has not moved on."""

from __future__ import annotations

import socket
from collections.abc import ItemsView

from msgspec.structs import replace

from whyhang.evidence import dumps, live, network, procfs
from whyhang.evidence.roster import Roster
from whyhang.model.process import Activity, Process, Thread
from whyhang.model.snapshot import Queue
from whyhang.processes.tree import Tree, ancestors


class Sightings:
    def __init__(self, probes: live.Probes, roster: Roster, tree: Tree) -> None:
        self._probes, self._roster, self._tree = probes, roster, tree
        self._by_pid: dict[int, Process] = {}
        self._queues: dict[int, dict[int, Queue]] = {}
        self.modules: dict[str, str] = {}

    def get(self, pid: int) -> Process | None:
        return self._by_pid.get(pid)

    def items(self) -> ItemsView[int, Process]:
        return self._by_pid.items()

    def queues(self, pid: int) -> dict[int, Queue]:
        return self._queues.get(pid, {})

    def forget(self, pid: int) -> None:
        self._by_pid.pop(pid, None)
        self._queues.pop(pid, None)

    def files(self) -> set[str]:
        processes = self._by_pid.values()
        stacks = [thread.stack for process in processes for thread in process.threads]
        stacks += [process.fork.stack for process in processes if process.fork]
        return {frame.file for stack in stacks for frame in stack if frame.library is None} | {
            *self.modules.values()
        }

    def glance(self) -> None:
        """Reads the stacks of ranks and launchers. This cannot disturb them."""
        self._ask(self._with_journals(), in_full=False)

    def examine(self, *, may_disturb: bool, keep_earlier: bool) -> None:
        """Reads every process's stacks and variables, by a signal where the GIL is kept.

        With `keep_earlier`, a process that has moved since the last glance is left as it was seen
        then.
        """
        earlier, journalled = dict(self._by_pid), self._with_journals()
        forked = {
            each.pid for each in self._tree.descendants(journalled) if self._probes.is_in(each.pid)
        }
        for pid in self._ask(journalled | forked, in_full=True):
            threads = dumps.signal_for_stacks(
                pid,
                self._roster.calling_threads(pid),
                self._probes.dumps,
                self._roster.library_path,
                may_disturb=may_disturb,
            )
            stopped = any(
                thread.activity in (Activity.STOPPED, Activity.TRACED) for thread in threads
            )
            self._by_pid[pid] = replace(self._by_pid[pid], threads=threads, keeps_gil=not stopped)
        for pid in journalled & self._by_pid.keys():
            self._by_pid[pid] = replace(self._by_pid[pid], dead_links=network.dead_links(pid))
        for pid, before in earlier.items() if keep_earlier else ():
            thread = self._by_pid[pid].main_thread
            if before.answered and not (thread and thread.still):
                self._by_pid[pid] = before

    def _with_journals(self) -> set[int]:
        return {member.pid for member in self._roster.members if member.alive}

    def _ask(self, pids: set[int], *, in_full: bool) -> set[int]:
        """Returns the live processes that did not answer."""
        answers = self._probes.ask(pids, in_full=in_full)
        for pid, answer in answers.items():
            self._by_pid[pid] = live.sighted(answer, self._by_pid.get(pid))
            self._queues[pid] = answer.queues
            self.modules |= answer.modules
        mute = {pid for pid in pids - set(answers) if procfs.status(pid).alive}
        for pid in mute:
            noted = (m.journal.process for m in self._roster.members if m.pid == pid and m.alive)
            process = next(noted, None) or Process(
                pid, next(iter(ancestors(pid)), 0), host=socket.gethostname()
            )
            thread = Thread(pid, (), is_main=True, activity=procfs.activity(pid, pid))
            self._by_pid[pid] = replace(process, threads=(thread,))
        return mute
