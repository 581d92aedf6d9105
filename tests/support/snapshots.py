"""Builds snapshots in milliseconds, by running a script's plain Python once for each rank.

The script's `dist` and `DataLoader` only note what is called, and from where. The calls are then
paired as a blocking backend would, and each rank is cut off at the one that it would wait in.
"""

import builtins
import contextlib
import sys
import textwrap
from array import array
from collections import Counter
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from whyhang.diagnose.pairing.slots import wire
from whyhang.diagnose.verdict import diagnose
from whyhang.model.code import Stack
from whyhang.model.events import Act, Call, Carries, Event, Lane, State
from whyhang.model.process import Activity, Process, Thread, Values
from whyhang.model.snapshot import Condition, Rank, Snapshot, World
from whyhang.model.trail import EVENT, Site, Step, Trail
from whyhang.probe import stacks, values

FILE = "/project/train.py"
HEAD = """\
import os, random, sys, time
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
dist.init_process_group()
rank = dist.get_rank()
"""


class Recorder:
    def __init__(self, rank, size, backend):
        self.rank, self.size, self.backend = rank, size, backend
        self.events, self.threads, self._counts, self._groups = [], [], Counter(), Counter()
        self.world = self.new_group(range(size))
        self.sites, self.entries, self.ends = {}, [], []

    def trace(self, frame, event, given):
        code = frame.f_code
        if code.co_filename != FILE or (code.co_name[0] == "<" and code.co_name != "<module>"):
            return None
        step = {"call": Step.ENTER, "return": Step.LEAVE, "exception": Step.RAISE}.get(event)
        line = code.co_firstlineno if step in (Step.ENTER, Step.LEAVE) else frame.f_lineno
        key = step or Step.LINE, line, given[0].__name__ if step is Step.RAISE else ""
        if self.events:
            batch = next((e.batch for e in reversed(self.events) if e.act is Act.BATCH), 0)
            self.entries.append(self.sites.setdefault(key, (len(self.sites) + 1, batch))[0])
        return self.trace

    def trail(self, events):
        """Until so many events, if there are more."""
        entries = self.entries[: self.ends[events] if events < len(self.ends) else None]
        counts = Counter(entries)
        sites = {
            number: Site(step, FILE, line, name, counts[number], False, batch, 0)
            for (step, line, name), (number, batch) in self.sites.items()
        }
        return Trail(1, sites, array("I", entries).tobytes())

    def note(self, act, state=State.DONE, **fields):
        frames = [
            frame
            for frame in stacks.frames_from(sys._getframe())
            if frame.f_code.co_filename == FILE
        ]
        stack = msgspec.convert(stacks.spell(stacks.places_of(frames)), Stack)
        seen = msgspec.convert([values.of_frame(frame) for frame in frames], tuple[Values, ...])
        serial = len(self.events) + 1
        self.events.append(Event(act, state, stack, 1, serial - 1, serial=serial, **fields))
        self.entries.append(EVENT + serial)
        self.ends.append(len(self.entries))
        self.threads.append(
            Thread(1, stack, is_main=True, values=seen, still=True, activity=Activity.LOCK)
        )

    def call(self, op, tensor=(), peer=-1, group=None):
        lane = group or self.world
        if op in ("send", "recv"):
            lane = replace(lane, carries=Carries(op), peer=peer)
        self.note(
            Act.CALL,
            call=Call(
                lane, self._counts[lane], op, len(tensor), "float32", 4 * len(tensor), peer=peer
            ),
        )
        self._counts[lane] += 1

    def new_group(self, members):
        self._groups[tuple(members)] += 1
        return Lane(tuple(members), self._groups[tuple(members)] - 1, self.backend)

    def loader(self, items):
        recorder = self

        class Loader:
            def __iter__(self):
                for number, item in enumerate(items, 1):
                    recorder.note(Act.BATCH, batch=number)
                    yield item
                recorder.note(Act.BATCH, State.EXHAUSTED, batch=len(items) + 1)

        return Loader()

    def run(self, source, traced):
        dist = SimpleNamespace(
            init_process_group=lambda: self.note(Act.INIT),
            get_rank=lambda: self.rank,
            get_world_size=lambda: self.size,
            new_group=self.new_group,
            barrier=lambda group=None: self.call("barrier", group=group),
            all_reduce=lambda tensor=(0,), group=None: self.call("all_reduce", tensor, group=group),
            broadcast=lambda tensor, src: self.call("broadcast", tensor, src),
            send=lambda tensor, dst: self.call("send", tensor, dst),
            recv=lambda tensor, src: self.call("recv", tensor, src),
        )
        torch = SimpleNamespace(distributed=dist, DataLoader=self.loader)

        def importer(name, *rest):
            return torch if name.startswith("torch") else __import__(name, *rest)

        with contextlib.suppress(SystemExit), contextlib.ExitStack() as undo:
            undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(self.trace if traced else sys.gettrace())
            exec(
                compile(source, FILE, "exec"),
                {"__builtins__": vars(builtins) | {"__import__": importer}},
            )


