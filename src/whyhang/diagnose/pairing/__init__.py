"""The second stage: which calls belong together, and which are the first that do not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.pairing import mismatches
from whyhang.diagnose.pairing.slots import Slot, has_reached
from whyhang.model.events import Carries, Lane
from whyhang.model.snapshot import Rank, Witness


@dataclass(frozen=True)
class Pairing:
    ranks: Mapping[int, Rank]
    by_lane: Mapping[Lane, Mapping[int, Slot]]  # by position, in order
    mismatch: Slot | None = None
    _absent: dict[tuple[Lane, int], frozenset[int]] = field(default_factory=dict)  # a cache

    @property
    def lanes(self) -> list[Lane]:
        return [lane for lane in self.by_lane if lane.carries is Carries.COLLECTIVES]

    def slot(self, lane: Lane, position: int) -> Slot:
        return self.by_lane.get(lane, {}).get(position) or Slot(lane, position, {})

    def slots(self, lane: Lane) -> Iterable[Slot]:
        return self.by_lane.get(lane, {}).values()

    def absent(self, lane: Lane, position: int) -> frozenset[int]:
        """The members that have not made this call, with those that nothing is known of."""
        if (lane, position) not in self._absent:
            absent = (each for each in lane.members if not self.has_reached(each, lane, position))
            self._absent[lane, position] = frozenset(absent)
        return self._absent[lane, position]

    def was_finished_by_one(self, lane: Lane, position: int) -> bool:
        """All members have made this call alike, and for one it is over."""
        slot = self.slot(lane, position)
        is_over = (self.ranks[member].queues.get(lane) for member in lane.members)
        return not (self.absent(lane, position) or slot.is_mismatch) and any(
            queue and queue.completed > position for queue in is_over
        )

    def has_reached(self, number: int, lane: Lane, position: int) -> bool:
        return has_reached(self.ranks.get(number), lane, position)


def find(members: Membership) -> Pairing:
    by_lane = _line_up(members.ranks)
    is_anyone_outside = not all(rank.events for rank in members.ranks.values())
    if members.world.witness is Witness.STACKS and is_anyone_outside:
        # The calls that differ may be in different groups, all waiting for that rank.
        return Pairing(members.ranks, by_lane)
    firsts = (
        mismatches.first_in(members.ranks, list(slots.values()), completed=not members.in_trouble)
        for lane, slots in by_lane.items()
        if lane.carries is Carries.COLLECTIVES
    )
    first = min(filter(None, firsts), key=lambda slot: slot.time, default=None)
    return Pairing(members.ranks, by_lane, first)


def _line_up(ranks: Mapping[int, Rank]) -> dict[Lane, dict[int, Slot]]:
    by_lane: dict[Lane, dict[int, Slot]] = {}
    for number, rank in ranks.items():
        for event in rank.events:
            if (call := event.call) and not call.lane.is_pairwise:
                slots = by_lane.setdefault(call.lane, {})
                if call.position not in slots:
                    slots[call.position] = Slot(call.lane, call.position, {})
                slots[call.position].events[number] = event
    return {lane: dict(sorted(slots.items())) for lane, slots in by_lane.items()}
