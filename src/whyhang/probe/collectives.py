"""Sees every collective, those of DDP's C++ reducer too, as a kernel on each c10d operator."""

import functools
import sys
import zlib
from _thread import get_native_id
from typing import Any

import torch
import torch.distributed as dist

from . import backends, layout, wire
from .backward import Backwards
from .groups import Group, Groups, Route
from .guard import Guard, is_the_jobs
from .hooks import Arguments, Hook, Keywords, around
from .journal import Journal, state_after
from .streams import Streams
from .waits import Ticket, Waits

_without_torch_function = torch._C.DisableTorchFunction


class Collectives:
    def __init__(
        self, journal: Journal, groups: Groups, streams: Streams, waits: Waits, backwards: Backwards
    ) -> None:
        self._journal, self._groups, self._streams = journal, groups, streams
        self._waits, self._backwards = waits, backwards
        self._meta = torch._C.DispatchKey.Meta
        self._waits_on_the_host = False

    def register_kernels(self, guard: Guard) -> list[str]:
        """Returns the operators that this release has."""
        self._guard = guard
        self._unbox_group, self._unbox_work = dist.ProcessGroup.unbox, dist.Work.unbox
        hooks, waits = [], self._waits
        for name in filter(functools.partial(hasattr, torch.ops.c10d), wire.OPERATORS):
            reader = wire.Reader(name, getattr(torch.ops.c10d, name).default._schema)
            enter = functools.partial(self._enter, reader)
            hooks.append(Hook(f"c10d::{name}", guard, enter, self._leave, self._fail))
        functional = "_c10d_functional::wait_tensor"
        hooks.append(Hook(functional, guard, waits.tensor_begins, waits.ends, waits.fails))
        self._libraries = list(map(_register, hooks))  # the kernels last as long as these do
        return [hook.target for hook in hooks]

    def _enter(self, reader: wire.Reader, arguments: Arguments, _: Keywords) -> Ticket | None:
        if arguments[0].has(self._meta):
            return None  # traced with fake tensors, often on one rank alone
        args, journal = reader.complete(arguments[1:]), self._journal
        process_group = self._unbox_group(args[reader.group])
        group = self._groups.of(process_group)
        if group is None:
            journal.mark(layout.FOREIGN, layout.DONE)
            return None
        own = wire.flatten(args[reader.own])
        peer = -1 if reader.peer is None else args[reader.peer]
        if not own or not -1 <= peer < len(group.members):
            return None  # the backend is about to refuse
        peer = group.members[peer] if peer >= 0 else peer
        batch = self._waits.batch
        kind: tuple[Any, ...]
        with _without_torch_function():
            device = own[0].device
            kind = (reader, device, own[0].dtype, reader.reduce_op(args), peer, batch is not None)
            elements = own[0].numel() if len(own) == 1 else sum([each.numel() for each in own])
            size = reader.size(args, own, len(group.members), group.me)
            pieces = reader.pieces(args, own) if device.type == "cuda" else 0
        if reader.device_ids is not None:
            kind += (bool(args[reader.device_ids]),)
        route = group.routes.get(kind) or self._route(process_group, group, kind)
        lane, ticket = route.lane, Ticket(reader.name, route.lane)
        if route.is_on_gpu:
            if self._streams.is_capturing():
                journal.note_feature(layout.CAPTURES)
                return None  # nothing runs until the graph is replayed
            ticket.stream = self._streams.current(device.index)
        if (error := sys.exc_info()[1]) is not None:
            journal.mark_raised(error, "handled")
        if reader.name in wire.REDUCTIONS:
            self._backwards.models.reduced += elements
        ticket.is_async = reader.is_async is None or args[reader.is_async]
        ticket.outputs = args[0] if ticket.is_async else None
        is_empty = elements == size == 0 and reader.may_be_empty
        flags = self._flags(ticket, group, is_empty)
        if reader.timeout is not None and 0 < args[reader.timeout] < layout.PATIENCE * 1000:
            flags |= layout.IMPATIENT

        position = lane.calls
        if not flags & layout.DROPPED:
            agreed = 0 if reader.name == "all_to_all" else size
            checksum = 0 if is_empty else route.checksum
            lane.calls += 1
            lane.digest = hash((lane.digest, checksum, agreed, peer)) & 0xFFFFFFFF
        tag = pieces * route.is_on_gpu if reader.tag is None else args[reader.tag] & 0x7FFFFFFF
        thread, stack = self._backwards.caller() or (get_native_id(), journal.stack())
        stream, first = ticket.stream, batch[0].serial if batch else 0
        call = (lane.id, position, lane.digest, elements, size, peer, tag)
        ticket.serial = journal.write(
            layout.ENTERED, flags, layout.CALL, thread, stack, route.form,
            (*call, stream.id if stream else 0, first),
        )  # fmt: skip
        journal.count(lane.id, lane.calls)
        if stream and not batch:
            self._streams.mark(stream, layout.before(ticket.serial))
        return ticket

    @staticmethod
    def _flags(ticket: Ticket, group: Group, is_empty: bool) -> int:
        flags = layout.IMPATIENT if group.impatient else 0
        if ticket.lane.blocks_host:
            return flags
        if not ticket.is_async and backends.RUNS_ON_CALLERS_STREAM:
            flags |= layout.ON_STREAM
        if not ticket.lane.communicator.is_built:
            flags |= layout.CONNECTS | (layout.IMPATIENT if group.store_is_impatient else 0)
        return flags | layout.DROPPED if is_empty and ticket.stream else flags

    def _route(self, process_group: Any, group: Group, kind: tuple[Any, ...]) -> Route:
        reader, device, dtype, reduce_op, peer, is_batched, *names_device = kind
        op, name = reader.name, str(dtype).removeprefix("torch.")
        backend = backends.of(process_group, device, group.recorded_as)
        self._waits_on_the_host = backends.waits_on_the_host()
        if backend.unknown:
            self._journal.note_feature(layout.BACKEND + backend.unknown)
        is_on_gpu = backend.name == "nccl" and device.type == "cuda"
        channel = 0  # also for a barrier that leaves it to the backend to pick the GPU
        if is_on_gpu and reader.tag is not None and backend.pairs_apart and not is_batched:
            channel = layout.OWN_CHANNEL
        elif is_on_gpu and names_device != [False]:
            channel = group.devices.setdefault(device.index, len(group.devices))
        carries, end = ("collectives", -1) if reader.tag is None else (op, peer)
        key = (backend.name, carries, end, channel)
        lane = group.lanes.get(key) or self._groups.open_lane(group, key, backend.queue)
        lane.communicator.is_built |= backend.is_connected and channel == 0
        fields = {"op": op, "dtype": name, "reduce_op": reduce_op, "device": str(device)}
        form = self._journal.note_once(tuple(fields.values()), "form", **fields)
        must_match = f"{op} {name} {reduce_op}" if op in wire.REDUCTIONS else op
        group.routes[kind] = Route(lane, form, zlib.crc32(must_match.encode()), is_on_gpu)
        return group.routes[kind]

    def _leave(self, ticket: Ticket, result: Any) -> None:
        ticket.lane.communicator.is_built = True
        if result is None:  # monitored_barrier, which waits inside the call
            self._journal.set_state(ticket.serial, layout.DONE)
        elif self._waits.batch is not None and not ticket.lane.blocks_host:
            self._waits.add_to_batch(ticket)
        elif ticket.is_async or ticket.lane.blocks_host or not backends.RUNS_ON_CALLERS_STREAM:
            self._waits.issued(ticket, self._work_in(result))
            self._backwards.issued(ticket)
        else:
            self._waits.queued([ticket])
            if ticket.op == "barrier" or self._waits_on_the_host:
                # ProcessGroupNCCL2 holds the host in the wait for this, and not in the call.
                self._waits.expect(self._work_in(result), ticket)

    def _work_in(self, result: Any) -> Any:
        return self._unbox_work(result[-1] if type(result) is tuple else result)

    def _fail(self, ticket: Ticket | None, error: BaseException) -> None:
        if is_the_jobs(error):
            self._guard.switch_off()  # it came at any moment, so nothing tells if the call was made
        elif ticket is None:
            return
        elif ticket.op == "monitored_barrier" or state_after(error) == layout.TIMED_OUT:
            self._journal.set_failed(ticket.serial, error)
        else:  # the backend refused the call, so the other ranks have nothing to pair with it
            self._journal.set_state(ticket.serial, layout.REJECTED)
            ticket.lane.calls, ticket.lane.digest = ticket.before
            self._journal.count(ticket.lane.id, ticket.lane.calls)


def _register(hook: Hook) -> Any:
    space, _, name = hook.target.partition("::")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    redispatch = getattr(getattr(torch.ops, space), name).default._handle.redispatch_boxed

    def go_on(keyset: Any, *args: Any) -> Any:
        return redispatch(keyset & below, *args)

    library = torch.library.Library(space, "IMPL")
    library.impl(
        name, around(go_on, hook, name, is_traced=False), "BackendSelect", with_keyset=True
    )
    return library
