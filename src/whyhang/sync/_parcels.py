"""Values and exceptions on their way to another process."""

from __future__ import annotations

import contextlib
import importlib
import io
import marshal
import pickle
import traceback
from types import CodeType, ModuleType
from typing import NamedTuple

import cloudpickle


def pack(value: object) -> bytes:
    """By reference where that works, so that a script's own classes stay the receiver's own."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        ByValue(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()


class ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes closures and a notebook's classes."""

    def reducer_override(self, value: object) -> object:
        # cloudpickle refuses modules of a class of their own, such as torch.backends.cudnn.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CodeType):  # it drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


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
