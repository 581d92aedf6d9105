"""A training loop whose every update is the one that a single process would make."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from whyhang.sync._gradients import Gradients
from whyhang.sync._mean import checked_weight
from whyhang.sync._meeting import Word, by_rank, held_at, meet
from whyhang.sync._replicas import Replica, refuse_unsupported
from whyhang.sync._turns import READY, TURN, Turns
from whyhang.sync._update import Update

B = TypeVar("B")
_NO_BATCH: Any = object()


class _Standing(NamedTuple):
    """A rank's state in the window. It travels as a plain tuple, which is far smaller."""

    weight: float
    unused: int
    is_spoiled: bool
    has_batch: bool
    stops: bool
    rates: list[float]


def steps(
    batches: Iterable[B],
    model: nn.Module,
    optimizer: Any,
    *,
    accumulate: int = 1,
    scaler: Any = None,
    clip: float | None = None,
    after_update: Callable[[], object] | None = None,
) -> contextlib.AbstractContextManager[Loop[B]]:
    """Averages, unscales, clips, steps and zeroes, once for each `accumulate` batches.

        with sync.steps(loader, model, optimizer) as loop:
            for x, y in loop:
                loop.backward(cross_entropy(model(x), y), weight=len(x))

    Ranks may have any number of batches, and may `continue`, `break` or raise on their own.
    `after_update` runs on every rank after each window that had a loss, before the gradients go.
    """

    def check() -> Any:
        refuse_unsupported(model, optimizer)
        _check_settings(accumulate, clip, after_update)
        return scaler and scaler.state_dict()

    def begin() -> Loop[B]:
        scale = meet("sync.steps", check)[0]
        replica, scaling = Replica(model, optimizer), scaler if _is_on(scaler) else None
        settings = {"accumulate": accumulate, "clip": clip, "scaler": scaling is not None}
        replica.start_from_rank_0({name: str(value) for name, value in settings.items()})
        if scaling:
            scaling.load_state_dict(scale)
        update, gradients = (
            Update(model, optimizer, scaling, clip),
            Gradients(replica.trained, scaling),
        )
        return Loop(batches, replica, gradients, update, accumulate, after_update)

    return _Block(begin)


def _is_on(scaler: Any) -> bool:
    return scaler is not None and bool(scaler.is_enabled())


def _check_settings(accumulate: int, clip: float | None, after_update: object) -> None:
    if not hasattr(accumulate, "__index__") or accumulate < 1:
        raise ValueError(f"accumulate is a number of batches, from 1, not {accumulate!r}")
    if clip is not None and not clip > 0:
        raise ValueError(f"clip is the largest norm, above 0, or None for no clipping, not {clip}")
    if after_update is not None and not callable(after_update):
        raise TypeError("after_update takes a function, such as scheduler.step, without calling it")


class _Block(contextlib.AbstractContextManager["Loop[B]"]):
    """A bare generator could not tell `break` from an exception, nor raise when it is dropped."""

    def __init__(self, begin: Callable[[], Loop[B]]) -> None:
        self._begin = begin

    def __enter__(self) -> Loop[B]:
        self._loop = self._begin()
        self._loop._open()
        return self._loop

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._loop._close(None if isinstance(error, GeneratorExit) else error)

    def __iter__(self) -> Iterator[B]:
        raise TypeError("write `with sync.steps(...) as loop:`, and `for batch in loop:` inside it")


