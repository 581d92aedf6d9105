"""A sign of life from a process that has no ring to write to, such as one that is importing."""

import os
import time

FILE = "pulses"
SLOTS = 1024
SLOT_SIZE = 8  # a pid, then the time; the watcher only looks for a change
_EVERY = 0.25


class Pulse:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, FILE)
        self._due = 0.0

    def beat(self) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + _EVERY
        pid = os.getpid()
        slot = pid.to_bytes(4, "little") + (int(now * 10) % 2**32).to_bytes(4, "little")
        try:
            with open(self._path, "r+b", buffering=0) as file:
                os.pwrite(file.fileno(), slot, pid % SLOTS * SLOT_SIZE)
        except OSError as error:
            if error.errno is None:
                raise  # a TimeoutError that another thread has sent to this one
