"""A tracer for code that has not been seen to fail: it follows only what is likely to differ."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from whyhang.source import definitions, knowledge
from whyhang.source.definitions import Definition
from whyhang.source.flow import Node, children, spelling
from whyhang.source.knowledge import Origin
from whyhang.source.module import Function
from whyhang.source.origins import Aspect, Chain, Question, Step, Tracer

_MAKES_EQUAL = re.compile(r"all_?reduce|reduce_|_reduce|all_?gather|gather_|broadcast|bcast|sync")
_SHARDERS = ("prepare", "prepare_data_loader", "setup_dataloaders")
_ASKS_THE_TYPE = ("isinstance", "hasattr", "callable", "type", "issubclass", "is_tensor", "dim")
_READS_A_SETTING = ("getattr", "get", "device")
_FLAGS = ("bool", "int", "str", "float")


class SureTracer(Tracer):
    most_questions = 300

    def expand(self, asked: Question) -> Iterable[Step]:
        steps = self._of_presence(asked) if asked.aspect is Aspect.PRESENCE else self._steps(asked)
        return [step for step in steps if not (asked.is_loose and _needs_a_firm_way(step))]

    def _steps(self, asked: Question) -> Iterable[Step]:
        match asked.syntax:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], left=left):
                return [asked.about(left, Aspect.PRESENCE)]
            case ast.Compare() as test if _asks_whether_distributed(test):
                return []
            case ast.Compare() as test if _asks_whether_small(test):
                return [replace(each, is_doubtful=True) for each in asked.each(children(test))]
            case ast.Compare(ops=[ast.In() | ast.NotIn()], left=left):
                return [asked.about(left)]
            case ast.Lambda() | ast.JoinedStr():
                return []
        return super().expand(asked)

    def _of_presence(self, asked: Question) -> Iterable[Step]:
        """A value is None on some ranks if a branch has made it so, or maybe if it is data."""
        doubtful = replace(asked, is_doubtful=True)
        match asked.syntax:
            case ast.IfExp(test=test, body=body, orelse=other):
                is_none = [getattr(each, "value", 0) is None for each in (body, other)]
                return [asked.about(test, Aspect.VALUE)] if any(is_none) else []
            case ast.Name(id=name):
                return self._name(doubtful if name in asked.function.parameters else asked, name)
            case ast.Tuple(elts=parts) if asked.pick and asked.pick[0] < len(parts):
                return [replace(asked, syntax=parts[asked.pick[0]], pick=asked.pick[1:])]
            case ast.Call(func=ast.Name(id="next"), args=[stream, _]):
                return [doubtful.about(stream, Aspect.SIZE)]
            case ast.Attribute(value=ast.Name(id="self")) as own if self._project.stores(own.attr):
                return self._attribute(doubtful, own)
            case ast.Call(func=ast.Attribute(attr="get", value=whole)) | ast.Attribute(value=whole):
                return [doubtful.about(whole)]
            case ast.Call() as call if self._project.callees(call, asked.function):
                return self._call(doubtful, call)
        return []

    def _name(self, asked: Question, name: str) -> Iterator[Step]:
        """An all-reduce is often under `if distributed:`, or in a helper that works in place."""
        found, _ = definitions.reaching(name, asked.function.node_of(asked.syntax), asked.function)
        is_reduced = any(not made.values and made.replaces for made in found)
        if not is_reduced and not self._is_handed_to_an_equaliser(name, asked):
            yield from super()._name(asked, name)

    def _is_handed_to_an_equaliser(self, name: str, asked: Question) -> bool:
        function, line = asked.function, getattr(asked.syntax, "lineno", 0)
        for call in _statements_on(function).get(name, ()):
            if call.lineno >= line or function.module.resolve(call.func).startswith("torch."):
                continue
            callees = self._project.callees(call, function)
            by_name = _MAKES_EQUAL.search(spelling(call.func).rpartition(".")[2])
            if (by_name and not callees) or any(map(_reduces_in_place, callees)):
                return True
        return False

    def _definition(self, asked: Question, made: Definition, use: Node | None) -> Iterator[Step]:
        steps = super()._definition(asked, made, use)
        is_container = not made.replaces and not isinstance(made.node.syntax, ast.AugAssign)
        return (
            _loosened(step) if is_container and asked.aspect is Aspect.VALUE else step
            for step in steps
        )

    def _attribute(self, asked: Question, attribute: ast.Attribute) -> Iterator[Step]:
        storers = [function for function, _ in self._project.stores(attribute.attr)]
        is_rank = attribute.attr in knowledge.RANK_NAMES | knowledge.FIRST_RANK_FLAGS
        owner = self._project.class_of(attribute.value, asked.function)
        if is_rank or not storers:
            yield from super()._attribute(asked, attribute)
        elif not any(map(_equalises, storers)):
            # Without a class, stores to attributes of this name are likely another object's.
            is_near = all(each.module is asked.function.module for each in storers)
            is_own = owner is not None and all(each.owner is owner[1] for each in storers)
            yield from super()._attribute(asked, attribute) if is_near or is_own else ()

    def _is_the_batch(self, function: Function, name: str) -> bool:
        bases = "".join(map(spelling, function.owner.bases)) if function.owner else ""
        is_foreign = bases.endswith("Function") or (
            function.name == "__getitem__" and "Dataset" not in bases
        )
        return (
            super()._is_the_batch(function, name)
            and not is_foreign
            and not _is_an_option(function, name)
        )

    def _parameter(self, asked: Question, name: str) -> Iterator[Step]:
        """A batch's size is mostly the same everywhere, and so is whether there is one."""
        parent = asked.function.module.parent(asked.syntax)
        is_bare = isinstance(parent, ast.If | ast.UnaryOp | ast.BoolOp) or (
            asked.aspect is Aspect.SIZE and not asked.is_doubtful
        )
        if asked.aspect is Aspect.PRESENCE:
            yield from self._arguments(asked, name)
        elif not (is_bare and self._is_the_batch(asked.function, name)):
            yield from super()._parameter(asked, name)

    def _call(self, asked: Question, call: ast.Call) -> Iterator[Step]:
        name = getattr(call.func, "attr", "") or spelling(call.func)
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        is_variable = any(
            ast.unparse(each).strip("'") in knowledge.RANK_VARIABLES for each in call.args[:1]
        )
        is_equal = knowledge.gives_equal_result(asked.function.module.resolve(call.func))
        if name in _ASKS_THE_TYPE or (name in _READS_A_SETTING and not is_variable) or is_equal:
            return
        if name in _SHARDERS and call.args:
            picked = call.args[min(asked.pick[0], len(call.args) - 1) if asked.pick else 0]
            if asked.aspect is Aspect.VALUE:  # its loaders are made equally long
                yield replace(asked.about(picked), is_sharded=True)
        elif name.endswith("DataLoader") and asked.aspect is Aspect.SIZE:
            yield asked.about(keywords.get("batch_sampler") or next(iter(call.args), call.func))
            yield from asked.each([keywords["sampler"]] if "sampler" in keywords else [])
        elif name.endswith("DataLoader") and not asked.is_sharded and not _has_a_sampler(keywords):
            yield from asked.each(call.args[:1])  # every rank reads all of it
        elif asked.aspect is Aspect.SIZE and _is_cut_to_a_count(name, call):
            return
        elif self._project.callees(call, asked.function) or not _MAKES_EQUAL.search(name):
            yield from super()._call(asked, call)

    def _results(self, asked: Question, callee: Function) -> Iterator[Step]:
        """A helper that reduces begins by returning its argument if there is only one process."""
        results = [part for part in callee.parts if isinstance(part, ast.Return) and part.value]
        if _equalises(callee) and results[1:] and results[-1].value:
            yield replace(asked, function=callee, syntax=results[-1].value)
        else:
            yield from super()._results(asked, callee)


