"""Reads a parting from two ranks' trails.

It is the last place that they passed in the same turn with the same calls behind them.
"""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from whyhang.diagnose.parting import deeds
from whyhang.diagnose.parting.pair import Pair
from whyhang.diagnose.parting.result import Deed, Parting, Side, Support, When
from whyhang.diagnose.parting.walk import Walk
from whyhang.model.code import Frame
from whyhang.model.events import Act, Event
from whyhang.model.process import Raised
from whyhang.model.trail import Site, Step
from whyhang.source import handlers, lines
from whyhang.source.flow import NOT_TAKEN, TAKEN, Role
from whyhang.source.jumps import jump_on
from whyhang.source.knowledge import Origin
from whyhang.source.lines import Head
from whyhang.source.locate import Path, Point, locate
from whyhang.source.origins import trace_branch
from whyhang.source.project import Project

_FARTHEST_DETOUR = 5000  # steps of a walk


@dataclass(frozen=True)
class Onward:
    """One rank's walk, from a place in it."""

    walk: Walk
    at: int
    side: Side
    until: int  # where it made its next call

    def edge(self, head: Head, depth: int) -> int | None:
        """None if it is still at that line, or an exception took it from there."""
        for _, site in self.walk.onward(self.at, depth):
            if site.step is Step.RAISE and not _ends_a_loop(site, head):
                return None
            if site.step is Step.LEAVE or (site.step is Step.LINE and site.line not in head.lines):
                return TAKEN if site.step is Step.LINE and site.line in head.body else NOT_TAKEN
        return None

    def halts(self, branch: Point, edge: int, depth: int) -> bool:
        exits = any(site.type == "SystemExit" for _, site in self.walk.onward(self.at, depth))
        return self.side.call is None and any(
            node.role is Role.HALT or (exits and isinstance(node.syntax, ast.Raise))
            for node in branch.function.flow.arm(branch.node, edge)
        )

    def calls_on_first_pass(self, depth: int, line: int) -> bool:
        lines = [site.line for at, site in self.walk.onward(self.at, depth) if at < self.until]
        return line not in lines or all(each >= line for each in lines)


