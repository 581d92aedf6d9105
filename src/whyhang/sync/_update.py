"""The update at the end of a window, and the guard against any other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Update:
    def __init__(self, model: nn.Module, optimizer: Any, scaler: Any, clip: float | None) -> None:
        self._optimizer, self._scaler, self._clip = optimizer, scaler, clip
        self._ours = {*model.parameters(), *_parameters(optimizer)}
        self._is_stepping = False

    @property
    def rates(self) -> list[float]:
        """The learning rates, but for those that only a device could tell."""
        rates = (group.get("lr", 0.0) for group in self._optimizer.param_groups)
        return [float(rate) for rate in rates if getattr(rate, "is_cpu", True)]

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        self._optimizer.zero_grad()
        if self._scaler:
            # A scaler that has never scaled cannot step, as on a rank with no batch.
            self._scaler.scale(torch.zeros((), device=_parameters(self._optimizer)[0].device))
        with register_optimizer_step_pre_hook(self._refuse_others):
            yield

    def apply(self, parameters: list[Tensor]) -> None:
        if self._scaler and self._clip is not None:
            self._scaler.unscale_(self._optimizer)
        if self._clip is not None:
            nn.utils.clip_grad_norm_(parameters, self._clip)
        self._is_stepping = True
        try:
            if self._scaler:
                self._scaler.step(self._optimizer)
                self._scaler.update()
            else:
                self._optimizer.step()
        finally:
            self._is_stepping = False

    def _refuse_others(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._is_stepping and not self._ours.isdisjoint(_parameters(optimizer)):
            raise RuntimeError(
                "optimizer.step() was called inside sync.steps, which steps its one optimizer "
                "itself, on every rank: drop the call"
            )


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
