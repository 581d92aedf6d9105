"""Sees every collective, those of DDP's C++ reducer too, as a kernel on each c10d operator."""

import ctypes
import functools
import sys
import zlib
from _thread import get_native_id
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import layout, queues, wire
from .backward import Backwards
from .groups import Group, Groups, Lane, Route
from .guard import Guard
from .hooks import Arguments, Hook, Keywords, around
from .journal import Journal

_without_torch_function = torch._C.DisableTorchFunction
_MOST_UNWAITED = 4096  # DDP's calls are never waited for in Python, so the oldest are dropped


# A call's serial, its lane, the lane's digest before it, whether the call itself waits, and its op.
Ticket = tuple[int, Lane, int, bool, str]


class Collectives:
    def __init__(self, journal: Journal, groups: Groups, backwards: Backwards) -> None:
        self._journal, self._groups, self._backwards = journal, groups, backwards
        self._meta = torch._C.DispatchKey.Meta
        self._unwaited: dict[int, tuple[Ticket, ...]] = {}  # by the address of the Work
        self._coalesced: list[Ticket] = []

    def forget(self) -> None:
        self._unwaited.clear()

    def register_kernels(self, guard: Guard) -> list[str]:
        """Returns the operators that this release has."""
        self._unbox_group, self._unbox_work = dist.ProcessGroup.unbox, dist.Work.unbox
        # The kernels last as long as this object does.
        self._library = torch.library.Library("c10d", "IMPL")
        names = [name for name in wire.OPERATORS if hasattr(torch.ops.c10d, name)]
        for name in names:
            overload = getattr(torch.ops.c10d, name).default
            enter = functools.partial(self._enter, wire.Reader(name, overload._schema))
            hook = Hook(name, guard, enter, self._leave, self._fail)
            kernel = around(_below_the_probe(overload), hook, name, is_traced=False)
            self._library.impl(name, kernel, "BackendSelect", with_keyset=True)
        return [f"c10d::{name}" for name in names]

    def _enter(self, reader: wire.Reader, arguments: Arguments, _: Keywords) -> Ticket | None:
        keyset, args = arguments[0], arguments[1:]
        if keyset.has(self._meta):
            return None  # traced with fake tensors, often on one rank alone
        process_group = self._unbox_group(args[reader.group])
        group = self._groups.of(process_group)
        args = reader.complete(args)
        own = wire.flatten(args[reader.own])
        peer = -1 if reader.peer is None else args[reader.peer]
        if group is None or not own or not -1 <= peer < len(group.members):
            return None  # not a group of this rank's, or the backend is about to refuse
        peer = group.members[peer] if peer >= 0 else peer
        with _without_torch_function():
            first = own[0]
            kind = (reader, first.device, first.dtype, reader.reduce_op(args), peer)
            elements = first.numel() if len(own) == 1 else sum([each.numel() for each in own])
            size = reader.size(args, own, len(group.members), group.me)
        lane, form, checksum = group.routes.get(kind) or self._route(process_group, group, kind)
        journal = self._journal
        if (error := sys.exc_info()[1]) is not None:
            journal.mark_raised(error, "handled")
        timeout = -1 if reader.timeout is None else args[reader.timeout]
        impatient = group.impatient or 0 < timeout < layout.PATIENCE * 1000
        thread, stack = self._backwards.caller() or (get_native_id(), journal.stack())

        if reader.name in wire.REDUCTIONS:
            self._backwards.models.reduced += elements
        position, digest_before = lane.calls, lane.digest
        agreed = 0 if reader.name == "all_to_all" else size
        lane.calls += 1
        lane.digest = hash((digest_before, checksum, agreed, peer)) & 0xFFFFFFFF
        tag = 0 if reader.tag is None else args[reader.tag] & 0x7FFFFFFF
        serial = journal.write(
            layout.ENTERED, impatient, layout.CALL, thread, stack, form,
            (lane.id, position, lane.digest, elements, size, peer, tag),
        )  # fmt: skip
        journal.count(lane.id, lane.calls)
        waits_itself = reader.is_async is not None and not args[reader.is_async]
        return serial, lane, digest_before, waits_itself, reader.name

    def _route(self, process_group: Any, group: Group, kind: tuple[Any, ...]) -> Route:
        reader, device, dtype, reduce_op, peer = kind
        op, name = reader.name, str(dtype).removeprefix("torch.")
        backend = group.backends.get(device.type, "unknown")
        key = (backend, "collectives", -1) if reader.tag is None else (backend, op, peer)
        lane = group.lanes.get(key)
        if lane is None:
            lane = self._groups.open_lane(group, key, queues.id_of(process_group, device, backend))
        fields = {"op": op, "dtype": name, "reduce_op": reduce_op, "device": str(device)}
        form = self._journal.note_once(tuple(fields.values()), "form", **fields)
        must_match = f"{op} {name} {reduce_op}" if op in wire.REDUCTIONS else op
        group.routes[kind] = lane, form, zlib.crc32(must_match.encode())
        return group.routes[kind]

    def _leave(self, ticket: Ticket, result: Any) -> None:
        serial, lane, _, waits_itself, _ = ticket
        if result is None:  # monitored_barrier, which waits inside the call
            self._journal.set_state(serial, layout.DONE)
            return
        if waits_itself and not lane.blocks_host:
            # Queued on the caller's own stream, and the Work is null.
            self._journal.set_state(serial, layout.AWAITED)
            return
        self._journal.set_state(serial, layout.ISSUED)
        self._backwards.issued(serial, lane.blocks_host)
        work = self._unbox_work(result[-1] if type(result) is tuple else result)
        if work is not None:
            self._remember(work, (ticket,))
        elif len(self._coalesced) < _MOST_UNWAITED:
            self._coalesced.append(ticket)

    def _remember(self, work: Any, tickets: tuple[Ticket, ...]) -> None:
        if len(self._unwaited) >= _MOST_UNWAITED:
            self._unwaited = dict(list(self._unwaited.items())[_MOST_UNWAITED // 2 :])
        self._unwaited[_address(work)] = tickets

    def _fail(self, ticket: Ticket | None, error: BaseException) -> None:
        if ticket is None:
            return
        serial, lane, digest_before, _, op = ticket
        if op == "monitored_barrier":
            self._journal.set_failed(serial, error)
            return
        # The backend refused the call, so the other ranks have nothing to pair with it.
        self._journal.set_state(serial, layout.REJECTED)
        lane.calls -= 1
        lane.digest = digest_before
        self._journal.count(lane.id, lane.calls)

    def batch_ends(self, _: Arguments, work: Any) -> None:
        """Calls in a batch have no Work of their own: one comes for all of them at its end."""
        tickets, self._coalesced = tuple(self._coalesced), []
        if work is not None:
            self._remember(work, tickets)

    def wait_begins(self, arguments: Arguments, keywords: Keywords) -> tuple[Ticket, ...]:
        work, timeout = arguments[0], arguments[1] if arguments[1:] else keywords.get("timeout")
        tickets = self._unwaited.pop(_address(work), ()) if isinstance(work, dist.Work) else ()
        is_impatient = timeout is not None and _is_short(timeout)
        for serial, *_ in tickets:
            if is_impatient:
                self._journal.set_impatient(serial)
            self._journal.set_state(serial, layout.AWAITED)
        return tickets

    def wait_ends(self, tickets: tuple[Ticket, ...], _: Any) -> None:
        for serial, lane, *_ in tickets:
            if lane.blocks_host:
                self._journal.set_state(serial, layout.DONE)

    def wait_fails(self, tickets: tuple[Ticket, ...] | None, error: BaseException) -> None:
        for serial, *_ in tickets or ():
            self._journal.set_failed(serial, error)


def _below_the_probe(overload: Any) -> Callable[..., Any]:
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    redispatch = overload._handle.redispatch_boxed
    return lambda keyset, *args: redispatch(keyset & below, *args)


def _is_short(timeout: object) -> bool:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return isinstance(seconds, int | float) and 0 < seconds < layout.PATIENCE


def _address(work: Any) -> int:
    """Identifies a Work without holding it, which would keep its tensors alive.

    Python gets a new wrapper each time it sees a Work; pybind11 keeps the C++ pointer right after
    the wrapper's header. Were that to change, waits would go unrecognised and prove nothing.
    """
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value
