"""A rank's passes over its loaders, with the collectives that it made during each."""

from typing import NamedTuple

from whyhang.model.code import Stack, passes_through, user_frames
from whyhang.model.events import Act, Lane, State
from whyhang.model.snapshot import Rank

_EVEN_OUT = ("torch/distributed/algorithms/join.py", "whyhang/sync/")


class Start(NamedTuple):
    stack: Stack  # of the user's code, where it asked for the first batch
    position: int  # of the lane's next call


class Length(NamedTuple):
    batches: int
    calls: int | None  # None while the pass goes on


def over_loaders(rank: Rank, lane: Lane) -> dict[Start, Length]:
    """Oldest first; none if something in the job makes up for passes of unequal length."""
    stacks = {event.stack for event in rank.events}
    if any(passes_through(stack, place) for stack in stacks for place in _EVEN_OUT):
        return {}
    found: dict[Start, Length] = {}
    begun: list[Start] = []  # validation may run in the middle of an epoch
    position = 0
    for event in rank.events:
        if event.call and event.call.lane == lane:
            position = event.call.position + 1
        if event.act is not Act.BATCH:
            continue
        if event.batch == 1:
            begun.append(Start(user_frames(event.stack), position))
        if begun and event.state is State.EXHAUSTED:
            start = begun.pop()
            found[start] = Length(event.batch - 1, position - start.position)
        elif begun:
            found[begun[-1]] = Length(event.batch, None)
    return found
