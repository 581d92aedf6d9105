"""Hooks batches and optimizer steps: signs of progress, and landmarks between collectives."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import layout
from .guard import Guard
from .journal import Journal


def watch_batches(journal: Journal, guard: Guard) -> None:
    original = _BaseDataLoaderIter.__next__
    set_state = guard(journal.set_state)

    @guard
    def begin(batches: Any) -> int:
        return journal.mark(layout.BATCH, layout.ENTERED, (batches._num_yielded + 1) % 2**32)

    @functools.wraps(original)
    def next_batch(batches: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(batches)
        serial = begin(batches) or 0
        try:
            batch = original(batches)
        except BaseException as error:
            set_state(serial, layout.EXHAUSTED if type(error) is StopIteration else layout.FAILED)
            raise
        set_state(serial, layout.DONE)
        return batch

    _BaseDataLoaderIter.__next__ = next_batch


def watch_steps(journal: Journal, guard: Guard) -> None:
    mark = guard(journal.mark)

    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            mark(layout.STEP, layout.DONE)

    register_optimizer_step_post_hook(stepped)
