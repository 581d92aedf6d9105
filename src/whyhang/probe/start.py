"""Puts the probe together, as the process imports torch."""

import _thread
import functools
import os
import sys
from types import ModuleType

from . import layout, stacks
from .groups import Groups
from .guard import Guard, hide_from_dynamo
from .journal import Journal
from .pulse import Pulse


class Probe:
    def __init__(self, folder: str, pulse: Pulse) -> None:
        self._journal = Journal(folder, pulse)
        self._guards: list[Guard] = []
        self._calls = self._guard("collectives", vital=True)
        self._groups: Groups | None = None
        self._other_threads: list[list[stacks.Place]] = []

    def _guard(self, watches: str, *, vital: bool = False) -> Guard:
        self._guards.append(Guard(self._journal, watches, vital=vital))
        return self._guards[-1]

    def _switch_off(self) -> None:
        for guard in self._guards:
            guard.switch_off()

    def hook_groups(self, c10d: ModuleType) -> None:
        self._groups = Groups(self._journal, self._calls, c10d)
        self._calls(self._groups.install)(self._hook_rank)

    def hook_process(self, torch: ModuleType) -> None:
        """What every process gets. Collectives are left alone until the process becomes a rank."""
        from . import agent, backward, collectives, ddp, failures, progress

        journal = self._journal
        journal.introduce()
        models, passes, threads, errors, batches, steps = map(
            self._guard, ("DDP", "backward", "stacks", "exceptions", "batches", "optimizer steps")
        )
        self._models = ddp.Models(journal, models)
        self._backwards = backward.Backwards(journal, passes, self._models)
        self._installs = [models(self._models.install), passes(self._backwards.install)]
        if self._groups is not None:
            self._collectives = collectives.Collectives(
                journal, self._calls, self._groups, self._backwards
            )
        self._agent = agent.Agent(journal, threads, self._switch_off)
        self._calls(hide_from_dynamo)(torch)
        if not self._calls.on:
            self._switch_off()
            threads.on = errors.on = True
        batches(progress.watch_batches)(journal, batches)
        steps(progress.watch_steps)(journal, steps, self._models)
        steps(progress.watch_replays)(journal, steps)
        errors(failures.Failures(journal, errors).install)()
        threads(self._agent.install)()
        self._restart_agent = threads(self._agent.start)
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def _hook_rank(self) -> None:
        self._collectives.install()
        for install in self._installs:
            install()

    def _before_fork(self) -> None:
        tops = sys._current_frames()
        others = (top for ident, top in tops.items() if ident != _thread.get_ident())
        self._other_threads = [stacks.places_of(stacks.frames_from(top)) for top in others]

    def _after_fork(self) -> None:
        self._journal.begin_after_fork(self._other_threads)
        self._models.forget()
        self._backwards.forget()
        if self._groups is not None:
            self._groups.forget()
            self._collectives.forget()
        self._restart_agent()


@functools.cache
def _probe(folder: str, pulse: Pulse) -> Probe:
    return Probe(folder, pulse)


def hook(module: ModuleType, folder: str, pulse: Pulse) -> None:
    if not os.path.exists(os.path.join(folder, layout.CONTROL)):
        return  # the variable has outlived its run
    if module.__name__ == "torch":
        _probe(folder, pulse).hook_process(module)
    else:
        _probe(folder, pulse).hook_groups(module)
