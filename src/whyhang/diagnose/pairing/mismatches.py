"""Finds the first slot of a lane whose calls do not belong together."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from whyhang.diagnose.pairing.slots import Slot, has_reached
from whyhang.model.code import passes_through, user_frame
from whyhang.model.events import Event, State
from whyhang.model.snapshot import Rank

_LONGEST_SWAP = 16


def first_in(ranks: Mapping[int, Rank], slots: Sequence[Slot], *, completed: bool) -> Slot | None:
    swapped = _first_swap(slots)
    for slot in slots:
        if slot.position == swapped and _is_orderly(ranks, slots):
            return slot
        if completed and any(event.state.is_failure for event in slot.events.values()):
            return None  # the job got over an error here, and positions mean nothing after it
        if slot.is_mismatch or slot.follows_mismatch:
            is_sure = not completed or (_has_completed(ranks, slot) and _is_orderly(ranks, slots))
            return slot if is_sure else None
    return None


def _is_orderly(ranks: Mapping[int, Rank], slots: Sequence[Slot]) -> bool:
    """False if the journal's order of the calls may not be the backend's."""
    threads = {(rank, event.thread) for slot in slots for rank, event in slot.events.items()}
    blind = any(ranks[rank].blind for rank, _ in threads)
    return len(threads) == len({rank for rank, _ in threads}) and not blind


def _first_swap(slots: Sequence[Slot]) -> int | None:
    """The first of a run of reductions that two ranks made in different orders."""
    for is_apart, run in itertools.groupby(slots, key=_reduces_from_different_lines):
        apart = list(itertools.islice(run, _LONGEST_SWAP)) if is_apart else []
        for length in range(2, len(apart) + 1):
            orders = {
                tuple(_line(slot.events.get(rank)) for slot in apart[:length])
                for rank in apart[0].events
            }
            if len({frozenset(Counter(order).items()) for order in orders}) < len(orders):
                return apart[0].position
    return None


def _has_completed(ranks: Mapping[int, Rank], slot: Slot) -> bool:
    return all(
        event.state is State.DONE or has_reached(ranks[rank], slot.lane, slot.position + 1)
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
