"""The journal's format, shared by the probe that writes it and the readers in `evidence`.

In the journal folder, each process that imports torch keeps

- `NAME.notes`: JSON lines, for what is said once, such as a stack, a group or an exception;
- `NAME.ring`, once it is a rank: a header, each lane's count, and its latest events.

A lane is a sequence of calls that pair up in order: a group's collectives on one backend, or the
sends or the receives between two of its members. A note is written before any record that refers
to it. `control` holds the watcher's request for live stacks, and `PID.answer` a process's reply.
"""

import struct
from typing import NamedTuple

VERSION = 1
FOLDER_VARIABLE = "WHYHANG_JOURNAL"

NOTES, RING, ANSWER = ".notes", ".ring", ".answer"
DEAF = ".deaf"  # after its pid: the process has a handler of its own for SIGURG
CONTROL = "control"
DUMPS = "dumps"  # where faulthandler writes the stack of a thread that got SIGURG
SOURCES = "sources.json"  # the watcher's copy of the user's files, by path
HOSTS = "hosts"  # a folder with an empty file for each pid that has called whyhang.watch()
CAUGHT_UP = "\0\n"  # the watcher tells a notebook that it has said all that it has to

# control: the request's number, and whether all processes are to answer, with their variables.
REQUEST = struct.Struct("<I?")

# The number of records written so far, and whether the probe has stopped seeing collectives.
HEADER = struct.Struct("<Q?7x")
HEAD = struct.Struct("<Q")
BLIND_AT = 8

# A lane's id and its number of calls, which outlast the records. Lane n has slot n % LANE_SLOTS.
LANE = struct.Struct("<QQ")
LANE_SLOTS = 2048
LANES_AT = HEADER.size


class Record(NamedTuple):
    serial: int  # from 1; record n has slot n % RECORD_SLOTS
    state: int
    impatient: int  # 1 if the call or its wait gives up within PATIENCE
    kind: int
    thread: int
    stack: int
    time: float  # the host's monotonic clock
    detail: int  # a call's `form` note, a batch's number, or the note of another event
    lane: int
    position: int
    digest: int  # rolls over what must match in the lane's calls so far
    elements: int
    size: int  # the bytes that all members must agree on, or an all-to-all's balance
    peer: int  # the root or the other end, as a rank of the world; -1 for none or any
    tag: int
    commit: int  # the serial again, written last: a record whose ends differ is torn


RECORD = struct.Struct("<QBBBxIIdIIQIqqiiQ")
RECORD_SLOTS = 16384
RECORDS_AT = LANES_AT + LANE_SLOTS * LANE.size
STATE_AT, IMPATIENT_AT = 8, 9
RING_SIZE = RECORDS_AT + RECORD_SLOTS * RECORD.size

# A record's kind and state are indices into these.
KINDS = ("call", "init", "destroy", "batch", "forward", "forward-end", "backward", "step",
         "unused", "wrap", "raised", "replay")  # fmt: skip
CALL, INIT, DESTROY, BATCH, FORWARD, FORWARD_END, BACKWARD, STEP, UNUSED, WRAP, RAISED, REPLAY = (
    range(len(KINDS))
)
STATES = ("entered", "issued", "awaited", "done", "failed", "timed-out", "rejected", "exhausted")
ENTERED, ISSUED, AWAITED, DONE, FAILED, TIMED_OUT, REJECTED, EXHAUSTED = range(len(STATES))

PATIENCE = 120.0  # seconds; a wait that gives up sooner is taken to be planned
BALANCE_MODULUS = 2**61 - 1  # an all-to-all's balances sum to 0 modulo this if its splits match
HOST_BLOCKING = ("gloo", "mpi")  # backends whose wait() returns only when the call is complete
