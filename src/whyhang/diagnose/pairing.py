"""Lines up the ranks' calls, lane by lane, and finds the first that cannot pair."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from whyhang.model.code import passes_through, user_frame
from whyhang.model.events import Call, Carries, Event, Lane, State
from whyhang.model.snapshot import Rank

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
_BALANCE_MODULUS = 2**61 - 1
_LONGEST_SWAP = 16


@dataclass(frozen=True)
class Slot:
    """One position of a lane, with the call that each rank made there."""

    lane: Lane
    position: int
    events: dict[int, Event]

    @cached_property
    def calls(self) -> dict[int, Call]:
        return {rank: event.call for rank, event in self.events.items() if event.call}

    @cached_property
    def is_mismatch(self) -> bool:
        calls = self.calls.values()
        if len({wire(call) for call in calls}) > 1:
            return True
        is_whole = len(calls) == len(self.lane.members)
        balance = sum(call.size for call in calls if call.op == "all_to_all")
        return is_whole and balance % _BALANCE_MODULUS != 0

    @property
    def follows_mismatch(self) -> bool:
        """Whether this call or an earlier one differs, even one that the journal no longer has."""
        return len({call.digest for call in self.calls.values()}) > 1

    @property
    def time(self) -> float:
        return max(event.time for event in self.events.values())


def wire(call: Call) -> tuple[object, ...]:
    """What must be the same on all members. Shapes and call sites need not be."""
    if call.op == "all_to_all":
        return (call.op,)
    arithmetic = (call.dtype, call.reduce_op) if call.op in REDUCTIONS else ()
    return call.op, call.size, call.peer, *arithmetic


class Pairing:
    def __init__(self, ranks: Mapping[int, Rank]) -> None:
        self._ranks = ranks
        self._slots: dict[Lane, dict[int, Slot]] = {}
        self._absent: dict[tuple[Lane, int], frozenset[int]] = {}
        for number, rank in ranks.items():
            for event in rank.events:
                if (call := event.call) and not call.lane.is_pairwise:
                    slots = self._slots.setdefault(call.lane, {})
                    if call.position not in slots:
                        slots[call.position] = Slot(call.lane, call.position, {})
                    slots[call.position].events[number] = event

    @property
    def lanes(self) -> list[Lane]:
        return [lane for lane in self._slots if lane.carries is Carries.COLLECTIVES]

    def slot(self, lane: Lane, position: int) -> Slot:
        return self._slots.get(lane, {}).get(position) or Slot(lane, position, {})

    def slots(self, lane: Lane) -> Iterator[Slot]:
        return (self.slot(lane, position) for position in sorted(self._slots.get(lane, ())))

    def absent(self, lane: Lane, position: int) -> frozenset[int]:
        """The members that have not made this call, with those that nothing is known of."""
        if (lane, position) not in self._absent:
            absent = (each for each in lane.members if not self.has_reached(each, lane, position))
            self._absent[lane, position] = frozenset(absent)
        return self._absent[lane, position]

    def was_finished_by_one(self, lane: Lane, position: int) -> bool:
        """All members have made this call alike, and for one it is over."""
        slot = self.slot(lane, position)
        is_over = (self._ranks[member].queues.get(lane) for member in lane.members)
        return not (self.absent(lane, position) or slot.is_mismatch) and any(
            queue and queue.completed > position for queue in is_over
        )

    def has_reached(self, number: int, lane: Lane, position: int) -> bool:
        if number not in self._ranks:
            return False
        count = self._ranks[number].counts.get(lane, 0)
        return count is None or count > position

    def first_mismatch(self, *, completed: bool) -> Slot | None:
        firsts = (self._first_in(lane, completed) for lane in self.lanes)
        return min(filter(None, firsts), key=lambda slot: slot.time, default=None)

    def is_orderly(self, lane: Lane) -> bool:
        """False if the journal's order of the calls may not be the backend's."""
        threads = {
            (rank, event.thread) for slot in self.slots(lane) for rank, event in slot.events.items()
        }
        blind = any(self._ranks[rank].blind for rank, _ in threads)
        return len(threads) == len({rank for rank, _ in threads}) and not blind

    def _first_in(self, lane: Lane, completed: bool) -> Slot | None:
        swapped = self._first_swap(lane)
        for slot in self.slots(lane):
            if slot.position == swapped and self.is_orderly(lane):
                return slot
            if completed and any(event.state.is_failure for event in slot.events.values()):
                return None  # the job got over an error here, and positions mean nothing after it
            if slot.is_mismatch or slot.follows_mismatch:
                return (
                    slot
                    if not completed or (self._has_completed(slot) and self.is_orderly(lane))
                    else None
                )
        return None

    def _first_swap(self, lane: Lane) -> int | None:
        """The first of a run of reductions that two ranks made in different orders."""
        for is_apart, run in itertools.groupby(self.slots(lane), key=_reduces_from_different_lines):
            slots = list(itertools.islice(run, _LONGEST_SWAP)) if is_apart else []
            for length in range(2, len(slots) + 1):
                orders = {
                    tuple(_line(slot.events.get(rank)) for slot in slots[:length])
                    for rank in slots[0].events
                }
                if len({frozenset(Counter(order).items()) for order in orders}) < len(orders):
                    return slots[0].position
        return None

    def _has_completed(self, slot: Slot) -> bool:
        return all(
            event.state is State.DONE or self.has_reached(rank, slot.lane, slot.position + 1)
            for rank, event in slot.events.items()
        )


def _line(event: Event | None) -> tuple[str, int] | None:
    frame = user_frame(event.stack) if event else None
    return (frame.file, frame.line) if frame else None


def _reduces_from_different_lines(slot: Slot) -> bool:
    if slot.is_mismatch or any(
        call.op not in ("all_reduce", "reduce_scatter") for call in slot.calls.values()
    ):
        return False
    if any(passes_through(event.stack, "whyhang/sync/") for event in slot.events.values()):
        return False  # its buckets leave in one order, from whichever line a rank is at
    return len({_line(event) for event in slot.events.values()}) > 1
