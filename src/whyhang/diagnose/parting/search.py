"""Why the ranks parted: the branch, the loop or the handler at which they went different ways."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.membership.ranks import is_gone
from whyhang.diagnose.pairing import Pairing
from whyhang.diagnose.pairing.slots import wire
from whyhang.diagnose.parting import from_stacks, inferred
from whyhang.diagnose.parting.fork import Deed, Fork, Walker
from whyhang.diagnose.parting.forks import Forks
from whyhang.diagnose.parting.segments import History, Segment, divergences
from whyhang.diagnose.waiting.graph import WaitGraph
from whyhang.model.code import passes_through, user_frames
from whyhang.model.events import Act, Carries, Lane, State
from whyhang.source.knowledge import Origin
from whyhang.source.project import Project

# Each bounds the time spent on a job whose ranks differ in many harmless ways.
_MOST_BEHAVIOURS = 6
_MOST_DIVERGENCES = 12
_MOST_LOOKS_BACK = 40
_JOIN = "torch/distributed/algorithms/join.py"


@dataclass(frozen=True)
class Parting:
    fork: Fork
    culprits: tuple[int, ...]
    others: tuple[int, ...]
    calls_ago: int = 0  # how many collectives paired up wrongly before anything stopped


def find(
    project: Project, members: Membership, pairing: Pairing, graph: WaitGraph
) -> Parting | None:
    if not members.world.witness.has_history:
        fork = inferred.in_sync_loop(project, members, graph) or from_stacks.find(
            project, members, graph
        )
        return _with_those_alike(members, graph, fork) if fork else None
    if pairing.mismatch is None and (fork := inferred.in_pipeline(project, members, graph)):
        return Parting(fork, (fork.culprit.rank,), (fork.other.rank,))
    if fork := inferred.in_sync_loop(project, members, graph):
        return _with_those_alike(members, graph, fork)
    forks = None
    for lane, position in _conflicts(members, pairing, graph):
        forks = forks or Forks(project, members, pairing)
        parting = _Search(project, members, pairing, graph, forks, lane).at(position)
        if parting and not _is_a_stages_role(pairing, graph, parting.fork):
            return parting
    fork = from_stacks.at_the_mismatch(project, members, pairing)
    return _with_those_alike(members, graph, fork) if fork else None


def _is_a_stages_role(pairing: Pairing, graph: WaitGraph, fork: Fork) -> bool:
    """Ranks that only exchange messages are meant to go different ways by their number."""
    waits = [graph.waits.get(walker.rank) for walker in (fork.culprit, fork.other)]
    is_pairwise = all(wait and wait.call.lane.is_pairwise for wait in waits)
    is_by_rank = fork.chain is not None and fork.chain.origin is Origin.RANK
    return is_pairwise and is_by_rank and bool(graph.cycle) and pairing.mismatch is None


def _with_those_alike(members: Membership, graph: WaitGraph, fork: Fork) -> Parting:
    """The culprits are all that wait where this one does."""
    events = {number: wait.event for number, wait in graph.waits.items()} | {**graph.unpaired}
    places = {number: user_frames(event.stack) for number, event in events.items()}
    culprits = {n for n in members.ranks if places.get(n) == places.get(fork.culprit.rank)}
    return Parting(fork, tuple(sorted(culprits)), tuple(sorted(members.ranks.keys() - culprits)))


def _conflicts(members: Membership, pairing: Pairing, graph: WaitGraph) -> list[tuple[Lane, int]]:
    """The places where the ranks' calls stop pairing, the most telling first."""
    if pairing.mismatch is not None:
        return [(pairing.mismatch.lane, pairing.mismatch.position)]
    if not members.in_trouble:
        return []
    roots = graph.cycle or [
        number for number, wait in graph.waits.items() if not wait.needs.isdisjoint(graph.roots)
    ]
    waits = [graph.waits[number] for number in roots]
    waits.sort(key=lambda wait: wait.event.time)
    widest = sorted(pairing.lanes, key=lambda each: (-len(each.members), each.index))
    member_sets = {lane: frozenset(lane.members) for lane in widest}

    @functools.cache
    def shared_by(group: Lane) -> Lane | None:
        return next((each for each in widest if member_sets[each].issuperset(group.members)), None)

    def with_history(lane: Lane) -> Lane:
        """Messages have none of their own, so the last call that the ranks shared will do."""
        if lane.carries is Carries.COLLECTIVES:
            return lane
        return shared_by(Lane(lane.members, lane.index, lane.backend)) or lane

    lanes = list(dict.fromkeys(with_history(wait.call.lane) for wait in waits))
    return [(lane, _fewest_calls(members, lane)) for lane in lanes[:_MOST_BEHAVIOURS]]


