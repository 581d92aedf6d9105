"""Values and exceptions on their way to another process."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import NamedTuple

import cloudpickle


def pack(value: object) -> bytes:
    """By reference where that works, so that a script's own classes stay the receiver's own."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(value))


class RemoteTraceback(Exception):
    """Stands as the cause of an exception that another rank raised."""


class Failure(NamedTuple):
    rank: int
    pickled: bytes
    headline: str
    traceback: str

    @staticmethod
    def of(rank: int, error: BaseException) -> Failure:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pack(error)
        headline = "".join(traceback.format_exception_only(error)).strip()
        return Failure(rank, pickled, headline, "".join(traceback.format_exception(error)))

    def rebuilt(self) -> BaseException:
        error: BaseException = RuntimeError(f"rank {self.rank} raised {self.headline}")
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled)
        error.__cause__ = RemoteTraceback(f"on rank {self.rank}:\n\n{self.traceback.rstrip()}")
        return error
