"""Runs generated programs on NCCL under whyhang, and compares their fate with the simulator's.

virtual-gpu python -m benchmarks.simulator_check [PROGRAMS] [FIRST_SEED]
"""

import sys
import tempfile
from collections import defaultdict

from tests.simulation.programs import generate, script
from tests.simulation.simulator import deadlocks
from tests.support.jobs import Jobs

DELAY = 3.5  # seconds; longer than a proof has to wait


def fate(program):
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(folder)
        jobs.env = {
            "VGPU_HOST_WAIT": "sleep",  # there are more ranks than cores
            "VGPU_MISMATCH": "complete" * program.completes_mismatches,
            "TORCH_FR_BUFFER_SIZE": str(2000 * program.has_recorder),
        }
        try:
            command = jobs.forked(script(program, DELAY), len(program.ranks))
            result = jobs.run(command, f"--timeout={5 * DELAY}")
        finally:
            jobs.clean_up()
    if "the ranks are deadlocked" in result.stderr:
        return "proven"
    if result.report["outcome"] == "ended":
        is_machine = any(error["blame"] == "machine" for error in result.errors)
        return "blamed on the machine" if is_machine else "hung without proof"
    return "crashed" if "Traceback" in result.stderr else "finished"


def main(programs=60, first_seed=0):
    found = defaultdict(list)
    for seed in range(first_seed, first_seed + programs):
        program = generate(seed)
        outcome = ("deadlock" if deadlocks(program) else "healthy", fate(program))
        found[outcome].append(seed)
        print(seed, *outcome, file=sys.stderr, flush=True)
    for (truth, outcome), seeds in sorted(found.items()):
        print(f"{truth:9} {outcome:22} {len(seeds):4}  as for seeds {seeds[:8]}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