class Meeting:
    """The last place at which two ranks were together."""

    def __init__(self, project: Project, pair: Pair, walks: Sequence[Walk]) -> None:
        self._project, self._pair = project, pair
        mine, theirs = (self._passes(at, walk) for at, walk in enumerate(walks))
        last = next((key for key in reversed(mine) if key in theirs), None)
        places = (mine[last], theirs[last]) if last else (0, 0)
        # One line can make many calls, and those that both made are behind them too.
        following = zip(
            *(w.steps[at + 1 :] for w, at in zip(walks, places, strict=True)), strict=False
        )
        shared = sum(1 for _ in itertools.takewhile(self._are_alike, following))
        self.ways = [self._onward(at, walks[at], place + shared) for at, place in enumerate(places)]
        self.indices = tuple(way.walk.indices[way.at] for way in self.ways)

    def _are_alike(self, steps: tuple[Site | Event, ...]) -> bool:
        events = [s for s in steps if isinstance(s, Event) and s not in self._pair.stops]
        return len(events) == 2 and events[0].stack == events[1].stack

    def _passes(self, at: int, walk: Walk) -> dict[tuple[int, int, int], int]:
        """By its key, the calls before it, and how many more messages the first rank had sent."""
        found: dict[tuple[int, int, int], int] = {}
        calls = sent = 0
        for place, (key, step) in enumerate(zip(walk.keys, walk.steps, strict=True)):
            if key:
                found.pop((key, calls, sent), None)
                found[key, calls, sent] = place
            elif isinstance(step, Event) and step.call and self._pair.needs_both(at, step.call):
                calls += 1
                sent += step.call.op == ("send", "recv")[at]
        return found

    def _onward(self, at: int, walk: Walk, place: int) -> Onward:
        calls = (
            (later, event)
            for later, event in walk.events_after(place)
            if self._pair.needs_both(at, event.call) or event is self._pair.stops[at]
        )
        until, call = next(calls, (len(walk.steps), None))
        return Onward(walk, place, Side(self._pair.ranks[at].number, call), until)

    def parting(self) -> Parting | None:
        """From the innermost function outward: a helper's `if` may only choose its result."""
        first = self.ways[0]
        for depth, site in first.walk.lines_at(first.at):
            if site.file not in self._project.modules:
                continue
            if found := self._at_a_handler(depth, site) or self._at_a_branch(depth, site):
                return replace(found, when=self._when(found))
            if any(next(way.walk.onward(way.at, depth), None) is None for way in self.ways):
                break
        return None

    def _at_a_branch(self, depth: int, site: Site) -> Parting | None:
        head = lines.of(self._project.modules[site.file]).heads.get(site.line)
        point = head.point if head else None
        edges = [way.edge(head, depth) for way in self.ways] if head and head.shows_its_way else []
        if point is None or set(edges) != {TAKEN, NOT_TAKEN}:
            return self._within_the_line(depth, site)
        sides = {
            edge: way.side for edge, way in zip(edges, self.ways, strict=True) if edge is not None
        }
        paths = {e: path for e, side in sides.items() if (path := self._under(point, e, side))}
        for edge, way, other in zip(edges, self.ways, self.ways[::-1], strict=True):
            if edge is not None and not paths and other.side.call and way.halts(point, edge, depth):
                paths[1 - edge] = (point,)
        path = next(iter(paths.values()), None)
        if path is None:
            return None
        return deeds.at_branch(self._project, path, sides, paths, Support.RECORDED)

    def _under(self, branch: Point, edge: int, side: Side) -> Path | None:
        """The way to the branch, if the rank made its next call under this edge."""
        path = locate(self._project, side.call.stack) if side.call else ()
        arm = branch.function.flow.arm(branch.node, edge)
        return next(((*path[:at], branch) for at, p in enumerate(path) if p.node in arm), None)

    def _within_the_line(self, depth: int, site: Site) -> Parting | None:
        """As `a if test else b`, `test and call()`, a comprehension, or `if test: continue`."""
        for caller, other in (self.ways, self.ways[::-1]):
            call, found = caller.side.call, None
            is_first = call and caller.calls_on_first_pass(depth, site.line)
            path = locate(self._project, call.stack) if call and is_first else ()
            for at, point in enumerate(path):
                for branch, edge in point.function.flow.guards(point.node):
                    found = (*path[:at], Point(point.function, branch))
                    if not _is_written_at(found[-1], site):
                        continue
                    ways = [e for e in (edge, 1 - edge) if self._under(found[-1], e, other.side)]
                    ways = ways if other.calls_on_first_pass(depth, site.line) else []
                    if edge not in ways:
                        sides = {edge: caller.side, 1 - edge: other.side}
                        return deeds.at_branch(
                            self._project, found, sides, {edge, *ways}, Support.RECORDED
                        )
        return None

    def _at_a_handler(self, depth: int, site: Site) -> Parting | None:
        head = lines.of(self._project.modules[site.file]).heads.get(site.line)
        raised = [
            next(
                (at for at, s in way.walk.onward(way.at, depth)
                 if at < way.until and s.step is Step.RAISE and not _ends_a_loop(s, head)),
                None,
            )
            for way in self.ways
        ]  # fmt: skip
        for at, way, other in zip(raised, self.ways, self.ways[::-1], strict=True):
            if at is not None and None in raised and (found := self._handler(way, at, depth, site)):
                error = _first_raise(way.walk, at)
                return deeds.at_handler(
                    self._project, (found,), way.side, other.side, Support.RECORDED, error
                )
        return None

    def _handler(self, way: Onward, raised: int, depth: int, site: Site) -> Point | None:
        """The one around the line that stopped the exception, if that is in this function."""
        later = [s for at, s in way.walk.onward(raised, depth) if at < way.until]
        function = self._project.modules[site.file].function_at(site.line)
        ran = {each.line for each in later if each.step is Step.LINE}
        node = next(handlers.having_run(function, site.line, ran), None)
        return Point(function, node) if node else None

    def detour(self) -> Parting | None:
        """The latest branch that they took apart in this step, with one way that is new to both."""
        mine, theirs = self.ways
        counts = sum((w.walk.entries.counts_at(w.walk.indices[w.at]) for w in self.ways), Counter())
        found = []
        for head, point, edges in self._taken_apart():
            chain = trace_branch(self._project, point.node, point.function)
            taken, passed = (
                counts[head.function.module.file, r.start] for r in (head.body, head.lines)
            )
            rare = TAKEN if 2 * taken <= passed else NOT_TAKEN
            if chain and chain.origin is not Origin.RANK and min(taken, passed - taken) <= 1:
                odd, usual = (mine, theirs) if edges[0] == rare else (theirs, mine)
                parting = Parting((point,), Deed.DETOUR, odd.side, usual.side, Support.TRACED)
                found.append(
                    replace(parting, culprit_edge=rare, chain=chain, jump=jump_on(point, rare))
                )
        best = max(found, key=lambda each: each.jump is not None, default=None)
        return best and replace(best, when=self._when(best))

    def _taken_apart(self) -> Iterator[tuple[Head, Point, list[int | None]]]:
        mine, theirs = self.ways
        for at in range(mine.at, max(mine.at - _FARTHEST_DETOUR, 0), -1):
            site, there = mine.walk.steps[at], theirs.walk.by_key.get(mine.walk.keys[at])
            if isinstance(site, Event) and site.act is Act.STEP:
                return
            if (
                there is None
                or not isinstance(site, Site)
                or site.file not in self._project.modules
            ):
                continue
            head = lines.of(self._project.modules[site.file]).heads.get(site.line)
            if (
                head
                and head.shows_its_way
                and (point := head.point)
                and point.node.role is Role.TEST
            ):
                ways = replace(mine, at=at), replace(theirs, at=there)
                edges = [way.edge(head, mine.walk.depths[at]) for way in ways]
                if set(edges) == {TAKEN, NOT_TAKEN}:
                    yield head, point, edges

    def _when(self, parting: Parting) -> When:
        at = self._pair.index(parting.culprit.rank)
        way, stop = self.ways[at], self._pair.stops[at]
        later = (event for _, event in way.walk.events_after(way.at) if event is not stop)
        calls = sum(self._pair.needs_both(at, event.call) for event in later)
        following = next(way.walk.events_after(way.at), None)
        events = self._pair.events(at)
        earlier = [e for e in events if following is None or e.serial < following[1].serial]
        batch = next((event.batch for event in reversed(earlier) if event.act is Act.BATCH), 0)
        steps = sum(event.act is Act.STEP for event in earlier)
        is_whole = bool(steps) and events[0].act is Act.INIT
        return When(calls, batch, steps + 1 if is_whole else 0)


