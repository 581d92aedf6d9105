"""Follows each call from its return to the wait for it, by the host or by a stream."""

import ctypes
from _thread import get_native_id
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import layout, wire
from .groups import Lane
from .hooks import Arguments, Keywords
from .journal import Journal
from .streams import Stream, Streams

_MOST_UNWAITED = 4096  # DDP's calls are never waited for in Python, so the oldest are dropped
_MOST_OUTPUTS = 16


class Ticket:
    """One call. Once that has returned, it holds no tensor."""

    __slots__ = ("before", "is_async", "lane", "op", "outputs", "serial", "stream")

    def __init__(self, op: str, lane: Lane) -> None:
        self.op, self.lane, self.before = op, lane, (lane.calls, lane.digest)
        self.serial, self.is_async = 0, True
        self.stream: Stream | None = None  # the caller's
        self.outputs: Any = None


Tickets = Sequence[Ticket]
Begun = tuple[Tickets, Stream | None]  # with the stream that waits for them


class Waits:
    def __init__(self, journal: Journal, streams: Streams) -> None:
        self._journal, self._streams = journal, streams
        self._meta = torch._C.DispatchKey.Meta
        self._unwaited: dict[int, Tickets] = {}  # by the address of a Work, or of an output's data
        self._inside: dict[int, list[Ticket]] = {}  # by thread, while C++ both calls and waits
        self._batches: dict[int, list[Ticket]] = {}

    def forget(self) -> None:
        self._unwaited, self._inside, self._batches = {}, {}, {}

    @property
    def batch(self) -> list[Ticket] | None:
        """The calls so far of the batch that this thread is making."""
        return self._batches.get(get_native_id()) if self._batches else None

    def issued(self, ticket: Ticket, work: Any) -> None:
        self._journal.set_state(ticket.serial, layout.ISSUED)
        outputs, ticket.outputs = ticket.outputs, None
        if self._inside and (inside := self._inside.get(get_native_id())) is not None:
            inside.append(ticket)
        elif work is not None:
            self._remember(_address(work), (ticket,))
            for tensor in wire.flatten(outputs)[:_MOST_OUTPUTS] if outputs is not None else ():
                self._remember(_storage(tensor), (ticket,))

    def queued(self, tickets: Tickets) -> None:
        """They run on the caller's own stream, so there is no wait."""
        last = tickets[-1]
        if last.stream:
            last.stream.tail = last.serial
            self._streams.mark(last.stream, layout.after(last.serial))
        self._set(tickets, layout.AWAITED)

    def expect(self, work: Any, ticket: Ticket) -> None:
        if work is not None:
            self._remember(_address(work), (ticket,))

    def _remember(self, address: int, tickets: Tickets) -> None:
        if len(self._unwaited) >= _MOST_UNWAITED:
            self._unwaited = dict(list(self._unwaited.items())[_MOST_UNWAITED // 2 :])
        self._unwaited[address] = tickets

    def _set(self, tickets: Tickets, state: int) -> None:
        for ticket in tickets:
            self._journal.set_state(ticket.serial, state)

    def batch_begins(self, *_: Any) -> None:
        self._batches[get_native_id()] = []

    def add_to_batch(self, ticket: Ticket) -> None:
        ticket.outputs = None
        self._batches[get_native_id()].append(ticket)
        self._journal.set_state(ticket.serial, layout.ISSUED)

    def batch_is_launched(self, *_: Any) -> Tickets:
        """Its calls start together at its end, where the host may wait for their connections."""
        tickets = self._batches.pop(get_native_id(), [])
        self._set(tickets, layout.ENTERED)
        return tickets

    def batch_ends(self, tickets: Tickets, work: Any) -> None:
        if work is None:
            self.queued(tickets)
        else:
            self._set(tickets, layout.ISSUED)
            self._remember(_address(work), tickets)

    def batch_fails(self, tickets: Tickets | None, error: BaseException) -> None:
        self.fails((tickets or (), None), error)

    def work_begins(self, arguments: Arguments, keywords: Keywords) -> Begun | None:
        work, timeout = arguments[0], arguments[1] if arguments[1:] else keywords.get("timeout")
        tickets = self._unwaited.pop(_address(work), ()) if isinstance(work, dist.Work) else ()
        for ticket in tickets if _is_short(timeout) else ():
            self._journal.set_impatient(ticket.serial)
        return self._begin(tickets)

    def tensor_begins(self, arguments: Arguments, _: Keywords) -> Begun | None:
        """A functional collective is waited for by its result."""
        keyset, tensor = arguments
        return (
            None
            if keyset.has(self._meta)
            else self._begin(self._unwaited.pop(_storage(tensor), ()))
        )

    def _begin(self, tickets: Tickets) -> Begun | None:
        if not tickets:
            return None
        self._set(tickets, layout.AWAITED)
        stream = self._streams.for_waiting_on(tickets[-1].stream)
        if stream:
            self._streams.awaited[get_native_id()] = tickets[-1].serial
            self._streams.queue_marked_wait(stream, tickets[-1].serial)
        return tickets, stream

    def ends(self, begun: Begun, _: Any) -> None:
        tickets, stream = begun
        if stream:
            self._streams.mark(stream, layout.after(self._journal.head))
            self._streams.host_goes_on()
        elif tickets[0].lane.blocks_host:
            self._set(tickets, layout.DONE)

    def fails(self, begun: Begun | None, error: BaseException) -> None:
        self._streams.host_goes_on()
        for ticket in begun[0] if begun else ():
            self._journal.set_failed(ticket.serial, error)

    def inside_begins(self, *_: Any) -> bool:
        """Around a function of torch's C++ that waits for all the calls that it makes."""
        self._inside[get_native_id()] = []
        return True

    def inside_ends(self, *_: Any) -> None:
        tickets = self._inside.pop(get_native_id(), [])
        if tickets and (stream := self._streams.for_waiting_on((last := tickets[-1]).stream)):
            self._streams.queue_wait(stream, last.serial, layout.before(last.serial))
            self._streams.mark(stream, layout.after(self._journal.head))
        for ticket in tickets:
            self._set([ticket], layout.DONE if ticket.lane.blocks_host else layout.AWAITED)

    def inside_fails(self, *_: Any) -> None:
        self._inside.pop(get_native_id(), None)


def _is_short(timeout: object) -> bool:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return isinstance(seconds, int | float) and 0 < seconds < layout.PATIENCE


def _storage(tensor: Any) -> int:
    with torch._C.DisableTorchFunction():
        return int(torch._C._storage_address(tensor)) if torch._C._has_storage(tensor) else 0


def _address(work: Any) -> int:
    """Identifies a Work without holding it, which would keep its tensors alive.

    Python gets a new wrapper each time it sees a Work; pybind11 keeps the C++ pointer right after
    the wrapper's header. Were that to change, waits would go unrecognised and prove nothing.
    """
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value
