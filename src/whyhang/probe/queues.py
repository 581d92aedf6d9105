"""How far the device has got through each group's calls, as the flight recorder counts them.

Asking a Work could hang, and is illegal while a CUDA graph is captured. These counters are plain
integers that the backend's watchdog keeps. They are there only while the recorder is on.
"""

import json
from typing import Any

import torch

from . import layout

_COUNTERS = ("enqueued", "started", "completed")


def id_of(process_group: Any, device: Any, backend: str) -> int:
    if backend in (*layout.HOST_BLOCKING, "unknown"):
        return -1
    return int(getattr(process_group._get_backend(device), "uid", -1))


def read() -> dict[str, dict[str, int]]:
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    statuses = json.loads(dump(includeCollectives=False)).get("pg_status") if dump else None
    return {
        queue: {name: int(status[f"last_{name}_collective"]) for name in _COUNTERS}
        for queue, status in (statuses or {}).items()
    }
