"""Writes one process's journal. Any thread may call it; see `layout` for the format."""

import itertools
import json
import mmap
import os
import sys
import time
from _thread import get_native_id
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import identity, layout, stacks
from .pulse import Pulse

MOST_STACKS = 20_000  # keeps memory flat under code that is generated without end
_MOST_ERRORS = 500
_NO_CALL = (0,) * 9
_RECORDS_AT, _SLOTS, _SIZE = layout.RECORDS_AT, layout.RECORD_SLOTS, layout.RECORD.size


class Journal:
    def __init__(self, folder: str, pulse: Pulse) -> None:
        self.folder, self.pulse = folder, pulse
        self._begin(fork=None)

    def _begin(self, fork: identity.Fork | None) -> None:
        self.ring: mmap.mmap | None = None
        self._fork = fork
        self.path = os.path.join(self.folder, f"{os.getpid()}-{time.monotonic_ns()}")
        self.introduced = False
        self._serials = itertools.count(1)
        self.head = 0
        self._note_ids = itertools.count(1)
        self._stack_ids: dict[tuple[int, ...], int] = {}
        self._codes: list[object] = []
        self._errors = 0
        self._said: dict[object, int] = {}
        self.on_event: Callable[[int, int, int], object] | None = None  # serial, kind and detail

    def begin_after_fork(self, lost_threads: list[list[stacks.Place]]) -> None:
        """The child writes nothing until it has something to say: most are loader workers."""
        self._begin((stacks.places_of(stacks.frames_from(sys._getframe())), lost_threads))

    def identity(self) -> dict[str, Any]:
        return identity.of_process(self._fork)

    def introduce(self) -> None:
        if not self.introduced:
            self.introduced = True
            self.note("process", version=layout.VERSION, identity=self.identity())

    def note(self, kind: str, /, **fields: object) -> int:
        """Appends a note, and returns the id by which records can refer to it."""
        self.introduce()
        note_id = next(self._note_ids)
        line = (json.dumps({"note": kind, "id": note_id, **fields}) + "\n").encode()
        # Opened each time: a program may close descriptors that it does not know.
        with open(self.path + layout.NOTES, "ab", buffering=0) as file:
            if file.write(line) != len(line):
                raise OSError("the disk is full")
        return note_id

    def note_once(self, key: object, kind: str, /, **fields: object) -> int:
        if key not in self._said:
            self._said[key] = self.note(kind, **fields)
        return self._said[key]

    def note_feature(self, name: str) -> None:
        self.note_once(("feature", name), "feature", name=name)

    def said(self, key: object) -> int | None:
        return self._said.get(key)

    def open_ring(self) -> None:
        if self.ring is not None:
            return
        with open(self.path + layout.RING, "x+b") as file:
            # Writing to a hole in a mapped file is SIGBUS on a full disk.
            os.posix_fallocate(file.fileno(), 0, layout.RING_SIZE)
            self.ring = mmap.mmap(file.fileno(), layout.RING_SIZE)

    def stack(self, under: int = 0) -> int:
        """The id of the current stack, which continues the stack `under` from another thread."""
        key = stacks.key_of_caller()
        if under:
            key += (under,)
        known = self._stack_ids.get(key)
        if known is not None:
            return known
        if len(self._stack_ids) >= MOST_STACKS:
            return 0
        frame: FrameType | None = sys._getframe()
        frames = stacks.spell(stacks.places_of(stacks.frames_from(frame)))
        while frame is not None:
            self._codes.append(frame.f_code)
            frame = frame.f_back
        known = self._stack_ids[key] = self.note("stack", frames=frames, under=under)
        return known

    def mark(self, kind: int, state: int, detail: int = 0) -> int:
        """Records an event other than a call. Returns its serial, or 0 if this is no rank."""
        if self.ring is None:
            self.pulse.beat()
            return 0
        return self.write(state, 0, kind, get_native_id(), self.stack(), detail, _NO_CALL)

    def mark_raised(self, error: BaseException, how: str) -> None:
        """`how` is "passing" through one of the probe's wrappers, or being "handled" just now."""
        if self.ring is None or not isinstance(error, Exception):
            return
        places = stacks.places_of_error(error.__traceback__)
        key = (how, type(error).__name__, *((id(code), offset) for code, offset, _ in places))
        if key not in self._said:
            self._errors += 1
            if self._errors > _MOST_ERRORS:
                return
            self._codes += [code for code, _, _ in places]
            self._said[key] = self.note(
                "failure", ended=how, time=0, type=key[1], stack=stacks.spell(places)
            )
        self.mark(layout.RAISED, layout.DONE, self._said[key])

    def write(
        self,
        state: int,
        flags: int,
        kind: int,
        thread: int,
        stack: int,
        detail: int,
        call: tuple[int, ...],
    ) -> int:
        """`call` is the fields of `layout.Record` from `lane` to `batch`."""
        ring = self.ring
        if ring is None:
            return 0
        serial = self.head = next(self._serials)
        layout.RECORD.pack_into(
            ring, _RECORDS_AT + serial % _SLOTS * _SIZE, serial, state, flags, kind, thread,
            stack, time.monotonic(), detail, *call, serial,
        )  # fmt: skip
        layout.HEAD.pack_into(ring, 0, self.head)
        if self.on_event:
            self.on_event(serial, kind, detail)
        return serial

    def count(self, lane: int, calls: int) -> None:
        if self.ring is not None:
            at = layout.LANES_AT + lane % layout.LANE_SLOTS * layout.LANE.size
            layout.LANE.pack_into(self.ring, at, lane, calls)

    def set_state(self, serial: int, state: int) -> None:
        if serial and self.ring is not None and 0 <= self.head - serial < _SLOTS:
            self.ring[_RECORDS_AT + serial % _SLOTS * _SIZE + layout.STATE_AT] = state

    def set_failed(self, serial: int, error: BaseException) -> None:
        self.set_state(serial, state_after(error))

    def set_impatient(self, serial: int) -> None:
        if serial and self.ring is not None and 0 <= self.head - serial < _SLOTS:
            self.ring[_RECORDS_AT + serial % _SLOTS * _SIZE + layout.FLAGS_AT] |= layout.IMPATIENT

    def go_blind(self) -> None:
        """Tells the watcher that calls may be missing from here on, so that it proves nothing."""
        if self.ring is not None:
            self.ring[layout.BLIND_AT] = 1


def state_after(error: BaseException) -> int:
    said = str(error.args[0]).lower() if isinstance(error, RuntimeError) and error.args else ""
    return layout.TIMED_OUT if "timed out" in said or "timeout" in said else layout.FAILED
