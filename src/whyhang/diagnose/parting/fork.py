"""A branch at which two ranks went different ways, and what one of them did there."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from enum import Enum, auto

from whyhang.diagnose.parting.segments import Hop
from whyhang.source import definitions, fetches
from whyhang.source.fetches import Fetch
from whyhang.source.flow import TAKEN, spelling
from whyhang.source.locate import Path, Point
from whyhang.source.origins import Chain
from whyhang.source.project import Project


class Deed(Enum):
    """What the culprit did at the branch."""

    LEFT_LOOP = auto()
    RAN_OUT = auto()
    EXTRA_CALL = auto()
    SKIPPED = auto()
    CAUGHT = auto()
    NO_GRADIENTS = auto()  # ran backward, but so that DDP averaged nothing
    OTHER_CALL = auto()  # both ways make calls, so neither rank is to blame for taking its own


@dataclass(frozen=True)
class Walker:
    rank: int
    hop: Hop


@dataclass(frozen=True)
class Fork:
    path: Path  # to the branch or the handler
    deed: Deed
    culprit: Walker
    other: Walker
    culprit_edge: int = TAKEN
    chain: Chain | None = None
    seen: bool = False  # captured values, batch counts or the rank's number bear it out
    support: int = 0
    jump: ast.stmt | None = None  # the break, continue or return that the culprit took
    batches: int | None = None  # that the culprit's loader gave, if it ran out

    @property
    def point(self) -> Point:
        return self.path[-1]

    def empty_fetch(self, project: Project) -> Fetch | None:
        """The call that had nothing more for the culprit, if that is why it went its way."""
        function, node = self.point.function, self.point.node
        if self.deed is Deed.CAUGHT:
            return fetches.ended_by(project, function, node)
        match node.test if self.deed is Deed.LEFT_LOOP else None:
            case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot()]):
                made, _ = definitions.reaching(spelling(left), node, function)
                values = [getattr(left, "value", left), *(v for each in made for v in each.values)]
                calls = (
                    value for value in values if isinstance(value, ast.Call) and value.args[1:]
                )
                nexts = (call for call in calls if spelling(call.func) == "next")
                return next((Fetch(call, call.args[0], function) for call in nexts), None)
        return None
