"""Everything known about a job at one moment. Any part may be missing."""

from enum import Enum

from msgspec import Struct

from whyhang.model.events import Event, Lane
from whyhang.model.process import Process


class Queue(Struct, frozen=True):
    """How far a device has got through one group's calls, by the backend's own count."""

    enqueued: int
    started: int  # -1 unless the backend times its calls
    completed: int


class Rank(Struct, frozen=True):
    number: int
    process: Process
    events: tuple[Event, ...] = ()  # the latest, oldest first
    counts: dict[Lane, int | None] = {}  # calls so far, None if forgotten; if unlisted, none
    quiet_for: float = 0.0  # seconds since its last progress
    blind: bool = False  # its probe has stopped, so calls may be missing
    moved_on: bool = False  # its process has since joined another world
    size: int = 0  # the world size that it asked for
    queues: dict[Lane, Queue] = {}  # for lanes that run on a device, where the backend tells


class Condition(str, Enum):
    RUNNING = "running"
    STALLED = "stalled"
    CRASHED = "crashed"
    FINISHED = "finished"


class World(Struct, frozen=True):
    """The ranks of one rendezvous. A sweep or a restart makes several, which are judged apart."""

    index: int
    size: int
    ranks: tuple[Rank, ...]
    condition: Condition = Condition.RUNNING
    address: str = ""
    attempt: int = 0


class Snapshot(Struct, frozen=True):
    worlds: tuple[World, ...]
    others: tuple[Process, ...] = ()  # launchers, loader workers, and ranks-to-be
    sources: dict[str, str] = {}  # by file, as the job loaded them
    libraries: dict[str, str] = {}  # for those that are a framework's, the path within it
    modules: dict[str, str] = {}  # the file of each of the user's modules
    program: str = ""  # the name of the command that started the job
    folder: str = ""  # paths are shown relative to this
    cells: dict[str, str] = {}  # a notebook's, oldest first: by file, what its front end calls each
