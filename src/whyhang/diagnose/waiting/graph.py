"""The stage's result, rank by rank."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from whyhang.diagnose.waiting import reach
from whyhang.model.code import Stack
from whyhang.model.events import Call, Event, State

_Node = int | frozenset[int]  # a rank, or a set that several ranks need alike


@dataclass(frozen=True)
class Wait:
    """The call at the front of what a rank waits for."""

    event: Event
    call: Call
    needs: frozenset[int]  # empty if every member has come with a matching call
    is_outstanding: bool = True  # else it may have completed unseen
    cannot_pair: bool = False
    other_end: Event | None = None  # of a message of another size


@dataclass(frozen=True)
class WaitGraph:
    ranks: tuple[int, ...]
    waits: Mapping[int, Wait] = field(default_factory=dict)
    # The calls that do not match; failing those, the ones that wait for an absent rank.
    unpaired: Mapping[int, Event] = field(default_factory=dict)
    stuck: frozenset[int] = frozenset()  # nothing that is likely can release them
    deadlocked: frozenset[int] = frozenset()  # nothing at all can
    withheld: str = ""  # why they are not, if ranks are stuck or their calls cannot pair
    # The ranks whose own GPU is what they wait for, with the call that it has not got to.
    on_device: Mapping[int, Stack] = field(default_factory=dict)
    # By a record: the ranks whose oldest unfinished call another member has finished.
    left_behind: Mapping[int, Event] = field(default_factory=dict)
    has_worked: frozenset[str] = frozenset()  # the backends that have finished a call
    has_history: bool = True

    @cached_property
    def _edges(self) -> dict[_Node, Iterable[_Node]]:
        edges: dict[_Node, Iterable[_Node]] = {n: [wait.needs] for n, wait in self.waits.items()}
        return edges | {wait.needs: wait.needs for wait in self.waits.values()}

    @cached_property
    def waiters(self) -> dict[_Node, list[_Node]]:
        return reach.reversed_edges(self._edges)

    @cached_property
    def cycle(self) -> list[int]:
        """The ranks that wait for each other, without those that merely wait for them."""
        if not self.has_history and (self.roots or self.left_behind):
            return []  # not every unfinished call blocks its rank, so a cycle is the weaker lead
        ranks = self.deadlocked or self.waits.keys()
        left: set[_Node] = {*ranks, *(self.waits[number].needs for number in ranks)}
        for ways, back in ((self._edges, self.waiters), (self.waiters, self._edges)):
            onward = Counter(n for n in left for each in ways.get(n, ()) if each in left)
            pending = [node for node in left if not onward[node]]
            while pending:
                left.remove(node := pending.pop())
                for each in back.get(node, ()):
                    onward[each] -= 1
                    pending += [each] if each in left and not onward[each] else []
        return sorted(node for node in left if isinstance(node, int))

    @cached_property
    def needed(self) -> frozenset[int]:
        return frozenset().union(*{wait.needs for wait in self.waits.values()})

    @cached_property
    def roots(self) -> list[int]:
        """The ranks that others wait for and that do not wait, known or not."""
        return sorted(self.needed - self.waits.keys())

    @cached_property
    def blockers(self) -> list[int]:
        """The ranks that others wait for and that do not wait; failing those, all that do not."""
        free = [number for number in self.ranks if number not in self.waits]
        return [number for number in free if number in self.needed] if self.needed else free

    @cached_property
    def outwaited(self) -> frozenset[int]:
        """The ranks that another has timed out waiting for."""
        timed_out = (wait for wait in self.waits.values() if wait.event.state is State.TIMED_OUT)
        return frozenset().union(*{wait.needs for wait in timed_out})

    def waiting_for(self, numbers: Iterable[int]) -> list[int]:
        """The ranks that wait for these, directly or through others."""
        causes = set(numbers)
        found = reach.spread(self.waiters, ((number, None) for number in causes))
        return sorted(node for node in found if isinstance(node, int) and node not in causes)
