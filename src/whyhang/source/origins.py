"""Follows a value back to what makes it differ by rank: the rank, the data, the clock and so on."""

from __future__ import annotations

import ast
import heapq
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from whyhang.source import budget, definitions, knowledge, likelihood
from whyhang.source.chains import Aspect, Chain, Hop, Question, Step
from whyhang.source.definitions import Definition
from whyhang.source.flow import COMPREHENSIONS, Node, Role, spelling
from whyhang.source.knowledge import Origin
from whyhang.source.module import Function
from whyhang.source.project import Project, Site, argument_for

# Equal seeds make most random draws equal, so any other origin is the likelier one.
_COST_OF = {Origin.RANDOM: 100, Origin.SET_ORDER: 3, Origin.FILES: 2}
_UNLIKELY = 30


def trace(
    project: Project,
    syntax: ast.expr,
    function: Function,
    aspect: Aspect = Aspect.VALUE,
    callers: tuple[Site, ...] = (),
) -> Chain | None:
    """The shortest chain to an origin. `callers`, if known, are the calls that led here."""
    return Tracer(project).trace(syntax, function, aspect, callers)


def trace_branch(
    project: Project, branch: Node, function: Function, callers: tuple[Site, ...] = ()
) -> Chain | None:
    if (branch, callers) not in project.traced:
        project.traced[branch, callers] = Tracer(project).trace_branch(branch, function, callers)
    return project.traced[branch, callers]


