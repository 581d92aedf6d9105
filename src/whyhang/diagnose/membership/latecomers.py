"""Processes that were to be ranks of a world that is still forming, and have not arrived."""

from whyhang.diagnose.membership.ranks import is_forming
from whyhang.model.code import Stack, passes_through
from whyhang.model.process import Process
from whyhang.model.snapshot import Rank, Snapshot, World


def find(snapshot: Snapshot, world: World) -> list[Rank]:
    """Known by their environment, or as the only sibling for the only missing rank."""
    forming = list(filter(is_forming, world.ranks))
    missing = set(range(world.size)) - {rank.number for rank in world.ranks}
    if not forming or not missing:
        return []
    model = forming[0].process
    siblings = [
        other
        for other in snapshot.others
        if (other.parent == model.parent or other.host != model.host)
        and other.settings.get("MASTER_PORT") == model.settings.get("MASTER_PORT")
    ]
    found = {
        int(each.settings["RANK"]): each
        for each in siblings
        if each.settings.get("RANK", "").isdecimal()
    }
    spawned = [each for each in siblings if passes_through(_last_stack(each), "multiprocessing/")]
    if not found and len(spawned) == len(missing) == 1:
        found = {min(missing): spawned[0]}
    quiet_for = min(rank.quiet_for for rank in forming)
    return [
        Rank(number, each, quiet_for=quiet_for, blind=True)
        for number, each in found.items()
        if number in missing
    ]


def _last_stack(process: Process) -> Stack:
    last = process.fatal or process.leaving or process.main_thread
    return last.stack if last else ()
