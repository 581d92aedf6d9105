"""`whyhang doctor`."""

from __future__ import annotations

import importlib.util
import shutil
import sys
from typing import TYPE_CHECKING

import click

from whyhang.cli import output

if TYPE_CHECKING:
    from whyhang.doctor.meeting import Nodes
    from whyhang.model.finding import Tried


@click.command()
@click.option("--python", metavar="PATH", help="The job's Python.  [default: the active one]")
@click.option("--nnodes", type=click.IntRange(1), metavar="N", help="Test between this many nodes.")
@click.option("--node-rank", "--node_rank", type=click.IntRange(0), metavar="N", help="From 0.")
@click.option("--master-addr", "--master_addr", metavar="HOST", help="The address of node 0.")
@click.option(
    "--master-port",
    "--master_port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="A free port there.  [default: 29500]",
)
@output.format_option()
def doctor(
    python: str | None,
    nnodes: int | None,
    node_rank: int | None,
    master_addr: str | None,
    master_port: int | None,
    form: str,
) -> int:
    """Test this machine with real collectives, and find a setting under which they work.

    It changes nothing. Under `srun`, or with the node flags on each node, it tests between them.

    \b
    Example:
      whyhang doctor --python ~/envs/train/bin/python

    Exit status: 3 if a backend fails as it is; 2 if there is no torch to try; else 0.
    """
    if sys.platform != "linux":
        raise click.UsageError("doctor needs Linux, as NCCL does")
    from whyhang.doctor import checkup

    nodes = _nodes(nnodes, node_rank, master_addr, master_port)
    program = _program(python)
    speaks = nodes.node == 0 or nnodes is not None  # srun joins the output of all its tasks
    try:
        report = checkup.examine(program, nodes, _show_progress if speaks else lambda _: None)
    except (checkup.NoTorch, OSError) as error:
        raise click.UsageError(
            f"cannot use torch in {program} ({error}); give --python the Python that runs your job"
        ) from error
    if not speaks and report.trials:
        return output.status(report)
    works = " and ".join(each.backend for each in report.trials).replace("nccl", "NCCL")
    where = f"between {nodes.nodes} nodes" if nodes.nodes > 1 else "on this machine"
    return output.show(report, form, f"all-reduce works {where}, with {works}")


def _show_progress(tried: Tried) -> None:
    if sys.stderr.isatty() and not tried.passed:
        output.warn(f"{tried.backend} {tried.setting or 'as it is'}: {tried.failure}")


def _program(given: str | None) -> str:
    """whyhang may be in an environment of its own."""
    if given is None:
        has_torch = importlib.util.find_spec("torch") is not None
        return (
            sys.executable
            if has_torch
            else shutil.which("python") or shutil.which("python3") or sys.executable
        )
    if (found := shutil.which(given)) is None:
        raise click.UsageError(
            f"{given} is not a program; give --python the Python that runs your job"
        )
    return found


def _nodes(count: int | None, node: int | None, address: str | None, port: int | None) -> Nodes:
    from whyhang.doctor.meeting import Nodes, under_slurm

    slurm = under_slurm()
    if slurm is None and (count or 1) > 1 and None in (node, address):
        raise click.UsageError("with --nnodes, also give --node-rank and --master-addr")
    usual = slurm or Nodes()
    number = usual.node if node is None else node
    nodes = Nodes(count or usual.nodes, number, address or usual.address, port or usual.port)
    if nodes.node >= nodes.nodes:
        raise click.UsageError(
            f"--node-rank counts from 0, so it must be below --nnodes={nodes.nodes}"
        )
    return nodes
