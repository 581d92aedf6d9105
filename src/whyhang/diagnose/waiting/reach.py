"""Reachability, in time linear in the graph's size."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)
_Target = TypeVar("_Target", bound=Hashable)
_Label = TypeVar("_Label")


def reversed_edges(edges: Mapping[_Node, Iterable[_Target]]) -> dict[_Target, list[_Node]]:
    found: dict[_Target, list[_Node]] = {}
    for node, targets in edges.items():
        for target in targets:
            found.setdefault(target, []).append(node)
    return found


def spread(
    edges: Mapping[_Node, Iterable[_Node]], sources: Iterable[tuple[_Node, _Label]]
) -> dict[_Node, _Label]:
    """Gives each node that can be reached the label of the first source that reaches it."""
    labels: dict[_Node, _Label] = {}
    for source, label in sources:
        pending = deque([] if source in labels else [source])
        labels.setdefault(source, label)
        while pending:
            for node in edges.get(pending.popleft(), ()):
                if node not in labels:
                    labels[node] = label
                    pending.append(node)
    return labels
