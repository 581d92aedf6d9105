"""Cuts the ranks' histories at their shared calls, to find where two of them began to differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.waiting.graph import WaitGraph
from whyhang.model.code import Stack, passes_through, user_frames
from whyhang.model.events import Act, Event, Lane

_FARTHEST_RESYNC = 2000
_ASIDES = (Act.UNUSED, Act.RAISED, Act.WRAP, Act.FOREIGN)  # facts about a neighbouring event


@dataclass(frozen=True)
class Mark:
    """Something that a rank did, or where it stands now. Equal marks are the same code."""

    act: Act | None
    stack: Stack  # empty for the end of the program
    op: str = ""
    event: Event | None = field(default=None, compare=False)

    @staticmethod
    def of(event: Event) -> Mark:
        return Mark(event.act, event.stack, event.call.op if event.call else "", event)


Segment = tuple[Mark, ...]  # from one call of a lane to the next, both included
Hop = tuple[Mark, Mark]


class History:
    """One rank's marks, with the places of its calls in one lane."""

    def __init__(self, members: Membership, graph: WaitGraph, number: int, lane: Lane) -> None:
        rank = members.ranks[number]
        thread = members.working_thread(number)
        own = [event.thread for event in rank.events if event.call and event.call.lane == lane]
        caller = own[-1] if own else thread.id if thread else rank.process.pid
        events = [
            event for event in rank.events if event.thread == caller and event.act not in _ASIDES
        ]
        self._marks = [Mark.of(event) for event in events]
        self._places = {
            e.call.position: at for at, e in enumerate(events) if e.call and e.call.lane == lane
        }
        if events and events[0].act is Act.INIT:
            self._places[-1] = 0
        if number not in graph.waits and not (events and events[-1].act is Act.DESTROY):
            standing = thread.stack if thread and rank.process.alive else ()
            self._marks.append(Mark(None, standing if user_frames(standing) else ()))

    def segment(self, position: int) -> Segment | None:
        """What led up to the call at this position, or all that it did instead of making it."""
        if position - 1 not in self._places:
            return None
        start, end = self._places[position - 1], self._places.get(position, len(self._marks) - 1)
        return tuple(self._marks[start : end + 1]) if end > start else None

    def batch_at(self, position: int) -> Event | None:
        """The last batch that it had asked for when it made this call."""
        earlier = reversed(self._marks[: self._places.get(position, 0)])
        return next((mark.event for mark in earlier if mark.act is Act.BATCH), None)

    def has_been_at(self, mark: Mark) -> bool:
        """DDP makes some calls once only, in whichever forward comes second."""
        is_once = passes_through(mark.stack, "torch/nn/parallel/distributed.py", "_pre_forward")
        return mark in self._calls or (is_once and user_frames(mark.stack) in self._forwards)

    @cached_property
    def _calls(self) -> set[Mark]:
        return {self._marks[at] for at in self._places.values()}

    @cached_property
    def _forwards(self) -> set[Stack]:
        marks = {mark for mark in self._marks if mark.act is Act.FORWARD}
        return {user_frames(mark.stack) for mark in marks}


def divergences(one: Segment, other: Segment) -> Iterator[tuple[Hop, Hop]]:
    """Each pair of hops at which the two go different ways, then their last hops."""
    at, other_at = 1, 1
    while at < len(one) and other_at < len(other):
        if one[at] == other[other_at]:
            at, other_at = at + 1, other_at + 1
            continue
        yield (one[at - 1], one[at]), (other[other_at - 1], other[other_at])
        skip = _resync(
            one[at : at + _FARTHEST_RESYNC], other[other_at : other_at + _FARTHEST_RESYNC]
        )
        if skip is None:
            break
        at, other_at = at + skip[0], other_at + skip[1]
    if one[-1] != other[-1]:
        yield (one[-2], one[-1]), (other[-2], other[-1])


def _resync(one: Segment, other: Segment) -> tuple[int, int] | None:
    firsts = {mark: at for at, mark in reversed(list(enumerate(other)))}
    return min(
        ((at, firsts[mark]) for at, mark in enumerate(one) if mark in firsts), key=sum, default=None
    )
