"""Chooses from where to compare two trails, and tells what their counts show of a branch."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from whyhang.diagnose.parting import deeds
from whyhang.diagnose.parting.pair import Pair
from whyhang.diagnose.parting.recorded import Meeting
from whyhang.diagnose.parting.result import Deed, Parting, Side, Support, When
from whyhang.diagnose.parting.walk import Entries, Place, Walk
from whyhang.model.code import Stack, user_frames
from whyhang.model.events import Act, Event
from whyhang.model.process import Raised
from whyhang.model.trail import Step
from whyhang.source import counters, handlers, lines
from whyhang.source.flow import TAKEN, Role
from whyhang.source.locate import Path, Point, locate
from whyhang.source.project import Project

_Start = tuple[Event, Event]


class Trails:
    """Ranks that have fallen out of turn can pair calls for long, so both ends are tried."""

    def __init__(self, project: Project, pair: Pair, entries: list[Entries]) -> None:
        self._project, self._pair, self._entries = project, pair, entries
        self._muted = entries[0].muted | entries[1].muted
        firsts = [rank.events[0] for rank in pair.ranks]
        begun = [(firsts[0], firsts[1])] if all(e.act is Act.INIT for e in firsts) else []
        self._starts = [each for each in (*begun, *pair.paired) if self._can_start_at(each)]
        self._is_whole = bool(begun) and self._starts[:1] == begun
        self._indices = [len(each.numbers) for each in entries]

    def _can_start_at(self, start: _Start) -> bool:
        known = (
            each.index(event) is not None for each, event in zip(self._entries, start, strict=True)
        )
        return all(known) and bool(_common_frames(start))

    def parting(self) -> Parting | None:
        ends = [
            entries.index(stop) if stop else len(entries.numbers) - 1
            for entries, stop in zip(self._entries, self._pair.stops, strict=True)
        ]
        if not self._starts or None in ends:
            return None
        if any(map(self._pair.answer_to, (0, 1))) and self._against_earlier_turns:
            return self._against_earlier_turns
        far, near = (self._meeting(start, ends) for start in (self._starts[0], self._starts[-1]))
        early = far.parting()
        late = early if near.indices == far.indices else near.parting()
        if late and _stands_alone(late) and not (early and early.point == late.point):
            self._indices = list(near.indices)
            return late
        self._indices = list(far.indices)
        if not self._is_whole and not (early and _stands_alone(early)):
            early = self._before_the_ring() or early
        if early is None or early.deed is Deed.OTHER_CALL:
            odd = far.detour() or self._against_earlier_turns
            return odd or early or (late if late and late.chain else None)
        return early

    def _meeting(self, start: _Start, ends: list[int | None]) -> Meeting:
        frames = _common_frames(start)
        walks = [
            Walk(
                self._project,
                each,
                range((each.index(e) or 0) + 1, (end or 0) + 1),
                frames,
                self._muted,
            )
            for each, e, end in zip(self._entries, start, ends, strict=True)
        ]
        return Meeting(self._project, self._pair, walks)

    def _before_the_ring(self) -> Parting | None:
        """At a call that paired, one rank had gone round it more often than the other."""
        for start in {each[0].stack: each for each in self._starts}.values():
            counts = [
                e.counts_at(e.index(at) or 0) for e, at in zip(self._entries, start, strict=True)
            ]
            sides = [Side(rank.number, e) for rank, e in zip(self._pair.ranks, start, strict=True)]
            for path, edge, place in self._ways_round(locate(self._project, start[0].stack)):
                went = [_went_round(path[-1], edge, place, each) for each in counts]
                if went[0] != went[1] and place not in self._muted:
                    more = int(went[1] > went[0])
                    found = self._skipped(path, edge, sides[more], sides[1 - more])
                    return replace(found, when=self._first_run(more, place, edge))
        return None

    @cached_property
    def _against_earlier_turns(self) -> Parting | None:
        """Ranks in different roles share no lines, but one has left its routine for a new way."""
        pair = self._pair
        for at, entries in enumerate(self._entries):
            odd, usual = (Side(pair.ranks[n].number, pair.stops[n]) for n in (at, 1 - at))
            made = {e.stack: e for e in pair.events(at) if e.call and e is not odd.call}
            now = entries.counts_at(len(entries.numbers))
            for call in made.values():
                for path, edge, place in self._ways_round(locate(self._project, call.stack)):
                    is_new = _went_round(path[-1], edge, place, now) == 1
                    if is_new and edge is None and (error := entries.caught_at(place, call)):
                        return self._skipped(path, edge, odd, usual, error)
                    if is_new and edge is not None and call is pair.answer_to(1 - at):
                        then = entries.counts_at(entries.index(call) or 0)
                        if not _went_round(path[-1], edge, place, then):
                            return self._skipped(path, edge, odd, usual)
        return None

    def _skipped(
        self, path: Path, edge: int | None, skipper: Side, other: Side, error: Raised | None = None
    ) -> Parting:
        """At one of the `_ways_round` a call."""
        if edge is None:
            return deeds.at_handler(self._project, path, skipper, other, Support.RECORDED, error)
        sides = {edge: other, 1 - edge: skipper}
        return deeds.at_branch(self._project, path, sides, {edge}, Support.RECORDED)

    def _ways_round(self, path: Path) -> Iterator[tuple[Path, int | None, Place]]:
        """Each branch with its edge to the call, and each handler; with its body's first line."""
        for at, point in reversed(list(enumerate(path))):
            function, file = point.function, point.function.module.file
            for handler, _ in handlers.skipping(function, point.node):
                body = getattr(handler.syntax, "type", None) and getattr(handler.syntax, "body", [])
                if body:
                    yield (*path[:at], Point(function, handler)), None, (file, body[0].lineno)
            for branch, edge in function.flow.guards(point.node):
                head = lines.head_of(function, branch.syntax)
                is_a_count = branch.test and counters.only_counts(branch.test, function)
                if head and head.shows_its_way and branch.role is Role.TEST and not is_a_count:
                    yield (*path[:at], Point(function, branch)), edge, (file, head.body.start)

    def _first_run(self, at: int, place: Place, edge: int | None) -> When:
        sites = self._entries[at].sites.values()
        site = next((s for s in sites if s.step is Step.LINE and (s.file, s.line) == place), None)
        if site is None or edge == TAKEN or site.count > 1:
            return When(None)
        return When(None, site.first_batch, site.first_steps + bool(site.first_steps))

    def differ_at(self, point: Point) -> bool | None:
        """Whether they had taken this branch differently by the time that they parted."""
        head = lines.head_of(point.function, point.node.syntax)
        handler = (
            getattr(point.node.syntax, "body", None) if point.node.role is Role.HANDLER else None
        )
        if not handler and not (head and head.shows_its_way):
            return None
        file = point.function.module.file
        first = handler[0].lineno if handler else head.body.start if head else 0
        if (file, first) in self._muted:
            return None
        counts = self._counts()
        passed = [each[file, head.lines.start] if head else 1 for each in counts]
        if not any(passed):
            return None  # before the ranks began, if at all
        return all(passed) and counts[0][file, first] != counts[1][file, first]

    def _counts(self) -> list[Counter[Place]]:
        if self._counted[0] != self._indices:
            found = [e.counts_at(i + 1) for e, i in zip(self._entries, self._indices, strict=True)]
            self._counted = list(self._indices), found
        return self._counted[1]

    _counted: tuple[list[int], list[Counter[Place]]] = ([], [])


def _went_round(point: Point, edge: int | None, body: Place, counts: Counter[Place]) -> int:
    head = lines.head_of(point.function, point.node.syntax)
    return (
        counts[body[0], head.lines.start] - counts[body] if head and edge == TAKEN else counts[body]
    )


def _stands_alone(parting: Parting) -> bool:
    """It is a fault of its own, and not what ranks in different turns would come to."""
    test = parting.point.node.test
    if parting.deed in (Deed.RAN_OUT, Deed.OTHER_CALL):
        return False
    return test is None or (
        bool(parting.chain) and not counters.only_counts(test, parting.point.function)
    )


def _common_frames(start: _Start) -> Stack:
    """The innermost of the user's, as far as the two agree. A trail has no lambdas."""
    mine, theirs = (
        [f for f in user_frames(e.stack) if f.function[:1] != "<" or f.function == "<module>"]
        for e in start
    )
    alike = itertools.takewhile(
        lambda two: two[0] == two[1], zip(mine[::-1], theirs[::-1], strict=False)
    )
    return tuple(frame for frame, _ in alike)[::-1]
