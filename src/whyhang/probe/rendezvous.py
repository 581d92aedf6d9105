"""Where a process goes to meet the others, as which rank, and of how many."""

import os
import weakref
import zlib
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlparse

from .hooks import Arguments, Keywords


class Place(NamedTuple):
    address: str  # without the host, which ranks may spell in different ways
    prefix: str  # tells apart the worlds that share one store
    rank: int
    size: int


class Stores:
    def __init__(self) -> None:
        self._prefixes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def prefix_is_added(self, arguments: Arguments, _: Any) -> None:
        """A PrefixStore does not tell its prefix later."""
        if len(arguments) == 3:
            made, prefix, store = arguments
            self._prefixes[made] = _checksum(f"{self._prefixes.get(store, '')}/{prefix}")

    def place_of(self, given: Keywords) -> Place:
        """By the arguments of init_process_group."""
        rank, size = number(given.get("rank"), -1), number(given.get("world_size"), -1)
        if (store := given.get("store")) is not None:
            prefix = self._prefixes.get(store, "")
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            if hasattr(store, "port"):
                return Place(f"port {store.port}", prefix, rank, size)
            return Place(_file_address(getattr(store, "path", "")), prefix, rank, size)
        url = urlparse(str(given.get("init_method") or "env://"))
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if rank < 0:
            rank = number(query.get("rank", os.environ.get("RANK")), -1)
        if size < 0:
            size = number(query.get("world_size", os.environ.get("WORLD_SIZE")), -1)
        if url.scheme == "file":
            return Place(_file_address(url.path), "", rank, size)
        port = (
            os.environ.get("MASTER_PORT") if url.scheme == "env" else url.netloc.rpartition(":")[2]
        )
        return Place(f"port {number(port, 0)}", "", rank, size)


def _file_address(path: str) -> str:
    return f"file {_checksum(os.path.realpath(path))}"


def _checksum(text: str) -> str:
    """In place of a string from the user's variables."""
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def number(given: Any, default: int) -> int:
    try:
        return int(given)
    except (TypeError, ValueError):
        return default
