"""Who waits for whom."""

from whyhang.diagnose.case import Case
from whyhang.diagnose.phrases import describe
from whyhang.model import words
from whyhang.model.overview import Waiter

_MOST = 8
_UNKNOWN = ("", "nothing is known of it", "")


def of(case: Case, culprits: frozenset[int]) -> tuple[Waiter, ...]:
    if not case.graph.needed:
        return ()

    def standing(number: int) -> tuple[str, str, str]:
        return describe.standing(case, number) if number in case.ranks else _UNKNOWN

    def needs(number: int) -> frozenset[int]:
        return case.waits[number].needs if number in case.waits else frozenset()

    sides = describe.by_behaviour(
        case.ranks.keys() | case.graph.needed, lambda n: (n in culprits, standing(n), needs(n))
    )
    sides.sort(key=lambda side: (side[0] not in culprits, side[0]))
    if is_cut := len(sides) > _MOST:
        sides[_MOST - 1 :] = [[number for side in sides[_MOST - 1 :] for number in side]]
    found = []
    for side in sides:
        is_rest = is_cut and side is sides[-1]
        place, doing, _ = ("", "various calls", "") if is_rest else standing(side[0])
        needed = frozenset().union(*set(map(needs, side)))
        awaits = (
            at
            for at, other in enumerate(sides)
            if other is not side and not needed.isdisjoint(other)
        )
        found.append(
            Waiter(words.ranks(side), culprits.issuperset(side), doing, place, tuple(awaits))
        )
    return tuple(found)
