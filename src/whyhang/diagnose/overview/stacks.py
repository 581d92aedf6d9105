"""Stacks for reading, and those of all ranks merged into one tree."""

import itertools

from whyhang.diagnose.case import Case
from whyhang.diagnose.phrases import describe
from whyhang.model import words
from whyhang.model.code import Frame, Stack
from whyhang.model.overview import Branch, Line

_MOST_STACKS, _MOST_LINES, _LONGEST_CODE = 24, 40, 160
_Stacks = dict[tuple[Line, ...], list[int]]


def lines(case: Case, stack: Stack) -> tuple[Line, ...]:
    """Of a run of library frames, the ends say what was called and where it stands."""
    found: list[Line] = []
    for is_own, run in itertools.groupby(stack, key=lambda frame: frame.library is None):
        shown = [_line(case, frame) for frame in run]
        if not is_own and len(shown) > 3:
            shown[1:-1] = [Line(f"{len(shown) - 2} more library frames", False)]
        found += shown
    return tuple(found[-_MOST_LINES:])


def _line(case: Case, frame: Frame) -> Line:
    text = case.snapshot.sources.get(frame.file, "") if frame.library is None else ""
    code = "".join(text.split("\n")[frame.line - 1 : frame.line]).strip()[:_LONGEST_CODE]
    return Line(f"{describe.place(case, frame)} in {frame.function}", frame.library is None, code)


def tree(case: Case, culprits: frozenset[int]) -> tuple[Branch, ...]:
    stacks = {number: stack for number in case.ranks if (stack := _latest(case, number))}
    sides = describe.by_behaviour(stacks, stacks.get)
    sides.sort(key=lambda side: (culprits.isdisjoint(side), -len(side)))
    folded: _Stacks = {}
    for side in sides[:_MOST_STACKS]:
        folded.setdefault(lines(case, stacks[side[0]]), []).extend(side)
    if rest := [number for side in sides[_MOST_STACKS:] for number in side]:
        folded[(Line("other stacks, left out here", False),)] = rest
    return _branches(folded, culprits)


def _latest(case: Case, number: int) -> Stack:
    rank, thread = case.ranks[number], case.members.working_thread(number)
    if rank.process.fatal:
        return rank.process.fatal.stack
    if thread and thread.stack:
        return thread.stack
    event = case.waits[number].event if number in case.waits else next(reversed(rank.events), None)
    return event.stack if event else ()


def _branches(stacks: _Stacks, culprits: frozenset[int]) -> tuple[Branch, ...]:
    by_first: dict[Line, _Stacks] = {}
    for stack, ranks in stacks.items():
        if stack:
            by_first.setdefault(stack[0], {})[stack] = ranks
    found = []
    for alike in by_first.values():
        shared = len(
            [*itertools.takewhile(lambda row: len(set(row)) == 1, zip(*alike, strict=False))]
        )
        ranks = [number for each in alike.values() for number in each]
        below = _branches({stack[shared:]: each for stack, each in alike.items()}, culprits)
        found.append(
            Branch(
                words.ranks(ranks), culprits.issuperset(ranks), next(iter(alike))[:shared], below
            )
        )
    return tuple(found)
