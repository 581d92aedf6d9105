"""What a rule is given: one function, with what is known of the code around it."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from whyhang.model.finding import Kind, Severity
from whyhang.source import evaluate
from whyhang.source.chains import Chain
from whyhang.source.communication import Collective, Communication
from whyhang.source.evaluate import Known
from whyhang.source.flow import Node, Role
from whyhang.source.knowledge import Origin
from whyhang.source.module import Function, Module
from whyhang.source.origins import Tracer
from whyhang.source.project import Project
from whyhang.source.showing import shorten

_TRIAL_RANKS = 4


@dataclass(frozen=True)
class Mark:
    module: Module
    syntax: ast.AST
    label: str


@dataclass(frozen=True)
class Fault:
    kind: Kind
    severity: Severity
    summary: str
    fix: str
    marks: tuple[Mark, ...]  # the first is the cause
    chain: Chain | None = None
    subject: str = "the test"


class Scope:
    def __init__(self, function: Function, project: Project, communication: Communication) -> None:
        self.function, self.module = function, function.module
        self.project, self.communication = project, communication
        self.tracer = Tracer(project, likely_only=True)

    @cached_property
    def collectives(self) -> dict[Node, tuple[Collective, ...]]:
        """The points that make some, in the order of the source."""
        if not self.communication.inside(self.function):
            return {}
        roles = (Role.CALL, Role.READ, Role.STATEMENT)
        points = (node for node in self.function.flow.nodes if node.role in roles)
        found = {node: self.communication.of(node.syntax, self.function) for node in points}
        return {node: found[node] for node in sorted(found, key=_end) if found[node]}

    def among(self, nodes: Iterable[Node]) -> list[tuple[Node, Collective]]:
        inside = set(nodes)
        return [(n, each) for n, made in self.collectives.items() if n in inside for each in made]

    def branches(self, role: Role) -> list[Node]:
        nodes = self.function.flow.nodes if self.collectives else ()
        return sorted((node for node in nodes if node.is_branch and node.role is role), key=_end)

    def by_rank(self, test: ast.expr) -> tuple[bool | None, ...]:
        """What a test comes to on each of a few ranks, where the rank alone decides it."""
        ranks = (Known(rank, _TRIAL_RANKS) for rank in range(_TRIAL_RANKS))
        return tuple(evaluate.truth(self.project, test, self.function, known) for known in ranks)

    def is_under_a_rank_test(self, node: Node) -> bool:
        chains = (
            self.tracer.trace_branch(b, self.function) for b, _ in self.function.flow.guards(node)
        )
        return any(chain and chain.origin is Origin.RANK for chain in chains)

    def is_part_of_a_model_beside(self, *wrappers: str) -> bool:
        """A method of a module that is made in a file which calls one of these."""
        owner, name = self.function.owner, self.function.name
        if owner is None or name == "__init__":
            return False
        users = {function.module for function, _ in self.project.calls(*wrappers)}
        is_made = any(function.module in users for function, _ in self.project.calls(owner.name))
        return is_made and (
            name == "forward"
            or any(caller.name == "forward" for caller, _ in self.project.callers(self.function))
        )

    def mark(self, syntax: ast.AST | None, label: str) -> Mark:
        assert syntax is not None
        return Mark(self.module, syntax, label)

    def marks_of(self, node: Node, collective: Collective, label: str) -> tuple[Mark, ...]:
        """The call here, and the collective itself if that is further in."""
        inner = Mark(collective.function.module, collective.syntax, label)
        is_here = collective.function is self.function
        return (
            (inner,)
            if is_here
            else (self.mark(node.syntax, f"leads to {name_of(collective)}"), inner)
        )


def name_of(collective: Collective) -> str:
    called = getattr(collective.syntax, "func", collective.syntax)
    text = collective.function.module.quote(called)
    return f"`{shorten(getattr(called, 'attr', text) if '(' in text else text)}`"


def _end(node: Node) -> tuple[int, int]:
    syntax = node.test or node.syntax
    return getattr(syntax, "end_lineno", 0), getattr(syntax, "end_col_offset", 0)
