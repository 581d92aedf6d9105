"""Sums gradients over the ranks in buckets, which leave in a fixed order as they fill."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from whyhang.sync import _group

_FIRST_BYTES, _BYTES = 2**20, 25 * 2**20  # as in DDP: a small first bucket gets the wire going


def bundles(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """The indices of tensors that travel together, with one device and dtype in each bundle."""
    filling: dict[tuple[str, torch.dtype], tuple[list[int], int]] = {}
    limit = _FIRST_BYTES
    for index, tensor in enumerate(tensors):
        kind = str(tensor.device), tensor.dtype
        indices, size = filling.get(kind, ([], 0))
        indices.append(index)
        filling[kind] = indices, size + tensor.numel() * tensor.element_size()
        if filling[kind][1] >= limit:
            limit = _BYTES
            yield filling.pop(kind)[0]
    yield from (indices for indices, _ in filling.values())


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        first, sizes = parameters[0], [parameter.numel() for parameter in parameters]
        self.flat = torch.empty(sum(sizes), dtype=first.dtype, device=first.device)
        # With the parameter's own strides, which fused optimizers need of its gradient.
        self.views = {
            parameter: piece.as_strided(
                parameter.shape, torch.empty_like(parameter, device="meta").stride()
            )
            for parameter, piece in zip(parameters, self.flat.split(sizes), strict=True)
        }
        self.missing: set[Tensor] = set()
        self._streams: set[Any] = set()

    def put(self, parameter: Tensor, factor: float) -> None:
        view = self.views[parameter]
        if parameter.grad is None:
            view.zero_()
        else:
            torch.mul(parameter.grad, factor, out=view)
            parameter.grad = view
        self.missing.remove(parameter)
        if view.is_cuda:
            self._streams.add(torch.cuda.current_stream(view.device))

    def send(self) -> Any:
        # Autograd makes each gradient on its forward's stream; the backend waits for ours alone.
        while self._streams:
            torch.cuda.current_stream(self.flat.device).wait_stream(self._streams.pop())
        return dist.all_reduce(self.flat, group=_group.group_for(self.flat.device), async_op=True)


class Buckets:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        last_first = parameters[::-1]  # roughly the order in which backward gets to them
        self._buckets = [_Bucket([last_first[at] for at in each]) for each in bundles(last_first)]
        self._homes = {each: bucket for bucket in self._buckets for each in bucket.views}
        self._works: list[Any] = []
        self._factor = 1.0
        self._lock = threading.Lock()  # autograd has a thread for each device

    def open(self, factor: float) -> None:
        """Begins a round, in which this rank's gradients count `factor` times."""
        self._factor, self._works = factor, []
        for bucket in self._buckets:
            bucket.missing = set(bucket.views)

    def put(self, parameter: Tensor) -> None:
        with self._lock, torch.no_grad():
            self._homes[parameter].put(parameter, self._factor)
            for bucket in self._buckets[len(self._works) :]:
                if bucket.missing:
                    break
                self._works.append(bucket.send())

    def close(self) -> None:
        """Sends what backward has left, and waits: on a GPU, only the stream does."""
        for bucket in self._buckets:
            for parameter in list(bucket.missing):
                self.put(parameter)
        for work in self._works:
            work.wait()
        self._works = []

    def sum_for(self, parameter: Tensor) -> Tensor:
        return self._homes[parameter].views[parameter]
