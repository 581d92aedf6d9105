"""Hooks the making and ending of process groups, which the dispatcher never sees."""

import collections
import inspect
import itertools
import os
import sys
import time
import weakref
import zlib
from _thread import get_native_id
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

from . import layout
from .files import user_modules
from .hooks import Arguments, Keywords
from .journal import Journal


class Lane:
    __slots__ = ("blocks_host", "calls", "digest", "id")

    def __init__(self, lane_id: int, backend: str) -> None:
        self.id = lane_id
        self.blocks_host = backend in layout.HOST_BLOCKING
        self.calls = self.digest = 0


Route = tuple[Lane, int, int]  # for calls of one kind: their lane, form note and checksum


class Group:
    """What the journal needs of a process group. It holds no reference to the group itself."""

    def __init__(self, note: int, members: list[int], me: int, timeout: float) -> None:
        self.note, self.members, self.me = note, members, me
        self.impatient = timeout < layout.PATIENCE
        self.backends: dict[str, str] = {}  # by device type
        self.lanes: dict[tuple[str, str, int], Lane] = {}  # by backend, what it carries, and peer
        self.routes: dict[object, Route] = {}


Begun = tuple[int, Group | None]  # the serial of the event, and the group that is being made
_READ = (
    "init_process_group",
    "_new_process_group_helper",
    "destroy_process_group",
    "_set_pg_timeout",
)


