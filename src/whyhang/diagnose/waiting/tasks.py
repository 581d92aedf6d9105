"""What one rank has asked for and may not yet have got, with what each piece is queued behind."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from whyhang.model.events import Call, Event, Lane, State, StreamWait
from whyhang.model.snapshot import Queue, Rank
from whyhang.source import budget

_UNDER_WAY = (State.ENTERED, State.AWAITED)


@dataclass(eq=False)
class Task:
    """A call, a batch of calls, or a stream's wait. None stands for what is not known."""

    rank: int
    events: list[Event]  # none for a stream's wait
    behind: list[Task] = field(default_factory=list)  # but for what is known to have finished
    is_queued: bool = True  # on a device; else the backend's own threads run it at once
    started: bool | None = None
    finished: bool | None = None

    @property
    def calls(self) -> list[Call]:
        return [event.call for event in self.events if event.call]

    @property
    def is_running(self) -> bool:
        """Seen to have started and not finished, with nothing before it that could explain that."""
        return bool(self.started) and self.finished is False and not self.behind


@dataclass
class Backlog:
    """A rank's tasks that are not known to have finished."""

    tasks: list[Task] = field(default_factory=list)  # in order
    by_serial: dict[int, Task] = field(default_factory=dict)
    streams: dict[int, Task] = field(default_factory=dict)  # the last on each
    communicators: dict[Lane, Task] = field(default_factory=dict)  # likewise
    has_worked: set[str] = field(default_factory=set)  # backends that have finished a call


def backlog(rank: Rank, *, has_history: bool) -> Backlog:
    """Logs and stacks do not show streams, so there every unfinished call holds up its rank."""
    budget.spend(5 * len(rank.events))
    found, queued = Backlog(), []
    for event in rank.events:
        if (call := event.call) is None or (rank.aborted and call.lane in rank.aborted):
            continue
        if event.state is State.DONE:
            found.has_worked.add(call.lane.backend)
        elif has_history and not call.lane.blocks_host:
            queued.append(event)
        else:
            finished = False if event.state in _UNDER_WAY else None
            found.tasks.append(Task(rank.number, [event], [], False, True, finished))
    if queued:
        _queue(found, rank, queued)
    return found


def _queue(found: Backlog, rank: Rank, events: list[Event]) -> None:
    tasks, waits = [], []
    items: list[Event | StreamWait] = [*events, *rank.stream_waits]
    for item in sorted(items, key=lambda item: item.serial):
        if isinstance(item, StreamWait):
            awaited = found.by_serial.get(item.awaited)
            task = Task(rank.number, [], _those(found.streams.get(item.stream), awaited))
            found.streams[item.stream] = task
            waits.append((item, task, awaited))
        elif item.call and (batch := found.by_serial.get(item.call.batch or -1)):
            batch.events.append(item)
            found.by_serial[item.serial] = batch
            continue
        else:
            task = _launch(found, rank, item)
        found.by_serial[item.serial] = task
        tasks.append(task)
    for task in tasks:
        _read_markers(rank, task)
    for wait, task, awaited in waits:
        _read_markers_of_wait(rank, wait, task, awaited)
    _read_counters(rank, tasks)
    _keep_unfinished(found, tasks)


def _those(*tasks: Task | None) -> list[Task]:
    return list(dict.fromkeys(filter(None, tasks)))


def _launch(found: Backlog, rank: Rank, event: Event) -> Task:
    """A call waits for the earlier work of its caller's stream, and of its communicator."""
    call = event.call
    assert call is not None
    communicator = call.lane.communicator
    before = _those(found.streams.get(call.stream), found.communicators.get(communicator))
    task = found.communicators[communicator] = Task(rank.number, [event], before)
    # Where no stream was recorded, there is taken to be one, with every call that was waited for.
    if call.is_on_stream or (not call.stream and event.state is not State.ISSUED):
        found.streams[call.stream] = task
    return task


def _read_markers(rank: Rank, task: Task) -> None:
    if not task.events:
        return
    first, last, call = task.events[0], task.events[-1], task.calls[0]
    if (passed := rank.devices.passed.get(call.stream)) is not None:
        # Where the history is cut short, what holds a call back may be in the missing part.
        is_whole = rank.events[0].serial <= (rank.devices.pending_since or first.serial)
        task.started = passed >= 2 * first.serial or (False if is_whole else None)
        if call.is_on_stream or not task.started:
            task.finished = passed > 2 * last.serial
    if last.state is State.ENTERED:
        task.finished = False
    elif last.state.is_failure and rank.process.alive:
        task.finished = True


def _read_markers_of_wait(rank: Rank, wait: StreamWait, task: Task, awaited: Task | None) -> None:
    passed = rank.devices.passed.get(wait.stream, -1)
    if passed > 2 * wait.serial:
        task.finished = True
    elif awaited and 0 < wait.marker <= passed:
        awaited.finished = bool(awaited.finished)  # the stream stands at this wait


def _read_counters(rank: Rank, tasks: list[Task]) -> None:
    """The recorder's, for calls that no stream waits for.

    It numbers messages and collectives apart in the same fields, and a batch as one. So it is
    believed only where its count of queued calls is ours.
    """
    for communicator, queue, lanes in _counted(rank):
        own = [t for t in tasks if t.events and t.calls[0].lane.communicator == communicator]
        for task in (task for task in own if task.finished is None):
            if queue.completed == queue.enqueued:
                task.finished = True
            elif lanes == 1:
                task.finished = task.calls[0].position < queue.completed
            elif task is own[-1]:
                task.finished = False


def _counted(rank: Rank) -> Iterator[tuple[Lane, Queue, int]]:
    by_group: dict[Lane, list[Lane]] = {}
    for lane in rank.queues:
        by_group.setdefault(Lane(lane.members, lane.index, lane.backend), []).append(lane)
    for lanes in by_group.values():
        queue, communicators = rank.queues[lanes[0]], {lane.communicator for lane in lanes}
        if len(communicators) == 1 and queue.enqueued == sum(
            rank.counts.get(n) or 0 for n in lanes
        ):
            yield communicators.pop(), queue, len(lanes)


def _keep_unfinished(found: Backlog, tasks: list[Task]) -> None:
    for task in reversed(tasks):
        for earlier in task.behind if task.finished else ():
            earlier.finished = True
    for task in tasks:
        task.behind = [earlier for earlier in task.behind if not earlier.finished]
        if task.finished:
            found.has_worked.update(c.lane.backend for c in task.calls if c.lane.members[1:2])
        else:
            found.tasks.append(task)
