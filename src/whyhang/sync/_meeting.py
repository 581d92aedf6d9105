"""Meetings: every rank says which call it is in, so ranks that are out of step raise, not hang."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from whyhang.sync import _group
from whyhang.sync._parcels import Failure, pack

T = TypeVar("T")
_PACKAGE = os.path.dirname(__file__) + os.sep
_MOST_LISTED = 8


class Word(NamedTuple):
    """What one rank says in a meeting."""

    call: str
    value: Any = None
    failure: Failure | None = None


Venue = Callable[[Word], dict[int, Word]]  # gives the words of the ranks that make the same call


def hear(word: Word) -> list[Word]:
    return [Word(*pickle.loads(each)) for each in _group.exchange(pack(tuple(word)))]


def in_the_open(word: Word) -> dict[int, Word]:
    words = hear(word)
    if len({each.call for each in words}) > 1:
        raise out_of_step(word)
    return dict(enumerate(words))


_venues: list[Venue] = [in_the_open]


@contextlib.contextmanager
def held_at(venue: Venue) -> Iterator[None]:
    _venues.append(venue)
    try:
        yield
    finally:
        _venues.remove(venue)


def meet(call: str, contribution: Callable[[], T]) -> dict[int, T]:
    """Each rank's contribution. If making one raises, that is raised on all ranks."""
    venue, own_error = _venues[-1], None
    try:
        word = Word(call, pack(contribution()))
    except BaseException as error:
        word, own_error = Word(call, failure=Failure.of(_group.rank(), error)), error
    words = venue(word)
    if own_error is not None:
        raise own_error
    for each in words.values():
        if each.failure is not None:
            raise each.failure.rebuilt()
    return {rank: pickle.loads(each.value) for rank, each in words.items()}


def out_of_step(word: Word) -> RuntimeError:
    """For all ranks to call together. Their lines are looked up only now, which saves the time."""
    frames = [frame for frame in traceback.extract_stack() if not _is_ours(frame.filename)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "an unknown line"
    places = [each.value for each in hear(Word(word.call, f"{word.call} at {place}"))]
    return RuntimeError(
        f"the ranks are out of step:{by_rank(dict(enumerate(places)))}\n"
        "Every rank has to make the same whyhang.sync calls in the same order"
    )


def by_rank(facts: dict[int, str]) -> str:
    """An indented line for each distinct fact, with the ranks that it holds for."""
    holders: dict[str, list[str]] = {}
    for rank, fact in facts.items():
        holders.setdefault(fact, []).append(str(rank))
    return "".join(
        f"\n  rank {', '.join(ranks[:_MOST_LISTED])}{', ...' * (len(ranks) > _MOST_LISTED)}: {fact}"
        for fact, ranks in list(holders.items())[:_MOST_LISTED]
    )


def _is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE) or file == contextlib.__file__
