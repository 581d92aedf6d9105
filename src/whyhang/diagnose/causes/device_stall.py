"""One rank's GPU never got to the collective: a kernel does not return, or the hardware has failed.

The host may have issued the call long ago, since it runs ahead of the GPU. Or it waits for the GPU
in `.item()` or `synchronize()`, with every collective before that complete.

```diff
  if rank == 1:
-     spin_on_device(seconds=3600)  # stands for a custom kernel that never returns
+     spin_on_device(seconds=0)
  synchronize()
  dist.barrier()
```
"""

from whyhang.diagnose.case import Case
from whyhang.diagnose.phrases import describe
from whyhang.model import words
from whyhang.model.code import Stack, passes_through
from whyhang.model.finding import Blame, Evidence, Finding, Kind
from whyhang.model.process import Activity

KIND = Kind.DEVICE_STALL
_LEFT_BEHIND = "all members issued that call, and others have finished it"
_READS_DEVICE = ("item()", "cpu()", "tolist()", "synchronize()", "synchronize(...)")


def find(case: Case) -> Finding | None:
    if not case.members.is_stalled:
        return None
    behind = {number: event.stack for number, event in case.graph.left_behind.items()}
    stalled = (
        behind
        or _never_started(case)
        or {
            n: s
            for n in case.graph.holdups
            if n in case.graph.needed and (s := waits_for_device(case, n))
        }
    )
    if not stalled:
        return None
    span = describe.span_of(case, next(iter(stalled.values())))
    return Finding(
        kind=KIND,
        blame=Blame.UNKNOWN,
        culprits=tuple(stalled),
        cause=span,
        summary=(
            f"the GPU of {words.ranks(stalled)} does not get through its "
            f"work{describe.while_others_wait(case, stalled)}"
        ),
        fix=(
            "an earlier kernel does not return: suspect custom operators first. Run with "
            "CUDA_LAUNCH_BLOCKING=1, so that the job stops at the line that launched it, and "
            "look for Xid errors in `dmesg`"
        ),
        evidence=Evidence(
            describe.excerpt(case, span, "the GPU has not got this far"),
            describe.table(case, stalled),
            why=_LEFT_BEHIND if behind else "",
        ),
    )


def _never_started(case: Case) -> dict[int, Stack]:
    """All ranks wait in one call, which the others' GPUs have started."""
    if len(case.waits) < len(case.ranks) or any(wait.needs for wait in case.waits.values()):
        return {}
    queues = {
        number: case.ranks[number].queues.get(wait.call.lane) for number, wait in case.waits.items()
    }
    started = {
        number for number, queue in queues.items() if queue and queue.started > queue.completed
    }
    return {
        n: case.waits[n].event.stack
        for n, queue in queues.items()
        if queue and started and n not in started
    }


def waits_for_device(case: Case, number: int) -> Stack:
    thread = case.members.working_thread(number)
    uses_device = any(not lane.blocks_host for lane in case.ranks[number].counts)
    if not (thread and thread.still and uses_device):
        return ()
    in_driver = thread.native_library.startswith("libcuda") or passes_through(
        thread.stack[-1:], "torch/cuda/", "synchronize"
    )
    reads = thread.activity is Activity.RUNNING and describe.code(case, thread.stack).endswith(
        _READS_DEVICE
    )
    return thread.stack if in_driver or reads else ()
