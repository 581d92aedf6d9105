"""What the commands that print a report have in common."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import click

if TYPE_CHECKING:
    from whyhang.model.finding import Report

_Command = TypeVar("_Command", bound=Callable[..., object])


def format_option(*others: str) -> Callable[[_Command], _Command]:
    choice = click.Choice(["text", "json", "html", "markdown", *others])
    return click.option("--format", "form", type=choice, default="text", show_default=True)


def show(report: Report, form: str, if_nothing: str) -> int:
    """Prints the report, and returns the exit status. Each renderer is imported when needed."""
    if form == "json":
        from whyhang.report import json

        sys.stdout.buffer.write(json.render(report))
    elif form == "html":
        from whyhang.report import html

        sys.stdout.buffer.write(html.render(report, if_nothing))
    elif form == "markdown":
        from whyhang.report import markdown

        sys.stdout.buffer.write(markdown.render(report, if_nothing).encode())
    elif form == "github":
        from whyhang.report import github

        click.echo(github.render(report), nl=False)
    else:
        from whyhang.report.terminal import Terminal

        Terminal(sys.stdout).show_report(report, if_nothing)
    return status(report)


def status(report: Report) -> int:
    from whyhang.model.finding import FOUND

    return FOUND if report.has_error else 0


def warn(message: str) -> None:
    click.echo(
        f"whyhang: {''.join(c if c.isprintable() else ascii(c)[1:-1] for c in message)}", err=True
    )