def _needs_a_firm_way(step: Step) -> bool:
    """What is made of data stays different. The rank or the time is mostly passed for a label."""
    return isinstance(step, Chain) and step.origin not in (Origin.DATA, Origin.RANDOM)


def _loosened(step: Step) -> Step:
    is_a_guard = isinstance(step, Question) and bool(step.hops) and step.hops[-1].branch is not None
    return step if isinstance(step, Chain) or is_a_guard else replace(step, is_loose=True)


def _asks_whether_distributed(test: ast.Compare) -> bool:
    """`local_rank != -1` and `rank >= 0` hold on every rank."""
    other = ast.unparse(test.comparators[0])
    return other == "-1" or (
        other == "0"
        and isinstance(test.ops[0], ast.GtE | ast.Lt)
        and "rank" in ast.unparse(test.left)
    )


def _asks_whether_small(test: ast.Compare) -> bool:
    """As `len(boxes) == 0` or `x.shape[1] < window`, which are there because sizes vary."""
    read = getattr(test.left, "func", None) or getattr(test.left, "value", None)
    name = (getattr(read, "attr", "") or spelling(read)) if isinstance(read, ast.expr) else ""
    is_equality = isinstance(test.ops[0], ast.Eq | ast.NotEq)
    is_small = not is_equality or ast.unparse(test.comparators[0]) == "0"
    return is_small and name in ("len", "numel", "size", "shape")


def _root(syntax: ast.expr) -> str:
    while isinstance(syntax, ast.Attribute | ast.Subscript):
        syntax = syntax.value
    return spelling(syntax)


@functools.lru_cache(maxsize=2048)
def _statements_on(function: Function) -> dict[str, list[ast.Call]]:
    """The calls whose result is dropped, by each variable that they are on or are given."""
    found: dict[str, list[ast.Call]] = {}
    for call in function.calls:
        if isinstance(function.module.parent(call), ast.Expr):
            for given in (*call.args, getattr(call.func, "value", call.func)):
                found.setdefault(_root(given), []).append(call)
    return found


@functools.lru_cache(maxsize=2048)
def _equalises(function: Function) -> bool:
    names = (function.module.resolve(call.func) for call in function.calls)
    sharing = (name for name in names if _MAKES_EQUAL.search(name) or name.endswith("reduce"))
    return any(
        name in knowledge.EQUALISERS or knowledge.gives_equal_result(name) for name in sharing
    )


def _reduces_in_place(function: Function) -> bool:
    calls = (c for c in function.calls if function.module.resolve(c.func) in knowledge.EQUALISERS)
    reduced = {_root(call.args[0]) for call in calls if call.args}
    given = set(function.parameters) - function.assigned.keys()
    return bool(reduced & given) or bool(reduced and function.takes_self)


def _is_an_option(function: Function, name: str) -> bool:
    """A parameter with a default or a plain type is a setting, not the batch."""
    given = getattr(function.syntax, "args", None)
    required = given.args[: len(given.args) - len(given.defaults)] if given else []
    return not any(
        each.arg == name and spelling(each.annotation or each) not in _FLAGS for each in required
    )


def _has_a_sampler(keywords: dict[str | None, ast.expr]) -> bool:
    return any(name in keywords for name in ("sampler", "batch_sampler"))


def _is_cut_to_a_count(name: str, call: ast.Call) -> bool:
    ranges = (each for each in call.args if isinstance(each, ast.Call))
    return name == "islice" or (name == "zip" and any(spelling(e.func) == "range" for e in ranges))
