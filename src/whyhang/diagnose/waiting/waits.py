"""Which call each rank waits in, and whom it needs to get out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from whyhang.diagnose.membership.ranks import is_forming, is_gone, thread_of
from whyhang.diagnose.pairing import Pairing
from whyhang.diagnose.pairing.slots import Slot, wire
from whyhang.model.code import passes_through
from whyhang.model.events import Act, Call, Carries, Event, Lane, State
from whyhang.model.process import Activity, Thread
from whyhang.model.snapshot import Rank, World

_UNDER_WAY = (State.ENTERED, State.AWAITED)
_IN_FLIGHT = 2  # the most calls that torch's C++ helpers issue before they wait
# Where a thread waits for some earlier call in C++, and the probe cannot see for which.
UNSEEN_WAITS = ("torch/distributed/", "torch/futures/", "torch/autograd/graph.py", "torch/_ops.py")


@dataclass(frozen=True)
class Wait:
    event: Event
    call: Call
    needs: frozenset[int]  # empty if every member has made a matching call
    thread: Thread | None
    is_certain: bool = True  # else the call may have completed unseen, which proves nothing


class Waits:
    def __init__(self, ranks: Mapping[int, Rank], world: World, pairing: Pairing) -> None:
        self._ranks, self._size, self._pairing = ranks, world.size, pairing
        self._has_history = world.witness.has_history
        self._lacking: dict[tuple[object, ...], frozenset[int]] = {}

    def of(self, number: int) -> Wait | None:
        """For a rank that is gone, the call that it was last in or that failed under it."""
        rank = self._ranks[number]
        if wait := self._in_rendezvous(rank):
            return wait
        calls = [
            event for event in rank.events if event.call and not self._has_completed(rank, event)
        ]
        waits = [self._wait(rank, event) for event in self._marked(rank, calls)]
        # On NCCL a call stays marked as awaited after it is done; one that pairs is taken to be.
        waits = [wait for wait in waits if wait.needs or wait.is_certain]
        waits = waits or [self._wait(rank, event) for event in self._unmarked(rank, calls)]
        first = max(waits, key=lambda wait: (bool(wait.needs), wait.is_certain), default=None)
        if (
            len(waits) < 2
            or first is None
            or (self._has_history and not first.call.lane.blocks_host)
        ):
            return first
        return replace(first, needs=frozenset().union(*(wait.needs for wait in waits)))

    def _in_rendezvous(self, rank: Rank) -> Wait | None:
        if not is_forming(rank):
            return None
        event = rank.events[-1]
        call, needs = self._rendezvous
        needs = needs - {rank.number} if rank.number in needs else needs
        # A launcher may yet start the missing ranks, so this is never a proof.
        return Wait(event, call, needs, thread_of(rank, event), is_certain=False)

    @cached_property
    def _rendezvous(self) -> tuple[Call, frozenset[int]]:
        arrived = {n for n, rank in self._ranks.items() if rank.events and rank.process.alive}
        lane = Lane(tuple(range(self._size)), 0, "store", Carries.CREATION)
        return Call(lane, 0, "init_process_group"), frozenset(range(self._size)) - arrived

    def _wait(self, rank: Rank, event: Event) -> Wait:
        call = event.call
        assert call is not None
        needs = self._needs(rank.number, call)
        is_certain = (
            call.lane.blocks_host or event.state is State.ENTERED or call.lane in rank.queues
        )
        if needs and not is_certain:
            # With no counters: could it have completed, with garbage or without a peer?
            others = self._pairing.slot(call.lane, call.position).calls.values()
            thread = thread_of(rank, event)
            spins = thread is not None and thread.activity is Activity.RUNNING
            is_certain = not _only_sends(rank.number, call) and (
                spins or len({wire(c) for c in others}) <= 1
            )
        return Wait(event, call, needs, thread_of(rank, event), is_certain)

    @staticmethod
    def _has_completed(rank: Rank, event: Event) -> bool:
        """By the device's counters, which tell how many of the latest calls are outstanding."""
        call = event.call
        assert call is not None
        queue, count = rank.queues.get(call.lane), rank.counts.get(call.lane)
        if queue is None or event.state is State.ENTERED:
            return event.state is State.DONE
        outstanding = queue.enqueued - max(queue.completed, 0)
        # Sends and receives are counted apart, in the same fields, so only zero is exact.
        shares = any(lane.is_pairwise and each == queue for lane, each in rank.queues.items())
        return outstanding == 0 or (
            not shares and count is not None and call.position < count - outstanding
        )

    @staticmethod
    def _marked(rank: Rank, calls: list[Event]) -> list[Event]:
        if not rank.process.alive and calls and rank.process.fatal and calls[-1].state.is_failure:
            return [
                event
                for event in calls
                if event.state.is_failure and event.stack == calls[-1].stack
            ]
        return [event for event in calls if event.state in _UNDER_WAY]

    def _unmarked(self, rank: Rank, calls: list[Event]) -> list[Event]:
        """Waits inside C++, such as in DDP's constructor, leave no mark in the journal."""
        issued = [event for event in calls if event.state is State.ISSUED]
        if not issued:
            return []
        thread = thread_of(rank, issued[-1])
        is_last = issued[-1] is next(
            event for event in reversed(rank.events) if event.act is not Act.RAISED
        )
        if thread is None or not rank.process.alive:
            ended_there = rank.process.exited_at is None or bool(rank.process.fatal)
            return (
                issued[-1:]
                if is_last and ended_there and self._wait(rank, issued[-1]).needs
                else []
            )
        in_backward = passes_through(thread.stack, "torch/autograd/graph.py")
        if is_last and thread.stack == issued[-1].stack and not in_backward:
            return [event for event in issued[-_IN_FLIGHT:] if event.stack == thread.stack]
        in_torch = any(frame.is_in(place) for frame in thread.stack[-1:] for place in UNSEEN_WAITS)
        may_wait = in_torch and thread.activity is Activity.LOCK
        on_device = (event for event in issued if event.call and not event.call.lane.blocks_host)
        return [event for event in (issued if may_wait else on_device) if self._is_doomed(event)][
            :1
        ]

    def _is_doomed(self, event: Event) -> bool:
        """Whether the call can never complete, so that it does not matter when it is waited for."""
        if event.call is None or event.call.lane.is_pairwise:
            return False
        lane, position = event.call.lane, event.call.position
        slot = self._pairing.slot(lane, position)
        absent = [self._ranks.get(number) for number in self._pairing.absent(lane, position)]
        differs = (
            any(call.op != event.call.op for call in slot.calls.values())
            if lane.blocks_host
            else slot.is_mismatch
        )
        return differs or any(rank and is_gone(rank) for rank in absent)

    def _needs(self, number: int, call: Call) -> frozenset[int]:
        if call.lane.is_pairwise:
            peers = frozenset(call.lane.members if call.peer < 0 else [call.peer]) - {number}
            is_met = any(self._has_partner(number, call, peer) for peer in peers)
            return frozenset() if is_met else peers
        slot = self._pairing.slot(call.lane, call.position)
        has_failed = number in slot.events and slot.events[number].state is State.FAILED
        outlives = has_failed or self._ranks[number].process.alive
        key = (call.lane, call.position, wire(call), call.digest, outlives)
        if (
            key not in self._lacking
        ):  # one set for all ranks that are alike, of which there are many
            self._lacking[key] = self._lacking_in(slot, call, outlives)
        needs = self._lacking[key]
        return needs - {number} if number in needs else needs

    def _lacking_in(self, slot: Slot, call: Call, outlives: bool) -> frozenset[int]:
        needs = set(self._pairing.absent(call.lane, call.position))
        for other, theirs in slot.calls.items():
            if call.lane.blocks_host:
                was_in_it = slot.events[other].state in _UNDER_WAY
                is_lost = outlives and was_in_it and not self._ranks[other].process.alive
            else:  # a device runs its calls in order, so none completes behind a mismatch
                is_lost = theirs.digest != call.digest
            if is_lost or wire(theirs) != wire(call):
                needs.add(other)
        return frozenset(needs or (call.lane.members if slot.is_mismatch else ()))

    def _has_partner(self, number: int, call: Call, peer: int) -> bool:
        lane = call.lane
        opposite = Carries.RECV if lane.carries is Carries.SEND else Carries.SEND
        partners = [
            Lane(lane.members, lane.index, lane.backend, opposite, end) for end in (number, -1)
        ]
        if (
            not lane.blocks_host and self._has_history
        ):  # no tags: the nth send meets the nth receive
            return self._pairing.has_reached(peer, partners[0], call.position)
        rank = self._ranks.get(peer)
        return any(
            event.call.lane in partners and event.call.tag == call.tag
            for event in (rank.events if rank and rank.process.alive else ())
            if event.call and event.state in (State.ISSUED, *_UNDER_WAY)
        )


def _only_sends(number: int, call: Call) -> bool:
    """NCCL can complete such a call into a buffer, before its peer arrives."""
    is_root = call.peer == number
    return call.op == "send" or call.op in (
        ("broadcast", "scatter") if is_root else ("reduce", "gather")
    )
