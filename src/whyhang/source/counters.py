"""Tests that only count turns, which ranks in the same turn all pass or all fail."""

import ast

from whyhang.source import definitions
from whyhang.source.definitions import Definition
from whyhang.source.flow import spelling, within
from whyhang.source.module import Function


def only_counts(test: ast.expr, function: Function) -> bool:
    """As `step % every == 0`: it has a counter, and calls nothing."""
    parts = list(within(test))
    if any(isinstance(part, ast.Call) and spelling(part.func) != "len" for part in parts):
        return False
    if any(isinstance(part, ast.Mod) for part in parts):
        return True
    made = [
        each for part in parts for each in definitions.anywhere(spelling(part) or "?", function)
    ]
    return any(map(_counts, made)) and all(_counts(each) or _is_constant(each) for each in made)


def _counts(made: Definition) -> bool:
    if made.is_item:
        called = spelling(getattr(made.values[0], "func", made.target)).rpartition(".")[2]
        return called in ("range", "trange", "count") or (called, made.pick) == ("enumerate", (0,))
    return isinstance(made.node.syntax, ast.AugAssign) and _is_constant(made)


def _is_constant(made: Definition) -> bool:
    return all(isinstance(value, ast.Constant) for value in made.values)


def is_over_a_range(items: ast.expr) -> bool:
    return isinstance(items, ast.Call) and spelling(items.func) in ("range", "trange")
