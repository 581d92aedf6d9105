"""The second stage: which calls belong together, and which are the first that do not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.pairing import mismatches
from whyhang.diagnose.pairing.slots import Slot, has_reached
from whyhang.model.events import Carries, Event, Lane
from whyhang.model.snapshot import Rank
from whyhang.source import budget
from whyhang.source.project import Project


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

    def named_apart(self, lane: Lane) -> Slot | None:
        """The making of this lane's group, if its members gave it different names."""
        slot = self.slot(Lane(lane.members, lane.index, "store", Carries.CREATION), 0)
        return slot if len(slot.by_name) > 1 else None

    def was_finished_by_one(self, lane: Lane, position: int) -> bool:
        """All members have made this call alike, and for one it is over."""
        slot = self.slot(lane, position)
        is_over = (self.ranks[member].queues.get(lane) for member in lane.members)
        return not (self.absent(lane, position) or slot.is_mismatch) and any(
            queue and queue.completed > position for queue in is_over
        )

    def has_reached(self, number: int, lane: Lane, position: int) -> bool:
        return has_reached(self.ranks.get(number), lane, position)


def find(members: Membership, project: Project | None) -> Pairing:
    """Without a project, calls in another order are not checked against the source."""
    by_lane = _line_up(members.ranks)
    ranks, world = members.ranks.values(), members.world
    # By stacks, calls that differ may be in different groups, all waiting for a rank outside.
    is_anyone_outside = not world.sight.has_groups and not all(rank.events for rank in ranks)
    # The replays of a graph take positions that the journal does not show.
    has_captured = any("captures" in rank.process.features for rank in ranks)
    if is_anyone_outside or world.is_mixed or (has_captured and not members.in_trouble):
        return Pairing(members.ranks, by_lane)
    given_up = {lane for rank in ranks for lane in rank.aborted}
    firsts = (
        mismatches.first_in(members, project, list(slots.values()))
        for lane, slots in by_lane.items()
        if lane.carries is Carries.COLLECTIVES and lane not in given_up
    )
    first = min(filter(None, firsts), key=lambda slot: slot.time, default=None)
    return Pairing(members.ranks, by_lane, first)


def _line_up(ranks: Mapping[int, Rank]) -> dict[Lane, dict[int, Slot]]:
    by_lane: dict[Lane, dict[int, Slot]] = {}
    dropped: dict[tuple[Lane, int], dict[int, Event]] = {}
    for number, rank in ranks.items():
        budget.spend(2 * len(rank.events))
        for event in rank.events:
            if (call := event.call) is None or call.lane.is_pairwise:
                continue
            if call.is_dropped:
                dropped.setdefault((call.lane, call.position), {})[number] = event
                continue
            slots = by_lane.get(call.lane) or by_lane.setdefault(call.lane, {})
            if call.position not in slots:
                slots[call.position] = Slot(call.lane, call.position, {})
            slots[call.position].events[number] = event
    for (lane, position), empty in dropped.items():
        if slot := by_lane.get(lane, {}).get(position):
            by_lane[lane][position] = _with_empty_calls(slot, empty)
    return {lane: dict(sorted(slots.items())) for lane, slots in by_lane.items()}


def _with_empty_calls(slot: Slot, empty: dict[int, Event]) -> Slot:
    """Where one rank's tensor was empty and another's not, those two calls were meant to pair."""
    stacks = {event.stack for number, event in slot.events.items() if number not in empty}
    meant = {n: event for n, event in empty.items() if event.stack in stacks and n in slot.events}
    return Slot(slot.lane, slot.position, slot.events | meant) if slot.is_mismatch else slot
