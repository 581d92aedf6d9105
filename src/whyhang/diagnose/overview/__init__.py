"""Folds a world into what the report page draws."""

from collections.abc import Collection

from whyhang.diagnose import machines
from whyhang.diagnose.job import Job
from whyhang.diagnose.overview import stacks, waiters
from whyhang.diagnose.overview.grids import Grids
from whyhang.model.overview import Overview


def of(job: Job, culprits: Collection[int]) -> Overview:
    guilty = frozenset(culprits)
    grids = Grids(job, guilty)
    return Overview(
        tuple(grids.sites),
        tuple(grids.calls),
        grids.drawn,
        waiters.of(job, guilty),
        stacks.tree(job, guilty),
        machines.facts(job),
    )
