"""Where a rank stands in its world's life: forming it, in it, or gone."""

from whyhang.model.events import Act, Event, State
from whyhang.model.process import Thread
from whyhang.model.snapshot import Rank


def thread_of(rank: Rank, event: Event) -> Thread | None:
    return next((thread for thread in rank.process.threads if thread.id == event.thread), None)


def has_left(rank: Rank) -> bool:
    """It has called destroy_process_group, or gone on to another world."""
    recent = next(
        (event for event in reversed(rank.events) if event.act in (Act.CALL, Act.DESTROY)), None
    )
    return rank.moved_on or (recent is not None and recent.act is Act.DESTROY)


def is_gone(rank: Rank) -> bool:
    return not rank.process.alive or has_left(rank)


def is_forming(rank: Rank) -> bool:
    """Its last deed is an init_process_group that has not returned, or has failed."""
    last = rank.events[-1] if rank.events else None
    return last is not None and last.act is Act.INIT and last.state is not State.DONE
