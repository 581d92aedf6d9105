"""Runs the programs in examples/."""

import re
import sys

import nbformat
from nbclient import NotebookClient

from tests.support.jobs import LIMIT, ROOT

FOLDER = ROOT / "examples"
SCRIPTS = ("custom_operator", "grid_search", "mixed_precision", "segmentation")


def command(name, nprocs, *flags):
    return [sys.executable, str(FOLDER / f"{name}.py"), f"--nprocs={nprocs}", *flags]


def assert_learns(result, ranks):
    result.assert_healthy(ranks)
    print(reached := re.search(r"held-out accuracy ([\d.]+\d)", result.stdout)[0])
    assert float(reached.split()[-1]) >= 0.95


def assert_notebook_learns(jobs):
    notebook = nbformat.read(FOLDER / "contrastive.ipynb", as_version=4)
    NotebookClient(notebook, timeout=LIMIT).execute(cwd=jobs.folder, env=jobs.environment())
    said = "".join(
        out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", ())
    )
    untrained, trained = re.search(r"untrained (\S+), contrastive (\S+)", said).groups()
    assert float(trained) > float(untrained) + 0.05
    assert "epoch: 100%" in said
    assert "error[" not in said
