"""Asks the probes of a running job what their threads are doing."""

import contextlib
import fcntl
import os
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from whyhang.evidence import notes, procfs
from whyhang.evidence.journal import own_part
from whyhang.model.process import Process, Thread
from whyhang.probe import layout, pulse

_PATIENCE = 0.8  # four of the probe's polls


class Probes:
    """The watcher's end of a journal folder. While this is open, the probes know it lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / layout.DUMPS).touch()
        (folder / pulse.FILE).write_bytes(bytes(pulse.SLOTS * pulse.SLOT_SIZE))
        (folder / layout.CONTROL).write_bytes(layout.REQUEST.pack(0, False))
        self._files = contextlib.ExitStack()
        self._control = self._files.enter_context((folder / layout.CONTROL).open("r+b")).fileno()
        self._pulses = self._files.enter_context((folder / pulse.FILE).open("rb")).fileno()
        with contextlib.suppress(OSError):  # where there are no locks, probes assume that we live
            fcntl.flock(self._control, fcntl.LOCK_EX)
        self._request = 0
        self._last_pulses = (folder / pulse.FILE).read_bytes()

    def close(self) -> None:
        self._files.close()

    @property
    def dumps(self) -> Path:
        return self.folder / layout.DUMPS

    def is_in(self, pid: int) -> bool:
        """Whether the process has a probe, even one that has written no journal."""
        return procfs.has_open(pid, self.dumps)

    def pulsed(self) -> set[int]:
        """The processes that have shown a sign of life, such as an import, since the last call."""
        before, now = self._last_pulses, os.pread(self._pulses, len(self._last_pulses), 0)
        if now == before:
            return set()
        self._last_pulses = now
        slots = (slice(at, at + pulse.SLOT_SIZE) for at in range(0, len(now), pulse.SLOT_SIZE))
        return {
            int.from_bytes(now[slot][:4], "little") for slot in slots if now[slot] != before[slot]
        }

    def ask(self, pids: Collection[int], *, in_full: bool) -> dict[int, notes.Answer]:
        """Without `in_full`, forked workers do not answer, and variables are left alone."""
        self._request += 1
        os.pwrite(self._control, layout.REQUEST.pack(self._request, in_full), 0)
        answers: dict[int, notes.Answer] = {}
        deadline = time.monotonic() + _PATIENCE * (1 + in_full)
        while len(answers) < len(pids) and time.monotonic() < deadline:
            time.sleep(0.02)
            for pid in set(pids) - set(answers):
                with contextlib.suppress(OSError, msgspec.DecodeError):
                    answer = notes.decode_answer(self._answer_file(pid).read_bytes())
                    if answer.request == self._request:
                        answers[pid] = answer
            if not any(procfs.status(pid).alive for pid in set(pids) - set(answers)):
                break
        for file in self.folder.glob(f"*{layout.ANSWER}"):
            file.unlink(missing_ok=True)
        return answers

    def _answer_file(self, pid: int) -> Path:
        return self.folder / f"{pid}{layout.ANSWER}"


def sighted(answer: notes.Answer, before: Process | None) -> Process:
    """The process as its probe and the kernel see it now, compared with an earlier sighting."""
    pid = answer.identity.pid
    earlier = {thread.id: thread.stack for thread in before.threads} if before else {}
    threads = (
        Thread(
            thread.id,
            own_part(thread.stack),
            name=thread.name,
            is_main=thread.id == pid,
            daemon=thread.daemon,
            timer=thread.timer,
            values=thread.values[len(thread.stack) - len(own_part(thread.stack)) :],
            handling=thread.handling
            and replace(thread.handling, stack=own_part(thread.handling.stack)),
            still=earlier.get(thread.id) == own_part(thread.stack),
            activity=procfs.activity(pid, thread.id),
            native_library=procfs.library_of_syscall(pid, thread.syscall),
            waits_for_sibling=procfs.waits_for_sibling(thread.syscall),
        )
        for thread in answer.threads
    )
    return replace(
        answer.identity,
        threads=tuple(threads),
        answered=True,
        fault_tolerant=answer.fault_tolerant,
    )
