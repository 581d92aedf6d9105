"""Which statements may have given a variable the value that it has at some point."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from whyhang.source import budget, knowledge
from whyhang.source.flow import SCOPES, Node, Role, spelling, within
from whyhang.source.module import MUTATORS, Function
from whyhang.source.project import Project


@dataclass(frozen=True)
class Definition:
    function: Function
    node: Node
    target: ast.expr
    values: tuple[ast.expr, ...]  # what goes into it; none where a collective makes it equal
    pick: tuple[int, ...] = ()  # its place in an unpacked value
    replaces: bool = True  # else it changes what the variable holds, or adds to it
    key: ast.expr | None = None  # where it assigns to one item

    @property
    def is_item(self) -> bool:
        """Whether it is a loop's variable, which gets one item of the value."""
        return self.node.role is Role.BIND


def reaching(name: str, node: Node, function: Function) -> tuple[list[Definition], bool]:
    """The definitions that may reach the node, and whether a way from the entry meets none."""
    found: list[Definition] = []
    from_entry = node is function.flow.entry
    own: dict[Node, list[Definition]] = {}
    for definition in anywhere(name, function):
        own.setdefault(definition.node, []).append(definition)
    if not own:
        return [], True
    seen: set[Node] = set()
    pending = list(function.flow.before(node))
    while pending:
        earlier = pending.pop()
        if earlier in seen:
            continue
        seen.add(earlier)
        here = own.get(earlier, [])
        found += here
        if not any(definition.replaces for definition in here):
            from_entry |= earlier is function.flow.entry
            pending += function.flow.before(earlier)
    budget.spend(len(seen))
    return found, from_entry


def anywhere(name: str, function: Function) -> list[Definition]:
    return list(_by_name(function).get(name, ()))


def from_inside(name: str, scope: Function) -> list[Definition]:
    """Those that the functions within this one, or this module, make of its variable."""
    inner = scope.module.outer_stores.get(name, ())
    return [made for f in inner if _home(name, f) is scope for made in anywhere(name, f)]


def lookups_that_add(
    project: Project, container: ast.AST, function: Function
) -> Iterator[tuple[Function, ast.Subscript]]:
    """Each `container[key]` in its module, if it is made as a defaultdict or a Counter."""
    name = spelling(container).rpartition(".")[2]
    stores = (
        [(f, spelling(s)) for f, s in project.stores(name)] if "." in spelling(container) else []
    )
    for owner, spelled in stores or [(function, name), (function.module.top, name)]:
        values = (value for made in anywhere(spelled or "?", owner) for value in made.values)
        if any(
            spelling(getattr(v, "func", v)).endswith(("defaultdict", "Counter")) for v in values
        ):
            for user in owner.module.functions:
                uses = (part for part in user.parts if isinstance(part, ast.Subscript))
                yield from ((user, u) for u in uses if spelling(u.value).rpartition(".")[2] == name)
            return


def _home(name: str, function: Function) -> Function:
    scope = function.parent or function
    while scope.parent and name not in scope.assigned and name not in scope.parameters:
        scope = scope.parent
    return scope


@functools.lru_cache(maxsize=2048)
def _by_name(function: Function) -> dict[str, list[Definition]]:
    found: dict[str, list[Definition]] = {}
    for node in function.flow.nodes:
        for definition in made_at(node, function):
            found.setdefault(spelling(definition.target), []).append(definition)
    return found


def made_at(node: Node, function: Function) -> Iterator[Definition]:
    syntax = node.syntax
    if node.role is Role.BIND and isinstance(syntax, ast.For | ast.AsyncFor | ast.comprehension):
        yield from _unpack(syntax.target, syntax.iter, node, function)
    elif node.role is Role.ENTER and isinstance(syntax, ast.With | ast.AsyncWith):
        for item in syntax.items:
            if item.optional_vars:
                yield from _unpack(item.optional_vars, item.context_expr, node, function)
    elif node.role is Role.CALL and isinstance(syntax, ast.Call):
        yield from _by_call(syntax, node, function)
    elif node.role is Role.STATEMENT:
        yield from _by_assignment(node, function)
    evaluated = syntax if node.role is Role.STATEMENT else node.test
    if evaluated is not None and ":=" in function.module.text and not isinstance(evaluated, SCOPES):
        for part in within(evaluated):
            if isinstance(part, ast.NamedExpr):
                yield Definition(function, node, part.target, (part.value,))


def _by_assignment(node: Node, function: Function) -> Iterator[Definition]:
    match node.syntax:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from _unpack(target, value, node, function)
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            yield from _unpack(target, value, node, function)
        case ast.AugAssign(target=target, value=value):
            whole = target.value if isinstance(target, ast.Subscript) else target
            yield Definition(function, node, whole, (value,), replaces=False)


def _by_call(call: ast.Call, node: Node, function: Function) -> Iterator[Definition]:
    called = function.module.resolve(call.func)
    if called in knowledge.EQUALISERS and call.args:
        yield Definition(function, node, call.args[0], ())
    elif called == "random.shuffle" and call.args:
        yield Definition(function, node, call.args[0], (call,), replaces=False)
    elif isinstance(call.func, ast.Attribute) and call.func.attr in MUTATORS:
        given = (*call.args, *(keyword.value for keyword in call.keywords))
        yield Definition(function, node, call.func.value, given, replaces=False)


def _unpack(
    target: ast.expr, value: ast.expr, node: Node, function: Function, pick: tuple[int, ...] = ()
) -> Iterator[Definition]:
    if isinstance(target, ast.Tuple | ast.List):
        for at, part in enumerate(target.elts):
            yield from _unpack(part, value, node, function, (*pick, at))
    elif isinstance(target, ast.Starred):
        yield Definition(function, node, target.value, (value,), pick[:-1])
    elif isinstance(target, ast.Subscript):
        yield Definition(
            function, node, target.value, (value,), pick, replaces=False, key=target.slice
        )
    else:
        yield Definition(function, node, target, (value,), pick)
