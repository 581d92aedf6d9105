"""Which ways from a value to an origin are likely, and which are only possible."""

from __future__ import annotations

import ast
import functools
import re
from dataclasses import replace

from whyhang.source import definitions, knowledge
from whyhang.source.chains import Aspect, Chain, Hop, Question, Step
from whyhang.source.flow import children, spelling
from whyhang.source.knowledge import Origin
from whyhang.source.module import Function
from whyhang.source.project import Project

_MAKES_EQUAL = re.compile(r"all_?reduce|reduce_|_reduce|all_?gather|gather_|broadcast|bcast|sync")
_SHARDERS = ("prepare", "prepare_data_loader", "setup_dataloaders")
_ASKS_THE_TYPE = ("isinstance", "hasattr", "callable", "type", "issubclass", "is_tensor", "dim")
_READS_A_SETTING = ("getattr", "get", "device")
_FLAGS = ("bool", "int", "str", "float")

Narrowed = tuple[list[Question], Question | None]


def narrow(project: Project, asked: Question) -> Narrowed:
    """More exact questions that stand for this one; and how the general rules are to take it."""
    if asked.is_unlikely:
        return [], asked
    if asked.aspect is Aspect.PRESENCE:
        return _of_presence(project, asked)
    match asked.syntax:
        case ast.Compare(ops=[ast.Is() | ast.IsNot()], left=left):
            return [asked.about(left, Aspect.PRESENCE)], asked.unlikely
        case ast.Compare() as test if _asks_whether_distributed(test):
            return [], None
        case ast.Compare() as test if _asks_whether_small(test):
            return [replace(each, is_doubtful=True) for each in asked.each(children(test))], None
        case ast.Compare(ops=[ast.In() | ast.NotIn()], left=left):
            return [asked.about(left)], asked.unlikely
        case ast.Lambda() | ast.JoinedStr():
            return [], asked.unlikely
    return _of_value(project, asked)


def _of_value(project: Project, asked: Question) -> Narrowed:
    match asked.syntax:
        case ast.Name(id=name) if _is_reduced(project, asked, name):
            return [], asked.unlikely
        case ast.Attribute() as attribute if not _is_its_own(project, asked, attribute):
            return [], asked.unlikely
        case ast.Call() as call if (exact := _of_call(project, asked, call)) is not None:
            return exact, asked.unlikely
    return [], asked


def _of_presence(project: Project, asked: Question) -> Narrowed:
    """A value is None on some ranks if a branch has made it so, or maybe if it is data."""
    doubtful = replace(asked, is_doubtful=True)
    match asked.syntax:
        case ast.IfExp(test=test, body=body, orelse=other):
            is_none = [getattr(each, "value", 0) is None for each in (body, other)]
            return [asked.about(test, Aspect.VALUE)] * any(is_none), None
        case ast.Name(id=name):
            return _of_value(project, doubtful if name in asked.function.parameters else asked)
        case ast.Tuple(elts=parts) if asked.pick and asked.pick[0] < len(parts):
            return [], asked
        case ast.Call(func=ast.Name(id="next"), args=[stream, _]):
            return [doubtful.about(stream, Aspect.SIZE)], None
        case ast.Attribute(value=ast.Name(id="self")) as own if project.stores(own.attr):
            return _of_value(project, doubtful)
        case ast.Call(func=ast.Attribute(attr="get", value=whole)) | ast.Attribute(value=whole):
            return [doubtful.about(whole)], None
        case ast.Call() as call if project.callees(call, asked.function):
            return _of_value(project, doubtful)
    return [], None


def _is_reduced(project: Project, asked: Question, name: str) -> bool:
    """An all-reduce is often under `if distributed:`, or in a helper that works in place."""
    function, line = asked.function, getattr(asked.syntax, "lineno", 0)
    found, _ = definitions.reaching(name, function.node_of(asked.syntax), function)
    if any(not made.values and made.replaces for made in found):
        return True
    for call in _statements_on(function).get(name, ()):
        if call.lineno >= line or function.module.resolve(call.func).startswith("torch."):
            continue
        callees = project.callees(call, function)
        by_name = _MAKES_EQUAL.search(spelling(call.func).rpartition(".")[2])
        if (by_name and not callees) or any(map(_reduces_in_place, callees)):
            return True
    return False


