"""Finds the first slot of a lane whose calls do not belong together."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.pairing.slots import Slot, has_reached
from whyhang.model.code import passes_through, user_frame
from whyhang.model.events import Event, State
from whyhang.model.snapshot import Condition, Rank
from whyhang.source.flow import Role
from whyhang.source.locate import locate
from whyhang.source.project import Project

_LONGEST_SWAP = 16


def first_in(members: Membership, project: Project | None, slots: Sequence[Slot]) -> Slot | None:
    """In a job that is not in trouble, only one that has completed."""
    ranks, in_trouble = members.ranks, members.in_trouble
    swapped = _first_swap(project, slots)
    for slot in slots:
        if slot.position == swapped and _is_orderly(ranks, slots):
            return slot
        if not in_trouble and any(event.state.is_failure for event in slot.events.values()):
            return None  # the job got over an error here, and positions mean nothing after it
        if slot.is_mismatch or slot.follows_mismatch:
            is_sure = in_trouble or (_has_completed(members, slot) and _is_orderly(ranks, slots))
            return slot if is_sure else None
    return None


def _is_orderly(ranks: Mapping[int, Rank], slots: Sequence[Slot]) -> bool:
    """False if the journal's order of the calls may not be the backend's."""
    threads = {(rank, event.thread) for slot in slots for rank, event in slot.events.items()}
    blind = any(ranks[rank].blind for rank, _ in threads)
    return len(threads) == len({rank for rank, _ in threads}) and not blind


def _first_swap(project: Project | None, slots: Sequence[Slot]) -> int | None:
    """The first of a run of reductions that two ranks made in different orders."""
    for is_apart, run in itertools.groupby(slots, key=_reduces_from_different_lines):
        apart = list(itertools.islice(run, _LONGEST_SWAP)) if is_apart else []
        for length in range(2, len(apart) + 1):
            orders = {
                tuple(_line(slot.events.get(rank)) for slot in apart[:length])
                for rank in apart[0].events
            }
            if len({frozenset(Counter(order).items()) for order in orders}) < len(orders):
                if project and _takes_turns(project, apart[:length]):
                    break
                return apart[0].position
    return None


def _takes_turns(project: Project, slots: Sequence[Slot]) -> bool:
    """A rank makes the calls under different tests, so in different turns of a loop.

    Without the source that cannot be ruled out.
    """
    rank = min(slots[0].events)
    by_line = {_line(e): e.stack for slot in slots if (e := slot.events.get(rank))}
    paths = [locate(project, stack) for stack in list(by_line.values())[:2]]
    apart = (pair for pair in zip(*paths, strict=False) if len(set(pair)) > 1)
    if len(paths) < 2 or not all(paths) or (points := next(apart, None)) is None:
        return not all(paths)
    mine, theirs = (
        {guard for guard in p.function.flow.guards(p.node) if guard[0].role is Role.TEST}
        for p in points
    )
    return bool(mine - theirs and theirs - mine)


def _has_completed(members: Membership, slot: Slot) -> bool:
    is_over = members.world.condition is Condition.FINISHED and not slot.lane.blocks_host
    return all(
        event.state is State.DONE
        or (is_over and event.state is State.AWAITED)
        or has_reached(members.ranks[rank], slot.lane, slot.position + 1)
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
