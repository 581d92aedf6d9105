"""The lines of the user's that can steer a framework's own loop differently by rank."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from whyhang.source import definitions
from whyhang.source.chains import Aspect, Chain
from whyhang.source.flow import spelling, within
from whyhang.source.knowledge import Origin
from whyhang.source.module import Function
from whyhang.source.origins import trace, trace_branch
from whyhang.source.project import Project

# Attributes by which the user's callbacks steer a loop, where its test does not name them itself.
_FLAGS = ("should_stop", "should_training_stop", "should_epoch_stop", "should_terminate")
_SETTINGS = re.compile("callbacks|logger|enable_checkpointing|max_|limit_|.*(eval|val|save)_")


@dataclass(frozen=True)
class Lever:
    """What the user's code does to a framework, and why it may do so on some ranks only."""

    function: Function
    action: ast.expr
    decider: ast.expr  # the test that the action is under, or its argument that differs
    chain: Chain


def flag_behind(project: Project, test: ast.expr | None) -> Lever | None:
    """An assignment of the user's to an attribute that the library's branch tests."""
    tested = [part.attr for part in within(test) if isinstance(part, ast.Attribute)] if test else []
    for name in (*tested, *_FLAGS):
        for function, store in project.stores(name):
            for made in definitions.anywhere(spelling(store), function):
                if lever := next(
                    _levers(project, function, store, made.values, Aspect.VALUE), None
                ):
                    return lever
    return None


def uneven_log(project: Project) -> Lever | None:
    """A `log` or `log_dict` with `sync_dist` whose keys can differ by rank."""
    for function in project.functions:
        for call in function.parts:
            if not isinstance(call, ast.Call) or getattr(call.func, "attr", "") not in (
                "log",
                "log_dict",
            ):
                continue
            if any(k.arg == "sync_dist" and getattr(k.value, "value", True) for k in call.keywords):
                aspect = (
                    Aspect.SIZE if getattr(call.func, "attr", "") == "log_dict" else Aspect.VALUE
                )
                if lever := next(
                    _levers(project, function, call, tuple(call.args[:1]), aspect), None
                ):
                    return lever
    return None


def uneven_setting(project: Project) -> Lever | None:
    """An argument of the Trainer's that decides its collectives, and depends on the rank."""
    for function, call in project.calls("Trainer", "TrainingArguments"):
        for given in (each for each in call.keywords if _SETTINGS.match(each.arg or "")):
            aspect = Aspect.SIZE if given.arg == "callbacks" else Aspect.VALUE
            chain = trace(project, given.value, function, aspect)
            if chain and chain.origin is Origin.RANK:
                guard = next((hop for hop in chain.hops if hop.branch), None)
                if guard and isinstance(guard.syntax, ast.expr):
                    return Lever(guard.function, given.value, guard.syntax, chain.after(guard))
                return Lever(
                    function, given.value, getattr(given.value, "test", given.value), chain
                )
    return None


def _levers(
    project: Project,
    function: Function,
    action: ast.expr,
    values: tuple[ast.expr, ...],
    aspect: Aspect,
) -> Iterator[Lever]:
    guards = (branch for branch, _ in function.flow.guards(function.node_of(action)))
    for branch in guards:
        if branch.test and (chain := trace_branch(project, branch, function)):
            yield Lever(function, action, branch.test, chain)
    for value in values:
        if chain := trace(project, value, function, aspect):
            yield Lever(function, action, value, chain)
