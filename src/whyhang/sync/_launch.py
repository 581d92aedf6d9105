"""Runs a function on several ranks, each in a fresh interpreter."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from whyhang.sync import _group
from whyhang.sync._parcels import ByValue
from whyhang.sync._relay import Relay

T = TypeVar("T")
_RANK = str(Path(__file__).with_name("_rank.py"))
_GRACE = 2.0


def launch(fn: Callable[..., T], /, *args: Any, nprocs: int, backend: str | None = None) -> T:
    """Runs `fn(*args)` on `nprocs` ranks of this machine, and returns rank 0's result.

    Each has its process group and its GPU set: NCCL if there is a GPU for each, else gloo. If a
    rank raises or dies, the others are ended, and this raises.
    """
    if not hasattr(nprocs, "__index__") or nprocs < 1:
        raise ValueError(f"nprocs is a number of processes, from 1, not {nprocs!r}")
    if not callable(fn):
        raise TypeError("sync.launch takes the function itself, and then its arguments")
    if _group.size() > 1:
        raise RuntimeError("sync.launch was called in a rank of a job: call the function directly")
    with tempfile.TemporaryDirectory(prefix="whyhang-launch-") as name:
        folder = Path(name)
        _write_task(folder, fn, args, backend)
        if error := _blame(folder, _run(folder, nprocs)):
            raise error
        return cast(T, pickle.loads((folder / "outcome-0").read_bytes()))


def _write_task(folder: Path, fn: object, args: object, backend: str | None) -> None:
    # The source of notebook cells, which is in no file, for the ranks' tracebacks.
    cells = {file: entry for file, entry in dict(linecache.cache).items() if entry[1:2] == (None,)}
    setting = {"path": list(map(str, sys.path)), "argv": sys.argv, "cells": cells}
    (folder / "setting").write_text(json.dumps(setting | {"backend": backend}))
    try:
        with (folder / "task").open("wb") as file:
            ByValue(file).dump((fn, args))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise TypeError(
            f"sync.launch cannot send the function, its arguments or a global that it uses "
            f"({error}): make that object inside the function"
        ) from error


def _run(folder: Path, nprocs: int) -> list[int | None]:
    """The ranks' statuses, when all have ended or one has failed; None for those still running."""
    with contextlib.ExitStack() as stack:
        lifeline, held = os.pipe()  # a rank ends itself once nobody holds the other end
        stack.callback(os.close, held)
        stack.callback(os.close, lifeline)
        relay = stack.enter_context(contextlib.closing(Relay()))
        ranks: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, ranks)
        for rank in range(nprocs):
            command = [sys.executable, _RANK, str(folder), str(lifeline)]
            ranks.append(relay.start(command, env=_environment(rank, nprocs), pass_fds=[lifeline]))
        while True:
            relay.pump()
            statuses = [rank.poll() for rank in ranks]
            if None not in statuses or _blame(folder, statuses):
                relay.pump()  # one that was killed lets go of its sockets before it is seen to end
                return [rank.poll() for rank in ranks]


def _environment(rank: int, nprocs: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    defaults["OMP_NUM_THREADS"] = str(max(cores // nprocs, 1))
    place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    place |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(nprocs))
    return defaults | dict(os.environ) | place


def _blame(folder: Path, statuses: list[int | None]) -> BaseException | None:
    """A death comes first, then the earliest exception: the later ones are its effects."""
    for rank, status in enumerate(statuses):
        has_raised = any(folder.glob(f"failure-*-{rank}"))
        has_returned = (folder / f"outcome-{rank}").exists()
        if status is not None and not has_raised and (status or not has_returned):
            fate = f"exited with status {status}"
            if status < 0:
                fate = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            return RuntimeError(f"rank {rank} {fate}, so sync.launch has ended the others")
    first = min(folder.glob("failure-*"), default=None)
    return cast(BaseException, pickle.loads(first.read_bytes()).rebuilt()) if first else None


def _end(ranks: list[subprocess.Popen[bytes]]) -> None:
    for rank in ranks:
        rank.terminate()
    for rank in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.wait(_GRACE)
        rank.kill()
        rank.wait()
