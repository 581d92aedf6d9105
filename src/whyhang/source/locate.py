"""Finds the point in the source that each frame of a stack is at."""

from __future__ import annotations

import ast
import builtins
from dataclasses import dataclass, field

from whyhang.model.code import Frame, Stack, passes_through
from whyhang.source.flow import Node, Role, spelling
from whyhang.source.module import Function
from whyhang.source.project import Project, Site

_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# These only pass a call on, to a module's `forward` or a decorated function.
_CALL_ONCE = (
    "torch/nn/modules/module.py",
    "torch/nn/parallel/distributed.py",
    "torch/utils/_contextlib.py",
)
_ROLE_THAT_CALLS = {
    "__next__": Role.FETCH,
    "__iter__": Role.FETCH,
    "__enter__": Role.ENTER,
    "__exit__": Role.LEAVE,
}


@dataclass(frozen=True)
class Point:
    function: Function
    node: Node
    direct: bool = field(default=True, compare=False)  # the last point calls it once


Path = tuple[Point, ...]  # outermost first


def locate(project: Project, stack: Stack, inside: str = "") -> Path:
    """The frames whose source the project has. `inside` names what the last frame is calling."""
    if (path := project.located.get((stack, inside))) is None:
        path = project.located[stack, inside] = _locate(project, stack, inside)
    return tuple(path)


def from_the_hand_over(project: Project, stack: Stack) -> Path:
    """As `locate`; on a thread, from the call that gave it its function, if only one can have."""
    path = locate(project, stack)
    if not path or not passes_through(stack, "threading.py"):
        return path
    givers = [
        Point(function, function.node_of(call))
        for function in project.functions
        for call in function.calls
        for given in (*call.args, *(keyword.value for keyword in call.keywords))
        if spelling(given).rpartition(".")[2] == path[0].function.name
    ]
    return (*givers, *path) if len(givers) == 1 else path


def callers_on(path: Path) -> tuple[Site, ...]:
    """The calls that lead to its last point."""
    return tuple(
        (p.function, p.node.syntax) for p in path[:-1] if isinstance(p.node.syntax, ast.Call)
    )


def _locate(project: Project, stack: Stack, inside: str) -> Path:
    path: list[Point] = []
    direct = True
    for at, frame in enumerate(stack):
        module = project.modules.get(frame.file)
        if module is None or frame.function == "<lambda>":
            direct &= any(map(frame.is_in, _CALL_ONCE))
            continue
        function = module.function_at(frame.line, frame.function)
        if frame.function in _INLINE and path and path[-1].function is function:
            direct = path.pop().direct
        callee = stack[at + 1] if at + 1 < len(stack) else None
        role = _role_for(project, callee, inside)
        node = _node_at(function, frame, role, callee.function if callee else inside)
        is_hook = bool(at) and stack[at - 1].is_in(_CALL_ONCE[0]) and function.name != "forward"
        path.append(Point(function, node, direct and not function.is_generator and not is_hook))
        direct = True
    return tuple(path)


def _role_for(project: Project, callee: Frame | None, inside: str) -> Role | None:
    module = callee and project.modules.get(callee.file)
    function = callee and module and module.function_at(callee.line, callee.function)
    if function and (function.is_generator or function.is_property):
        return Role.FETCH if function.is_generator else Role.READ
    return _ROLE_THAT_CALLS.get(callee.function if callee else inside)


def _node_at(function: Function, frame: Frame, role: Role | None, callee: str) -> Node:
    here = [node for node in function.flow.nodes if _covers(node, frame.line)]
    for node in here:
        if node.role is role and getattr(node.syntax, "attr", callee) == callee:
            return node
    calls = [node for node in here if node.role is Role.CALL]
    if frame.end_column is not None:
        end = (frame.end_line, frame.end_column)
        exact = [node for node in calls if _end(node) == end]
    else:
        # Nodes were made last to first, so the outermost call comes first.
        exact = sorted(calls, key=lambda node: -_likeness(node, function, callee))
    passing = (Role.CALL, Role.READ, Role.BIND, Role.LOOP, Role.LEAVE)
    others = [node for node in here if node.role not in passing]
    return (exact or others or here or [function.flow.entry])[0]


def _end(node: Node) -> tuple[int | None, int | None]:
    return getattr(node.syntax, "end_lineno", None), getattr(node.syntax, "end_col_offset", None)


def _covers(node: Node, line: int) -> bool:
    """For a compound statement, only its head counts."""
    syntax = node.syntax
    if syntax is None or node.role is Role.HANDLER:
        return False
    first: ast.AST = syntax
    last: ast.AST = node.test or syntax
    if isinstance(syntax, ast.comprehension):
        first, last = syntax.target, node.test or syntax.iter
    elif isinstance(syntax, ast.For | ast.AsyncFor):
        last = syntax.iter
    elif isinstance(syntax, ast.With | ast.AsyncWith):
        last = syntax.items[-1].context_expr
    return bool(getattr(first, "lineno", line + 1) <= line <= getattr(last, "end_lineno", 0))


def _likeness(node: Node, function: Function, callee: str) -> int:
    """Python 3.10 gives no columns, so calls on one line are told apart by what they call."""
    assert isinstance(node.syntax, ast.Call)
    called = node.syntax.func
    if (called.attr if isinstance(called, ast.Attribute) else spelling(called)) == callee:
        return 3
    name = spelling(called)
    if not name or hasattr(builtins, name):
        return 0
    is_object = name.partition(".")[0] not in function.module.imports and name.count(
        "."
    ) <= name.startswith("self.")
    return 2 if is_object == (callee in ("_wrapped_call_impl", "_call_impl", "__call__")) else 1
