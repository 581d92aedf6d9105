"""The user's files, read as early as possible: people edit them while a job runs."""

import contextlib
import os
import re
from collections.abc import Iterable
from importlib.util import decode_source
from pathlib import Path

LARGEST_FILE = 2 * 1024 * 1024
MOST_FILES = 5000
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|api_?key|access_?key|credentials?)[\"'\]]*"
_NAMED = re.compile(
    rf"(?i)({_SECRET_NAME} *(?:: *str *)?[=:,] *[\"'])([!#-&(-\[\]-z|~]{{8,}})(?=[\"'])"
)
_RANDOM = re.compile(
    r"([\"'][\w.-]{0,16}?)((?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20,})", re.ASCII
)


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
                        self.texts[file] = masked(decode_source(Path(file).read_bytes()))


def masked(text: str) -> str:
    """Strings that look like secrets become as many `x`, which keeps the columns."""
    for pattern in (_NAMED, _RANDOM):
        text = pattern.sub(lambda found: found[1] + "x" * len(found[2]), text)
    return text
