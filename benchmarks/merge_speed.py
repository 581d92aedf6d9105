"""The time to merge and judge the simulated views of a large job, beside that of reading them.

python -m benchmarks.merge_speed [RANKS] [RANKS_PER_NODE]
"""

import io
import sys
import tempfile
import time
from pathlib import Path

from tests.support.nodes import chained, widened
from tests.support.snapshots import stalled
from whyhang.diagnose.stall import assess
from whyhang.diagnose.verdict import diagnose
from whyhang.evidence.nodes.board import Board
from whyhang.evidence.nodes.merging import merge
from whyhang.model.finding import Report
from whyhang.report import html
from whyhang.report.terminal import Terminal

EARLY_STOP = """
for epoch in range(9):
    for batch in DataLoader(range(8)):
        dist.all_reduce([0] * 9)
    loss = epoch * (rank == 1)
    if loss > 4:
        break
dist.barrier()
"""
RING = """
dist.barrier()
dist.recv([0] * 9, (rank - 1) % dist.get_world_size())
"""
FAULTS = {
    "one rank stops early": (widened, EARLY_STOP),
    "a ring of receives": (chained, RING),
    "a chain of receives, behind a rank that has left": (
        chained,
        RING.replace("dist.recv", "rank and dist.recv"),
    ),
}


def measure(fault, size, per_node):
    grown, body = FAULTS[fault]
    with tempfile.TemporaryDirectory() as folder:
        board = Board(Path(folder))
        board.path.mkdir()
        for number, view in enumerate(grown(stalled(body), size, per_node)):
            board.post_view(str(number), view)
        began = time.perf_counter()
        stored = sum(len(file.read_bytes()) for file in board.path.iterdir())
        reading, began = time.perf_counter() - began, time.perf_counter()
        views = [board.view(str(number)) for number in range(size // per_node)]
        snapshot = merge(views, board.text_of).snapshot
        assert assess(snapshot, snapshot.worlds[0]).deadlocked_for
        (finding,) = diagnose(snapshot, snapshot.worlds[0])
        Terminal(shown := io.StringIO()).show(finding)
        page = html.render(Report(ranks=size, outcome=None, findings=(finding,)))
    print(
        f"{fault}, {size:,} ranks on {len(views):,} nodes: {finding.kind.value} in "
        f"{time.perf_counter() - began:.2f} s; reading the {stored / 1e6:.0f} MB of views "
        f"{reading:.2f} s; {len(shown.getvalue().splitlines())} lines, a page of "
        f"{len(page) / 1e3:.0f} kB"
    )


def main(size=16384, per_node=8):
    for fault in FAULTS:
        for ranks in (size // 8, size):
            measure(fault, ranks, per_node)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
