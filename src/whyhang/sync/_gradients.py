"""One window's gradients: this rank's weighted sum of them, and then the mean over all ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from whyhang.sync import _group
from whyhang.sync._buckets import Buckets


class Gradients:
    """Sets of parameters are bit masks here, which keeps them small in a meeting."""

    def __init__(self, parameters: Sequence[Tensor], scaler: Any) -> None:
        self.parameters, self._scaler = parameters, scaler
        self._buckets = Buckets(parameters) if _group.size() > 1 else None
        self._arrived: set[int] | None = None  # while this rank's backward runs
        self._is_sending = False
        self.clear()

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        self.weight, self.is_spoiled, self.is_averaged = 0.0, False, False
        self._unit = 0.0  # the weight for which a loss counts once
        self._sealed = self._seal()

    @property
    def unused(self) -> int:
        return sum(1 << at for at, each in enumerate(self.parameters) if each.grad is None)

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for index, parameter in enumerate(self.parameters):
                hook = functools.partial(self._arrive, index)
                hooks.callback(parameter.register_post_accumulate_grad_hook(hook).remove)
            hooks.callback(self.clear)
            yield

    def add(self, loss: Tensor, weight: float, total: float | None) -> None:
        """With the window's `total` weight, this is its last backward, and averages as it goes."""
        self._count(weight)
        self._arrived = set()
        try:
            with self._averaging(total) if total else contextlib.nullcontext():
                # A loss times its whole weight would overflow float16.
                scaled = loss if weight == self._unit else loss * (weight / self._unit)
                (self._scaler.scale(scaled) if self._scaler else scaled).backward()
        except BaseException:
            self.is_spoiled = True
            raise
        finally:
            self._arrived, self._sealed = None, self._seal()

    def average(self, total: float) -> None:
        with self._averaging(total):
            pass
        self._sealed = self._seal()

    def hand_over(self, unused: int) -> None:
        """Gives this rank the gradients of the parameters that only other ranks have used."""
        for index, parameter in enumerate(self.parameters):
            if self._buckets and parameter.grad is None and not unused >> index & 1:
                parameter.grad = self._buckets.sum_for(parameter)

    def check_untouched(self) -> None:
        if not self.is_spoiled and self._seal() != self._sealed:
            raise RuntimeError(
                "the gradients were changed inside sync.steps, which zeroes, unscales and clips "
                "them itself: drop zero_grad() and unscale_(), and pass clip=NORM to clip"
            )

    def _seal(self) -> list[tuple[int, int] | None]:
        grads = (parameter.grad for parameter in self.parameters)
        return [None if grad is None else (id(grad), grad._version) for grad in grads]

    def _count(self, weight: float) -> None:
        self.weight += weight
        if weight > 2 * self._unit:
            self._scale(self._unit / weight)
            self._unit = weight

    def _scale(self, factor: float) -> None:
        with torch.no_grad():
            for parameter in self.parameters if factor != 1 else ():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    @contextlib.contextmanager
    def _averaging(self, total: float) -> Iterator[None]:
        self.is_averaged = True
        if self._buckets is None:
            yield
            self._scale(self._unit / total)
            return
        self._buckets.open(self._unit / total)
        self._is_sending = True
        try:
            yield
        finally:  # the other ranks are sending theirs, whatever has happened here
            self._is_sending = False
            self._buckets.close()

    def _arrive(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        if parameter.grad.layout is not torch.strided:
            parameter.grad = None
            raise RuntimeError("sync.steps cannot average sparse gradients: drop sparse=True")
        if self._arrived is None:
            self.is_spoiled = True
            raise RuntimeError(
                "loss.backward() was called inside sync.steps, where its gradients would not be "
                "averaged: call loop.backward(loss) in its place"
            )
        if index in self._arrived:
            raise RuntimeError(
                "a parameter got a second gradient in one backward, after its first was sent, as a "
                "shared layer does under reentrant checkpointing: pass use_reentrant=False"
            )
        self._arrived.add(index)
        if self._buckets and self._is_sending:
            self._buckets.put(parameter)