def _ends_a_loop(site: Site, head: Head | None) -> bool:
    is_a_for = head is not None and isinstance(head.block, ast.For | ast.AsyncFor)
    return is_a_for and site.type in ("StopIteration", "StopAsyncIteration")


def _is_written_at(point: Point, site: Site) -> bool:
    """And on one line with what it decides, so that no line shows which way it went."""
    module, syntax = point.function.module, point.node.syntax
    if syntax is None or module.file != site.file:
        return False
    if head := lines.head_of(point.function, syntax):
        return site.line in head.lines and not head.shows_its_way
    statement = module.statement(syntax)
    head = lines.head_of(point.function, statement)
    return site.line in (
        head.lines if head else range(statement.lineno, (statement.end_lineno or 0) + 1)
    )


def _first_raise(walk: Walk, at: int) -> Raised:
    """Before the exception got to this function, it left those that it came through."""
    site = walk.steps[at]
    assert isinstance(site, Site)
    for earlier in range(at - 1, max(at - 200, -1), -1):
        step = walk.steps[earlier]
        if walk.depths[earlier] <= walk.depths[at] and isinstance(step, Site):
            break
        if isinstance(step, Site) and step.step is Step.RAISE and step.type == site.type:
            site = step if walk.depths[earlier] > walk.depths[at] else site
            at = earlier if step is site else at
    return Raised(site.type, (Frame(site.file, "", None, site.line),))
