"""The calls that the ranks made at one position of a lane, and what must match in them."""

from dataclasses import dataclass
from functools import cached_property

from whyhang.model.events import Call, Event, Lane
from whyhang.model.snapshot import Rank

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
_BALANCE_MODULUS = 2**61 - 1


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

    @cached_property
    def by_name(self) -> dict[int, frozenset[int]]:
        """The ranks that have given a new group each name."""
        named: dict[int, set[int]] = {}
        for rank, call in self.calls.items():
            named.setdefault(call.name, set()).add(rank)
        return {name: frozenset(ranks) for name, ranks in named.items()}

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
    arithmetic = (call.dtype, call.reduce_op) if call.op in REDUCTIONS and call.elements else ()
    return call.op, call.size, call.peer, call.pieces, *arithmetic


def has_reached(rank: Rank | None, lane: Lane, position: int) -> bool:
    count = rank.counts.get(lane, 0) if rank else 0
    return count is None or count > position
