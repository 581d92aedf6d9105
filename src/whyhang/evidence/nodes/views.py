"""One node's part of a job, in the form that it is stored in.

A *node* is one `whyhang run`, of which a host may have several. Ranks repeat the same stacks and
groups, and a group may have thousands of members, so each is stored once and read once.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Hashable
from typing import Annotated, TypeVar

from msgspec import Meta, Raw, Struct, msgpack
from msgspec.structs import replace

from whyhang.model.code import Stack
from whyhang.model.events import Event, Lane
from whyhang.model.finding import Report
from whyhang.model.snapshot import Host, Queue, Rank, Snapshot, World

VERSION = 2  # the first has no streams
_ALL_EVENTS, _FEWEST_EVENTS = 250_000, 16
_Number = Annotated[int, Meta(ge=0, le=2**22)]
_Key = TypeVar("_Key", bound=Hashable)


def events_per_rank(size: int) -> int:
    """One node has to read them all."""
    return max(_FEWEST_EVENTS, _ALL_EVENTS // max(size, 1))


class Key(Struct, frozen=True, array_like=True, order=True):
    """What all nodes call one world. The launcher's count of restarts is not the same on all."""

    address: str
    size: int
    turn: int


class Card(Struct, frozen=True):
    """Written when a node starts, and when its ranks have joined a world."""

    host: Host
    system: str  # where `pid` means something
    pid: int
    started: int
    step: str = ""  # the scheduler's
    key: Key | None = None
    ranks: tuple[int, ...] = ()
    version: int = 1  # as posted; the first release wrote none


class _Lane(Struct, frozen=True, array_like=True):
    lane: Lane  # with its members, unless they are evenly spaced
    spacing: tuple[_Number, _Number, _Number] | None


class _Row(Struct, frozen=True, array_like=True):
    """What sets an event apart from the others of its form."""

    form: int
    time: float
    thread: int
    batch: int
    position: int
    digest: int
    serial: int = 0
    first_of_batch: int = 0


class _Rank(Struct, frozen=True, array_like=True):
    rank: Rank
    counts: list[tuple[int, int | None, Queue | None]]  # by lane
    events: list[_Row]


class Part(Struct, frozen=True):
    """The ranks of one world that are on this node. Times count back from when it was made."""

    key: Key
    world: World
    is_open: bool
    stacks: list[Raw]
    lanes: list[Raw]
    forms: list[tuple[Event, int, int]]  # with its stack and its lane
    ranks: list[_Rank]


class View(Struct, frozen=True):
    question: str  # the one that it answers
    snapshot: Snapshot  # with no worlds, and with a checksum in place of each file's text
    parts: tuple[Part, ...] = ()
    silent_for: float | None = None  # if it has no live rank
    is_paused: bool = False
    sees_everything: bool = True
    report: Report | None = None  # once its job is over, on what it has judged alone
    version: int = VERSION


def pack(key: Key, world: World, now: float, *, is_open: bool) -> Part:
    stacks: dict[Stack, int] = {}
    lanes: dict[Lane, int] = {}
    forms: dict[tuple[Event, int, int], int] = {}

    def row(event: Event) -> _Row:
        call = event.call
        bare = call and replace(call, lane=_NO_LANE, position=0, digest=0, batch=0)
        form = replace(event, stack=(), time=0.0, thread=0, batch=0, call=bare, serial=0)
        places = _index(stacks, event.stack), _index(lanes, call.lane) if call else -1
        position, digest, first = (call.position, call.digest, call.batch) if call else (0, 0, 0)
        at, time = _index(forms, (form, *places)), event.time - now
        return _Row(at, time, event.thread, event.batch, position, digest, event.serial, first)

    ranks = [
        _Rank(
            _bare(rank, now, events),
            [(_index(lanes, lane), n, rank.queues.get(lane)) for lane, n in rank.counts.items()],
            list(map(row, events)),
        )
        for rank in world.ranks
        for events in [_most_telling(rank, events_per_rank(world.size))]
    ]
    return Part(
        key,
        replace(world, ranks=()),
        is_open,
        [Raw(msgpack.encode(stack)) for stack in stacks],
        [Raw(msgpack.encode(_spaced(lane))) for lane in lanes],
        list(forms),
        ranks,
    )


_NO_LANE = Lane((), 0, "")


def _index(table: dict[_Key, int], key: _Key) -> int:
    return table.setdefault(key, len(table))


def _most_telling(rank: Rank, most: int) -> tuple[Event, ...]:
    """The latest; but where the host is far ahead, half are from where its GPU stands."""
    events, since = rank.events, rank.devices.pending_since or math.inf
    at = bisect.bisect_left(events, since, key=lambda event: event.serial)
    if at >= len(events) - most // 2:
        return events[-most:]
    start = max(at - most // 2, 0)
    end = start + most * 3 // 4
    return events[start:end] + events[max(end, len(events) - most // 4) :]


def _bare(rank: Rank, now: float, events: tuple[Event, ...]) -> Rank:
    first = events[0].serial if events else 0
    waits = tuple(wait for wait in rank.stream_waits if wait.serial > first)[: 4 * len(events)]
    failures = tuple(replace(error, time=error.time - now) for error in rank.process.failures)
    process = replace(rank.process, failures=failures)
    return replace(rank, process=process, events=(), counts={}, queues={}, stream_waits=waits)


def _spaced(lane: Lane) -> _Lane:
    members = lane.members
    if len(members) > 2 and members[1] > members[0]:
        spacing = members[0], members[-1] + 1, members[1] - members[0]
        if members == tuple(range(*spacing)):
            return _Lane(replace(lane, members=()), spacing)
    return _Lane(lane, None)


class Unpacker:
    """Gives equal stacks and lanes of all nodes as one object, which compares at once."""

    def __init__(self) -> None:
        self._stacks: dict[bytes, Stack] = {}
        self._lanes: dict[bytes, Lane] = {}
        self._members: dict[tuple[int, int, int], tuple[int, ...]] = {}

    def ranks(self, part: Part) -> list[Rank]:
        stacks = [self._stack(bytes(raw)) for raw in part.stacks]
        lanes = [self._lane(bytes(raw)) for raw in part.lanes]
        forms = [
            (replace(e, stack=stacks[stack]), e.call and replace(e.call, lane=lanes[lane]))
            for e, stack, lane in part.forms
        ]

        def event(row: _Row) -> Event:
            bare, call = forms[row.form]
            own = {"position": row.position, "digest": row.digest, "batch": row.first_of_batch}
            return replace(
                bare, time=row.time, thread=row.thread, batch=row.batch, serial=row.serial,
                call=call and replace(call, **own),
            )  # fmt: skip

        return [
            replace(
                each.rank,
                events=tuple(map(event, each.events)),
                counts={lanes[lane]: count for lane, count, _ in each.counts},
                queues={lanes[lane]: queue for lane, _, queue in each.counts if queue},
            )
            for each in part.ranks
        ]

    def _stack(self, raw: bytes) -> Stack:
        if raw not in self._stacks:
            self._stacks[raw] = msgpack.decode(raw, type=Stack)
        return self._stacks[raw]

    def _lane(self, raw: bytes) -> Lane:
        if raw not in self._lanes:
            stored = msgpack.decode(raw, type=_Lane)
            if (spacing := stored.spacing) and spacing not in self._members:
                self._members[spacing] = tuple(range(*spacing))
            members = self._members[spacing] if spacing else stored.lane.members
            self._lanes[raw] = replace(stored.lane, members=members)
        return self._lanes[raw]
