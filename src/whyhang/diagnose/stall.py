"""What the watcher needs to know of a silent world, to decide whether to wait, tell or end."""

from collections.abc import Hashable
from dataclasses import dataclass

from whyhang.diagnose.case import Case
from whyhang.diagnose.causes.network import agreed_call
from whyhang.diagnose.causes.transport import first_call
from whyhang.diagnose.phrases import machines
from whyhang.diagnose.verdict import of_the_calls
from whyhang.model.snapshot import Snapshot, Witness, World


@dataclass(frozen=True)
class Stall:
    silent_for: float  # the whole world, or a wait and all the ranks behind it
    place: Hashable = None  # the same for silences at the same lines
    deadlocked_for: float | None = None  # with a proof, how long its ranks have all been quiet
    agreed_for: float | None = None  # likewise, if all have made one call alike
    has_one_dead_link: bool = False  # so nothing tells which of its ends has failed


def assess(snapshot: Snapshot, world: World) -> Stall:
    case = of_the_calls(snapshot, world)
    quiet = {number: rank.quiet_for for number, rank in case.ranks.items()}
    proven = case.graph.deadlocked if world.witness is Witness.PROBE else ()
    return Stall(
        _silent_for(case),
        frozenset(rank.events[-1].stack for rank in world.ranks if rank.events),
        min((quiet[number] for number in proven), default=None),
        min(quiet.values()) if agreed_call(case) or first_call(case) else None,
        bool(quiet) and len(machines.ends(case)) == 1,
    )


def has_mismatch(snapshot: Snapshot, world: World) -> bool:
    return of_the_calls(snapshot, world).mismatch is not None


def _silent_for(case: Case) -> float:
    quiet = {number: rank.quiet_for for number, rank in case.ranks.items()}
    spells = [min(quiet.values(), default=0.0)]
    waiters: dict[frozenset[int], float] = {}  # ranks that need the same peers count as one
    for number, wait in case.waits.items():
        if wait.needs and case.ranks[number].process.alive:
            waiters[wait.needs] = max(quiet[number], waiters.get(wait.needs, 0.0))
    for needs, longest in waiters.items():
        reached, pending = {needs}, [needs]
        while pending:
            onward = {case.waits[peer].needs for peer in pending.pop() if peer in case.waits}
            pending += onward - reached
            reached |= onward
        spells.append(min(longest, *(quiet.get(peer, 0.0) for each in reached for peer in each)))
    return max(spells)
