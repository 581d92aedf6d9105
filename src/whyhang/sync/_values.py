"""Flags, rows and results that the ranks share."""

import builtins
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from whyhang.sync import _group
from whyhang.sync._meeting import Word, by_rank, held_at, meet

P = ParamSpec("P")
T = TypeVar("T")


def any(flag: object) -> bool:
    """True on every rank if `flag` is true on one."""
    return builtins.any(meet("sync.any", lambda: bool(flag)).values())


def gather(rows: Tensor | Sequence[Tensor]) -> Tensor:
    """All ranks' rows in rank order, on this rank's device. Lengths may differ, or be zero."""
    own = [rows] if isinstance(rows, Tensor) else rows
    given = {rank: part for rank, part in meet("sync.gather", lambda: _joined(own)).items() if part}
    filled = {rank: part for rank, part in given.items() if len(part[0])} or dict(
        list(given.items())[:1]
    )
    if not filled:
        return torch.empty(0)
    forms = {rank: f"{list(part.shape[1:])} {part.dtype}" for rank, (part, _) in filled.items()}
    if len(set(forms.values())) > 1:
        raise ValueError(
            f"sync.gather was given rows of different shapes or types:{by_rank(forms)}\n"
            "Pad or convert them to one; only their number may differ"
        )
    device = own[0].device if len(own) else next(iter(filled.values()))[1]
    return torch.cat([part for part, _ in filled.values()]).to(device)


def _joined(parts: Sequence[Tensor]) -> tuple[Tensor, str] | None:
    """A copy on the host, and the type of the device that it came from."""
    if not isinstance(parts, Sequence) or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError("sync.gather takes a tensor or a list of tensors: use torch.tensor(...)")
    if builtins.any(part.requires_grad for part in parts):
        raise RuntimeError(
            "sync.gather was given a tensor that needs a gradient, and none would flow back: "
            "pass tensor.detach(), or compute it under torch.no_grad()"
        )
    if not parts:
        return None
    return torch.cat([torch.atleast_1d(part) for part in parts]).cpu(), parts[0].device.type


def on_main(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs `fn` on rank 0, once all ranks have come. All get its result or its exception."""
    meet("sync.on_main", lambda: None)
    return from_main("sync.on_main", lambda: fn(*args, **kwargs))


def from_main(call: str, work: Callable[[], T]) -> T:
    results: list[T] = []

    def run() -> T | None:
        if _group.rank() != 0:
            return None
        with held_at(_nowhere):
            results.append(work())
        return results[0]

    shared = meet(call, run)[0]
    return results[0] if results else cast(T, shared)


def _nowhere(word: Word) -> dict[int, Word]:
    raise RuntimeError(
        f"{word.call} was called inside sync.on_main, where the other ranks cannot meet it: "
        "call it before, and pass its result in"
    )
