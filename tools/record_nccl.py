"""Records jobs of `tests/gpu` while they stand still, for tests that need no GPU to replay them.

virtual-gpu python -m tools.record_nccl [NAME...]

Each archive has the ranks' journals, and a node's view, which adds their threads and streams.
Run it as root, as `store_runs`.
"""

import shutil
import sys
import time

from msgspec.structs import replace

from tests.gpu.support import script
from tests.gpu.test_deadlocks import FAULTS
from tests.gpu.test_healthy import JOBS
from tests.snapshots.test_recorded import RECORDED, file_name
from tests.support.jobs import ROOT, Jobs
from tools.store_runs import FOLDER, isolate, store
from whyhang.evidence.nodes import views
from whyhang.evidence.nodes.board import Board, Depth
from whyhang.watcher.stall_detector import StallDetector

TAKEN = FOLDER / "taken"
SILENCE = 2.0  # as long as a proof needs
RECORDING = [
    sys.executable,
    "-c",
    f"import sys; sys.path.append({str(ROOT)!r}); from tools.record_nccl import watch; watch()",
]


def watch():
    """The command, which also keeps every long silence."""
    from whyhang.cli import main

    observe = StallDetector._observe

    def recording(detector, index, began, depth):
        world, seen = observe(detector, index, began, depth)
        if world.ranks and min(rank.quiet_for for rank in world.ranks) >= SILENCE:
            keep(detector._observer, observe(detector, index, began, Depth.IN_FULL)[0])
        return world, seen

    StallDetector._observe = recording
    main()


def keep(observer, world):
    snapshot = observer.full_snapshot([world])
    own = {file: text for file, text in snapshot.sources.items() if file not in snapshot.libraries}
    part = views.pack(views.Key("", world.size, 0), world, time.monotonic(), is_open=True)
    board = Board(TAKEN)
    board.path.mkdir(parents=True, exist_ok=True)
    view = views.View("", replace(snapshot, worlds=(), sources=own, libraries={}), (part,))
    board.post_view(f"{len(list(board.path.glob('*.view'))):02}", view)
    (journal,) = FOLDER.glob("run-*/journal")
    shutil.copytree(journal, TAKEN / "journal", dirs_exist_ok=True)


if __name__ == "__main__":
    isolate()
    RECORDED.mkdir(exist_ok=True)
    bodies = {name: fault[-1] for name, fault in FAULTS.items()} | JOBS
    for name in sys.argv[1:] or bodies:
        jobs = Jobs(FOLDER)
        jobs.run(jobs.forked(script(bodies[name])), whyhang=RECORDING)
        store(RECORDED / file_name(name), TAKEN)
        shutil.rmtree(TAKEN)
        shutil.rmtree(jobs.out)
