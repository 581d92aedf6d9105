"""`whyhang attach`."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

import click

from whyhang.cli import output

if TYPE_CHECKING:
    from whyhang.evidence.outside.jobs import Job


@click.command()
@click.argument("pid", type=click.IntRange(1, 2**22), required=False)
@output.format_option()
def attach(pid: int | None, form: str) -> int:
    """Explain a job that hangs now, and was started without whyhang.

    PID is any process of the job, and can be left out if there is only one job. The job is read for
    up to a quarter of a minute, and left as it is.

    \b
    Example:
      whyhang attach

    Exit status: 3 if an error was found; 2 if no job, or several, were found; else 0.
    """
    if sys.platform != "linux":
        raise click.UsageError("attach needs Linux; elsewhere, pass py-spy's output to `explain`")
    from whyhang.evidence.outside import jobs
    from whyhang.processes.tree import ancestors
    from whyhang.watcher import attaching

    if pid is not None and not os.path.exists(f"/proc/{pid}"):
        raise click.UsageError(f"there is no process {pid}; if the job is gone, use `explain`")
    every = jobs.grouped(jobs.on_this_machine())
    found = jobs.chosen(every, pid, tuple(ancestors(pid)) if pid else ())
    if not found:
        where = "on this machine" if pid is None else f"around process {pid}"
        raise click.UsageError(
            f"found no PyTorch job {where}; run this on the job's machine, in its container, as "
            "its user"
        )
    if len(found) > 1:
        for job in found:
            output.warn(_described(job))
        raise click.UsageError(
            f"found {len(found)} jobs; choose one, as in `whyhang attach {found[0][0].pid}`"
        )
    if sys.stderr.isatty():
        output.warn(f"reading {_described(found[0])}")
    report = attaching.attach(found[0])
    is_running = report.outcome is not None
    return output.show(
        report, form, "the job is moving; nothing hangs" if is_running else "the job has ended"
    )


def _described(job: Job) -> str:
    """By its scripts alone: other words of a command may be secrets."""
    names = (os.path.basename(word) for word in job[0].command if word.endswith(".py"))
    program = " ".join(names) or os.path.basename(next(iter(job[0].command), "python"))
    return (
        f"pid {job[0].pid}: {program} in {job[0].folder or 'an unknown folder'}, {len(job)} "
        "processes"
    )
