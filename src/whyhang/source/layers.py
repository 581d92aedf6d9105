"""Branches in a model's `forward` that can keep one of its submodules from running."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from whyhang.source.flow import Node, Role, spelling
from whyhang.source.knowledge import Origin
from whyhang.source.module import Function
from whyhang.source.origins import Trail, trace_branch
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


def skipped_layers(project: Project, forward: Function) -> Iterator[Skip]:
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
            trail = trace_branch(project, branch, forward) if is_test else None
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
    stores = (store for function, store in project.stores(name) if function.owner is forward.owner)
    made = (forward.module.parent(store) for store in stores)
    calls = [
        each.value
        for each in made
        if isinstance(each, ast.Assign) and isinstance(each.value, ast.Call)
    ]
    classes = (spelling(call.func).rpartition(".")[2] for call in calls)
    return any(each[:1].isupper() and not any(part in each for part in _BARE) for each in classes)
