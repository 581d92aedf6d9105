"""Partings inside a framework, traced back to the line of the user's that steered it."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from whyhang.diagnose.case import Case
from whyhang.diagnose.parting import Parting
from whyhang.model.code import passes_through
from whyhang.source import definitions
from whyhang.source.flow import spelling, within
from whyhang.source.knowledge import Origin
from whyhang.source.module import Function
from whyhang.source.origins import Aspect, Trail, trace, trace_branch

# Attributes by which the user's callbacks steer a loop, where its test does not name them itself.
_FLAGS = ("should_stop", "should_training_stop", "should_epoch_stop", "should_terminate")
_SETTINGS = re.compile("callbacks|logger|enable_checkpointing|max_|limit_|.*(eval|val|save)_")


@dataclass(frozen=True)
class Lever:
    """What the user's code does to a framework, and why it may do so on some ranks only."""

    function: Function
    action: ast.expr
    decider: ast.expr  # the test that the action is under, or its argument that differs
    trail: Trail


def flag_behind(job: Case, parting: Parting | None) -> Lever | None:
    """An assignment of the user's to an attribute that the library's branch tests."""
    test = parting and parting.fork.point.node.test
    tested = [part.attr for part in within(test) if isinstance(part, ast.Attribute)] if test else []
    for name in (*tested, *_FLAGS):
        for function, store in job.project.stores(name):
            for made in definitions.anywhere(spelling(store), function):
                if lever := next(_levers(job, function, store, made.values, Aspect.VALUE), None):
                    return lever
    return None


def ranks_syncing_logs(job: Case) -> list[int]:
    """Those whose unpaired call reduces a value that Lightning logged."""
    places = (
        f"{package}/trainer/connectors/logger_connector/result.py"
        for package in ("lightning/pytorch", "pytorch_lightning")
    )
    return sorted(
        {
            number
            for place in places
            for number, event in job.unpaired.items()
            if passes_through(event.stack, place)
        }
    )


def uneven_log(job: Case) -> Lever | None:
    """A `log` or `log_dict` with `sync_dist` whose keys can differ by rank."""
    for function in job.project.functions:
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
                if lever := next(_levers(job, function, call, tuple(call.args[:1]), aspect), None):
                    return lever
    return None


def uneven_setting(job: Case) -> Lever | None:
    """An argument of the Trainer's that decides its collectives, and depends on the rank."""
    for function, call in job.project.calls("Trainer", "TrainingArguments"):
        for given in (each for each in call.keywords if _SETTINGS.match(each.arg or "")):
            aspect = Aspect.SIZE if given.arg == "callbacks" else Aspect.VALUE
            trail = trace(job.project, given.value, function, aspect)
            if trail and trail.origin is Origin.RANK:
                guard = next((hop for hop in trail.hops if hop.branch), None)
                if guard and isinstance(guard.syntax, ast.expr):
                    return Lever(guard.function, given.value, guard.syntax, trail.after(guard))
                return Lever(
                    function, given.value, getattr(given.value, "test", given.value), trail
                )
    return None


def _levers(
    job: Case, function: Function, action: ast.expr, values: tuple[ast.expr, ...], aspect: Aspect
) -> Iterator[Lever]:
    guards = (branch for branch, _ in function.flow.guards(function.node_of(action)))
    for branch in guards:
        if branch.test and (trail := trace_branch(job.project, branch, function)):
            yield Lever(function, action, branch.test, trail)
    for value in values:
        if trail := trace(job.project, value, function, aspect):
            yield Lever(function, action, value, trail)
