"""What differs between the backends, and between their releases."""

import json
import os
import re
from typing import Any, NamedTuple

import torch

_BY_CLASS = {
    "ProcessGroupGloo": "gloo",
    "ProcessGroupMPI": "mpi",
    "ProcessGroupNCCL": "nccl",
    "ProcessGroupNCCL2": "nccl",
    "ProcessGroupNCCLLazy": "nccl",
}
_UNDERSTOOD = ("ProcessGroupGloo", "ProcessGroupNCCL", "ProcessGroupNCCL2")
_COUNTERS = ("enqueued", "started", "completed")
_NCCL2_QUEUES = 2**20  # added to the ids of its recorder, which are counted apart
RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
# Before, a synchronous call ran on NCCL's own stream, and the caller's then waited for it.
RUNS_ON_CALLERS_STREAM = RELEASE >= (2, 8)


class Backend(NamedTuple):
    name: str
    unknown: str  # its class, unless whyhang knows how that waits
    is_connected: bool  # else the first call builds the communicator
    pairs_apart: bool  # a message outside a batch has a communicator of its own
    queue: int  # its id among the counters, or -1


def of(process_group: Any, device: Any, recorded_as: int) -> Backend:
    """`recorded_as` counts the groups that got the recorder of ProcessGroupNCCL2 before this."""
    try:
        backend = process_group._get_backend(device)
    except RuntimeError:  # a group that is written in Python has none
        backend = process_group
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    kind = type(backend).__name__
    name = _BY_CLASS.get(kind) or str(backend.name()).lower()
    is_eager = process_group.bound_device_id is not None
    if kind == "ProcessGroupNCCL":
        has_watchdog = not waits_on_the_host()
        queue = int(getattr(backend, "uid", -1)) if has_watchdog else -1
        return Backend(name, "", is_eager, not is_eager or RELEASE < (2, 8), queue)
    queue = _NCCL2_QUEUES + recorded_as if name == "nccl" and recorded_as >= 0 else -1
    is_connected = name != "nccl" or is_eager or RELEASE >= (2, 15)
    return Backend(name, "" if kind in _UNDERSTOOD else kind, is_connected, False, queue)


def waits_on_the_host() -> bool:
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    return any(os.environ.get(name, "0").lower()[:1] in ("1", "t", "y") for name in names)


def queues() -> dict[int, dict[str, int]]:
    """How many of each group's calls the flight recorder has seen queued, begun and finished.

    These are plain integers that the watchdog keeps, and are there only while the recorder is on.
    Its entries are left alone, since reading those would query the device.
    """
    c10d = torch._C._distributed_c10d
    found: dict[int, dict[str, int]] = {}
    if hasattr(c10d, "_dump_nccl_trace_json"):
        found |= _counters(c10d._dump_nccl_trace_json(includeCollectives=False), 0, 0)
    if RELEASE >= (2, 15):
        dump = c10d._dump_fr_trace_json(includeCollectives=False, backend="nccl2")
        found |= _counters(dump, _NCCL2_QUEUES, 1)  # it numbers calls from 0
    return found


def _counters(dump: bytes, first_id: int, shift: int) -> dict[int, dict[str, int]]:
    return {
        first_id + int(queue): {n: int(status[f"last_{n}_collective"]) + shift for n in _COUNTERS}
        for queue, status in (json.loads(dump).get("pg_status") or {}).items()
    }
