"""Finds a way out of a function that keeps a lock which the function has taken."""

import ast
import re
from dataclasses import dataclass

from whyhang.source.flow import Node, Role, reach, spelling
from whyhang.source.module import Function

_RELEASES = re.compile(r"(^|_)(release|unlock)(_|$)|sem_post")
_ACQUIRES = re.compile(r"(^|_)(acquire|lock)(_|$)|sem_wait")


@dataclass(frozen=True)
class Leak:
    acquire: ast.Call
    release: ast.Call
    exit: ast.stmt


def leak(function: Function) -> Leak | None:
    releases = _calls(function, _RELEASES)
    for node, acquire in _calls(function, _ACQUIRES).items():
        paired = {at: call for at, call in releases.items() if _lock(call) == _lock(acquire)}
        if not paired or isinstance(function.module.statement(acquire), ast.If):
            continue  # an `if` around it means that it may not have been taken
        held = reach(node.next, stop=set(paired))
        if function.flow.exit not in held and node not in held:
            continue
        jumps = [each.syntax for each in held if isinstance(each.syntax, ast.Return | ast.Continue)]
        if jumps:
            return Leak(
                acquire, next(iter(paired.values())), min(jumps, key=lambda jump: jump.lineno)
            )
    return None


def _calls(function: Function, pattern: re.Pattern[str]) -> dict[Node, ast.Call]:
    return {
        node: node.syntax
        for node in function.flow.nodes
        if node.role is Role.CALL
        and isinstance(node.syntax, ast.Call)
        and pattern.search(spelling(node.syntax.func).rpartition(".")[2].lower())
    }


def _lock(call: ast.Call) -> tuple[str, str]:
    return spelling(call.func).rpartition(".")[0], spelling(call.args[0]) if call.args else ""
