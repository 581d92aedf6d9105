"""What Linux tells of a process without any right to ptrace it."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path, PurePath

from whyhang.model.process import Activity

_WAITS = {  # parts of the names of the kernel's functions in which a thread waits
    Activity.LOCK: "futex flock locks_ fcntl_setlk",
    Activity.SLEEPING: "nanosleep",
    Activity.CHILD: "do_wait",
    Activity.CHANNEL: "pipe unix_ sk_wait skb_wait poll select tty wait_woken accept fifo partner",
}
_STATES = {"R": Activity.RUNNING, "D": Activity.DISK, "T": Activity.STOPPED, "t": Activity.TRACED}
_FUTEX = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}.get(platform.machine())
_CLOCK_SLEEP = {"x86_64": "230", "aarch64": "115", "ppc64le": "248"}.get(platform.machine())
_FUTEX_PRIVATE = 0x80


@dataclass(frozen=True)
class Status:
    alive: bool
    started: int = 0  # tells this process from a later one with the same pid
    exit_status: int | None = None  # only while it is a zombie


def status(pid: int) -> Status:
    fields = _stat(f"/proc/{pid}/stat")
    if not fields:
        return Status(alive=False)
    if fields[0] not in "ZX":
        return Status(True, int(fields[19]))
    return Status(False, int(fields[19]), os.waitstatus_to_exitcode(int(fields[49]) & 0xFFFF))


def system() -> str:
    """The same for two processes if they agree on what a pid means."""
    return f"{_read('/proc/sys/kernel/random/boot_id').strip()} {pid_space()}"


def pid_space(pid: int | str = "self") -> int:
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:
        return 0


def pid_from_outside(space: int, pid: int) -> int | None:
    """What we call the process that has this pid in another PID namespace, if we can see it."""
    every = (int(each.name) for each in Path("/proc").glob("[0-9]*"))
    return next((p for p in every if pid_space(p) == space and _own_id(p) == pid), None)


def threads_from_outside(pid: int) -> dict[int, int]:
    """Likewise for the threads of a process, by the ids that it knows them by."""
    return {_own_id(f"{pid}/task/{thread}"): thread for thread in thread_ids(pid)}


def _own_id(task: int | str) -> int:
    return int(_status_field(task, "NSpid").rpartition("\t")[2] or 0)


def thread_ids(pid: int) -> list[int]:
    return sorted(int(task.name) for task in Path(f"/proc/{pid}/task").glob("[0-9]*"))


def activity(pid: int, thread: int) -> Activity:
    fields = _stat(f"/proc/{pid}/task/{thread}/stat")
    if fields and fields[0] in _STATES:
        return _STATES[fields[0]]
    channel = _read(f"/proc/{pid}/task/{thread}/wchan")
    kinds = (kind for kind, names in _WAITS.items() if any(n in channel for n in names.split()))
    return next(kinds, Activity.UNKNOWN)


def thread_names(pid: int) -> list[str]:
    return [_read(f"/proc/{pid}/task/{thread}/comm").strip() for thread in thread_ids(pid)]


def is_sleeping_until(syscall: str) -> bool:
    """A sleep to a set time, as Python's own, which whoever made it takes up again."""
    fields = syscall.split()
    return len(fields) > 2 and fields[0] == _CLOCK_SLEEP and int(fields[2], 16) == 1


def wakeups(pid: int, thread: int) -> int:
    """How often the thread has blocked. It stands still while one wait lasts."""
    return int(_status_field(f"{pid}/task/{thread}", "voluntary_ctxt_switches") or 0)


def syscall(pid: int, thread: int) -> str:
    return _read(f"/proc/{pid}/task/{thread}/syscall")


def parent(pid: int) -> int:
    return int(next(iter(_stat(f"/proc/{pid}/stat")[1:]), 0))


def environment(pid: int) -> dict[str, str]:
    """As it was when the process, or the one that it is a fork of, was started."""
    pairs = (each.partition("=") for each in _read(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs}


def is_stopped(pid: int) -> bool:
    return _stat(f"/proc/{pid}/stat")[:1] == ["T"]


def catches(pid: int, signal: int) -> bool:
    return bool(int(_status_field(pid, "SigCgt") or "0", 16) >> (signal - 1) & 1)


def has_open(pid: int, file: Path) -> bool:
    return any(
        os.path.realpath(link) == os.path.realpath(file)
        for link in Path(f"/proc/{pid}/fd").glob("*")
    )


def has_loaded(pid: int, library: str) -> bool:
    return library in _read(f"/proc/{pid}/maps")


def library_of_syscall(pid: int, syscall: str) -> str:
    """The shared object that made a system call, given the line of /proc/PID/task/TID/syscall."""
    fields = syscall.split()
    if len(fields) < 3:
        return ""
    address = int(fields[-1], 16)
    for line in _read(f"/proc/{pid}/maps").splitlines():
        region, *rest = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in region.split("-"))
        if start <= address < end:
            return PurePath(rest[-1]).name if len(rest) == 5 else ""
    return ""


def waits_for_sibling(syscall: str) -> bool:
    """A futex wait with no time limit that only a thread of the same process can end."""
    fields = syscall.split()
    if len(fields) < 5 or fields[0] != _FUTEX:
        return False
    return bool(int(fields[2], 16) & _FUTEX_PRIVATE) and int(fields[4], 16) == 0


def _stat(path: str) -> list[str]:
    """The fields after the command's name, which may hold anything."""
    return _read(path).rpartition(")")[2].split()


def _status_field(pid: int | str, name: str) -> str:
    return _read(f"/proc/{pid}/status").partition(f"\n{name}:")[2].partition("\n")[0].strip()


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
