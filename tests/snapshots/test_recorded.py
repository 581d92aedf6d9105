"""Silences of real jobs on the virtual GPU, as `tools/record_nccl.py` has kept them."""

import pytest

from tests.gpu.test_deadlocks import FAULTS
from tests.gpu.test_healthy import JOBS
from tests.support.jobs import ROOT, marked_line, slug
from tests.support.snapshots import findings
from tests.units.test_stored_runs import unpack
from whyhang.diagnose.stall import assess
from whyhang.evidence import stored
from whyhang.evidence.nodes.board import Board
from whyhang.evidence.nodes.merging import merge

RECORDED = ROOT / "tests" / "recorded"


def file_name(name):
    return f"{slug(name)}.tar.gz"


def recorded(name, folder):
    """A snapshot for each look at the silent job, and one from its journals alone."""
    unpack(RECORDED / file_name(name), folder)
    board = Board(folder / "run", is_stored=True)
    views = [board.view(file.stem) for file in sorted(board.path.glob("*.view"))]
    return [merge([v], board.text_of).snapshot for v in views], stored.journals_in(folder / "run")


def verdict(snapshot):
    first = findings(snapshot)[0]
    return first.kind, list(first.culprits), first.cause.line, first.blame


@pytest.mark.parametrize("name", FAULTS)
def test_a_deadlock_is_proven_and_its_journals_alone_name_the_same_line(name, tmp_path):
    looks, journals = recorded(name, tmp_path)
    last = looks[-1]
    expected = (*FAULTS[name][:2], marked_line(last.sources["/tmp/job/train.py"]), "code")
    assert assess(last, last.worlds[0]).deadlocked_for
    assert verdict(last) == expected
    assert verdict(journals) == expected


@pytest.mark.parametrize("name", JOBS)
def test_no_look_at_a_healthy_job_proves_anything(name, tmp_path):
    looks, _ = recorded(name, tmp_path)
    assert {assess(look, look.worlds[0]).deadlocked_for for look in looks} == {None}
