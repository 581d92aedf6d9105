"""Sees every collective, those of DDP's C++ reducer too, as a kernel on each c10d operator."""

import ctypes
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
from .guard import Guard, hide_frame
from .journal import Journal

_without_torch_function = torch._C.DisableTorchFunction
_MOST_UNWAITED = 4096  # DDP's calls are never waited for in Python, so the oldest are dropped


# A call's serial, its lane, the lane's digest before it, and whether the call itself waits.
Ticket = tuple[int, Lane, int, bool]


class Collectives:
    def __init__(
        self, journal: Journal, guard: Guard, groups: Groups, backwards: Backwards
    ) -> None:
        self._journal, self._guard = journal, guard
        self._groups, self._backwards = groups, backwards
        self._meta = torch._C.DispatchKey.Meta
        self._unwaited: dict[int, tuple[Ticket, ...]] = {}  # by the address of the Work
        self._coalesced: list[Ticket] = []

    def forget(self) -> None:
        self._unwaited.clear()

    def install(self) -> None:
        self._unbox_group, self._unbox_work = dist.ProcessGroup.unbox, dist.Work.unbox
        self._register_kernels()
        self._wrap_wait()
        self._wrap_coalescing()

    def _register_kernels(self) -> None:
        # The kernels last as long as this object does.
        self._library = torch.library.Library("c10d", "IMPL")
        for name, operator in wire.OPERATORS.items():
            if hasattr(torch.ops.c10d, name):
                overload = getattr(torch.ops.c10d, name).default
                kernel = self._kernel(overload, wire.Reader(operator, overload._schema))
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def _kernel(self, overload: Any, reader: wire.Reader) -> Callable[..., Any]:
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        redispatch = overload._handle.redispatch_boxed
        enter, leave, fail = (
            self._guard(self._enter),
            self._guard(self._leave),
            self._guard(self._fail),
        )

        def kernel(keyset: Any, *args: Any) -> Any:
            ticket = enter(reader, keyset, args)
            try:
                result = redispatch(keyset & below, *args)
            except BaseException as error:
                if ticket:
                    fail(ticket, reader, error)
                hide_frame(error)
                raise
            if ticket:
                leave(ticket, result)
            return result

        return kernel

    def _enter(self, reader: wire.Reader, keyset: Any, args: tuple[Any, ...]) -> Ticket | None:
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
        return serial, lane, digest_before, waits_itself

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
        serial, lane, _, waits_itself = ticket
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

    def _fail(self, ticket: Ticket, reader: wire.Reader, error: BaseException) -> None:
        serial, lane, digest_before, _ = ticket
        if reader.name == "monitored_barrier":
            self._journal.set_failed(serial, error)
            return
        # The backend refused the call, so the other ranks have nothing to pair with it.
        self._journal.set_state(serial, layout.REJECTED)
        lane.calls -= 1
        lane.digest = digest_before
        self._journal.count(lane.id, lane.calls)

    def _wrap_coalescing(self) -> None:
        """Calls in a batch have no Work of their own: one comes for all of them at its end."""
        original = dist.ProcessGroup._end_coalescing

        @self._guard
        def ended(work: Any) -> None:
            tickets, self._coalesced = tuple(self._coalesced), []
            if work is not None:
                self._remember(work, tickets)

        def _end_coalescing(self: Any, *args: Any, **kwargs: Any) -> Any:
            work = original(self, *args, **kwargs)
            ended(work)
            return work

        dist.ProcessGroup._end_coalescing = _end_coalescing

    def _wrap_wait(self) -> None:
        original = dist.Work.wait
        begin, end = self._guard(self._wait_begins), self._guard(self._wait_ends)

        # By this name and first argument, pybind11 knows not to call it again as an override.
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            tickets = begin(self, args[0] if args else kwargs.get("timeout")) or ()
            try:
                result = original(self, *args, **kwargs)
            except BaseException as error:
                end(tickets, error)
                hide_frame(error)
                raise
            end(tickets, None)
            return result

        dist.Work.wait = wait

    def _wait_begins(self, work: Any, timeout: Any) -> tuple[Ticket, ...]:
        tickets = self._unwaited.pop(_address(work), ()) if isinstance(work, dist.Work) else ()
        is_impatient = timeout is not None and _is_short(timeout)
        for serial, _, _, _ in tickets:
            if is_impatient:
                self._journal.set_impatient(serial)
            self._journal.set_state(serial, layout.AWAITED)
        return tickets

    def _wait_ends(self, tickets: tuple[Ticket, ...], error: BaseException | None) -> None:
        for serial, lane, _, _ in tickets:
            if error is not None:
                self._journal.set_failed(serial, error)
            elif lane.blocks_host:
                self._journal.set_state(serial, layout.DONE)


def _is_short(timeout: object) -> bool:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return isinstance(seconds, int | float) and 0 < seconds < layout.PATIENCE


def _address(work: Any) -> int:
    """Identifies a Work without holding it, which would keep its tensors alive.

    Python gets a new wrapper each time it sees a Work; pybind11 keeps the C++ pointer right after
    the wrapper's header. Were that to change, waits would go unrecognised and prove nothing.
    """
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value