def _fewest_calls(members: Membership, lane: Lane) -> int:
    counts = [members.ranks[n].counts.get(lane, 0) for n in lane.members if n in members.ranks]
    return min(count for count in counts if count is not None) if any(counts) else 0


class _Search:
    def __init__(
        self,
        project: Project,
        members: Membership,
        pairing: Pairing,
        graph: WaitGraph,
        forks: Forks,
        lane: Lane,
    ) -> None:
        self._project, self._members, self._pairing = project, members, pairing
        self._graph, self._forks = graph, forks
        self._histories = {
            number: History(members, graph, number, lane)
            for number in lane.members
            if number in members.ranks and not _was_cut_short(members, pairing, graph, number)
        }

    def at(self, position: int) -> Parting | None:
        """A skipped call can pair wrongly for a long time, so the stall's place may be innocent."""
        here = self._explain(position, position)
        is_plain = here and here.fork.seen and (here.fork.chain or here.fork.deed is Deed.RAN_OUT)
        if is_plain and self._are_in_step(position - 1):
            return here
        return self._look_back(position) or self._beyond_the_journal(position - 1) or here

    def _beyond_the_journal(self, position: int) -> Parting | None:
        batches = {n: b for n, h in self._histories.items() if (b := h.batch_at(position))}
        is_whole = all(history.segment(0) for history in self._histories.values())
        if is_whole or self._are_in_step(position) or len({b.stack for b in batches.values()}) > 1:
            return None
        fewest = min(batch.batch for batch in batches.values())
        behind = tuple(number for number, batch in batches.items() if batch.batch == fewest)
        ahead = tuple(number for number in batches if number not in behind)
        segment = self._histories[behind[0]].segment(position)
        call = segment and segment[-1].event
        fork = inferred.skipped_long_ago(self._project, ahead[0], behind[0], call) if call else None
        return Parting(fork, ahead, behind) if fork else None

    def _look_back(self, stall: int) -> Parting | None:
        tried: set[object] = set()
        for position in range(stall - 1, -1, -1):
            behaviours = self._behaviours(position)
            if not behaviours or len(tried) > _MOST_LOOKS_BACK:
                break
            pattern = frozenset((each, _outcomes(each)) for each in behaviours)
            if len(behaviours) > 1 and pattern not in tried:
                tried.add(pattern)
                if parting := self._explain(position, stall):
                    return parting
        return None

    def _explain(self, position: int, stall: int) -> Parting | None:
        behaviours = self._behaviours(position)
        # In an order that does not depend on the ranks' numbers.
        segments = sorted(
            behaviours, key=lambda each: (-len(behaviours[each]), len(each), repr(each[-1].stack))
        )
        found = (
            self._between(behaviours, pair, position, stall)
            for pair in itertools.combinations(segments[:_MOST_BEHAVIOURS], 2)
            if position < stall or not self._would_pair(*(behaviours[each][0] for each in pair))
        )
        fork = max(
            filter(None, found),
            key=lambda fork: (fork.deed is not Deed.OTHER_CALL, fork.support),
            default=None,
        )
        if fork is None:
            return None
        innocent = next(each for each in segments if fork.other.rank in behaviours[each])
        culprits: list[int] = []
        for segment in segments:
            if segment is not innocent and self._is_alike(
                fork, behaviours, segment, innocent, position, stall
            ):
                culprits += behaviours[segment]
        others = {number for ranks in behaviours.values() for number in ranks} - set(culprits)
        return Parting(fork, tuple(sorted(culprits)), tuple(sorted(others)), stall - position)

    def _would_pair(self, one: int, other: int) -> bool:
        """Then it is the call of a third rank that holds them up."""
        slot = self._pairing.mismatch
        calls = slot.calls if slot and slot.is_mismatch else {}
        return one in calls and other in calls and wire(calls[one]) == wire(calls[other])

    def _is_alike(
        self,
        fork: Fork,
        behaviours: dict[Segment, list[int]],
        segment: Segment,
        innocent: Segment,
        position: int,
        stall: int,
    ) -> bool:
        if fork.culprit.rank in behaviours[segment]:
            return True
        own = self._between(behaviours, (segment, innocent), position, stall)
        return own is not None and own.path == fork.path and own.culprit.rank in behaviours[segment]

    def _between(
        self,
        behaviours: dict[Segment, list[int]],
        pair: tuple[Segment, Segment],
        position: int,
        stall: int,
    ) -> Fork | None:
        one, other = (behaviours[segment][0] for segment in pair)
        forks = self._along(pair, one, other)
        if position == stall:
            return next((fork for fork in forks if not self._is_harmless(fork)), None)
        if any(passes_through(mark.stack, _JOIN, "__exit__") for each in pair for mark in each):
            return None
        has_slipped = self._has_slipped(pair, (one, other))
        slips = (f for f in forks if _is_slip(f) and (has_slipped or f.deed is Deed.LEFT_LOOP))
        return next(slips, None)

    def _along(self, pair: tuple[Segment, Segment], one: int, other: int) -> Iterator[Fork]:
        # A wrapper that reads ahead fetches its batches at other moments than the loop takes them.
        unbatched = [
            (each[0], *(mark for mark in each[1:] if mark.act is not Act.BATCH)) for each in pair
        ]
        hops = [*itertools.islice(divergences(*pair), _MOST_DIVERGENCES)]
        if min(map(len, unbatched)) > 1:
            hops += itertools.islice(divergences(*unbatched), _MOST_DIVERGENCES)
        for mine, theirs in hops:
            fork = self._forks.best(Walker(one, mine), Walker(other, theirs))
            if fork and not self._may_yet_call(fork):
                yield fork
        segments = {one: pair[0], other: pair[1]}
        fork = self._forks.across(segments) or inferred.silent_backward(self._project, segments)
        if fork and not self._may_yet_call(fork):
            yield fork

    def _is_harmless(self, fork: Fork) -> bool:
        """Both arms make the same call, as for the root of a broadcast and the others."""
        events = (walker.hop[1].event for walker in (fork.culprit, fork.other))
        places = {e and e.call and (e.call.lane, e.call.position) for e in events}
        have_paired = len(places) == 1 and None not in places and self._pairing.mismatch is None
        return fork.deed is Deed.OTHER_CALL and have_paired

    def _may_yet_call(self, fork: Fork) -> bool:
        """A rank that is still at work has skipped nothing: it may call from another line."""
        ranks = (self._members.ranks[walker.rank] for walker in (fork.culprit, fork.other))
        at_work = any(rank.number not in self._graph.waits and not is_gone(rank) for rank in ranks)
        is_final = fork.deed in (Deed.LEFT_LOOP, Deed.RAN_OUT) and fork.seen
        return at_work and not is_final and self._pairing.mismatch is None

    def _has_slipped(self, pair: tuple[Segment, Segment], ranks: tuple[int, int]) -> bool:
        """Calls from different lines pair in healthy jobs too, but then no rank makes both."""
        if pair[0][-1] == pair[1][-1]:
            return True
        mine, theirs = (self._histories[number] for number in ranks)
        return theirs.has_been_at(pair[0][-1]) or mine.has_been_at(pair[1][-1])

    def _behaviours(self, position: int) -> dict[Segment, list[int]]:
        found: dict[Segment, list[int]] = {}
        for number, history in self._histories.items():
            if segment := history.segment(position):
                found.setdefault(segment, []).append(number)
        return found

    def _are_in_step(self, position: int) -> bool:
        batches = [history.batch_at(position) for history in self._histories.values()]
        numbered = {(batch.stack, batch.batch) for batch in batches if batch}
        return len(numbered) == len({stack for stack, _ in numbered})


def _outcomes(segment: Segment) -> tuple[State, ...]:
    """A skipped batch and the turn of an epoch leave the same marks, but for this."""
    return tuple(mark.event.state for mark in segment if mark.act is Act.BATCH and mark.event)


def _is_slip(fork: Fork) -> bool:
    """Whether the fork left one rank a call ahead of the other."""
    if fork.deed is Deed.RAN_OUT:
        return fork.seen or fork.chain is not None
    return fork.deed is Deed.CAUGHT or (fork.deed is not Deed.OTHER_CALL and fork.chain is not None)


def _was_cut_short(members: Membership, pairing: Pairing, graph: WaitGraph, number: int) -> bool:
    """A rank that was killed, or died of an exception, took no branch to get away."""
    has_called = pairing.mismatch is not None and number in pairing.mismatch.events
    return members.ranks[number].process.has_died and number not in graph.waits and not has_called
