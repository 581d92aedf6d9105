"""The user's files, read as early as possible: people edit them while a job runs."""

import contextlib
import os
from collections.abc import Iterable
from importlib.util import decode_source
from pathlib import Path

LARGEST_FILE = 2 * 1024 * 1024
MOST_FILES = 5000


class Sources:
    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._tried: set[str] = set()

    def keep(self, files: Iterable[str]) -> None:
        for file in sorted(set(files) - self._tried):
            self._tried.add(file)
            if len(self.texts) < MOST_FILES:
                with contextlib.suppress(OSError, SyntaxError, ValueError):
                    if os.path.isfile(file) and os.path.getsize(file) <= LARGEST_FILE:
                        self.texts[file] = decode_source(Path(file).read_bytes())
