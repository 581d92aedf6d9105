"""The third stage: who waits for whom, and whether anything can release them.

A rank is its host threads and its device streams. `tasks` puts its calls into their queues, `peers`
finds what each needs of other ranks, `hosts` what each thread waits for, and `blocking` joins these
into one graph. gloo is the case with no streams.
"""

from collections.abc import Mapping, Sequence

from whyhang.diagnose.membership import Membership
from whyhang.diagnose.membership.ranks import has_left, is_forming, is_gone
from whyhang.diagnose.pairing import Pairing
from whyhang.diagnose.waiting import doubts, tasks
from whyhang.diagnose.waiting.blocking import Blocking
from whyhang.diagnose.waiting.graph import Wait, WaitGraph
from whyhang.diagnose.waiting.hosts import Hosts, HostWait
from whyhang.diagnose.waiting.peers import Peers, union
from whyhang.model.code import Stack
from whyhang.model.events import Call, Carries, Event, Lane, State
from whyhang.model.snapshot import Rank, Snapshot

_FEW = 64  # a larger set is shared by the ranks that need it, even if that leaves them in it


def find(snapshot: Snapshot, members: Membership, pairing: Pairing) -> WaitGraph:
    ranks, has_history = members.ranks, members.world.sight.has_history
    backlogs = {n: tasks.backlog(rank, has_history=has_history) for n, rank in ranks.items()}
    peers = Peers(pairing, backlogs)
    sees_streams = not any("torch.Stream(" in text for text in snapshot.sources.values())
    hosts = {n: Hosts(r, backlogs[n], peers, sees_streams=sees_streams) for n, r in ranks.items()}
    held = {number: each.waits() for number, each in hosts.items()}
    held = {n: [w for w in each if _counts(w, ranks[n])] for n, each in held.items()}
    likely = Blocking(peers, backlogs, held, is_strict=False)

    waits = {n: wait for n, each in held.items() if (wait := _front(n, each, likely, peers))}
    on_device = {n: s for n, each in held.items() if n not in waits and (s := _busy(each, likely))}
    waits |= _in_rendezvous(members)
    idle = [n for n, r in ranks.items() if n not in waits and n not in on_device and not is_gone(r)]
    unseen = {n: _front(n, [hosts[n].behind_its_back()], likely, peers) for n in idle}
    needed = union(wait.needs for wait in (*waits.values(), *unseen.values()) if wait)
    waits |= {n: wait for n, wait in unseen.items() if wait and wait.needs and n not in needed}
    waits = dict(sorted(waits.items()))

    live = [number for number in waits if ranks[number].process.alive and members.is_stalled]
    stuck = frozenset(number for number, hope in likely.releases(live).items() if not hope)
    suspects = sorted(stuck) or [number for number in live if waits[number].cannot_pair]
    withheld = doubts.of_the_job(snapshot, members.world, ranks.values()) if suspects else ""
    releases = {}
    if suspects and not withheld:
        releases = Blocking(peers, backlogs, held, is_strict=True).releases(suspects)
    deadlocked = frozenset(number for number, hope in releases.items() if not hope)
    lacking = {number: wait.event for number, wait in waits.items() if wait.needs}
    return WaitGraph(
        ranks=tuple(ranks),
        waits=waits,
        unpaired=pairing.mismatch.events if pairing.mismatch else lacking,
        stuck=stuck,
        deadlocked=deadlocked,
        withheld="" if deadlocked else withheld or next(iter(releases.values()), ""),
        on_device=on_device,
        left_behind=_left_behind(members, pairing),
        has_worked=frozenset().union(*(each.has_worked for each in backlogs.values())),
        has_history=has_history,
    )


def _counts(wait: HostWait, rank: Rank) -> bool:
    """A rank that has left waits for nobody, unless an error sent it to its `finally`."""
    return not has_left(rank) or bool(wait.thread and wait.tasks) or rank.process.fatal is not None


def _front(number: int, held: Sequence[HostWait], likely: Blocking, peers: Peers) -> Wait | None:
    connecting = [wait for wait in held if wait.hosts]
    heads = likely.heads([t for wait in held if not wait.hosts for t in likely.holding(wait)])
    lacking = [task for task in heads if task.started is not False and likely.needs(task)]
    if not lacking and not connecting and any(task.started is False for task in heads):
        return None
    task = next(iter([*lacking, *(wait.tasks[0] for wait in connecting), *heads]), None)
    if task is None:
        return None
    needs = union([*map(likely.needs, lacking), *(wait.hosts for wait in connecting)])
    calls = zip(task.events, task.calls, peers.meetings(task), strict=True)
    event, call, meeting = max(
        calls, key=lambda each: (bool(each[2].differing), not each[2].is_whole)
    )
    return Wait(
        event,
        call,
        needs - {number} if len(needs) <= _FEW and number in needs else needs,
        is_outstanding=task.finished is False or not task.is_queued,
        cannot_pair=bool(meeting.differing),
        other_end=meeting.other_end,
    )


def _busy(held: Sequence[HostWait], likely: Blocking) -> Stack:
    """Where a rank that waits for no other waits for its own GPU."""
    for wait in held:
        if heads := [t for t in likely.heads(likely.holding(wait)) if t.started is False]:
            return heads[0].events[0].stack
        if wait.reads_device and wait.thread:
            return wait.thread.stack
    return ()


def _in_rendezvous(members: Membership) -> dict[int, Wait]:
    """A launcher may yet start the missing ranks, so this is never a proof."""
    forming = {
        number: rank.events[-1] for number, rank in members.ranks.items() if is_forming(rank)
    }
    if not forming:
        return {}
    everyone = tuple(range(members.world.size))
    arrived = {n for n, rank in members.ranks.items() if rank.events and rank.process.alive}
    call = Call(Lane(everyone, 0, "store", Carries.CREATION), 0, "init_process_group")
    needs = frozenset(everyone) - arrived
    return {
        number: Wait(event, call, needs - {number} if number in needs else needs, False)
        for number, event in forming.items()
        if not members.ranks[number].moved_on
    }


def _left_behind(members: Membership, pairing: Pairing) -> Mapping[int, Event]:
    if not members.world.sight.lists_unfinished_calls:
        return {}
    oldest = {
        n: next((e for e in r.events if e.state is State.ENTERED), None)
        for n, r in members.ranks.items()
    }
    calls = {n: (event, event.call) for n, event in oldest.items() if event and event.call}
    places = {(call.lane, call.position) for _, call in calls.values() if not call.lane.is_pairwise}
    finished = {place for place in places if pairing.was_finished_by_one(*place)}
    return {n: e for n, (e, call) in calls.items() if (call.lane, call.position) in finished}
