"""Reads dumps on all cores, in processes whose memory and time are bounded.

A few bytes of pickle can ask for gigabytes, or nest deeply enough to crash the interpreter.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import psutil

from whyhang.evidence.records import dump_file
from whyhang.evidence.records.facts import Unreadable
from whyhang.evidence.records.files import Input

T = TypeVar("T")
Task = tuple[Input, Callable[[dict[str, Any]], T]]
_BATCH = 16
_MOST_WORKERS = 16
_BYTES_PER_BYTE, _SPARE_BYTES = 100, 2**28  # what a dump may grow to in memory
_BYTES_PER_SECOND, _SPARE_SECONDS = 10**6, 3


def read_all(tasks: Sequence[Task[T]]) -> Iterator[T | Unreadable]:
    """What each task makes of its dump, in their order."""
    done, alone_until = 0, 0
    while done < len(tasks):
        # After a crash, the files that may have caused it are read one at a time.
        is_suspect = done < alone_until
        workers = 1 if is_suspect else min(os.cpu_count() or 1, _MOST_WORKERS, len(tasks))
        size, end = (1, alone_until) if is_suspect else (_BATCH, len(tasks))
        batches = [tasks[at : min(at + size, end)] for at in range(done, end, size)]
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _prepare)
        try:
            for results in pool.map(_read_batch, batches):
                done += len(results)
                yield from results
        except BrokenProcessPool:
            if is_suspect:
                done += 1
                yield Unreadable("is nested too deeply, or takes far too long to read")
            else:
                alone_until = min(done + _BATCH * (2 * workers + 1), len(tasks))
        finally:
            pool.shutdown(cancel_futures=True)


def _prepare() -> None:
    gc.disable()  # dumps hold no cycles, and collecting would take longer than reading
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _read_batch(tasks: Sequence[Task[T]]) -> list[T | Unreadable]:
    in_use = psutil.Process().memory_info().vms
    return [_read(source, work, in_use) for source, work in tasks]


def _read(source: Input, work: Callable[[dict[str, Any]], T], in_use: int) -> T | Unreadable:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    try:
        content = source.whole()
        allowed = in_use + _SPARE_BYTES + _BYTES_PER_BYTE * len(content)
        if soft == resource.RLIM_INFINITY and sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (allowed, hard))
        signal.setitimer(signal.ITIMER_PROF, _SPARE_SECONDS + len(content) / _BYTES_PER_SECOND)
        return work(dump_file.load(content))
    except Unreadable as refusal:
        return refusal
    except RecursionError:
        return Unreadable("is nested too deeply to be a dump")
    except Exception:  # a damaged pickle can fail in any way, or decode to anything
        return Unreadable("is cut off or corrupt")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
