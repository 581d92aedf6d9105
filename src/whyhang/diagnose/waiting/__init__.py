"""The third stage: who waits for whom, and whether anything can release them."""

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.membership.ranks import has_left
from whyhang.diagnose.pairing import Pairing
from whyhang.diagnose.waiting.graph import WaitGraph
from whyhang.diagnose.waiting.proof import deadlocked
from whyhang.diagnose.waiting.waits import Waits
from whyhang.model.events import Event, State
from whyhang.model.snapshot import Witness


def find(members: Membership, pairing: Pairing) -> WaitGraph:
    ranks = members.ranks
    finder = Waits(ranks, members.world, pairing)
    found = {number: finder.of(number) for number, rank in ranks.items() if not has_left(rank)}
    waits = {number: wait for number, wait in found.items() if wait}
    waiting = {number: wait.event for number, wait in waits.items() if wait.needs}
    return WaitGraph(
        ranks=tuple(ranks),
        waits=waits,
        unpaired=pairing.mismatch.events if pairing.mismatch else waiting,
        deadlocked=deadlocked(ranks, waits),
        left_behind=_left_behind(members, pairing),
        has_history=members.world.witness.has_history,
    )


def _left_behind(members: Membership, pairing: Pairing) -> dict[int, Event]:
    if members.world.witness is not Witness.RECORDS:
        return {}
    oldest = {
        n: next((e for e in r.events if e.state is State.ENTERED), None)
        for n, r in members.ranks.items()
    }
    calls = {n: (event, event.call) for n, event in oldest.items() if event and event.call}
    places = {(call.lane, call.position) for _, call in calls.values() if not call.lane.is_pairwise}
    finished = {place for place in places if pairing.was_finished_by_one(*place)}
    return {n: e for n, (e, call) in calls.items() if (call.lane, call.position) in finished}
