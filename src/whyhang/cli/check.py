"""`whyhang check`."""

from __future__ import annotations

import gc
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from whyhang.cli import output

if TYPE_CHECKING:
    from whyhang.check.documents import Document

LARGEST_SCRIPT, LARGEST_NOTEBOOK = 2**21, 2**28


@click.command()
@click.argument(
    "paths", nargs=-1, metavar="[PATH]...", type=click.Path(path_type=Path, readable=False)
)
@output.format_option("github")
def check(paths: tuple[Path, ...], form: str) -> int:
    """Find hangs in source code, before the job runs.

    A PATH is a script, a notebook or a folder; the default is the current folder. The code is read,
    and never imported or run.

    \b
    Example:
      whyhang check train.py

    Exit status: 3 if an error was found; 2 if nothing could be checked; else 0.
    """
    from whyhang.check.tree import Tree
    from whyhang.cli import sources
    from whyhang.model import words
    from whyhang.model.finding import Report, Severity

    ignored: dict[str, list[str]] = {}  # by each file that is to be checked
    context: dict[Path, list[Path]] = {}
    for path in paths or (Path(),):
        if not os.path.exists(path):
            raise click.UsageError(f"{path} does not exist; check the spelling and the folder")
        kinds = [kind.value for kind in sources.settings_for(path)[0].ignore]
        ignored |= {os.path.normpath(file): kinds for file in sources.under(path)}
        if not path.is_dir() and path.parent not in context:
            context[path.parent] = sources.beside(path)
    if not ignored and all(path.is_dir() for path in paths):
        raise click.UsageError("found no .py or .ipynb file; name the folder of your training code")
    gc.set_threshold(200_000)  # syntax trees are millions of objects, to be walked over less often
    files = dict.fromkeys(
        [*ignored, *(os.path.normpath(f) for each in context.values() for f in each)]
    )
    documents, skipped = _read(list(files))
    tree = Tree(documents, {file: sources.import_name(Path(file)) for file in documents})
    findings = [f for file in ignored if file in documents for f in tree.check(file, ignored[file])]
    skipped = {file: why for file, why in (skipped | tree.skipped).items() if file in ignored}
    if skipped and len(skipped) == len(ignored):
        raise click.UsageError(" ".join(next(iter(skipped.items()))))
    for file in ignored:
        if file in skipped:
            output.warn(f"skipped: {file} {skipped[file]}")
        for cell in documents[file].broken_cells if file in documents else ():
            output.warn(f"skipped: cell {cell} of {file} does not parse")
    findings.sort(
        key=lambda f: (
            f.severity is not Severity.ERROR,
            f.cause and (f.cause.file, f.cause.cell or 0, f.cause.line),
        )
    )
    checked = words.amount(len(ignored) - len(skipped), "file")
    report = Report(ranks=0, outcome=None, findings=tuple(findings))
    return output.show(report, form, f"checked {checked} and found nothing")


def _read(files: list[str]) -> tuple[dict[str, Document], dict[str, str]]:
    from whyhang.check import documents

    read, skipped = {}, {}
    for file in files:
        limit = LARGEST_NOTEBOOK if file.endswith(".ipynb") else LARGEST_SCRIPT
        try:
            if not os.path.isfile(file) or os.path.getsize(file) > limit:
                raise documents.Unusable(f"is no plain file of up to {limit >> 20} MB, the limit")
            read[file] = documents.of(file, Path(file).read_bytes())
        except OSError as error:
            skipped[file] = f"cannot be read ({error.strerror})"
        except documents.Unusable as refusal:
            skipped[file] = str(refusal)
    return read, skipped
