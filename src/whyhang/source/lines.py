"""What a line number means to the control flow: the loops around it, and the branch on it."""

import ast
import functools
from dataclasses import dataclass

from whyhang.source.flow import Role
from whyhang.source.locate import Point
from whyhang.source.module import Function, Module

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
Block = ast.If | ast.For | ast.AsyncFor | ast.While | ast.match_case


@dataclass(frozen=True, eq=False)
class Head:
    """The lines of an `if`, `for`, `while` or `case` up to its colon, and those of its body."""

    function: Function
    block: Block
    lines: range
    body: range

    @property
    def point(self) -> Point | None:
        node = self.function.flow.find(self.block, Role.TEST, Role.LOOP)
        return Point(self.function, node) if node and node.is_branch else None

    @property
    def shows_its_way(self) -> bool:
        """Not if the body starts on the same line."""
        return self.body.start not in self.lines


@dataclass(frozen=True)
class Lines:
    heads: dict[int, Head]
    loops: dict[int, tuple[Head, ...]]  # within the line's own function, outermost first


def head_of(function: Function, block: ast.AST | None) -> Head | None:
    if not isinstance(block, Block):
        return None
    if isinstance(block, ast.match_case):
        first, last = block.pattern.lineno, block.guard or block.pattern
    else:
        first, last = (
            block.lineno,
            block.test if isinstance(block, ast.If | ast.While) else block.iter,
        )
    lines = range(first, (last.end_lineno or first) + 1)
    return Head(function, block, lines, range(block.body[0].lineno, _end(block.body[-1])))


@functools.lru_cache(maxsize=256)
def of(module: Module) -> Lines:
    found = Lines({}, {})
    for function in module.functions:  # each comes after those that it is in
        if function.parent:
            for line in range(function.syntax.body[0].lineno, _end(function.syntax)):
                found.loops.pop(line, None)
        for head in filter(None, (head_of(function, part) for part in function.parts)):
            found.heads.update(dict.fromkeys(head.lines, head))
            for line in range(head.lines.start, head.body.stop):
                if isinstance(head.block, _LOOPS):
                    found.loops[line] = (*found.loops.get(line, ()), head)
    return found


def _end(syntax: ast.AST) -> int:
    return int(getattr(syntax, "end_lineno", 0)) + 1
