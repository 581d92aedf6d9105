"""Puts the probe together, as the process imports torch."""

import _thread
import functools
import os
import sys
from types import ModuleType

from . import hooks, layout, stacks, table
from .groups import Groups
from .guard import Guard, hide_from_dynamo, probe_code
from .journal import Journal
from .pulse import Pulse

_WATCHES = ("collectives", "DDP", "backward", "stacks", "exceptions", "batches", "optimizer steps")


class Probe:
    def __init__(self, folder: str, pulse: Pulse) -> None:
        journal = self._journal = Journal(folder, pulse)
        self.guards = {each: Guard(journal, each, vital=each == "collectives") for each in _WATCHES}
        self.groups = Groups(journal, self._hook_rank)
        self._took: list[str] = []
        self._is_rank = False
        self._other_threads: list[list[stacks.Place]] = []

    def _switch_off(self) -> None:
        for guard in self.guards.values():
            guard.switch_off()

    def hook_groups(self, c10d: ModuleType) -> None:
        self.guards["collectives"](self.groups.learn)(c10d)
        self._took += hooks.install(table.of_groups(self))

    def hook_process(self) -> None:
        """What every process gets. Collectives are left alone until the process becomes a rank."""
        from . import agent, backward, collectives, ddp, failures, progress

        journal, guards = self._journal, self.guards
        journal.introduce()
        self.models = ddp.Models(journal, guards["DDP"])
        self.backwards = backward.Backwards(journal, guards["backward"], self.models)
        self.collectives = collectives.Collectives(journal, self.groups, self.backwards)
        self.progress = progress.Progress(journal, self.models)
        self.failures = failures.Failures(journal)
        self._agent = agent.Agent(journal, guards["stacks"], self._switch_off)
        guards["collectives"](hide_from_dynamo)(*probe_code())
        if not guards["collectives"].on:
            self._switch_off()
            guards["stacks"].on = guards["exceptions"].on = True
        self._took += hooks.install(table.of_process(self))
        guards["optimizer steps"](self.progress.watch_steps)(guards["optimizer steps"])
        self.failures.watch_exit(guards["exceptions"])
        guards["stacks"](self._agent.install)()
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def _hook_rank(self) -> None:
        if not self._is_rank:
            self._is_rank = True
            self._took += self.collectives.register_kernels(self.guards["collectives"])
            self._took += hooks.install(table.of_rank(self))
        self._journal.note_once("hooks", "hooks", took=self._took)

    def _before_fork(self) -> None:
        tops = sys._current_frames()
        others = (top for ident, top in tops.items() if ident != _thread.get_ident())
        self._other_threads = [stacks.places_of(stacks.frames_from(top)) for top in others]

    def _after_fork(self) -> None:
        self._journal.begin_after_fork(self._other_threads)
        for part in (self.models, self.backwards, self.groups, self.collectives):
            part.forget()
        self.guards["stacks"](self._agent.start)()


@functools.cache
def _probe(folder: str, pulse: Pulse) -> Probe:
    return Probe(folder, pulse)


def hook(module: ModuleType, folder: str, pulse: Pulse) -> None:
    if not os.path.exists(os.path.join(folder, layout.CONTROL)):
        return  # the variable has outlived its run
    if module.__name__ == "torch":
        _probe(folder, pulse).hook_process()
    else:
        _probe(folder, pulse).hook_groups(module)
