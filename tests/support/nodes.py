"""Spreads a simulated world over nodes."""

import functools

from msgspec.structs import replace

from whyhang.evidence.nodes import views
from whyhang.model.snapshot import Host

KEY = views.Key("port 1", 3, 0)


def host(node):
    return Host(f"node{node}", (f"10.0.{node // 250}.{node % 250 + 1}",))


def view_of(snapshot, ranks, node, question="", key=KEY, is_open=True, clock=0.0):
    """`clock` is how far this node's clock is ahead."""
    ranks = [
        replace(r, events=tuple(replace(e, time=e.time + clock) for e in r.events)) for r in ranks
    ]
    part = views.pack(
        key, replace(snapshot.worlds[0], ranks=tuple(ranks)), 1000 + clock, is_open=is_open
    )
    return views.View(question, replace(snapshot, worlds=(), hosts=(host(node),)), (part,))


def spread(snapshot, question=""):
    return [view_of(snapshot, [rank], rank.number, question) for rank in snapshot.worlds[0].ranks]


def widened(snapshot, size, per_node):
    """Views of a larger world, in which all further ranks behave as the last one does."""
    (world,) = snapshot.worlds
    wide = functools.cache(lambda lane: replace(lane, members=tuple(range(size))))

    def grown(rank):
        events = rank.events[-views.events_per_rank(size) :]
        events = [
            replace(e, call=e.call and replace(e.call, lane=wide(e.call.lane))) for e in events
        ]
        counts = {wide(lane): count for lane, count in rank.counts.items()}
        return replace(rank, events=tuple(events), counts=counts, size=size)

    models = list(map(grown, world.ranks))
    snapshot = replace(snapshot, worlds=(replace(world, size=size),))
    for node, first in enumerate(range(0, size, per_node)):
        numbers = range(first, first + per_node)
        ranks = [replace(models[min(n, len(models) - 1)], number=n) for n in numbers]
        yield view_of(snapshot, ranks, node, key=replace(KEY, size=size))


def chained(snapshot, size, per_node):
    """Views of a larger world, in which each rank receives from the one before, as rank 1 does."""
    (world,) = snapshot.worlds
    everyone = tuple(range(size))

    def link(number):
        model, source = world.ranks[min(number, 1)], (number - 1) % size
        lanes = {
            lane: replace(lane, members=everyone, peer=source if lane.is_pairwise else lane.peer)
            for lane in model.counts
        }
        events = tuple(
            replace(e, call=replace(e.call, lane=lanes[e.call.lane], peer=lanes[e.call.lane].peer))
            if e.call
            else e
            for e in model.events
        )
        counts = {lanes[lane]: count for lane, count in model.counts.items()}
        return replace(model, number=number, events=events, counts=counts, size=size)

    snapshot = replace(snapshot, worlds=(replace(world, size=size),))
    for node, first in enumerate(range(0, size, per_node)):
        ranks = map(link, range(first, first + per_node))
        yield view_of(snapshot, ranks, node, key=replace(KEY, size=size))
