"""Joins the nodes' views into one snapshot."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from whyhang.evidence.nodes.views import Card, Key, Part, Unpacker, View
from whyhang.model.events import Act
from whyhang.model.snapshot import Condition, Host, Rank, Snapshot, Witness, World

_WORST_FIRST = (Condition.STALLED, Condition.RUNNING, Condition.CRASHED, Condition.FINISHED)
_Placed = tuple[Part, str]  # with the name of its host


@dataclass(frozen=True)
class Merged:
    snapshot: Snapshot
    worlds: dict[Key, World]
    open: set[Key]  # those with a live rank


def merge(
    views: Sequence[View], text_of: Callable[[str], str], mute: Sequence[Card] = ()
) -> Merged:
    """`mute` is the nodes that did not answer."""
    names = _names([*(view.snapshot.hosts[0] for view in views), *(card.host for card in mute)])
    own = [(view, names[_identity(view.snapshot.hosts[0])]) for view in views]
    by_key = _by_world([(part, host) for view, host in own for part in view.parts])
    unpacker, worlds = Unpacker(), {}
    for key, parts in sorted(by_key.items(), key=lambda each: (each[1][0][0].world.index, each[0])):
        lost = {n: names[_identity(c.host)] for c in mute if c.key == key for n in c.ranks}
        if world := _world(parts, unpacker, lost):
            worlds[key] = world
    hosts = [*(card.host for card in mute), *(view.snapshot.hosts[0] for view in views)]
    snapshots = [view.snapshot for view in views]
    snapshot = replace(
        snapshots[0],
        worlds=tuple(worlds.values()),
        others=tuple(replace(p, host=host) for view, host in own for p in view.snapshot.others),
        sources={
            file: text_of(sum_) for file, sum_ in _union(s.sources for s in snapshots).items()
        },
        libraries=_union(each.libraries for each in snapshots),
        modules=_union(each.modules for each in snapshots),
        hosts=tuple({(n := names[_identity(h)]): replace(h, name=n) for h in hosts}.values()),
    )
    return Merged(snapshot, worlds, {k for k in worlds if any(p.is_open for p, _ in by_key[k])})


def _union(tables: Iterable[Mapping[str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for table in tables:
        found.update(table)
    return found


def _identity(host: Host) -> tuple[str, tuple[str, ...]]:
    return host.name, host.addresses


def _names(hosts: Iterable[Host]) -> dict[tuple[str, tuple[str, ...]], str]:
    """Containers can all have one name, and are then told apart by an address."""
    distinct = set(map(_identity, hosts))
    names = Counter(name for name, _ in distinct)
    owners = Counter(address for _, addresses in distinct for address in addresses)
    return {
        (name, addresses): f"{name} ({min(addresses, key=owners.__getitem__)})"
        if names[name] > 1 and addresses
        else name
        for name, addresses in distinct
    }


def _by_world(parts: list[_Placed]) -> dict[Key, list[_Placed]]:
    """A node that has replaced another counts its turns from 0, where its seats are long taken."""
    closed = {(p.key, r.rank.number) for p, _ in parts if not p.is_open for r in p.ranks}
    latest = {key.address: key for key in sorted(p.key for p, _ in parts if p.is_open)}
    found: dict[Key, list[_Placed]] = {}
    for part, host in parts:
        is_late = part.is_open and any((part.key, r.rank.number) in closed for r in part.ranks)
        turn = latest[part.key.address].turn if is_late else part.key.turn
        found.setdefault(replace(part.key, turn=turn), []).append((part, host))
    return found


def _world(parts: list[_Placed], unpacker: Unpacker, lost: dict[int, str]) -> World | None:
    """None if the parts cannot be of one world, as when two jobs were given one folder."""
    ranks = [_placed(rank, part, host) for part, host in parts for rank in unpacker.ranks(part)]
    numbers = {rank.number for rank in ranks}
    if len(numbers) < len(ranks) and any(e.act is Act.CALL for r in ranks for e in r.events):
        return None
    conditions = {part.world.condition for part, _ in parts}
    is_past = any(p.world.condition is Condition.STALLED and not p.is_open for p, _ in parts)
    return replace(
        parts[0][0].world,
        ranks=tuple(sorted(ranks, key=lambda rank: rank.number)),
        condition=min(conditions, key=_WORST_FIRST.index),
        attempt=max(part.world.attempt for part, _ in parts),
        witness=Witness.NODES if is_past else Witness.PROBE,
        is_mixed=any(part.world.is_mixed for part, _ in parts),
        lost={number: host for number, host in lost.items() if number not in numbers},
    )


def _placed(rank: Rank, part: Part, host: str) -> Rank:
    has_left = not part.is_open and part.world.condition is not Condition.STALLED
    quiet_for = math.inf if has_left else rank.quiet_for
    return replace(rank, process=replace(rank.process, host=host), quiet_for=quiet_for)