class Loop(Generic[B]):
    def __init__(
        self,
        batches: Iterable[B],
        replica: Replica,
        gradients: Gradients,
        update: Update,
        accumulate: int,
        after_update: Callable[[], object] | None,
    ) -> None:
        self._batches, self._replica, self._gradients = batches, replica, gradients
        self._update, self._accumulate, self._after_update = update, accumulate, after_update
        self._turns, self._hooks = Turns(), contextlib.ExitStack()
        self._source: Iterator[B] | None = None
        self._turn = self._taken = 0
        self._has_batch = self._may_backward = self._is_over = False

    def __iter__(self) -> Iterator[B]:
        if self._source is not None or self._is_over:
            raise RuntimeError("a loop of sync.steps runs once: start a new `with` for each epoch")
        self._turns.in_body = True
        self._source = iter(self._batches)
        return _Batches(self._next)

    def backward(self, loss: Tensor, weight: float = 1) -> None:
        """At most once a batch. `loss` is a mean over `weight` samples or tokens."""
        if self._turns.failure is not None:
            raise self._turns.failure
        if not self._may_backward:
            raise RuntimeError(
                "loop.backward is called at most once a batch, in the body of the `for`: add the "
                "losses up, and pass the sum"
            )
        self._may_backward = False
        if weight := checked_weight(weight):
            self._gradients.check_untouched()
            total = None
            if self._ends_window:
                total = _total(self._turns.wait(READY, (self._gradients.weight + weight,)))
            self._gradients.add(loss, weight, total)

    @property
    def _ends_window(self) -> bool:
        return (self._turn + 1) % self._accumulate == 0

    def _next(self) -> B:
        if self._has_batch:
            self._end_turn(stops=False)
        if not self._is_over and self._source is not None:
            batch = next(self._source, _NO_BATCH)
            if batch is not _NO_BATCH:
                self._has_batch = self._may_backward = True
                self._taken += 1
                return batch
            self._sit_out()
        raise StopIteration

    def _sit_out(self) -> None:
        """By this name on a stack, `whyhang run` knows a rank that has run out."""
        while not self._is_over:
            self._end_turn(stops=False)

    def _end_turn(self, *, stops: bool) -> None:
        gradients, self._may_backward = self._gradients, False
        if self._turns.failure is None:
            gradients.check_untouched()
            self._check_nothing_was_unfrozen()
        own = _Standing(
            gradients.weight, gradients.unused, gradients.is_spoiled, self._has_batch, stops,
            self._update.rates,
        )  # fmt: skip
        words = self._turns.wait(TURN, tuple(own))
        if any(word.call == READY for word in words):
            gradients.average(_total(words))
            words = self._turns.wait(TURN, tuple(own))
        ranks = [_Standing(*word.value) for word in words]
        self._check_rates(ranks)
        self._has_batch = False
        self._is_over = any(r.stops for r in ranks) or not any(r.has_batch for r in ranks)
        if (self._is_over or self._ends_window) and _total(words):
            self._end_window(ranks, _total(words))
        self._turns.in_body = not self._is_over
        self._turn += 1

    def _end_window(self, ranks: list[_Standing], total: float) -> None:
        gradients = self._gradients
        if any(rank.is_spoiled for rank in ranks):
            gradients.clear()
        else:
            if not gradients.is_averaged:
                gradients.average(total)
            gradients.hand_over(functools.reduce(operator.and_, (rank.unused for rank in ranks)))
            if used := [each for each in gradients.parameters if each.grad is not None]:
                self._update.apply(used)
        if self._after_update is not None:
            self._turns.in_body = False
            self._after_update()
        gradients.clear()

    def _check_rates(self, ranks: list[_Standing]) -> None:
        rates = {number: str(rank.rates) for number, rank in enumerate(ranks)}
        if len(set(rates.values())) > 1:
            self._turns.failure = RuntimeError(
                f"the ranks' learning rates differ:{by_rank(rates)}\nA rank without a batch does "
                "not run the body, so step a scheduler with after_update=scheduler.step"
            )
            raise self._turns.failure

    def _check_nothing_was_unfrozen(self) -> None:
        stepped = sum(each.grad is not None for each in self._replica.stepped())
        if stepped != sum(each.grad is not None for each in self._replica.trained):
            raise RuntimeError(
                "a parameter was unfrozen or added to the optimizer inside sync.steps, so its "
                "gradient is not averaged: do that between two loops"
            )

    def _open(self) -> None:
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(self._replica.idle_wrappers())
            hooks.enter_context(self._gradients.hooked())
            hooks.enter_context(self._update.guarded())
            hooks.enter_context(held_at(self._turns.venue))
            self._hooks = hooks.pop_all()

    def _close(self, error: BaseException | None) -> None:
        with self._hooks:
            try:
                if error is None:
                    self._finish()
            except BaseException as late:
                error = late
                raise
            finally:
                self._is_over, self._may_backward = True, False
                if error is not None:
                    self._abandon(error)

    def _finish(self) -> None:
        if not self._is_over:
            self._end_turn(stops=True)
        self._share_untrained()

    def _abandon(self, error: BaseException) -> None:
        """If the others cannot be told, they have gone already, and this error says more."""
        with contextlib.suppress(RuntimeError):
            if self._turns.failure is None:
                self._turns.fail(error)
            if not self._turns.is_cut_off:
                self._turns.failure, self._turns.in_body = None, False
                self._share_untrained()
        self._turns.failure = error

    def _share_untrained(self) -> None:
        taken = meet("the end of sync.steps", lambda: self._taken)
        self._replica.copy_untrained(max(taken, key=taken.__getitem__))


class _Batches(Iterator[B]):
    def __init__(self, advance: Callable[[], B]) -> None:
        self._advance = advance

    def __next__(self) -> B:
        return self._advance()


def _total(words: list[Word]) -> float:
    return float(sum(word.value[0] for word in words))
