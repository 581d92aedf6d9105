"""Values and exceptions on their way to another process."""

from __future__ import annotations

import contextlib
import importlib
import io
import marshal
import pickle
import traceback
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch


def pack(value: object) -> bytes:
    """By reference where that works, so that a script's own classes stay the receiver's own."""
    try:
        _ByReference(buffer := io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError):
        ByValue(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class _ByReference(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        return _off_the_gpu(value) or NotImplemented


class ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes closures and a notebook's classes."""

    def reducer_override(self, value: object) -> object:
        # cloudpickle refuses modules of a class of their own, such as torch.backends.cudnn.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CodeType):  # it drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return _off_the_gpu(value) or super().reducer_override(value)


def _off_the_gpu(value: Any) -> object:
    """A tensor would otherwise arrive on the sender's GPU, where the receiver has no business."""
    if not isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
        return None
    memory = getattr(value, "_untyped_storage", value)
    if memory.device.type != "cuda":
        return None
    on_host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory.cpu())
    return _on_own_gpu, (on_host, None if memory is value else value.dtype)


def _on_own_gpu(on_host: torch.Tensor, dtype: torch.dtype | None) -> object:
    memory = on_host.cuda().untyped_storage()
    if dtype is None:
        return memory
    return torch.storage.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)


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