class Tracer:
    """`likely_only` is for code that has not been seen to fail. Otherwise a likely way is still
    preferred, but any will do."""

    def __init__(self, project: Project, *, likely_only: bool = False) -> None:
        self._project, self._likely_only = project, likely_only
        self._most_questions = 300 if likely_only else 4000

    def trace(
        self,
        syntax: ast.expr,
        function: Function,
        aspect: Aspect = Aspect.VALUE,
        callers: tuple[Site, ...] = (),
    ) -> Chain | None:
        order = itertools.count(1)
        heap: list[tuple[int, int, Step]] = [(0, 0, Question(syntax, function, aspect, callers))]
        asked: set[Question] = set()
        # One question can raise hundreds more, where many classes have an attribute of one name.
        while heap and len(asked) < self._most_questions and len(heap) < 10 * self._most_questions:
            cost, _, step = heapq.heappop(heap)
            if isinstance(step, Chain):
                return step
            if step not in asked:
                asked.add(step)
                for following in self._steps(step):
                    budget.spend(20)
                    extra = _COST_OF.get(following.origin, 0) if isinstance(following, Chain) else 1
                    extra += _UNLIKELY * (following.is_unlikely and not step.is_unlikely)
                    heapq.heappush(heap, (cost + extra, next(order), following))
        return None

    def trace_branch(
        self, branch: Node, function: Function, callers: tuple[Site, ...] = ()
    ) -> Chain | None:
        aspect = Aspect.SIZE if branch.role is Role.LOOP else Aspect.VALUE
        return self.trace(branch.test, function, aspect, callers) if branch.test else None

    def _steps(self, asked: Question) -> Iterator[Step]:
        exact, general = likelihood.narrow(self._project, asked)
        is_wanted = general is not None and not (general.is_unlikely and self._likely_only)
        for step in (*exact, *(self.expand(general) if general and is_wanted else ())):
            is_unlikely = step.is_unlikely or likelihood.is_only_a_label(asked, step)
            if not is_unlikely:
                yield step
            elif not self._likely_only:
                yield replace(step, is_unlikely=True)

    def expand(self, asked: Question) -> Iterable[Step]:
        syntax = asked.syntax
        match syntax:
            case ast.Name():
                return self._name(asked, syntax.id)
            case ast.Attribute():
                return self._attribute(asked, syntax)
            case ast.Subscript():
                return self._subscript(asked, syntax)
            case ast.Call():
                return self._call(asked, syntax)
            case ast.Tuple() | ast.List() if asked.pick and asked.pick[0] < len(syntax.elts):
                return [replace(asked, syntax=syntax.elts[asked.pick[0]], pick=asked.pick[1:])]
            case ast.NamedExpr():
                return [replace(asked, syntax=syntax.value)]
            case ast.IfExp():
                return [
                    asked.about(syntax.test, Aspect.VALUE),
                    *asked.each([syntax.body, syntax.orelse]),
                ]
            case ast.Compare(ops=[ast.In() | ast.NotIn()]):
                return [asked.about(syntax.left), asked.about(syntax.comparators[0], Aspect.SIZE)]
        if isinstance(syntax, COMPREHENSIONS):
            return self._comprehension(asked, syntax)
        if asked.aspect is Aspect.SIZE and isinstance(syntax, ast.Tuple | ast.List | ast.Dict):
            return []
        if asked.aspect is Aspect.SIZE and isinstance(syntax, ast.BinOp):
            return asked.each([syntax.left, syntax.right])
        return asked.each(ast.iter_child_nodes(syntax), Aspect.VALUE)

    def _name(self, asked: Question, name: str) -> Iterator[Step]:
        function = asked.function
        use = function.node_of(asked.syntax)
        found, from_entry = definitions.reaching(name, use, function)
        for definition in found:
            yield from self._definition(asked, definition, use)
        for definition in definitions.from_inside(name, function):
            yield from self._definition(asked, definition, None)
        if from_entry and name in function.parameters:
            yield from self._parameter(asked, name)
        elif from_entry and not found:
            yield from self._outer(asked, name)

    def _outer(self, asked: Question, name: str) -> Iterator[Step]:
        """A variable of an enclosing function, of the module, or of another module."""
        module, scope = asked.function.module, asked.function.parent
        if imported := self._project.defined(module.imports.get(name, "")):
            (module, name), scope = imported, imported[0].top
        while scope is not None:
            outside = replace(asked, function=scope, callers=())
            found = definitions.anywhere(name, scope) + definitions.from_inside(name, scope)
            for definition in found:
                yield from self._definition(outside, definition, None)
            if name in scope.parameters:
                yield from self._parameter(outside, name)
            scope = None if found or name in scope.parameters else scope.parent

    def _definition(self, asked: Question, made: Definition, use: Node | None) -> Iterator[Step]:
        function = made.function
        callers = asked.callers if function is asked.function else ()
        hops = (*asked.hops, Hop(function, made.target, made))
        there = replace(asked, function=function, callers=callers, hops=hops)
        if asked.aspect is Aspect.SIZE and _adds_no_key(made):
            return
        if handler := self._as_signal_handler(function):
            yield Chain(Origin.SIGNAL, hops, handler, is_unlikely=asked.is_unlikely)
        guarded = there
        is_a_container = not made.replaces and not isinstance(made.node.syntax, ast.AugAssign)
        if is_a_container and asked.aspect is Aspect.VALUE:
            there = replace(there, is_loose=True)
        if made.key is not None:
            yield there.about(made.key, Aspect.VALUE)
        if made.is_item:
            yield from self._item(there, made.values[0], made.pick)
        elif made.replaces:
            yield from (
                replace(there, syntax=value, pick=made.pick + asked.pick) for value in made.values
            )
        elif asked.aspect is Aspect.VALUE or _extends(made):
            yield from there.each(made.values)
        if made.values:
            yield from self._guards(guarded, made.node, use)

    def _as_signal_handler(self, function: Function) -> Hop | None:
        for caller, call in self._project.calls("signal"):
            if call.args[1:] and spelling(call.args[1]).rpartition(".")[2] == function.name:
                return Hop(caller, call.args[1])
        return None

    def _set_by_calls(self, asked: Question, name: str) -> Iterator[Step]:
        for caller, call in self._project.calls(*knowledge.SET_BY.get(name, ())):
            is_plateau = bool(self._project.calls("ReduceLROnPlateau"))
            is_setter = is_plateau or getattr(call.func, "attr", "") != "step"
            if is_setter and not self._project.callees(call, caller):
                there = replace(asked, function=caller, callers=(), is_loose=False)
                yield from there.each([*call.args, *(each.value for each in call.keywords)])

    def _item(self, asked: Question, iterable: ast.expr, pick: tuple[int, ...]) -> Iterator[Step]:
        called = spelling(iterable.func) if isinstance(iterable, ast.Call) else ""
        if isinstance(iterable, ast.Call) and pick and iterable.args:
            if called == "enumerate":
                yield from self._item(asked, iterable.args[0], pick[1:]) if pick[0] else ()
                return
            if called == "zip" and pick[0] < len(iterable.args):
                yield from self._item(asked, iterable.args[pick[0]], pick[1:])
                return
        yield asked.about(iterable, Aspect.VALUE)

    def _guards(self, asked: Question, node: Node, use: Node | None) -> Iterator[Step]:
        """The branches that decide whether the node runs, but not those over the use too."""
        flow = asked.function.flow
        for branch, edge in flow.guards(node):
            shared = use is not None and (use is branch or use in flow.arm(branch, edge))
            if branch.test and not shared:
                aspect = Aspect.SIZE if branch.role is Role.LOOP else Aspect.VALUE
                hops = (*asked.hops, Hop(asked.function, branch.test, branch=branch))
                yield replace(asked.about(branch.test, aspect), hops=hops)

    def _parameter(self, asked: Question, name: str) -> Iterator[Step]:
        function = asked.function
        is_asked_for = asked.aspect is not Aspect.PRESENCE
        if is_asked_for and (name in knowledge.RANK_NAMES or self._is_spawn_index(function, name)):
            yield from [asked.answer(Origin.RANK)] if asked.aspect is Aspect.VALUE else ()
            return
        if is_asked_for and likelihood.is_the_batch(function, name):
            yield (asked if likelihood.batches_differ_in(asked) else asked.unlikely).answer(
                Origin.DATA
            )
            return
        if is_asked_for and likelihood.may_be_the_batch(function, name):
            yield asked.unlikely.answer(Origin.DATA)
        yield from self._arguments(asked, name)

    def _arguments(self, asked: Question, name: str) -> Iterator[Step]:
        function = asked.function
        if function.takes_self and name == function.parameters[0]:
            return
        known = [s for s in asked.callers[-1:] if function in self._project.callees(s[1], s[0])]
        for caller, call in known or self._project.callers(function):
            if (argument := argument_for(name, function, call)) is not None:
                yield replace(asked, syntax=argument, function=caller, callers=asked.callers[:-1])

    def _is_spawn_index(self, function: Function, name: str) -> bool:
        return function.parameters[0] == name and any(
            caller.module.resolve(call.func) in knowledge.SPAWNERS
            and any(spelling(given).rpartition(".")[2] == function.name for given in call.args[:1])
            for caller, call in self._project.calls("spawn", "start_processes")
        )

    def _attribute(self, asked: Question, attribute: ast.Attribute) -> Iterator[Step]:
        name, function = attribute.attr, asked.function
        if name in knowledge.RANK_NAMES or name in knowledge.FIRST_RANK_FLAGS:
            yield asked.answer(Origin.RANK)
            return
        if name in ("device", "dtype", "ndim", "training"):
            return
        tested = getattr(function.module.parent(attribute), "ops", [None])[0]
        if name == "grad" and isinstance(tested, ast.Is | ast.IsNot):
            yield asked.answer(Origin.GRADIENT)
        use = function.node_of(attribute)
        near, from_entry = definitions.reaching(spelling(attribute) or "?", use, function)
        owner = self._project.class_of(attribute.value, function)
        far = [
            made
            for storer, store in (self._project.stores(name) if from_entry else ())
            if spelling(store.value) != "self"
            or not (owner and storer.owner and storer.owner is not owner[1] and not owner[1].bases)
            for made in definitions.anywhere(spelling(store), storer)
        ]
        for made in dict.fromkeys(near + far):
            yield from self._definition(asked, made, use if made.function is function else None)
        for getter in self._project.named(name):
            if getter.is_property:
                yield from self._results(replace(asked, callers=()), getter)
        if not near and not far:
            yield from self._set_by_calls(asked, name)
            whole = asked.about(attribute.value, Aspect.SIZE if name == "shape" else None)
            yield replace(whole, is_loose=True)

    def _subscript(self, asked: Question, subscript: ast.Subscript) -> Iterator[Step]:
        index = subscript.slice
        if isinstance(index, ast.Constant) and index.value in knowledge.RANK_VARIABLES:
            yield asked.answer(Origin.RANK)
            return
        yield asked.about(subscript.value)
        share = asked.share or Hop(asked.function, subscript)
        yield replace(asked.about(index, Aspect.VALUE), share=share, is_loose=False)

    def _comprehension(
        self, asked: Question, syntax: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
    ) -> Iterator[Step]:
        for loop in syntax.generators:
            yield asked.about(loop.iter, Aspect.SIZE)
            yield from asked.each(loop.ifs, Aspect.VALUE)
        if isinstance(syntax, ast.DictComp):
            yield asked.about(syntax.key, Aspect.VALUE)
            yield from asked.each([syntax.value] if asked.aspect is Aspect.VALUE else [])
        elif asked.aspect is Aspect.VALUE or isinstance(syntax, ast.SetComp):
            yield asked.about(syntax.elt, Aspect.VALUE)
        if isinstance(syntax, ast.SetComp) and asked.aspect is Aspect.VALUE:
            yield asked.answer(Origin.SET_ORDER)

    def _call(self, asked: Question, call: ast.Call) -> Iterator[Step]:
        function = asked.function
        method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        name = function.module.resolve(call.func) or f"?.{method}"
        named = (k.value for k in call.keywords if k.arg not in knowledge.PLACEMENTS)
        given = [] if method in ("to", "cuda") else [*call.args, *named]
        receiver = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        callees = [f for f in self._project.callees(call, function) if f.name != "__init__"]
        if asked.aspect is Aspect.SIZE and not callees:
            sized = self._project.methods_of(call, function, "__len__")
            asked = replace(asked, aspect=Aspect.VALUE) if sized else asked
            callees = sized or self._project.methods_of(call, function, "__iter__")
        # A call back into a function that is being followed depends on no more than its arguments.
        entered = {function, *(caller for caller, _ in asked.callers)}
        callees = [callee for callee in callees if callee not in entered]
        if callees and len(asked.callers) < 12:
            inside = replace(asked, callers=(*asked.callers, (function, call)))
            for callee in callees:
                yield from self._results(inside, callee)
        elif knowledge.gives_equal_result(name):
            return
        elif name.rpartition(".")[2] in knowledge.RANK_NAMES | knowledge.FIRST_RANK_FLAGS or any(
            isinstance(part, ast.Constant) and part.value in knowledge.RANK_VARIABLES
            for part in given
        ):
            yield asked.answer(Origin.RANK)
        elif name == "len" or method in ("size", "numel"):
            yield from asked.each(given[:1] if name == "len" else receiver, Aspect.SIZE)
        elif asked.aspect is Aspect.SIZE:
            yield from self._size_of_call(asked, name, given, receiver)
        elif origin := knowledge.origin_of_call(name):
            yield asked.answer(origin)
        elif method in knowledge.DRAWS and not self._likely_only:
            yield asked.answer(Origin.RANDOM)
        else:
            yield from self._set_by_calls(asked, method)
            yield from [asked.answer(Origin.SET_ORDER)] if name in ("set", "frozenset") else ()
            is_loose = (
                asked.is_loose or (method or name).rpartition(".")[2] not in knowledge.KEEP_VALUE
            )
            yield from replace(asked, is_loose=is_loose).each(given + receiver)

    def _size_of_call(
        self, asked: Question, name: str, given: list[ast.expr], receiver: list[ast.expr]
    ) -> Iterator[Step]:
        origin = knowledge.origin_of_call(name)
        if name.rpartition(".")[2] in knowledge.KEEP_SIZE:
            samplers = (
                k.value for k in getattr(asked.syntax, "keywords", ()) if "sampler" in (k.arg or "")
            )
            yield from asked.each(given if name == "zip" else [*given[:1], *receiver, *samplers])
        elif receiver and name.rpartition(".")[2] in knowledge.RESHAPE:
            yield from asked.each(receiver) + asked.each(given, Aspect.VALUE)
        elif origin in (Origin.FILES, Origin.MACHINE):
            yield asked.answer(origin)
        elif name.endswith(knowledge.SPLITS_UNEVENLY) and "padding" not in ast.unparse(
            asked.syntax
        ):
            yield asked.answer(Origin.DATA)
        else:
            is_loose = asked.is_loose or name != "range"
            is_strided = name == "range" and len(given) == 3  # as range(rank, total, size)
            share = Hop(asked.function, asked.syntax) if is_strided else asked.share
            yield from replace(asked, is_loose=is_loose, share=share).each(
                given + receiver, Aspect.VALUE
            )

    def _results(self, asked: Question, callee: Function) -> Iterator[Step]:
        inside = replace(asked, function=callee)
        results = [
            part
            for part in callee.parts
            if isinstance(part, ast.Return | ast.Yield | ast.YieldFrom)
        ]
        if shared := likelihood.shared_result(callee):
            yield replace(inside, syntax=shared)
            inside = inside.unlikely
        for result in results:
            if result.value is not None and (
                asked.aspect is Aspect.VALUE or type(result) is not ast.Yield
            ):
                yield replace(inside, syntax=result.value)
            yield from self._guards(inside, callee.node_of(result), None)


def _adds_no_key(made: Definition) -> bool:
    """It changes an item that is there already, or that the other side of its `if` sets too."""
    statement, module = made.node.syntax, made.function.module
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.target, ast.Subscript)
    block = module.parent(statement) if statement and made.key else None
    if not isinstance(block, ast.If) or not isinstance(statement, ast.Assign):
        return False
    item = ast.unparse(statement.targets[0])
    sides = (
        [s.targets[0] for s in side if isinstance(s, ast.Assign)]
        for side in (block.body, block.orelse)
    )
    return all(item in map(ast.unparse, targets) for targets in sides)


def _extends(made: Definition) -> bool:
    """Whether the change adds as many items as its value has."""
    syntax = made.node.syntax
    if isinstance(syntax, ast.Call) and isinstance(syntax.func, ast.Attribute):
        return syntax.func.attr in ("extend", "update")
    return isinstance(syntax, ast.AugAssign)
