"""Two ranks use one GPU, or a rank's calls use more than one.

Without `torch.cuda.set_device`, every rank's barrier and object collectives run on GPU 0. NCCL then
refuses the duplicate, or builds a second communicator that the other ranks never join.

```diff
  dist.init_process_group("nccl")
+ torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
  dist.all_reduce(torch.ones(1, device="cuda"))
```
"""

from whyhang.diagnose.case import Case
from whyhang.diagnose.phrases import describe, machines
from whyhang.model import words
from whyhang.model.events import Event
from whyhang.model.finding import Evidence, Finding, Kind
from whyhang.model.process import Process

KIND = Kind.DEVICE_MISMATCH
FIX = (
    "give each rank its own GPU before any collective, and make its tensors there:\n"
    '    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
)


def find(case: Case) -> Finding | None:
    latest = {number: events[-1] for number in case.ranks if (events := _on_gpu(case, number))}
    if not case.members.in_trouble or not latest:
        return None
    strays = {
        n: event
        for n, event in latest.items()
        if n in case.waits and _device(event) != _device(_on_gpu(case, n)[0])
    }
    if strays:
        number, event = next(iter(strays.items()))
        return _finding(
            case,
            strays,
            (
                f"rank {number} made a call on {_device(event)}, though its earlier ones were on "
                f"{_device(_on_gpu(case, number)[0])}"
            ),
        )
    for sharing in describe.by_behaviour(
        latest, lambda n: _gpu(case.ranks[n].process, _device(latest[n]))
    ):
        if len(sharing) > 1 and not _may_share(case.ranks[sharing[0]].process):
            summary = f"{words.ranks(sharing)} all use {_device(latest[sharing[0]])} of one machine"
            return _finding(case, {number: latest[number] for number in sharing}, summary)
    return None


def _on_gpu(case: Case, number: int) -> list[Event]:
    calls = (
        event
        for event in case.ranks[number].events
        if event.call and event.call.lane.backend == "nccl"
    )
    return [event for event in calls if _device(event).partition(":")[2].isdecimal()]


def _device(event: Event) -> str:
    return event.call.device if event.call else ""


def _gpu(process: Process, device: str) -> tuple[str, str | None]:
    return process.host, machines.gpu(process, device)


def _may_share(process: Process) -> bool:
    """Under Slurm's cgroups, GPU 0 can be another one for each task, so nothing can be told."""
    settings = process.settings
    return any(
        name in settings
        for name in ("NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE", "SLURM_TRES_BIND")
    )


def _finding(case: Case, calls: dict[int, Event], summary: str) -> Finding:
    event = next(iter(calls.values()))
    span = describe.span_of(case, event.stack)
    return Finding(
        kind=KIND,
        culprits=tuple(calls),
        cause=span,
        summary=summary,
        fix=FIX,
        evidence=Evidence(
            describe.excerpt(case, span, f"runs on {_device(event)}"), describe.table(case, calls)
        ),
    )
