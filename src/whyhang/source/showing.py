"""Excerpts of source, and the words for a chain."""

import ast
from collections.abc import Callable

from whyhang.model import words
from whyhang.model.code import Span
from whyhang.model.finding import Excerpt
from whyhang.source.chains import Chain

LONGEST_QUOTE = 48
_LONGEST_LINE = 240


def excerpt(
    text: str, span: Span, name: str, function: str, label: str, below: int
) -> tuple[Excerpt, ...]:
    """The line with the one above it, and `below` more; nothing if the text has no such line."""
    lines = text.split("\n")
    if not text or not 0 < span.line <= len(lines):
        return ()
    line = lines[span.line - 1]
    start, end = len(line) - len(line.lstrip()), len(line.rstrip())
    if span.column is not None:
        start = len(line.encode()[: span.column].decode(errors="ignore"))
    if span.end_column is not None and span.end_line == span.line:
        end = len(line.encode()[: span.end_column].decode(errors="ignore"))
    first = span.line - (span.line > 1 and bool(lines[span.line - 2].strip()))
    shown = tuple(each[:_LONGEST_LINE] for each in lines[first - 1 : span.line + below])
    start, end = min(start, _LONGEST_LINE - 1), min(end, _LONGEST_LINE)
    return (Excerpt(name, function, first, shown, span.line, start, end, label),)


def shorten(code: str) -> str:
    return code if len(code) <= LONGEST_QUOTE else code[: LONGEST_QUOTE - 3] + "..."


def why(subject: str, chain: Chain | None, place: Callable[[Span], str]) -> str:
    """`bad_epochs depends on val_loss (train.py:37), and that on DataLoader(...), which ...`."""
    if chain is None:
        return ""
    named: dict[str, str] = {}
    for hop in chain.hops:
        if hop.definition is not None:
            module = hop.function.module
            named.setdefault(module.quote(hop.syntax), place(module.span(hop.syntax)))
    module, source = chain.source.function.module, chain.source.syntax
    origin = (
        f"{module.quote(source.func)}(...)"
        if isinstance(source, ast.Call) and source.args
        else module.quote(source)
    )
    named.pop(origin, None)
    steps = [f"`{name}` ({at})" for name, at in named.items()]
    steps = [*steps[:3], f"`{shorten(origin)}` ({place(module.span(source))})"]
    text = f"{subject} depends on {steps[0]}"
    if len(steps) > 1:
        text += (
            f", and through {words.listed(steps[1:-1])} on {steps[-1]}"
            if steps[2:]
            else f", and that on {steps[1]}"
        )
    return f"{text}, which {chain.origin.value}"
