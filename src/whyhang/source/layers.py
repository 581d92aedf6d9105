"""Branches in a model's `forward` that can keep one of its submodules from running."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from whyhang.source import definitions
from whyhang.source.flow import Node, Role, spelling
from whyhang.source.knowledge import Origin
from whyhang.source.module import Function
from whyhang.source.origins import Tracer, Trail
from whyhang.source.project import Project

# Layers without parameters, which DDP does not wait for.
_BARE = (
    "Dropout",
    "ReLU",
    "GELU",
    "Pool",
    "Identity",
    "Loss",
    "Softmax",
    "Sigmoid",
    "Tanh",
    "Flatten",
)


class Skip(NamedTuple):
    function: Function
    branch: Node
    name: str  # the submodule's attribute
    trail: Trail


def skipped_layers(project: Project, forward: Function, tracer: Tracer) -> Iterator[Skip]:
    uses: dict[str, list[Node]] = {}
    for node in forward.flow.nodes:
        name = spelling(node.syntax.func) if isinstance(node.syntax, ast.Call) else ""
        if node.role is Role.CALL and name.startswith("self.") and name.count(".") == 1:
            uses.setdefault(name.removeprefix("self."), []).append(node)
    for name, nodes in uses.items():
        if not _has_parameters(project, forward, name):
            continue
        common = set.intersection(*(set(forward.flow.guards(node)) for node in nodes))
        for branch, edge in forward.flow.guards(nodes[0]):
            is_test = (branch, edge) in common and branch.role is Role.TEST
            trail = tracer.trace_branch(branch, forward) if is_test else None
            if trail and trail.origin in (Origin.DATA, Origin.RANDOM, Origin.RANK):
                yield Skip(forward, branch, name, trail)
                break


def looks_for_unused(project: Project) -> bool:
    """Whether DDP is told anywhere to allow for parameters without a gradient."""
    return any(
        (
            isinstance(part, ast.keyword)
            and "find_unused" in (part.arg or "")
            and getattr(part.value, "value", True) is not False
        )
        or (isinstance(part, ast.Constant) and "find_unused_parameters_true" in str(part.value))
        for function in project.functions
        for part in function.parts
    )


def _has_parameters(project: Project, forward: Function, name: str) -> bool:
    stores = [(f, store) for f, store in project.stores(name) if f.owner is forward.owner]
    made = (d for f, store in stores for d in definitions.anywhere(spelling(store), f))
    values = (_picked(value, each.pick) for each in made for value in each.values)
    calls = [value for value in values if isinstance(value, ast.Call)]
    classes = (spelling(call.func).rpartition(".")[2] for call in calls)
    return any(each[:1].isupper() and not any(part in each for part in _BARE) for each in classes)


def _picked(value: ast.expr, pick: tuple[int, ...]) -> ast.expr:
    is_unpacked = isinstance(value, ast.Tuple) and len(pick) == 1 and pick[0] < len(value.elts)
    return value.elts[pick[0]] if is_unpacked and isinstance(value, ast.Tuple) else value
