"""Runs in the job's own Python, which may not have whyhang. It speaks JSON lines.

A *courier* tells what torch there is, and passes messages between the nodes. A *rank* does a trial.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from typing import Any

_SET_DEATH_SIGNAL = 1
_ELEMENTS = {"gloo": 2**20, "nccl": 2**24}
_REPEATS = 3
_LONG = timedelta(hours=1)  # doctor keeps the time itself


def courier(say: Any, given: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    try:
        count, cuda_failure = torch.cuda.device_count(), ""
    except RuntimeError as error:
        count, cuda_failure = 0, str(error).partition("\n")[0]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_nccl = dist.is_nccl_available()
    say(
        host=socket.gethostname(),
        torch=str(torch.__version__),
        nccl=".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "",
        gpus=visible.split(",")[:count] if visible else list(map(str, range(count))),
        cuda_failure=cuda_failure,
    )
    sys.stdin.readline()
    is_master = given["node"] == 0
    store = dist.TCPStore(
        given["address"], given["port"], None, is_master, _LONG, wait_for_workers=False
    )
    say()
    for turn, line in enumerate(sys.stdin):
        store.set(f"message/{turn}/{given['node']}", line)
        messages = [json.loads(store.get(f"message/{turn}/{n}")) for n in range(given["nodes"])]
        store.add(f"read/{turn}", 1)
        while is_master and store.add(f"read/{turn}", 0) < given["nodes"]:
            time.sleep(0.01)  # the store goes with this process
        say(messages=messages)


def rank(say: Any, given: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    def reach_stage() -> None:
        say()
        sys.stdin.readline()

    backend, number, size = given["backend"], given["rank"], given["size"]
    device = "cpu" if backend == "gloo" else f"cuda:{given['gpu']}"
    if backend == "nccl":
        torch.cuda.set_device(device)
    first = torch.ones(1, device=device)
    first.item()
    reach_stage()
    if given["file"]:
        store = dist.FileStore(given["file"], size)
    else:
        store = dist.PrefixStore(given["name"], dist.TCPStore(given["address"], given["port"]))
    dist.init_process_group(backend, store=store, rank=number, world_size=size, timeout=_LONG)
    dist.all_reduce(first)  # NCCL returns once it has connected, before any data has moved
    reach_stage()
    seconds = []
    pattern = torch.arange(_ELEMENTS[backend], device=device, dtype=torch.int32) % 7 + 1
    for _ in range(_REPEATS):
        values = pattern * (number % 5 + 1)
        values[0].item()  # waits for the device
        began = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        seconds.append(time.perf_counter() - began)
        if not torch.equal(values, pattern * sum(each % 5 + 1 for each in range(size))):
            say(failure="gave wrong sums")
            return
    say(bandwidth=4 * _ELEMENTS[backend] * 2 * (size - 1) / size / min(seconds))
    sys.stdin.readline()  # leaving now would fail a slower rank


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    line = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # gloo and NCCL print to stdout

    def say(**fields: object) -> None:
        print(json.dumps(fields), file=line)

    try:
        {"courier": courier, "rank": rank}[sys.argv[1]](say, json.loads(sys.argv[2]))
    except Exception as error:
        with contextlib.suppress(OSError):
            say(failure=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
