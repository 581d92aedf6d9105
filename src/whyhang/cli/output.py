"""What the commands that print a report have in common."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from whyhang.model.finding import Report

format_option = click.option(
    "--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True
)


def show(report: Report, form: str, if_nothing: str) -> int:
    """Prints the report, and returns the exit status."""
    from whyhang.model.finding import FOUND

    if form == "json":
        from whyhang.report import json

        sys.stdout.buffer.write(json.render(report))
    else:
        from whyhang.report.terminal import Terminal

        terminal = Terminal(sys.stdout)
        for finding in report.findings:
            terminal.show(finding)
        if not report.findings:
            terminal.say(if_nothing)
    return FOUND if report.has_error else 0


def warn(message: str) -> None:
    click.echo(
        f"whyhang: {''.join(c if c.isprintable() else ascii(c)[1:-1] for c in message)}", err=True
    )
