"""Notes the exceptions that end a process, a thread or a background task, and a normal exit."""

import atexit
import concurrent.futures
import functools
import multiprocessing.process
import sys
import threading
import time
from typing import Any

from . import stacks
from .guard import Guard, hide_frame
from .journal import Journal

_MOST_NOTED = 50
_GRACE = 0.02


def describe(error: BaseException) -> dict[str, Any]:
    """The type and the place. The message stays out: it may quote a secret."""
    places = stacks.places_of_error(error.__traceback__)
    return {"type": type(error).__name__, "stack": stacks.spell(places)}


class Failures:
    def __init__(self, journal: Journal, guard: Guard) -> None:
        self._journal = journal
        self._note = guard(self._write)
        self._exits = guard(self._exit)
        self._noted = 0

    def install(self) -> None:
        self._before(sys, "excepthook", lambda _, error, __: self._note("process", error))
        self._before(threading, "excepthook", lambda hook: self._note("thread", hook.exc_value))
        # A future keeps its exception to itself until somebody asks for the result.
        self._before(
            concurrent.futures.Future, "set_exception", lambda _, error: self._note("task", error)
        )
        self._wrap_process_run()
        atexit.register(self._exits)

    @staticmethod
    def _before(owner: Any, name: str, note: Any) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not kwargs and len(args) == note.__code__.co_argcount:
                note(*args)
            return original(*args, **kwargs)

        setattr(owner, name, wrapper)

    def _wrap_process_run(self) -> None:
        """A child of multiprocessing reaches neither sys.excepthook nor, if forked, atexit."""
        original = multiprocessing.process.BaseProcess.run

        @functools.wraps(original)
        def run(process: Any) -> None:
            try:
                original(process)
            except SystemExit as leaving:
                # torch's spawn turns the rank's exception into an exit.
                if leaving.code and leaving.__context__ is not None:
                    self._note("process", leaving.__context__)
                else:
                    self._note("exit", leaving)
                raise
            except BaseException as error:
                self._note("process", error)
                hide_frame(error)
                raise
            finally:
                self._exits()

        multiprocessing.process.BaseProcess.run = run  # type: ignore[method-assign,assignment]

    def _write(self, ended: str, error: object) -> None:
        if not isinstance(error, BaseException) or isinstance(error, SystemExit) != (
            ended == "exit"
        ):
            return
        self._noted += 1
        if ended == "process" or self._noted <= _MOST_NOTED:
            self._journal.note("failure", ended=ended, time=time.monotonic(), **describe(error))

    def _exit(self) -> None:
        if not self._journal.introduced or self._journal.said("exit") is not None:
            return
        self._journal.note_once("exit", "exit", time=time.monotonic())
        if self._journal.ring is not None:
            # gloo's threads may still need the GIL to free tensors that the probe's kernel has
            # seen, and asking for it once the interpreter is shutting down aborts the process.
            time.sleep(_GRACE)
