"""Shows the output of child processes wherever `sys.stdout` leads, such as a notebook's cell."""

import codecs
import os
import selectors
import subprocess
import sys
from typing import Any

_PAUSE = 0.05
_CHUNK = 2**20  # more than a pipe holds


class Relay:
    def __init__(self) -> None:
        self._pipes = selectors.DefaultSelector()

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        """A stream that has not been replaced is left to the child, so a terminal stays one."""
        streams = {"stdout": (sys.stdout, sys.__stdout__), "stderr": (sys.stderr, sys.__stderr__)}
        replaced = {name: now for name, (now, own) in streams.items() if now is not own}
        options |= dict.fromkeys(replaced, subprocess.PIPE)
        process = subprocess.Popen(command, **options)
        for name, stream in replaced.items():
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
            self._pipes.register(getattr(process, name), selectors.EVENT_READ, (stream, decoder))
        return process

    def pump(self, pause: float = _PAUSE) -> None:
        for key, _ in self._pipes.select(pause):
            stream, decoder = key.data
            if chunk := os.read(key.fd, _CHUNK):
                stream.write(decoder.decode(chunk))
                stream.flush()
            else:
                self._drop(key)

    def close(self) -> None:
        self.pump(0)
        for key in list(self._pipes.get_map().values()):
            self._drop(key)
        self._pipes.close()

    def _drop(self, key: Any) -> None:
        self._pipes.unregister(key.fileobj)
        key.fileobj.close()