def _is_its_own(project: Project, asked: Question, attribute: ast.Attribute) -> bool:
    """Without a class, stores to attributes of this name are likely another object's."""
    storers = [function for function, _ in project.stores(attribute.attr)]
    if attribute.attr in knowledge.RANK_NAMES | knowledge.FIRST_RANK_FLAGS or not storers:
        return True
    owner = project.class_of(attribute.value, asked.function)
    is_near = all(each.module is asked.function.module for each in storers)
    is_own = owner is not None and all(each.owner is owner[1] for each in storers)
    return (is_near or is_own) and not any(map(_equalises, storers))


def _of_call(project: Project, asked: Question, call: ast.Call) -> list[Question] | None:
    """None where the general rules are right."""
    name = getattr(call.func, "attr", "") or spelling(call.func)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    is_variable = any(
        ast.unparse(each).strip("'") in knowledge.RANK_VARIABLES for each in call.args[:1]
    )
    is_equal = knowledge.gives_equal_result(asked.function.module.resolve(call.func))
    if name in _ASKS_THE_TYPE or (name in _READS_A_SETTING and not is_variable) or is_equal:
        return []
    if name in _SHARDERS and call.args:
        picked = call.args[min(asked.pick[0], len(call.args) - 1) if asked.pick else 0]
        is_value = asked.aspect is Aspect.VALUE  # its loaders are made equally long
        return [replace(asked.about(picked), is_sharded=True)] * is_value
    if name.endswith("DataLoader") and asked.aspect is Aspect.SIZE:
        items = keywords.get("batch_sampler") or next(iter(call.args), call.func)
        return asked.each([items, *filter(None, [keywords.get("sampler")])])
    if name.endswith("DataLoader") and not asked.is_sharded and not _has_a_sampler(keywords):
        share = asked.share or Hop(asked.function, call)
        return replace(asked, share=share).each(call.args[:1])  # every rank reads all of it
    if asked.aspect is Aspect.SIZE and _is_cut_to_a_count(name, call):
        return []
    return None if project.callees(call, asked.function) or not _MAKES_EQUAL.search(name) else []


def may_be_the_batch(function: Function, name: str) -> bool:
    return function.name in knowledge.BATCH_METHODS and name not in knowledge.NOT_THE_BATCH


def is_the_batch(function: Function, name: str) -> bool:
    bases = "".join(map(spelling, function.owner.bases)) if function.owner else ""
    is_foreign = bases.endswith("Function") or (
        function.name == "__getitem__" and "Dataset" not in bases
    )
    return may_be_the_batch(function, name) and not is_foreign and not _is_an_option(function, name)


def batches_differ_in(asked: Question) -> bool:
    """A batch's size is mostly the same everywhere, and so is whether there is one."""
    parent = asked.function.module.parent(asked.syntax)
    is_bare = isinstance(parent, ast.If | ast.UnaryOp | ast.BoolOp)
    return not is_bare and (asked.aspect is not Aspect.SIZE or asked.is_doubtful)


def shared_result(callee: Function) -> ast.expr | None:
    """A helper that reduces begins by returning its argument if there is only one process."""
    results = [part.value for part in callee.parts if isinstance(part, ast.Return) and part.value]
    return results[-1] if results[1:] and _equalises(callee) else None


def is_only_a_label(asked: Question, step: Step) -> bool:
    """What is made of data stays different. The rank or the time is mostly passed for a label."""
    is_firm = not isinstance(step, Chain) or step.origin in (Origin.DATA, Origin.RANDOM)
    return asked.is_loose and not is_firm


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
