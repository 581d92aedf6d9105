"""`whyhang run`."""

from __future__ import annotations

import errno
import math
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from whyhang.model.finding import Report


def _seconds(context: click.Context, parameter: click.Parameter, given: str | None) -> float | None:
    if given is None:
        return None
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise click.UsageError(
            f"--timeout takes a number of seconds above 0, such as 300, not '{given}'"
        )
    return seconds


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--timeout",
    metavar="S",
    callback=_seconds,
    help="End a job that has made no progress for S seconds.",
)
@click.option("--keep", is_flag=True, help="Report a hang, but leave the job for a debugger.")
@click.option(
    "--on-hang",
    metavar="COMMAND",
    help="Run this shell command once, on proof or at --timeout, with $WHYHANG_REPORT set.",
)
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path, readable=False),
    help=(
        "Where report.json goes; the same for all nodes of a job.  [default: a new folder in "
        "./whyhang-runs]"
    ),
)
@click.option(
    "--trace/--no-trace",
    default=None,
    help=(
        "Record which lines of your code each rank runs, so that the branch need not be inferred.  "
        "[default: on if the job runs Python 3.12 or later]"
    ),
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def run(
    timeout: float | None,
    keep: bool,
    on_hang: str | None,
    out: Path | None,
    trace: bool | None,
    command: tuple[str, ...],
) -> int:
    """Run a job as it is, and explain it if it hangs.

    A deadlock that can be proven is reported and ended within seconds. Any other silence is
    reported after a minute, and ended only by --timeout.

    \b
    Example:
      whyhang run -- torchrun --nproc-per-node=2 train.py

    Exit status: 3 if whyhang ended the job; else the job's own if it failed; else 3 if an error was
    found; else 0. Bad usage is 2.
    """
    if not command:
        raise click.UsageError(
            "nothing to run; put the job's command after `--`, as in `whyhang run -- torchrun "
            "train.py`"
        )
    return watch_command(command, out, timeout=timeout, keep=keep, on_hang=on_hang, trace=trace)[1]


def watch_command(
    command: Sequence[str],
    out: Path | None,
    *,
    timeout: float | None = None,
    keep: bool = False,
    on_hang: str | None = None,
    trace: bool | None = None,
) -> tuple[Report, int]:
    if sys.platform != "linux":
        raise click.UsageError(
            "watching a job needs Linux; on Windows, run both whyhang and the job in WSL"
        )
    if shutil.which(command[0]) is None:
        raise click.UsageError(_why_not_runnable(command[0]))

    # Imported late, so that --help is quick and other systems get the line above.
    from whyhang.watcher.options import Options
    from whyhang.watcher.run_folder import RunFolder, UnusableFolder
    from whyhang.watcher.wrapping import Wrapping

    try:
        folder = RunFolder(out, command)
    except UnusableFolder as error:
        raise click.UsageError(str(error)) from error
    try:
        watch = Wrapping(command, folder, Options(timeout, keep, on_hang=on_hang, trace=trace))
    except OSError as error:
        folder.abandon()
        hint = (
            "; check its `#!` line, or put its interpreter first"
            if error.errno in (errno.ENOEXEC, errno.ENOENT)
            else ""
        )
        raise click.UsageError(f"cannot start {command[0]} ({error.strerror}){hint}") from error
    return watch.run()


def _why_not_runnable(program: str) -> str:
    if os.path.isdir(program):
        return f"{program} is a folder; name the program to run"
    if os.path.exists(program):
        interpreter = "python" if program.endswith(".py") else "bash"
        return (
            f"{program} is not a command; put its interpreter first, as in `whyhang run -- "
            f"{interpreter} {program}`"
        )
    if "=" in program:
        return "a variable cannot be set after `--`; put NAME=VALUE before `whyhang`"
    if " " in program:
        return "the command is one quoted word; leave out the quotes, or run it with `bash -c`"
    return f"command not found: {program}; check the spelling, and that its environment is active"
