"""Runs the rules over one module, and words their faults as findings."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from whyhang.check.documents import Document
from whyhang.check.rules import (
    collective_mismatch,
    divergent_branch,
    fork_unsafe,
    hidden_branch,
    join_misuse,
    swallowed_exception,
    uneven_inputs,
    unsynced_gradients,
    unused_parameters,
    wait_cycle,
)
from whyhang.check.scope import Fault, Mark, Scope
from whyhang.model.code import Span
from whyhang.model.finding import Evidence, Excerpt, Finding
from whyhang.source import showing
from whyhang.source.communication import Communication
from whyhang.source.module import Module
from whyhang.source.project import Project

RULES = (
    divergent_branch,
    hidden_branch,
    uneven_inputs,
    swallowed_exception,
    join_misuse,
    unused_parameters,
    collective_mismatch,
    wait_cycle,
    fork_unsafe,
    unsynced_gradients,
)
_IGNORE = re.compile(r"#.*\bwhyhang:\s*ignore(?:\[([^\]]*)\])?")


def findings_in(
    module: Module, project: Project, documents: Mapping[str, Document], ignored: Collection[str]
) -> Iterator[Finding]:
    communication = Communication(project)
    rules = [rule for rule in RULES if rule.KIND.value not in ignored]
    for function in module.functions:
        scope = Scope(function, project, communication)
        for fault in (fault for rule in rules for fault in rule.find(scope)):
            if not any(_is_ignored(mark, fault) for mark in fault.marks):
                yield _finding(fault, documents)


def _is_ignored(mark: Mark, fault: Fault) -> bool:
    span = mark.module.span(mark.syntax)
    lines = mark.module.lines[
        max(span.line - 2, 0) : min(span.end_line or span.line, span.line + 5)
    ]
    if span.line > 1 and not lines[0].lstrip().startswith("#"):
        lines = lines[1:]  # the line above counts only if it is all comment
    comments = filter(None, map(_IGNORE.search, lines))
    return any(not each[1] or fault.kind.value in re.split(r"[\s,]+", each[1]) for each in comments)


def _finding(fault: Fault, documents: Mapping[str, Document]) -> Finding:
    def place(span: Span) -> str:
        at = documents[span.file].locate(span)
        return f"{documents[span.file].label(at)}:{at.line}"

    cause = fault.marks[0].module.span(fault.marks[0].syntax)
    return Finding(
        kind=fault.kind,
        severity=fault.severity,
        cause=documents[cause.file].locate(cause),
        summary=fault.summary,
        fix=fault.fix,
        evidence=Evidence(
            tuple(each for mark in fault.marks for each in _excerpts(mark, documents)),
            why=showing.why(fault.subject, fault.chain, place),
        ),
    )


def _excerpts(mark: Mark, documents: Mapping[str, Document]) -> Iterator[Excerpt]:
    span, document = mark.module.span(mark.syntax), documents[mark.module.file]
    at, function = document.locate(span), mark.module.function_at(span.line).name
    text = "\n".join(mark.module.lines[span.line - at.line :])
    yield from showing.excerpt(
        text, replace(at, cell=None), document.label(at), function, mark.label, 0
    )
