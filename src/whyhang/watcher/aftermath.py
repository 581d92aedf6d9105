"""After ranks have been ended or interrupted: whether what is left is still doing something."""

import time
from collections.abc import Collection

from whyhang.evidence import procfs
from whyhang.model.process import Activity
from whyhang.processes import tree

_BLOCKED_FOR = 1.0
_ASLEEP_FOR = 10.0  # it may be pausing before the next trial, or polling for ranks that are gone
_BUSY_SHARE = 0.1  # of a core


class Aftermath:
    """A launcher may exit, restart its ranks or start the next trial, and is given the time to."""

    def __init__(self, now: float, pids: Collection[int] | None = None) -> None:
        self.pids = pids
        self._began = time.time()
        self._idle_since = now
        self._cpu = tree.cpu_seconds(tree.descendants(pids))

    def is_idle(self, now: float) -> bool:
        processes = tree.descendants(self.pids)
        cpu, idle_for = tree.cpu_seconds(processes), now - self._idle_since
        has_new_work = any(process.create_time() > self._began for process in processes)
        if has_new_work or abs(cpu - self._cpu) > _BUSY_SHARE * max(idle_for, 1.0):
            self._idle_since, self._cpu = now, cpu
            return False
        doing = {procfs.activity(process.pid, process.pid) for process in processes}
        return idle_for >= (
            _ASLEEP_FOR if doing & {Activity.SLEEPING, Activity.DISK} else _BLOCKED_FOR
        )
