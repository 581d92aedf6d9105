"""Tells a rank that goes round a waiting loop from one that gets on with its work."""

import ast

from whyhang.model.code import below_user, passes_through
from whyhang.model.snapshot import Rank
from whyhang.source.jumps import loops_around
from whyhang.source.locate import locate
from whyhang.source.project import Project

_WORK = ("torch/nn/", "torch/autograd/", "torch/optim/", "torch/utils/data/")
_LONGEST_BODY = 6  # lines


def is_polling(project: Project, rank: Rank) -> bool:
    """Whenever it was seen, it was in one short `while`, and never in torch's own work."""
    loops: set[ast.AST | None] = set()
    for stack in rank.samples if rank.advancing else ():
        around = (loop for point in locate(project, stack)[::-1] for loop in loops_around(point))
        loops.add(next(around, None))
        if any(passes_through(below_user(stack), library) for library in _WORK):
            return False
    loop = loops.pop() if len(loops) == 1 else None
    return isinstance(loop, ast.While) and (loop.end_lineno or 0) - loop.lineno <= _LONGEST_BODY
