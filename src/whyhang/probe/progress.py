"""Hooks batches and optimizer steps: signs of progress, and landmarks between collectives."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import layout
from .ddp import Models
from .guard import Guard, hide_frame
from .journal import Journal


def watch_batches(journal: Journal, guard: Guard) -> None:
    original = _BaseDataLoaderIter.__next__
    set_state = guard(journal.set_state)

    @guard
    def begin(batches: Any) -> int:
        return journal.mark(layout.BATCH, layout.ENTERED, (batches._num_yielded + 1) % 2**32)

    @guard
    def fail(serial: int, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            journal.set_state(serial, layout.EXHAUSTED)
        else:
            journal.set_state(serial, layout.FAILED)
            journal.mark_raised(error, "passing")

    @functools.wraps(original)
    def next_batch(batches: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(batches)
        serial = begin(batches) or 0
        try:
            batch = original(batches)
        except BaseException as error:
            fail(serial, error)
            hide_frame(error)
            raise
        set_state(serial, layout.DONE)
        return batch

    _BaseDataLoaderIter.__next__ = next_batch


def watch_steps(journal: Journal, guard: Guard, models: Models) -> None:
    @guard
    def note(optimizer: Any) -> None:
        journal.mark(layout.STEP, layout.DONE)
        if models.steps_unsynced(optimizer):
            stack = journal.stack()
            journal.note_once(("unsynced", stack), "unsynced", stack=stack)

    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            note(optimizer)

    register_optimizer_step_post_hook(stepped)


def watch_replays(journal: Journal, guard: Guard) -> None:
    """A CUDA graph's collectives bypass the dispatcher, so only its replays show."""
    original, mark = torch.cuda.CUDAGraph.replay, guard(journal.mark)

    @functools.wraps(original)
    def replay(graph: Any) -> Any:
        mark(layout.REPLAY, layout.DONE)
        return original(graph)

    torch.cuda.CUDAGraph.replay = replay