def _stops(recorders):
    """For each rank, the index of the event that it waits in, or the number of its events."""
    at = [0] * len(recorders)

    def waiting(rank):
        events = recorders[rank].events
        while at[rank] < len(events) and events[at[rank]].call is None:
            at[rank] += 1
        return events[at[rank]].call if at[rank] < len(events) else None

    def partners(rank):
        if (call := waiting(rank)) is None:
            return ()
        if call.lane.is_pairwise:
            other = waiting(call.peer)
            return (
                (rank, call.peer)
                if other and other.peer == rank and {call.op, other.op} == {"send", "recv"}
                else ()
            )
        others = [waiting(member) for member in call.lane.members]
        return (
            call.lane.members
            if all(o and (o.lane, wire(o)) == (call.lane, wire(call)) for o in others)
            else ()
        )

    while ready := next(filter(None, map(partners, range(len(recorders)))), None):
        for rank in ready:
            at[rank] += 1
    return at


def source_of(body):
    return HEAD + textwrap.dedent(body)


def stalled(body, size=3, backend="gloo", traced=False):
    recorders = [Recorder(rank, size, backend) for rank in range(size)]
    for recorder in recorders:
        recorder.run(source_of(body), traced)
    ranks = []
    for recorder, stop in zip(recorders, _stops(recorders), strict=True):
        waits = stop < len(recorder.events)
        events = (
            *recorder.events[:stop],
            *(replace(e, state=State.AWAITED) for e in recorder.events[stop : stop + 1]),
        )
        process = Process(
            100 + recorder.rank,
            torch="2.13.0",
            alive=waits,
            answered=waits,
            exited_at=None if waits else 1.0,
            threads=tuple(recorder.threads[stop : stop + 1]),
        )
        counts = dict(Counter(event.call.lane for event in events if event.call))
        rank = Rank(recorder.rank, process, events, counts, quiet_for=5.0, size=size)
        ranks.append(replace(rank, trail=recorder.trail(stop)) if traced else rank)
    condition = (
        Condition.STALLED if any(rank.process.alive for rank in ranks) else Condition.FINISHED
    )
    return Snapshot(
        (World(0, size, tuple(ranks), condition),),
        sources={FILE: source_of(body)},
        folder="/project",
    )


def changed(snapshot, number, change):
    """The snapshot with one rank replaced by `change(rank)`, or left out if that is None."""
    (world,) = snapshot.worlds
    ranks = (change(rank) if rank.number == number else rank for rank in world.ranks)
    return replace(snapshot, worlds=(replace(world, ranks=tuple(filter(None, ranks))),))


def with_process(rank, **fields):
    return replace(rank, process=replace(rank.process, **fields))


def with_thread(rank, **fields):
    return with_process(rank, threads=(replace(rank.process.threads[0], **fields),))


def with_last_event(rank, **fields):
    return replace(rank, events=(*rank.events[:-1], replace(rank.events[-1], **fields)))


def findings(snapshot):
    found = diagnose(snapshot, snapshot.worlds[0])
    assert not any("bug of its own" in note for each in found for note in each.evidence.notes)
    return found
