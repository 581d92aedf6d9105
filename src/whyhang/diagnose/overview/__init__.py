"""Folds a world into what the report page draws."""

from collections.abc import Collection

from whyhang.diagnose.case import Case
from whyhang.diagnose.overview import stacks, waiters
from whyhang.diagnose.overview.grids import Grids
from whyhang.diagnose.phrases import machines
from whyhang.model.overview import Overview


def of(case: Case, culprits: Collection[int]) -> Overview:
    guilty = frozenset(culprits)
    grids = Grids(case, guilty)
    return Overview(
        tuple(grids.sites),
        tuple(grids.calls),
        grids.drawn,
        waiters.of(case, guilty),
        stacks.tree(case, guilty),
        machines.facts(case),
    )
