"""Hooks backward: which thread its collectives belong to, and when it starts to wait for them."""

import functools
from _thread import get_native_id
from typing import Any

import torch

from . import layout
from .ddp import Models
from .guard import Guard
from .hooks import Arguments, Keywords
from .journal import Journal, state_after


class Pass:
    """One call of the autograd engine."""

    def __init__(self, serial: int, thread: int, stack: int) -> None:
        self.serial, self.thread, self.stack = serial, thread, stack
        self.calls: list[tuple[int, bool]] = []  # serial, and whether waiting blocks the host
        self.outermost = True
        self.waiting = False


class Backwards:
    def __init__(self, journal: Journal, guard: Guard, models: Models) -> None:
        self._journal, self.models = journal, models
        self._running: list[Pass] = []
        self._await_calls = guard(self._await)

    def forget(self) -> None:
        self._running.clear()

    def caller(self) -> tuple[int, int] | None:
        """On one of autograd's own threads, the thread and stack that called backward."""
        running = self._current() if self._running else None
        if running is None or running.thread == get_native_id():
            return None
        return running.thread, self._journal.stack(under=running.stack)

    def issued(self, serial: int, blocks_host: bool) -> None:
        running = self._current() if self._running else None
        if running is None or not self.models.expects_gradients(running.thread):
            return
        if not running.calls:
            # DDP waits for its buckets in a final callback, and this one is queued before that.
            callback = functools.partial(self._await_calls, running)
            torch.autograd.Variable._execution_engine.queue_callback(callback)
        running.calls.append((serial, blocks_host))

    def _current(self) -> Pass | None:
        if not self._running or torch._C._current_graph_task_id() == -1:
            return None
        thread = get_native_id()
        running = self._running[::-1]
        return next((each for each in running if each.thread == thread), running[0])

    def begins(self, _: Arguments, keywords: Keywords) -> Pass | None:
        if self._journal.ring is None or not keywords.get("accumulate_grad"):
            return None
        outer = self._current()
        if outer is None:
            serial = self._journal.mark(layout.BACKWARD, layout.ENTERED)
            running = Pass(serial, get_native_id(), self._journal.stack())
        else:  # reentrant checkpointing
            running = Pass(0, outer.thread, outer.stack)
            running.outermost = False
        self._running.append(running)
        return running

    def _await(self, running: Pass) -> None:
        running.waiting = True
        self._set_calls(running, layout.AWAITED)

    def fails(self, running: Pass | None, error: BaseException) -> None:
        if running is None:
            return
        if running in self._running:
            self._running.remove(running)
        self._journal.set_failed(running.serial, error)
        if not running.waiting:
            self._journal.mark_raised(error, "passing")
        self._set_calls(running, state_after(error) if running.waiting else layout.ISSUED)

    def ends(self, running: Pass, _: Any) -> None:
        if running in self._running:
            self._running.remove(running)
        if not running.outermost:
            self._set_calls(running, layout.ISSUED)
            for serial, blocks_host in running.calls:
                self.issued(serial, blocks_host)
        else:
            self._journal.set_state(running.serial, layout.DONE)
            if not self.models.check_gradients(has_reduced=bool(running.calls)):
                self._set_calls(running, layout.ISSUED)
                return
            for serial, blocks_host in running.calls:
                if blocks_host:
                    self._journal.set_state(serial, layout.DONE)

    def _set_calls(self, running: Pass, state: int) -> None:
        for serial, _ in running.calls:
            self._journal.set_state(serial, state)
