"""Finds the torch.distributed jobs on this machine, and the processes of each."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field

import psutil

from whyhang.evidence import procfs

_OF_A_GROUP = ("gloo", "pt_nccl", "NCCL", "pt_tcpstore")  # in the names of threads
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


@dataclass(frozen=True)
class Member:
    """A process that has loaded torch."""

    pid: int
    ancestors: tuple[int, ...]
    command: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    folder: str = ""
    has_group: bool = False

    @property
    def meeting(self) -> tuple[object, ...] | None:
        """The same for the ranks that a launcher without torch has started, such as mpirun."""
        place = [
            self.environment.get(name) for name in ("MASTER_PORT", "SLURM_JOB_ID", "PMIX_NAMESPACE")
        ]
        if any(place) and (self.has_group or "RANK" in self.environment):
            return tuple(place)
        return (self.ancestors[:1], self.command[:2]) if self.has_group else None

    @property
    def is_distributed(self) -> bool:
        is_launcher = any(os.path.basename(word) in _LAUNCHERS for word in self.command[:3])
        return self.has_group or is_launcher or "WORLD_SIZE" in self.environment


Job = tuple[Member, ...]  # oldest first


def on_this_machine() -> list[Member]:
    found = []
    for process in psutil.process_iter():
        names = procfs.thread_names(process.pid)
        has_group = any(part in name for name in names for part in _OF_A_GROUP)
        if has_group or procfs.has_loaded(process.pid, "libtorch_python"):
            with contextlib.suppress(psutil.Error):
                found.append(_member(process, has_group))
    return found


def _member(process: psutil.Process, has_group: bool) -> Member:
    known = process.as_dict(["cmdline", "environ", "cwd"])  # None where it is not ours to read
    return Member(
        process.pid,
        tuple(parent.pid for parent in process.parents()),
        tuple(known["cmdline"] or ()),
        known["environ"] or {},
        known["cwd"] or "",
        has_group,
    )


def grouped(members: list[Member]) -> list[Job]:
    """Processes are of one job if one descends from the other, or if they meet at one place."""
    pids = {member.pid for member in members}
    tops = {m.pid: next((pid for pid in m.ancestors[::-1] if pid in pids), m.pid) for m in members}
    places = {m.pid: m.meeting or m.pid for m in members if tops[m.pid] == m.pid}
    jobs: dict[object, list[Member]] = {}
    for member in sorted(members, key=lambda member: (len(member.ancestors), member.pid)):
        jobs.setdefault(places[tops[member.pid]], []).append(member)
    return [tuple(job) for job in jobs.values()]


def chosen(jobs: list[Job], pid: int | None, ancestors: tuple[int, ...] = ()) -> list[Job]:
    """Those that the process is in, has started, or was started by."""
    if pid is None:
        return [job for job in jobs if any(member.is_distributed for member in job)]
    own = [job for job in jobs if any(m.pid == pid or m.pid in ancestors for m in job)]
    return own or [job for job in jobs if any(pid in member.ancestors for member in job)]
