"""A limit on the work of an analysis, since source can be written in any way.

Work is counted in steps and not in seconds, so the same evidence gives the same verdict on any
machine. A step is roughly a microsecond. Outside `limited`, nothing is counted.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass


class Exhausted(Exception):
    pass


@dataclass
class Budget:
    left: float
    is_called_off: Callable[[], bool] = bool


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextlib.contextmanager
def limited(steps: float, is_called_off: Callable[[], bool] = bool) -> Iterator[Budget]:
    token = _current.set(budget := Budget(steps, is_called_off))
    try:
        yield budget
    finally:
        _current.reset(token)


def spend(steps: int) -> None:
    if (budget := _current.get()) is not None:
        budget.left -= steps
        if budget.left < 0 or budget.is_called_off():
            raise Exhausted
