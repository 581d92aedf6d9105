"""Which call each rank waits in, and whom it needs to get out of it."""

from collections.abc import Mapping
from dataclasses import dataclass

from whyhang.diagnose.pairing import Pairing, wire
from whyhang.model.code import passes_through
from whyhang.model.events import Act, Call, Carries, Event, Lane, State
from whyhang.model.process import Activity, Thread
from whyhang.model.snapshot import Rank

_UNDER_WAY = (State.ENTERED, State.AWAITED)
_IN_FLIGHT = 2  # the most calls that torch's C++ helpers issue before they wait
# Functions that wait for some earlier call in C++, where the probe cannot see for which.
_UNSEEN_WAITS = (
    ("torch/distributed/_functional_collectives.py", "wait_tensor"),
    ("torch/futures/", "wait"),
    ("torch/futures/", "wait_all"),
    ("torch/autograd/graph.py", "_engine_run_backward"),
    ("torch/_ops.py", "__call__"),
)


@dataclass(frozen=True)
class Wait:
    event: Event
    call: Call
    needs: frozenset[int]  # empty if every member has made a matching call
    thread: Thread | None


class Waits:
    def __init__(self, ranks: Mapping[int, Rank], pairing: Pairing) -> None:
        self._ranks, self._pairing = ranks, pairing

    def of(self, number: int) -> Wait | None:
        """For a rank that is gone, the call that it was last in or that failed under it."""
        rank = self._ranks[number]
        pending = self._pending(rank) or self._inferred(rank)
        needs = [
            (event, call, self._needs(number, call)) for event in pending if (call := event.call)
        ]
        # On NCCL a call stays marked as awaited after it is done; one that pairs is taken to be.
        needs = [
            need
            for need in needs
            if need[2] or need[1].lane.blocks_host or need[0].state is State.ENTERED
        ]
        if not needs:
            return None
        event, call, needed = next((need for need in needs if need[2]), needs[0])
        if call.lane.blocks_host:
            needed = set().union(*(need[2] for need in needs))
        return Wait(event, call, frozenset(needed), thread_of(rank, event))

    @staticmethod
    def _pending(rank: Rank) -> list[Event]:
        calls = [event for event in rank.events if event.call]
        if not rank.process.alive and calls and rank.process.fatal and calls[-1].state.is_failure:
            return [
                event
                for event in calls
                if event.state.is_failure and event.stack == calls[-1].stack
            ]
        return [event for event in calls if event.state in _UNDER_WAY]

    def _inferred(self, rank: Rank) -> list[Event]:
        """Waits inside C++, such as in DDP's constructor, leave no mark in the journal."""
        issued = [event for event in rank.events if event.call and event.state is State.ISSUED]
        if not issued:
            return []
        thread = thread_of(rank, issued[-1])
        is_last = issued[-1] is rank.events[-1]
        if thread is None or not rank.process.alive:
            ended_there = rank.process.exited_at is None or bool(rank.process.fatal)
            return (
                issued[-1:]
                if is_last and ended_there and self._is_unpaired(rank, issued[-1])
                else []
            )
        in_backward = passes_through(thread.stack, "torch/autograd/graph.py")
        if is_last and thread.stack == issued[-1].stack and not in_backward:
            return [event for event in issued[-_IN_FLIGHT:] if event.stack == thread.stack]
        top = thread.stack[-1] if thread.stack else None
        if (
            top
            and thread.activity is Activity.LOCK
            and any(top.is_in(*wait) for wait in _UNSEEN_WAITS)
        ):
            return [event for event in issued if self._is_doomed(rank, event)][:1]
        return []

    def _is_unpaired(self, rank: Rank, event: Event) -> bool:
        return event.call is not None and bool(self._needs(rank.number, event.call))

    def _is_doomed(self, rank: Rank, event: Event) -> bool:
        """Whether the call can never complete, so that it does not matter when it is waited for."""
        if event.call is None or event.call.lane.is_pairwise:
            return False
        lane, position = event.call.lane, event.call.position
        others = self._pairing.slot(lane, position).calls.values()
        absent = [self._ranks.get(number) for number in self._pairing.absent(lane, position)]
        return any(call.op != event.call.op for call in others) or any(
            r and is_gone(r) for r in absent
        )

    def _needs(self, number: int, call: Call) -> set[int]:
        if call.lane.is_pairwise:
            return self._needs_partner(number, call)
        slot = self._pairing.slot(call.lane, call.position)
        needs = self._pairing.absent(call.lane, call.position)
        for other, event in slot.events.items():
            assert event.call is not None
            died_in_it = (
                call.lane.blocks_host
                and event.state in _UNDER_WAY
                and not self._ranks[other].process.alive
            )
            out_of_step = not call.lane.blocks_host and event.call.digest != call.digest
            if (
                wire(event.call) != wire(call)
                or out_of_step
                or (died_in_it and self._ranks[number].process.alive)
            ):
                needs.add(other)
        if not needs and slot.is_mismatch:
            needs = set(call.lane.members)
        return needs - {number}

    def _needs_partner(self, number: int, call: Call) -> set[int]:
        peers = set(call.lane.members) - {number} if call.peer < 0 else {call.peer}
        return set() if any(self._has_partner(number, call, peer) for peer in peers) else peers

    def _has_partner(self, number: int, call: Call, peer: int) -> bool:
        lane = call.lane
        opposite = Carries.RECV if lane.carries is Carries.SEND else Carries.SEND
        partner = Lane(lane.members, lane.index, lane.backend, opposite, number)
        if not lane.blocks_host:  # no tags: the nth send meets the nth receive
            return self._pairing.has_reached(peer, partner, call.position)
        rank = self._ranks.get(peer)
        lanes = (partner, Lane(lane.members, lane.index, lane.backend, opposite, -1))
        return rank is not None and rank.process.alive and any(
            event.call and event.call.lane in lanes and event.call.tag == call.tag
            and event.state in (State.ISSUED, *_UNDER_WAY)
            for event in rank.events
        )  # fmt: skip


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
