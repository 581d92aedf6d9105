"""A rank's trail from one of its events on, with a key for each time that it passed a line.

Two ranks have the same key where they pass a line in the same turn of each loop around it, called
in the same way from lines for which that holds too.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from whyhang.model.code import Frame, Stack, passes_through
from whyhang.model.events import Event
from whyhang.model.process import Raised
from whyhang.model.snapshot import Rank
from whyhang.model.trail import EVENT, Site, Step, Trail
from whyhang.source import budget, lines
from whyhang.source.lines import Head
from whyhang.source.project import Project

Place = tuple[str, int]  # a file and a line


class Entries:
    """A trail, with the events that belong to its thread."""

    def __init__(self, rank: Rank, trail: Trail) -> None:
        self.sites, self.numbers = trail.sites, array("I", trail.entries)
        self.events = {
            EVENT + event.serial % EVENT: event
            for event in rank.events
            if event.thread == trail.thread or passes_through(event.stack, "torch/autograd/")
        }
        self.muted = {(site.file, site.line) for site in self.sites.values() if site.is_muted}
        self._indices = {n: at for at, n in enumerate(self.numbers) if n in self.events}

    def index(self, event: Event) -> int | None:
        return self._indices.get(EVENT + event.serial % EVENT)

    def counts_at(self, index: int) -> Counter[Place]:
        """How often each line had run by then, since the rank began."""
        later, counts = Counter(self.numbers[index + 1 :]), Counter[Place]()
        for number, site in self.sites.items():
            if site.step is Step.LINE:
                counts[site.file, site.line] += site.count - later[number]
        return counts

    def caught_at(self, handler: Place, since: Event) -> Raised | None:
        """The exception that led to this line, if it has run since."""
        first = None
        for site in filter(None, map(self.sites.get, self.numbers[self.index(since) or 0 :])):
            if site.step is Step.RAISE and not (first and first.type == site.type):
                first = site
            elif first and site.step is Step.LINE and (site.file, site.line) == handler:
                return Raised(first.type, (Frame(first.file, "", None, first.line),))
        return None


@dataclass
class _Call:
    """A function that is running."""

    key: int
    line: int = 0
    line_key: int = 0
    loops: tuple[Head, ...] = ()
    turns: tuple[int, ...] = ()
    callees: dict[Place, int] = field(default_factory=dict)  # of this line, and how often

    def go_to(self, line: int, loops: tuple[Head, ...]) -> int:
        if loops is not self.loops and loops != self.loops:
            kept = dict(zip(self.loops, self.turns, strict=True))
            self.turns = tuple(kept.get(loop, 0) for loop in loops)
        for at, loop in enumerate(loops[-2:], max(len(loops) - 2, 0)):
            if self.line in loop.lines and line not in loop.lines:
                self.turns = (*self.turns[:at], self.turns[at] + 1, *self.turns[at + 1 :])
        # Python comes back to the first line of a `with` block or of a long statement.
        self.line_key = hash((self.key, line, line <= self.line, self.turns))
        self.line, self.loops, self.callees = line, loops, {}
        return self.line_key

    def call(self, function: Place) -> _Call:
        count = self.callees[function] = self.callees.get(function, 0) + 1
        return _Call(hash((self.line_key, function, count)))


class Walk:
    def __init__(
        self, project: Project, entries: Entries, span: range, start: Stack, muted: set[Place]
    ) -> None:
        """`start` is the user's frames at the first of the entries in `span`."""
        self.entries = entries
        self.steps: list[Site | Event] = []
        self.depths: list[int] = []
        self.keys: list[int] = []  # 0 for all but lines
        self.indices: list[int] = []  # among the entries
        self._project, self._calls, self._depth = project, [_Call(0)], 0
        for frame in start:
            for step in (Step.ENTER, Step.LINE):
                self._add(Site(step, frame.file, frame.line, "", 0, False, 0, 0), span.start)
        known: Mapping[int, Site | Event] = entries.events | {
            number: site
            for number, site in entries.sites.items()
            if (site.file, site.line) not in muted
        }
        budget.spend(2 * len(span))
        for index in span:
            if (found := known.get(entries.numbers[index])) is not None:
                self._add(found, index)

    def _add(self, step: Site | Event, index: int) -> None:
        kind, calls, key = getattr(step, "step", None), self._calls, 0
        if isinstance(step, Site) and kind is Step.LINE:
            key = calls[-1].go_to(step.line, self._loops(step.file).get(step.line, ()))
        elif isinstance(step, Site) and kind is Step.ENTER:
            calls.append(calls[-1].call((step.file, step.line)))
            self._depth += 1
        self.steps.append(step)
        self.depths.append(self._depth)
        self.keys.append(key)
        self.indices.append(index)
        if kind is Step.LEAVE:
            self._depth -= 1
            self._calls = calls[:-1] or [_Call(self._depth)]

    def _loops(self, file: str) -> Mapping[int, tuple[Head, ...]]:
        module = self._project.modules.get(file)
        return lines.of(module).loops if module else {}

    @cached_property
    def by_key(self) -> dict[int, int]:
        return {key: at for at, key in enumerate(self.keys) if key}

    def lines_at(self, at: int) -> Iterator[tuple[int, Site]]:
        """The line that each running function was at, with its depth, from the innermost."""
        depth = self.depths[at]
        for earlier in range(at, -1, -1):
            step = self.steps[earlier]
            if self.depths[earlier] <= depth and self.keys[earlier] and isinstance(step, Site):
                depth = self.depths[earlier] - 1
                yield depth + 1, step

    def onward(self, at: int, depth: int) -> Iterator[tuple[int, Site]]:
        """What the function at that depth did next, until it returned."""
        for later in range(at + 1, len(self.steps)):
            step = self.steps[later]
            if self.depths[later] <= depth and isinstance(step, Site):
                yield later, step
                if step.step is Step.LEAVE:
                    return

    def events_after(self, at: int) -> Iterator[tuple[int, Event]]:
        steps = ((later, self.steps[later]) for later in range(at + 1, len(self.steps)))
        return ((later, step) for later, step in steps if isinstance(step, Event))


def last_line(trail: Trail) -> Site | None:
    """Where its rank was when it stopped: at the line that raised SystemExit, if one did."""
    depth, exit_at = 0, None
    for site in filter(None, map(trail.sites.get, reversed(array("I", trail.entries)))):
        if site.step is Step.RAISE and site.type == "SystemExit":
            exit_at = site
        elif site.step is Step.LINE and (exit_at or depth <= 0):
            return exit_at or site
        depth += (site.step is Step.LEAVE) - (site.step is Step.ENTER)
    return None
