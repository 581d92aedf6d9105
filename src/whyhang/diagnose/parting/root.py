"""Goes on from a parting to an earlier decision, which set the value that the ranks parted by."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import replace

from whyhang.diagnose.parting.result import Deed, Differs, Parting, Root
from whyhang.source import definitions, handlers
from whyhang.source.chains import Aspect, Chain, Hop, Question, Step
from whyhang.source.definitions import Definition
from whyhang.source.flow import Node, Role
from whyhang.source.jumps import jump_on, loops_around
from whyhang.source.knowledge import Origin
from whyhang.source.locate import Point, callers_on
from whyhang.source.module import Function
from whyhang.source.origins import Tracer, trace_branch
from whyhang.source.project import Project

_DEEPEST = 3


def find(project: Project, parting: Parting, differs: Differs) -> Root | None:
    point = parting.point
    if point.node.test is None or parting.batches is not None or parting.fetch:
        return None
    is_a_loop = point.node.role is Role.LOOP
    tracer = _ToADecision(project, differs, trusts_the_source=is_a_loop)
    way = tracer.trace_branch(point.node, point.function, callers_on(parting.path))
    if way is None or way.origin is not Origin.DECISION or way.source.branch is None:
        return None
    decision = Point(way.source.function, way.source.branch)
    named = [hop for hop in way.hops if hop.definition]
    chain = trace_branch(project, decision.node, decision.function)
    is_a_draw = chain is not None and chain.origin is Origin.RANDOM and not chain.hops
    if decision.node is point.node or not (named or (is_a_loop and is_a_draw)):
        return None
    is_the_cause = decision.node.role is Role.TEST and parting.deed is not Deed.DETOUR
    if is_a_loop:
        is_the_cause &= is_a_draw or not decision.function.is_generator  # which filters the data
    else:
        is_the_cause &= way.is_a_quantity and not _is_bookkeeping(project, parting, decision, chain)
    hop = named[0] if named else Hop(point.function, point.node.test)
    name = hop.function.module.quote(hop.syntax)
    return Root(decision, name, chain, differs(decision) is True, is_the_cause)


def _is_bookkeeping(
    project: Project, parting: Parting, decision: Point, chain: Chain | None
) -> bool:
    """As the count of bad epochs: it is kept in the same turn, for the test that then reads it."""
    if any(isinstance(jump_on(decision, edge), ast.Continue) for edge in (0, 1)):
        return False
    if chain and chain.origin is Origin.RANK and decision.function is not parting.point.function:
        return False
    loops = ((p.function, loop) for p in reversed(parting.path) for loop in loops_around(p))
    function, loop = next(loops, (None, None))
    return function is None or loop is None or _runs_in(project, decision, function, loop)


def _runs_in(
    project: Project, point: Point, function: Function, loop: ast.AST, depth: int = 0
) -> bool:
    if point.function is function:
        return handlers.is_inside(function, point.node, loop)
    callers = project.callers(point.function) if depth < _DEEPEST else ()
    return any(
        _runs_in(project, Point(caller, caller.node_of(call)), function, loop, depth + 1)
        for caller, call in callers
    )


class _ToADecision(Tracer):
    """It ends at a branch that the ranks took differently, unless data gets to the test sooner."""

    def __init__(self, project: Project, differs: Differs, *, trusts_the_source: bool) -> None:
        super().__init__(project)
        self._differs, self._trusts_the_source = differs, trusts_the_source

    def expand(self, asked: Question) -> Iterable[Step]:
        if isinstance(asked.syntax, ast.IfExp):
            branch = asked.function.flow.find(asked.syntax, Role.TEST)
            if branch and (found := list(self._decision(asked, branch))):
                return found
        asked = replace(asked, is_a_quantity=asked.is_a_quantity or _computes(asked))
        keys = self._first_uses(asked) if asked.aspect is Aspect.SIZE else ()
        return [*keys, *super().expand(asked)]

    def _definition(self, asked: Question, made: Definition, use: Node | None) -> Iterator[Step]:
        yield from super()._definition(asked, made, use)
        hops = (*asked.hops, Hop(made.function, made.target, made))
        if made.function is not asked.function:
            yield from self._over_its_callers(replace(asked, hops=hops), made.function, 1)

    def _over_its_callers(self, asked: Question, function: Function, depth: int) -> Iterator[Step]:
        for caller, call in self._project.callers(function) if depth < _DEEPEST else ():
            yield from self._guards(replace(asked, function=caller), caller.node_of(call), None)
            yield from self._over_its_callers(asked, caller, depth + 1)

    def _first_uses(self, asked: Question) -> Iterator[Step]:
        """A defaultdict gets a key wherever one is looked up."""
        for function, use in definitions.lookups_that_add(
            self._project, asked.syntax, asked.function
        ):
            made = Definition(function, function.node_of(use), use.value, (), replaces=False)
            there = replace(
                asked, function=function, hops=(*asked.hops, Hop(function, use.value, made))
            )
            yield from self._guards(there, made.node, None)
            yield from self._over_its_callers(there, function, 1)

    def _guards(self, asked: Question, node: Node, use: Node | None) -> Iterator[Step]:
        flow = asked.function.flow
        for branch, edge in flow.guards(node):
            is_over_both = use is not None and (use is branch or use in flow.arm(branch, edge))
            jump = jump_on(Point(asked.function, branch), 1 - edge)
            if not is_over_both or isinstance(jump, ast.Continue):
                yield from self._decision(asked, branch)
        if handler := handlers.around(asked.function, node):
            yield from self._decision(asked, handler)

    def _decision(self, asked: Question, branch: Node) -> Iterator[Step]:
        differs = self._differs(Point(asked.function, branch))
        is_unseen = differs is None or asked.function.is_generator  # it runs after they have parted
        if is_unseen and not differs and self._trusts_the_source:
            differs = trace_branch(self._project, branch, asked.function) is not None
        if differs and branch.role is not Role.LOOP and branch.syntax:
            source = Hop(asked.function, branch.test or branch.syntax, branch=branch)
            yield Chain(Origin.DECISION, asked.hops, source, is_a_quantity=asked.is_a_quantity)


def _computes(asked: Question) -> bool:
    """A count or a measure is compared, where a flag or a resource is only tested."""
    syntax = asked.syntax
    if isinstance(syntax, ast.Compare):
        return isinstance(syntax.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
    return isinstance(syntax, ast.BinOp)
