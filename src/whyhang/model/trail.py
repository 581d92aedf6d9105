"""Which lines of the user's own code a rank has run."""

from enum import Enum

from msgspec import Struct

EVENT = 2**31  # an entry from here on is this plus the serial of one of the rank's events


class Step(str, Enum):
    LINE = "line"
    ENTER = "enter"  # a function, or a generator again; the line is its first
    LEAVE = "leave"
    RAISE = "raise"  # in each function that the exception gets to


class Site(Struct, frozen=True, array_like=True):
    step: Step
    file: str
    line: int
    type: str  # of an exception
    count: int  # since the rank began
    is_muted: bool  # it ran too often, so it has not been recorded since
    first_batch: int  # the loader's batch and the optimizer steps at its first run
    first_steps: int


class Trail(Struct, frozen=True):
    thread: int  # the one that it follows
    sites: dict[int, Site]
    entries: bytes  # the latest, oldest first, as an array of type I: a site's number, or an event
