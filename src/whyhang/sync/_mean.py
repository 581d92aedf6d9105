"""Means over all ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from whyhang.sync._meeting import meet


class Mean:
    """Weighted means of named values, such as losses. Ranks need not add the same names."""

    def __init__(self) -> None:
        self._sums: dict[str, float | Tensor] = {}
        self._weights: dict[str, float] = {}

    def add(self, values: Mapping[str, float | Tensor], weight: float = 1) -> Mean:
        """Each value is a mean over `weight` samples. Local, and never reads the device."""
        weight = checked_weight(weight)
        terms = {name: _term(name, value) for name, value in values.items()} if weight else {}
        for name, term in terms.items():
            self._sums[name] = self._sums.get(name, 0.0) + term * weight
            self._weights[name] = self._weights.get(name, 0.0) + weight
        return self

    def compute(self) -> dict[str, float]:
        """Each name's mean of all that any rank has added, with the same bits on every rank."""
        sums: dict[str, float] = {}
        weights: dict[str, float] = {}
        for totals in meet("Mean.compute", self._totals).values():
            for name, total, weight in totals:
                sums[name] = sums.get(name, 0.0) + total
                weights[name] = weights.get(name, 0.0) + weight
        return {name: total / weights[name] for name, total in sums.items()}

    def _totals(self) -> list[tuple[str, float, float]]:
        return [(name, float(total), self._weights[name]) for name, total in self._sums.items()]


def checked_weight(weight: float) -> float:
    if not 0 <= (number := float(weight)) < math.inf:
        raise ValueError(f"weight is a number of samples or tokens, so it cannot be {number}")
    return number


def _term(name: str, value: float | Tensor) -> float | Tensor:
    if not isinstance(value, Tensor):
        return float(value)
    if value.numel() != 1:
        raise ValueError(
            f"Mean.add takes one number for {name!r}, not a tensor of shape {list(value.shape)}: "
            "pass its mean, with weight=its length"
        )
    return value.detach().reshape(()).to(torch.float64)
