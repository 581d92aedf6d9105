"""Reads one process's journal, while the process writes it or after it has gone."""

import contextlib
import mmap
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from whyhang.evidence import notes
from whyhang.evidence.versions import Versioned
from whyhang.model.code import Stack
from whyhang.model.events import Act, Call, Event, Lane, State, Unused
from whyhang.model.process import Process, Raised
from whyhang.model.snapshot import Queue
from whyhang.probe import layout

_ACTS = [Act(kind) for kind in layout.KINDS]
_STATES = {code: State(name) for code, name in enumerate(layout.STATES) if code != layout.REJECTED}


@dataclass(eq=False)
class Membership:
    """One process's part in one world."""

    note: notes.WorldNote
    rank: int
    size: int
    until: int | None = None  # the serial at which it joined the next world
    lanes: dict[int, Lane] = field(default_factory=dict)
    queue_ids: dict[Lane, int] = field(default_factory=dict)


class Journal:
    def __init__(self, notes_file: Path) -> None:
        self.file = notes_file
        self.process: Process | None = None
        self.memberships: list[Membership] = []
        self.hooks: tuple[str, ...] = ()  # those that took
        self.modules: dict[str, str] = {}
        self.user_files: set[str] = set()
        self.library_roots: set[str] = set()
        self._taken_files: set[str] = set()
        self._read_up_to = 0
        self._ring: mmap.mmap | None = None
        self._notes: dict[int, notes.Note] = {}
        self._stacks: dict[int, Stack] = {}
        self._lost_sight = False
        self.version = 0  # until its first note is read

    def refresh(self) -> None:
        """Takes in the notes written since the last call."""
        with contextlib.suppress(OSError):
            if self.file.stat().st_size > self._read_up_to:
                with self.file.open("rb") as file:
                    file.seek(self._read_up_to)
                    whole, newline, _ = file.read().rpartition(b"\n")
                self._read_up_to += len(whole + newline)
                for line in whole.splitlines():
                    self._take(line)
        if self._ring is None and self.memberships:
            with (
                contextlib.suppress(OSError, ValueError),
                self.file.with_suffix(layout.RING).open("rb") as file,
            ):
                self._ring = mmap.mmap(file.fileno(), layout.RING_SIZE, prot=mmap.PROT_READ)

    def delete(self) -> None:
        if self._ring is not None:
            self._ring.close()
            self._ring = None
        self._notes, self._stacks = {}, {}
        for suffix in (layout.NOTES, layout.RING):
            with contextlib.suppress(OSError):
                self.file.with_suffix(suffix).unlink()

    def take_new_files(self) -> set[str]:
        """The user's files that have been mentioned since the last call."""
        if len(self._taken_files) == len(self.user_files):
            return set()
        fresh = self.user_files - self._taken_files
        self._taken_files |= fresh
        return fresh

    @property
    def is_readable(self) -> bool:
        return self.version <= layout.VERSION

    @property
    def head(self) -> int:
        return int(layout.HEADER.unpack_from(self._ring)[0]) if self._ring else 0

    @property
    def blind(self) -> bool:
        return self._lost_sight or self._ring is None or bool(self._ring[layout.BLIND_AT])

    def counts(self, membership: Membership) -> dict[Lane, int | None]:
        counts: dict[Lane, int | None] = {}
        for lane_id, lane in membership.lanes.items() if self._ring else ():
            at = layout.LANES_AT + lane_id % layout.LANE_SLOTS * layout.LANE.size
            owner, calls = layout.LANE.unpack_from(self._ring or b"", at)
            counts[lane] = calls if owner == lane_id else None
        return counts

    @staticmethod
    def queues(membership: Membership, by_id: dict[int, Queue]) -> dict[Lane, Queue]:
        return {lane: by_id[each] for lane, each in membership.queue_ids.items() if each in by_id}

    def events(
        self, membership: Membership, latest: int = layout.RECORD_SLOTS
    ) -> tuple[Event, ...]:
        head = self.head
        self.refresh()  # after the head, so that every note that those records need is here
        last = head if membership.until is None else membership.until - 1
        first = max(membership.note.since, last - latest + 1, head - layout.RECORD_SLOTS + 1)
        records = (self._record(serial) for serial in range(first, last + 1))
        events = (self._event(record, membership) for record in records if record)
        return tuple(event for event in events if event)

    def _record(self, serial: int) -> layout.Record | None:
        at = layout.RECORDS_AT + serial % layout.RECORD_SLOTS * layout.RECORD.size
        record = layout.Record._make(layout.RECORD.unpack_from(self._ring or b"", at))
        whole = record.serial == record.commit == serial
        return record if whole and record.state in _STATES and record.kind < len(_ACTS) else None

    def _event(self, record: layout.Record, membership: Membership) -> Event | None:
        act, stack = _ACTS[record.kind], self._stacks.get(record.stack, ())
        event = Event(
            act, _STATES[record.state], stack, record.thread, record.time, bool(record.impatient)
        )
        if act is Act.BATCH:
            return replace(event, batch=record.detail)
        match self._notes.get(record.detail):
            case notes.FormNote() as form if record.lane in membership.lanes:
                call = Call(
                    membership.lanes[record.lane], record.position, form.op, record.elements,
                    form.dtype, record.size, form.reduce_op, record.peer, record.tag, form.device,
                    record.digest,
                )  # fmt: skip
                return replace(event, call=call)
            case notes.UnusedNote() as note:
                wrapped_at = self._stacks.get(note.wrapped_at, ())
                return replace(
                    event, unused=Unused(note.count, note.parameters, wrapped_at, note.searched)
                )
            case notes.ModelNote() as note:
                return replace(event, model=note.tensors)
            case notes.FailureNote() as note:
                return replace(
                    event, raised=Raised(note.type, own_part(note.stack), note.ended, record.time)
                )
        return None if act is Act.CALL else event

    def _take(self, line: bytes) -> None:
        try:
            self.version = self.version or msgspec.json.decode(line, type=Versioned).version
            if not self.is_readable:
                return
            note = notes.decode_note(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self._lost_sight = True
            return
        self._notes[note.id] = note
        match note:
            case notes.StackNote():
                self._stacks[note.id] = self._stacks.get(note.under, ()) + own_part(note.frames)
                self._take_files(note.frames)
            case notes.ModulesNote():
                self.modules.update(note.files)
                self.user_files.update(note.files.values())
            case notes.HooksNote():
                self.hooks = note.took
            case notes.OffNote():
                self._lost_sight |= note.vital
            case notes.WorldNote() | notes.GroupNote() | notes.LaneNote():
                self._take_structure(note)
            case _:
                self._take_fact(note)

    def _take_files(self, stack: Stack) -> None:
        self.user_files.update(frame.file for frame in stack if frame.library is None)
        roots = (frame.file.removesuffix(frame.library) for frame in stack if frame.library)
        self.library_roots.update(filter(None, roots))

    def _take_fact(self, note: notes.Note) -> None:
        process = self.process
        match note:
            case notes.ProcessNote():
                self.process = note.identity
            case notes.FailureNote() if process:
                self._take_files(note.stack)
                if note.ended in ("process", "thread", "task", "exit"):
                    failure = Raised(note.type, own_part(note.stack), note.ended, note.time)
                    self.process = replace(process, failures=(*process.failures, failure))
            case notes.UnsyncedNote() if process:
                self.process = replace(
                    process, unsynced=(*process.unsynced, self._stacks.get(note.stack, ()))
                )
            case notes.ExitNote() if process:
                self.process = replace(process, exited_at=note.time)

    def _take_structure(self, note: notes.Note) -> None:
        if isinstance(note, notes.WorldNote):
            if self.memberships:
                self.memberships[-1].until = note.since
            self.memberships.append(Membership(note, note.rank, note.size))
        elif isinstance(note, notes.GroupNote) and self.memberships:
            current = self.memberships[-1]
            current.rank, current.size = note.rank, max(current.size, len(note.members))
        elif isinstance(note, notes.LaneNote) and self.memberships:
            group = self._notes.get(note.group)
            if isinstance(group, notes.GroupNote):
                lane = Lane(group.members, group.index, note.backend, note.carries, note.peer)
                self.memberships[-1].lanes[note.lane] = lane
                self.memberships[-1].queue_ids[lane] = note.queue


def own_part(stack: Stack) -> Stack:
    """A forked child still has its parent's frames, which say nothing of what the child does."""
    for at in range(len(stack) - 1, -1, -1):
        if stack[at].is_in("multiprocessing/process.py", "_bootstrap"):
            return stack[at:]
    return stack