class Groups:
    def __init__(self, journal: Journal, on_init: Callable[[], None]) -> None:
        self._journal, self._on_init = journal, on_init
        self._lane_ids = itertools.count(1)
        self.forget()

    def forget(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
        self._made: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._world = 0
        self._rank = -1

    def of(self, process_group: Any) -> Group | None:
        known = self._known.get(process_group)
        if known is None and self._world and process_group in self._c10d._world.pg_group_ranks:
            # Made by a way that has no hook, such as split_group.
            members = list(self._c10d._world.pg_group_ranks[process_group])
            known = self._adopt(process_group, self._announce(members, layout.PATIENCE))
        return known

    def open_lane(self, group: Group, key: tuple[str, str, int], queue: int = -1) -> Lane:
        backend, carries, peer = key
        lane = Lane(next(self._lane_ids), backend)
        self._journal.note(
            "lane",
            lane=lane.id,
            group=group.note,
            backend=backend,
            carries=carries,
            peer=peer,
            queue=queue,
        )
        group.lanes[key] = lane
        return lane

    def learn(self, c10d: Any) -> None:
        """Before its functions are hooked."""
        self._c10d = c10d
        functions = ((name, getattr(c10d, name, None)) for name in _READ)
        self._signatures = {name: inspect.signature(each) for name, each in functions if each}

    def _given(self, name: str, arguments: Arguments, keywords: Keywords) -> Keywords:
        """By name. Of a call that torch is about to refuse, those that can be told."""
        return dict(zip(self._signatures[name].parameters, arguments, strict=False)) | keywords

    def ends(self, begun: Begun, made: Any) -> None:
        serial, group = begun
        if group is not None and made[0] not in self._known:
            self._adopt(made[0], group)
        self._journal.set_state(serial, layout.DONE)

    def fails(self, begun: Begun | None, error: BaseException) -> None:
        self._journal.set_failed(begun[0] if begun else 0, error)

    def init_begins(self, arguments: Arguments, keywords: Keywords) -> Begun:
        given = self._given("init_process_group", arguments, keywords)
        if self._c10d.is_initialized():
            return 0, None  # torch is about to refuse
        self.forget()
        if "fake" in str(given.get("backend")):
            return 0, None
        self._journal.open_ring()
        address, self._rank, size = _rendezvous(given)
        timeout = given.get("timeout")
        self._world = self._journal.note(
            "world",
            address=address,
            rank=self._rank,
            size=size,
            time=time.monotonic(),
            attempt=_number(os.environ.get("TORCHELASTIC_RESTART_COUNT"), 0),
            since=self._journal.head + 1,
        )
        modules = user_modules()
        self._journal.note_once(tuple(modules), "modules", files=modules)
        self._on_init()
        serial = self._journal.mark(layout.INIT, layout.ENTERED, self._world)
        if isinstance(timeout, timedelta) and timeout.total_seconds() < layout.PATIENCE:
            self._journal.set_impatient(serial)
        return serial, None

    def group_begins(self, arguments: Arguments, keywords: Keywords) -> Begun:
        given = self._given("_new_process_group_helper", arguments, keywords)
        members = [int(member) for member in given["global_ranks_in_group"]]
        seconds = given["timeout"].total_seconds() if given.get("timeout") else layout.PATIENCE
        if not self._world or "fake" in str(given["backend"]):
            return 0, None
        if not members:
            if given["group_size"] < 0:
                return 0, None  # MPI tells the rank only once the group exists
            return 0, self._announce(list(range(given["group_size"])), seconds, given["group_rank"])
        if self._rank not in members:
            return 0, None
        group = self._announce(members, seconds)
        lane = self.open_lane(group, ("store", "creation", -1))
        form = self._journal.note_once("new_group", "form", op="new_group")
        self._journal.count(lane.id, 1)
        serial = self._journal.write(
            layout.ENTERED, group.impatient, layout.CALL, get_native_id(), self._journal.stack(),
            form, (lane.id, 0, 0, 0, 0, -1, 0),
        )  # fmt: skip
        return serial, group

    def _announce(self, members: list[int], timeout: float, rank: int | None = None) -> Group:
        if rank is not None:
            self._rank = rank
        index = self._made[tuple(members)]
        self._made[tuple(members)] += 1
        note = self._journal.note(
            "group", world=self._world, members=members, index=index, rank=self._rank
        )
        return Group(note, members, members.index(self._rank), timeout)

    def _adopt(self, process_group: Any, group: Group) -> Group:
        config = self._c10d._world.pg_backend_config.get(process_group, "")
        group.backends = dict(pair.split(":") for pair in config.split(",") if ":" in pair)
        self._known[process_group] = group
        return group

    def destroy_begins(self, arguments: Arguments, keywords: Keywords) -> Begun:
        given = self._given("destroy_process_group", arguments, keywords)
        whole_world = given.get("group") in (None, self._c10d.GroupMember.WORLD)
        if not whole_world or not self._world or not self._c10d.is_initialized():
            return 0, None
        if (error := sys.exc_info()[1]) is not None:
            self._journal.mark_raised(error, "handled")
        return self._journal.mark(layout.DESTROY, layout.ENTERED), None

    def timeout_changes(self, arguments: Arguments, keywords: Keywords) -> Begun:
        given = self._given("_set_pg_timeout", arguments, keywords)
        process_group = given.get("group") or self._c10d.GroupMember.WORLD
        if process_group in self._known:
            self._known[process_group].impatient = (
                given["timeout"].total_seconds() < layout.PATIENCE
            )
        return 0, None


def _rendezvous(given: dict[str, Any]) -> tuple[str, int, int]:
    """Where this process goes to meet the others, as which rank, and of how many.

    The host is left out of the address, since ranks may spell one host in different ways.
    """
    rank, size = _number(given.get("rank"), -1), _number(given.get("world_size"), -1)
    store = given.get("store")
    if store is not None:
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if hasattr(store, "port"):
            return f"port {store.port}", rank, size
        return _file_address(getattr(store, "path", "")), rank, size
    url = urlparse(str(given.get("init_method") or "env://"))
    query = {name: values[0] for name, values in parse_qs(url.query).items()}
    if rank < 0:
        rank = _number(query.get("rank", os.environ.get("RANK")), -1)
    if size < 0:
        size = _number(query.get("world_size", os.environ.get("WORLD_SIZE")), -1)
    if url.scheme == "file":
        return _file_address(url.path), rank, size
    port = os.environ.get("MASTER_PORT") if url.scheme == "env" else url.netloc.rpartition(":")[2]
    return f"port {_number(port, 0)}", rank, size


def _file_address(path: str) -> str:
    # A checksum, since a path is a string from the user's variables.
    return f"file {zlib.crc32(os.fsencode(os.path.realpath(path))):08x}"


def _number(given: Any, default: int) -> int:
    try:
        return int(given)
    except (TypeError, ValueError):
        return default
