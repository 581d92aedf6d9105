"""Runs a program on a model of hosts, streams and NCCL. It imports nothing of whyhang's.

Data moves through a mailbox for each direction between two ranks. A host, or a piece of work on a
stream, is a generator that yields for as long as it has to wait.
"""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from tests.simulation.programs import SMALL, Step, is_call


@dataclass(eq=False)
class Stream:
    queue: deque = field(default_factory=deque)
    pushed: int = 0
    done: int = 0

    def push(self, work):
        self.queue.append(work)
        self.pushed += 1


@dataclass(eq=False)
class Deed:
    """One step that a host has begun, and how much its current stream had been given by then."""

    step: Step
    stream: int
    before: int
    after: int | None = None  # once it has returned
    communicator: tuple = ()
    is_first: bool = False  # on its communicator
    is_running: bool = False
    is_done: bool = False
    awaited: "Deed | None" = None


class Machine:
    def __init__(self, program):
        self.program, self.moves = program, 0
        ranks = range(len(program.ranks))
        self.deeds = [[] for _ in ranks]
        self.streams = [defaultdict(Stream) for _ in ranks]
        self.current = [0 for _ in ranks]
        self.hosts = {rank: self._host(rank) for rank in ranks}
        self.delays, self._boxes, self._arrivals = [], defaultdict(deque), defaultdict(set)
        self._launched, self._finished = Counter(), Counter()

    def states(self, seed):
        """Yields whenever nothing can move but for the delays, of which one then ends."""
        draw = random.Random(seed)
        while True:
            self._settle()
            yield self
            if not self.delays:
                return
            self.delays.pop(draw.randrange(len(self.delays)))

    @property
    def is_deadlocked(self):
        return bool(self.hosts) and not self.delays

    def _settle(self):
        before = None
        while before != (before := self.moves):
            for rank, host in list(self.hosts.items()):
                if self._advance(host):
                    del self.hosts[rank]
            for stream in (each for own in self.streams for each in list(own.values())):
                while stream.queue and self._advance(stream.queue[0]):
                    stream.queue.popleft()
                    stream.done += 1

    def _advance(self, work):
        is_over = next(work, True)
        self.moves += bool(is_over)
        return is_over

    def _until(self, holds):
        while not holds():
            yield
        self.moves += 1

    def _delay(self):
        self.delays.append(token := object())
        return self._until(lambda: token not in self.delays)

    def _kernel(self):
        yield from self._delay()

    def _reaches(self, stream):
        position = stream.pushed
        return self._until(lambda: stream.done >= position)

    def _host(self, rank):
        streams, works = self.streams[rank], {}
        for step in (*self.program.ranks[rank], Step("synchronize")):
            stream = streams[self.current[rank]]
            deed = Deed(step, self.current[rank], stream.pushed)
            self.deeds[rank].append(deed)
            self.moves += 1
            if is_call(step):
                works[step.handle] = deed
                yield from self._call(rank, deed, stream)
            elif step.op == "wait" and (awaited := works.get(step.handle)):
                deed.awaited = awaited
                stream.push(self._until(lambda awaited=awaited: awaited.is_done))
            else:
                yield from self._local(rank, step, stream)
            deed.after = stream.pushed

    def _local(self, rank, step, stream):
        streams = self.streams[rank]
        if step.op == "stream":
            self.current[rank] = step.stream
        elif step.op == "wait_stream":
            stream.push(self._reaches(streams[step.stream]))
        elif step.op == "kernel":
            stream.push(self._kernel())
        elif step.op == "sleep":
            yield from self._delay()
        elif step.op in ("read", "synchronize"):
            for each in [stream] if step.op == "read" else list(streams.values()):
                yield from self._reaches(each)

    def _call(self, rank, deed, stream):
        step = deed.step
        backend, members = self.program.groups[step.group]
        is_message = step.op in ("send", "recv")
        has_own = is_message and backend == "nccl" and not self.program.is_eager
        members = tuple(sorted((rank, step.peer))) if has_own else members
        communicator = deed.communicator = (step.group, members, has_own)
        if backend == "gloo":
            yield from self._exchange(rank, deed, is_buffered=False)
            return
        deed.is_first = rank not in self._arrivals[communicator]
        yield from self._meet(rank, communicator, () if self.program.is_eager else members)
        messages = step.parts or ([step] if is_message else [])
        ways = [
            (communicator, *((rank, m.peer) if m.op == "send" else (m.peer, rank)))
            for m in messages
        ]
        for way in ways:
            self._arrivals[way].add(rank)
        for way in ways or [(communicator, "collectives")]:
            yield from self._meet(rank, way, way[1:] if ways else members)
        runs_on = self.streams[rank][communicator] if messages or step.handle else stream
        if runs_on is not stream:
            runs_on.push(self._reaches(stream))
        runs_on.push(self._launch(rank, deed, self._launched[rank, communicator]))
        self._launched[rank, communicator] += 1
        if messages:
            stream.push(self._until(lambda: deed.is_done))
        if step.op == "barrier":
            yield from self._reaches(stream)

    def _meet(self, rank, place, members):
        self._arrivals[place].add(rank)
        return self._until(lambda: self._arrivals[place].issuperset(members))

    def _launch(self, rank, deed, turn):
        yield from self._until(lambda: self._finished[rank, deed.communicator] == turn)
        yield from self._exchange(rank, deed, is_buffered=True)
        self._finished[rank, deed.communicator] += 1

    def _exchange(self, rank, deed, is_buffered):
        deed.is_running, unsent, expected = True, [], []
        for sends, peer, content in _transfers(rank, deed.step, deed.communicator[1]):
            ends = (rank, peer) if sends else (peer, rank)
            box = self._boxes[deed.communicator, content[0] == "message", ends]
            if not sends:
                expected.append((box, content))
                continue
            box.append(parcel := [content])
            unsent += [] if is_buffered and content[-1] <= SMALL else [parcel]
        takes_anything = is_buffered and self.program.completes_mismatches
        self.moves += 1
        while expected or any(unsent):
            for box, content in list(expected):
                if box and (takes_anything or box[0] == [content]):
                    box.popleft().clear()
                    expected = [each for each in expected if each[0] is not box]
                    self.moves += 1
            if expected or any(unsent):
                yield
        deed.is_running, deed.is_done = False, True


def _transfers(rank, step, members):
    if step.op in ("send", "recv", "batch"):
        return [(m.op == "send", m.peer, ("message", m.size)) for m in step.parts or [step]]
    content = ("all_reduce", -1, 1) if step.op == "barrier" else (step.op, step.peer, step.size)

    def flows(source, target):
        return {"broadcast": source == step.peer, "reduce": target == step.peer}.get(step.op, True)

    peers = [peer for peer in members if peer != rank]
    return [(True, peer, content) for peer in peers if flows(rank, peer)] + [
        (False, peer, content) for peer in peers if flows(peer, rank)
    ]


def deadlocks(program):
    *_, last = Machine(program).states(0)
    return last.is_deadlocked


def is_observable(machine):
    """Not if it hangs in a call that nothing waits for. Such a call may have completed unseen."""
    for deeds in machine.deeds:
        awaited = {deed.awaited for deed in deeds}
        if any(deed.is_running and deed.step.handle and deed not in awaited for deed in deeds):
            return False
    return True
