"""What a call needs of the other ranks: who has yet to make it, and whose call is another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from whyhang.diagnose.pairing import Pairing
from whyhang.diagnose.pairing.slots import Slot, wire
from whyhang.diagnose.waiting.tasks import Backlog, Task
from whyhang.model.events import OWN_CHANNEL, Call, Carries, Event, Lane, State

_NOBODY: frozenset[int] = frozenset()
_MOST_FORMS = 8  # where there are more in one slot, everyone is taken to differ from everyone


@dataclass(frozen=True, eq=False)
class Meeting:
    """One for all ranks whose calls in a slot are alike, of which there may be thousands."""

    absent: frozenset[int] = _NOBODY
    differing: frozenset[int] = _NOBODY
    lost: frozenset[int] = _NOBODY  # died in it
    queued: tuple[Task, ...] = ()  # on devices, which may not have got to them yet
    other_end: Event | None = None  # of a message of another size

    @property
    def is_whole(self) -> bool:
        return not (self.absent or self.differing or self.lost)


_MET = Meeting()


class Peers:
    def __init__(self, pairing: Pairing, backlogs: Mapping[int, Backlog]) -> None:
        self._pairing, self.ranks, self._backlogs = pairing, pairing.ranks, backlogs
        self._tasks = {id(e): t for each in backlogs.values() for t in each.tasks for e in t.events}
        self._of_task: dict[Task, list[Meeting]] = {}
        self._of_slot: dict[tuple[Lane, int, bool], dict[object, Meeting]] = {}
        self._messages: dict[int, dict[tuple[Lane, int], Event]] = {}
        self._strangers: dict[Lane, frozenset[int]] = {}

    def meetings(self, task: Task) -> list[Meeting]:
        """One for each of its calls."""
        if task not in self._of_task:
            self._of_task[task] = [self._meeting(task, event) for event in task.events]
        return self._of_task[task]

    def calls_beside(self, call: Call) -> Iterable[Call]:
        return self._pairing.slot(call.lane, call.position).calls.values()

    def has_one_returned(self, call: Call) -> bool:
        events = self._pairing.slot(call.lane, call.position).events.values()
        return any(event.state is not State.ENTERED for event in events)

    def awaited_to_connect(self, task: Task) -> frozenset[int]:
        """The hosts for which NCCL holds this one inside a first call.

        A communicator is built by all its members together, and so is each connection in it.
        """
        first, awaited = task.calls[0], []
        if first.connects and first.lane.channel != OWN_CHANNEL:
            awaited.append(self._yet_to_use(first.lane.communicator))
        if first.connects and (made := self._pairing.named_apart(first.lane)):
            others = (ranks for ranks in made.by_name.values() if task.rank not in ranks)
            is_for_two = first.lane.channel == OWN_CHANNEL
            awaited += (ranks & {first.peer} if is_for_two else ranks for ranks in others)
        for call, meeting in zip(task.calls, self.meetings(task), strict=True):
            awaited += [meeting.absent] if call.position == 0 else []
        for lane, count in self.ranks[task.rank].counts.items():
            # A split that does not block returns at once, and its child is waited for here.
            awaited += (
                [self._pairing.absent(lane, count - 1)] if lane.backend == "split" and count else []
            )
        return union(awaited)

    def _yet_to_use(self, communicator: Lane) -> frozenset[int]:
        if communicator not in self._strangers:
            self._strangers[communicator] = frozenset(
                number
                for number in communicator.members
                if number not in self.ranks
                or not any(lane.communicator == communicator for lane in self.ranks[number].counts)
            )
        return self._strangers[communicator]

    def _meeting(self, task: Task, event: Event) -> Meeting:
        call = event.call
        assert call is not None
        if call.is_dropped:
            return _MET
        if call.lane.is_pairwise:
            return (
                self._queued_message(task.rank, call)
                if task.is_queued
                else self._message(task.rank, call)
            )
        # One that is dead itself has lost a peer only if the call failed under it.
        outlives = event.state is State.FAILED or self.ranks[task.rank].process.alive
        key = (call.lane, call.position, outlives)
        if key not in self._of_slot:
            slot = self._pairing.slot(call.lane, call.position)
            self._of_slot[key] = self._in_slot(slot, task.is_queued, outlives)
        alike = self._of_slot[key]
        return alike.get(_form(call, task.is_queued)) or alike[None]

    def _in_slot(self, slot: Slot, is_queued: bool, outlives: bool) -> dict[object, Meeting]:
        """By the form of the call; None is for any other."""
        absent = self._pairing.absent(slot.lane, slot.position)
        tasks = [task for event in slot.events.values() if (task := self._tasks.get(id(event)))]
        dead = {t for t in tasks if outlives and self._has_died_in(t)}
        lost = frozenset(task.rank for task in dead)
        queued = tuple(task for task in tasks if task.is_queued and task not in dead)
        forms: dict[object, set[int]] = {}
        for number, call in slot.calls.items():
            forms.setdefault(_form(call, is_queued), set()).add(number)
        callers = frozenset(slot.calls)
        is_unbalanced = slot.is_mismatch and len({wire(c) for c in slot.calls.values()}) == 1
        found: dict[object, Meeting] = {None: Meeting(absent, callers, lost, queued)}
        if len(forms) <= _MOST_FORMS and not is_unbalanced:
            found |= {
                f: Meeting(absent, callers - alike, lost, queued) for f, alike in forms.items()
            }
        return found

    def _has_died_in(self, task: Task) -> bool:
        """On a device, a dead rank's calls that nothing is known of may long have finished."""
        process = self.ranks[task.rank].process
        if process.alive or not (task.is_queued or task.calls[0].lane.blocks_host):
            return False
        return task.finished is False or (task.is_queued and process.has_died)

    def _queued_message(self, number: int, call: Call) -> Meeting:
        """NCCL has no tags: the nth send meets the nth receive."""
        peer, theirs = frozenset([call.peer]), _opposite(call.lane, number)
        if not self._pairing.has_reached(call.peer, theirs, call.position):
            return Meeting(absent=peer)
        other = self._other_end(number, call)
        task = self._tasks.get(id(other))
        if task and self._has_died_in(task):
            return Meeting(lost=peer)
        queued = (task,) if task else ()
        if other and other.call and other.call.size != call.size:
            return Meeting(differing=peer, queued=queued, other_end=other)
        return Meeting(queued=queued)

    def _other_end(self, number: int, call: Call) -> Event | None:
        """By order alone."""
        if call.peer not in self._messages:
            events = (e for e in self.ranks[call.peer].events if e.call and e.call.lane.is_pairwise)
            self._messages[call.peer] = {
                (e.call.lane, e.call.position): e for e in events if e.call
            }
        return self._messages[call.peer].get((_opposite(call.lane, number), call.position))

    def _has_used_up(self, number: int, call: Call) -> bool:
        """Its earlier messages have met all of the peer's, even those that nobody waited for."""
        counts = self.ranks[call.peer].counts
        made = counts.get(_opposite(call.lane, number), 0)
        own = [each for task in self._backlogs[number].tasks for each in task.calls]
        return (
            made is not None
            and made <= call.position
            and _opposite(call.lane, -1) not in counts
            and not any(each.lane == call.lane and each.position != call.position for each in own)
        )

    def _message(self, number: int, call: Call) -> Meeting:
        peers = frozenset(call.lane.members if call.peer < 0 else [call.peer]) - {number}
        if call.peer in self.ranks and call.op == "recv" and self.ranks[number].process.has_died:
            other = self._other_end(number, call)  # gloo aborts on a message that is too long
            if other and other.call and other.call.tag == call.tag and other.call.size > call.size:
                return Meeting(differing=peers, other_end=other)
        if call.peer in self.ranks and self._has_used_up(number, call):
            return Meeting(absent=peers)
        lanes = (_opposite(call.lane, number), _opposite(call.lane, -1))
        is_met = any(
            theirs.lane in lanes and theirs.tag == call.tag and not task.events[0].state.is_failure
            for peer in peers
            if peer in self.ranks and self.ranks[peer].process.alive
            for task in self._backlogs[peer].tasks
            for theirs in task.calls
        )
        return _MET if is_met else Meeting(absent=peers)


def union(sets: Iterable[frozenset[int]]) -> frozenset[int]:
    """The set itself where there is only one, so that ranks that are alike go on sharing it."""
    distinct = set(filter(None, sets))
    return distinct.pop() if len(distinct) == 1 else _NOBODY.union(*distinct)


def _form(call: Call, is_queued: bool) -> object:
    """NCCL completes reductions that differ only in their arithmetic, with wrong numbers."""
    if call.lane.carries is Carries.CREATION:
        return call.name
    return wire(call)[:4] if is_queued else wire(call)


def _opposite(lane: Lane, peer: int) -> Lane:
    carries = Carries.RECV if lane.carries is Carries.SEND else Carries.SEND
    return Lane(lane.members, lane.index, lane.backend, carries, peer, lane.channel)
