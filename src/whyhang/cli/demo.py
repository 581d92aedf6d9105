"""`whyhang demo`."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import click

from whyhang.cli.run import watch_command

_RANKS = 3


@click.command()
def demo() -> int:
    """Watch a small job hang, read the verdict, and see the mended job finish.

    It needs torch, no GPU, and about half a minute.

    \b
    Example:
      whyhang demo
    """
    if sys.platform != "linux":
        raise click.UsageError("the demo watches a job, which needs Linux; on Windows, use WSL")
    if (python := _python_with_torch()) is None:
        raise click.UsageError(
            f"the demo trains a small model, so it needs torch: run `{sys.executable} -m pip "
            "install torch`, or first activate an environment that has it"
        )
    from whyhang.source import edits

    folder = Path(tempfile.mkdtemp(prefix="whyhang-demo-"))
    os.chdir(folder)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
    script = Path("train.py")
    script.write_text((files("whyhang") / "demo" / "train.py").read_text())

    _narrate(
        f"This job trains on {_RANKS} ranks, with early stopping, and hangs. It is in {folder}.",
        script,
    )
    report, status = watch_command([python, str(script)], Path("hung"))
    changes = [edit for finding in report.findings for edit in finding.edits]
    if not changes:
        click.echo(
            "whyhang: the demo's job did not hang as it should; its output is above", err=True
        )
        return status or 1

    mended = Path("mended.py")
    mended.write_text(edits.apply(script.read_text(), changes))
    _narrate("The same script, with exactly that fix applied:", mended)
    return watch_command([python, str(mended)], Path("mended"))[1]


def _python_with_torch() -> str | None:
    """Under pipx, whyhang's own has none, but the user's active environment may."""
    if importlib.util.find_spec("torch"):
        return sys.executable
    python = shutil.which("python3")
    ask = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
    has_torch = python and not subprocess.call([python, "-c", ask], stderr=subprocess.DEVNULL)
    return os.path.abspath(python) if python and has_torch else None


def _narrate(text: str, script: Path) -> None:
    click.echo(f"\n{text}\n")
    click.secho(f"$ whyhang run -- python {script}", bold=True)
