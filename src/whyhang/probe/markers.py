"""How far a CUDA stream has got, by events that are recorded on it between the job's own work.

The recorder's counters cannot tell a call that hangs from one that waits behind a slow kernel, and
asking a Work could hang. A marker is an event without timing, such as torch itself records for
every collective. None is read until the rank has fallen silent.
"""

import _thread
import bisect
import collections
import ctypes
from collections.abc import Iterable
from typing import Any

import torch

_KEPT = 2048  # more than the driver queues before it blocks the host
_RELAXED, _NOT_READY = 2, 600
_PATIENCE = 0.4
_runtime = ctypes.CDLL(None)
ARE_READABLE = hasattr(_runtime, "cudaEventQuery")


class Markers:
    """Those of one stream, oldest first. Their numbers are given by `layout`."""

    def __init__(self, key: tuple[int, int, int]) -> None:
        stream_id, self.device, device_type = key
        self._stream = torch._C._CudaStreamBase(
            stream_id=stream_id, device_index=self.device, device_type=device_type
        )
        self._kept: collections.deque[tuple[int, Any]] = collections.deque()

    def record(self, number: int) -> None:
        event = self._kept.popleft()[1] if len(self._kept) >= _KEPT else torch._C._CudaEventBase()
        event.record(self._stream)
        self._kept.append((number, event))

    def read(self) -> tuple[int, int] | None:
        """The last that the stream has passed, and the first that it has not, or 0 for none."""
        kept = list(self._kept)
        try:
            at = bisect.bisect_left(kept, True, key=lambda marker: not _is_passed(marker[1]))
        except ValueError:
            return None
        if at == 0 and len(kept) >= _KEPT - 1:
            return None
        return max((number for number, _ in kept[:at]), default=0), kept[at][0] if kept[at:] else 0


def read(streams: Iterable[tuple[int, Markers]]) -> dict[int, tuple[int, int]]:
    """On a thread of its own and without the GIL, in case the driver keeps it waiting."""
    found: dict[int, tuple[int, int]] = {}
    done = _thread.allocate_lock()

    def query() -> None:
        try:
            # As torch's watchdog does, so as not to break a capture or to touch another GPU.
            _runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))
            for stream, markers in streams:
                if _runtime.cudaSetDevice(markers.device) == 0 and (seen := markers.read()):
                    found[stream] = seen
        finally:
            done.release()

    done.acquire()
    _thread.start_new_thread(query, ())
    return found if done.acquire(timeout=_PATIENCE) else {}


def _is_passed(event: Any) -> bool:
    status = _runtime.cudaEventQuery(ctypes.c_void_p(event.cuda_event))
    if status not in (0, _NOT_READY):
        raise ValueError(status)
    return bool(status == 0)
