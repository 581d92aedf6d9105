"""The loops around a point, and the jumps that a branch leads to."""

import ast

from whyhang.source.flow import TAKEN, Role
from whyhang.source.locate import Point

_FEW = 6


def loops_around(point: Point) -> list[ast.AST]:
    """Innermost first, with the loop whose head this is."""
    loops: list[ast.AST] = []
    syntax = point.node.syntax
    for part in (syntax, *point.function.module.ancestors(syntax)) if syntax else ():
        if part is point.function.syntax:
            break
        if isinstance(part, ast.For | ast.AsyncFor | ast.While):
            loops.append(part)
    return loops


def jump_on(point: Point, edge: int) -> ast.stmt | None:
    """The first statement that jumps, among those that only this edge leads to."""
    flow = point.function.flow
    own = flow.arm(point.node, edge) - flow.arm(point.node, 1 - edge)
    block = point.node.syntax
    if isinstance(block, ast.If):  # the only way out of a `while True` is on every way to the end
        side = block.body if edge == TAKEN else block.orelse
        own |= {node for each in side[-1:] if (node := flow.find(each, Role.STATEMENT))}
    inside = set(ast.walk(block)) if block else set()
    jumps = [
        node.syntax
        for node in own
        if isinstance(node.syntax, ast.stmt)
        and (
            node.role is Role.HALT or isinstance(node.syntax, ast.Break | ast.Continue | ast.Return)
        )
    ]
    # `if go_on: continue` followed by `break` has its jump outside the statement.
    nearby = [jump for jump in jumps if jump in inside] or (jumps if len(own) <= _FEW else [])
    return min(nearby, key=lambda jump: jump.lineno, default=None)
