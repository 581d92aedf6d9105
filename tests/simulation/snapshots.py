"""What the probe would show of a simulated machine, in which every delay is long."""

from collections import Counter

from msgspec.structs import replace

from tests.simulation.programs import is_call
from whyhang.model.code import Frame
from whyhang.model.events import OWN_CHANNEL, Act, Call, Carries, Event, Lane, State, StreamWait
from whyhang.model.process import Activity, Process, Thread
from whyhang.model.snapshot import Condition, Devices, Queue, Rank, Snapshot, World

FILE = "/project/train.py"
_OPERATIONS = {"read": "item", "synchronize": "_cuda_synchronize", "sleep": "sleep"}


def snapshot_of(machine):
    ranks = tuple(_Probe(machine, number).rank() for number in range(len(machine.deeds)))
    return Snapshot((World(0, len(ranks), ranks, Condition.STALLED),))


def _stack(line):
    return (Frame(FILE, "<module>", None, line),)


class _Probe:
    def __init__(self, machine, number):
        self._machine, self._program, self._number = machine, machine.program, number
        self._events = [Event(Act.INIT, State.DONE, _stack(1), 1, serial=1)]
        self._serial, self._waits, self._counts = 1, [], Counter()
        self._markers, self._tails, self._serials = [], {}, {}

    def rank(self):
        deeds = self._machine.deeds[self._number]
        for line, deed in enumerate(deeds, 2):
            if is_call(deed.step):
                self._call(deed, line)
            elif deed.awaited:
                self._await(deed, deed.awaited, deed.before)
            elif deed.step.op == "wait_stream" and self._tails.get(deed.step.stream):
                self._queue_wait(deed.stream, self._tails[deed.step.stream], 0)
        is_alive = self._number in self._machine.hosts
        op = deeds[-1].step.op
        thread = Thread(
            1, _stack(len(deeds) + 1), is_main=True, still=True, operation=_OPERATIONS.get(op, op),
            activity=Activity.SLEEPING if op == "sleep" else Activity.RUNNING,
            streams=(self._machine.current[self._number] + 1,),
        )  # fmt: skip
        process = Process(
            100 + self._number, torch="2.14.1", alive=is_alive, answered=is_alive,
            exited_at=None if is_alive else 1.0, threads=(thread,) if is_alive else (),
        )  # fmt: skip
        return Rank(
            self._number, process, tuple(self._events), dict(self._counts), quiet_for=5.0,
            size=len(self._program.ranks), stream_waits=tuple(self._waits),
            devices=self._devices() if is_alive else Devices(),
            queues=self._queues(deeds) if is_alive and self._program.has_recorder else {},
        )  # fmt: skip

    def _lane(self, step, has_own):
        backend, members = group = self._program.groups[step.group]
        index = sum(each[1] == group[1] for each in self._program.groups[: step.group])
        if step.op not in ("send", "recv"):
            return Lane(members, index, backend)
        return Lane(members, index, backend, Carries(step.op), step.peer, OWN_CHANNEL * has_own)

    def _call(self, deed, line):
        step, first = deed.step, self._serial + 1
        is_gloo = self._program.groups[step.group][0] == "gloo"
        is_message, has_returned = step.op in ("send", "recv", "batch"), deed.after is not None
        if is_gloo:
            state = State.DONE if has_returned else State.AWAITED
        else:
            state = (
                (State.ISSUED if step.handle else State.AWAITED) if has_returned else State.ENTERED
            )
        for part in step.parts or [step]:
            self._serial += 1
            lane, elements = (
                self._lane(part, deed.communicator[2]),
                part.size * (part.op != "barrier"),
            )
            call = Call(
                lane, self._counts[lane], part.op, elements, "float32", 4 * elements, peer=part.peer
            )
            if not is_gloo:
                call = replace(
                    call, stream=deed.stream + 1, is_on_stream=not (is_message or step.handle),
                    batch=first * (first < self._serial),
                    connects=deed.is_first and not self._program.is_eager,
                )  # fmt: skip
            self._counts[lane] += 1
            self._events.append(
                Event(
                    Act.CALL, state, _stack(line), 1, self._serial, call=call, serial=self._serial
                )
            )
        self._serials[deed] = self._serial
        if is_gloo:
            return
        self._markers.append((deed.stream, deed.before, 2 * first))
        if has_returned and is_message:
            self._await(deed, deed, deed.before)
        elif has_returned and not step.handle:
            self._tails[deed.stream] = self._serial
            self._markers.append((deed.stream, deed.after, 2 * self._serial + 1))

    def _await(self, deed, awaited, before):
        serial = self._serials[awaited]
        self._events = [
            replace(e, state=State.AWAITED) if e.serial == serial else e for e in self._events
        ]
        self._queue_wait(deed.stream, serial, 2 * (self._serial + 1))
        self._markers += [
            (deed.stream, before, 2 * self._serial),
            (deed.stream, deed.after, 2 * self._serial + 1),
        ]

    def _queue_wait(self, stream, awaited, marker):
        self._serial += 1
        self._tails[stream] = self._serial
        self._waits.append(StreamWait(self._serial, stream + 1, awaited, marker))

    def _devices(self):
        streams, passed, pending = self._machine.streams[self._number], {}, []
        for stream, position, number in self._markers:
            is_passed = streams[stream].done >= position
            passed[stream + 1] = number if is_passed else passed.get(stream + 1, 0)
            pending += [] if is_passed else [number // 2]
        return Devices(passed, min(pending, default=0), gpus=1)

    def _queues(self, deeds):
        """Messages and collectives are numbered apart, and share the two counters."""
        numbers, queues, found = Counter(), {}, {}
        for deed in deeds:
            if deed in self._serials and self._program.groups[deed.step.group][0] == "nccl":
                key = (deed.step.group, deed.step.op in ("send", "recv", "batch"))
                if deed.after is not None or deed.is_running:
                    numbers[key] += 1
                    completed = queues.get(key[0], Queue(-1, -1, -1)).completed
                    queues[key[0]] = Queue(
                        numbers[key], -1, numbers[key] if deed.is_done else completed
                    )
                for part in deed.step.parts or [deed.step]:
                    found[self._lane(part, deed.communicator[2])] = key[0]
        return {lane: queues[group] for lane, group in found.items() if group in queues}
