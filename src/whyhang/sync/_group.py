"""The process groups, and the exchange of bytes on which every meeting stands."""

import os
import struct
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_PATIENCE = timedelta(minutes=30)
_LENGTH = struct.Struct("<Q")
_SHORT = 248  # a message of up to this many bytes travels with its length, in one collective

# By default group. Torch ends both: one that outlives destroy_process_group can hang the exit.
_host_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def rank() -> int:
    """This rank, or 0 with no process group. Local."""
    return int(dist.get_rank()) if size() > 1 else 0


def size() -> int:
    if dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    expected = os.environ.get("WORLD_SIZE", "").strip()
    if expected.isdecimal() and int(expected) > 1:
        raise RuntimeError(
            f"WORLD_SIZE is {expected}, but there is no process group, so each rank would train "
            "alone: call torch.distributed.init_process_group() first"
        )
    return 1


def host_group() -> Any:
    """A gloo group for meetings alone, so that they wait on the host and pair with nothing else."""
    known = _host_groups.get(dist.group.WORLD)
    if known is None or (group := known()) is None:
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        _host_groups[dist.group.WORLD] = weakref.ref(group)
    return group


def group_for(device: torch.device) -> Any:
    """The default group, unless it cannot carry this device's tensors, as NCCL cannot the CPU's."""
    is_carried = device.type != "cpu" or "cpu:" in dist.get_backend_config()
    return dist.group.WORLD if is_carried else host_group()


def exchange(message: bytes) -> list[bytes]:
    """Every rank's message, in rank order."""
    if size() == 1:
        return [message]
    heads = _all_gather(_LENGTH.pack(len(message)) + message[:_SHORT], _LENGTH.size + _SHORT)
    lengths = [_LENGTH.unpack_from(head)[0] for head in heads]
    bodies = [head[_LENGTH.size :] for head in heads]
    long = [sender for sender, length in enumerate(lengths) if length > _SHORT]
    if len(long) == 1:
        (sender,) = long
        buffer = bytearray(message if sender == rank() else lengths[sender])
        dist.broadcast(_over(buffer), sender, group=host_group())
        bodies[sender] = memoryview(buffer)
    elif long:
        bodies = _all_gather(message, max(lengths))
    return [bytes(body[:length]) for body, length in zip(bodies, lengths, strict=True)]


def _all_gather(message: bytes, width: int) -> list[memoryview]:
    received = bytearray(width * size())
    mine = _over(bytearray(message.ljust(width, b"\0")))
    dist.all_gather(list(_over(received).split(width)), mine, group=host_group())
    return [memoryview(received)[at : at + width] for at in range(0, len(received), width)]


def _over(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
