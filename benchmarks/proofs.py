"""How often generated programs are proven deadlocked, against what a simulator says of them.

python -m benchmarks.proofs [SNAPSHOTS] [FIRST_SEED]
"""

import itertools
import sys
from collections import Counter

from tests.simulation.programs import generate
from tests.simulation.simulator import Machine, deadlocks, is_observable
from tests.simulation.snapshots import snapshot_of
from whyhang.diagnose.stall import assess


def outcomes(seed):
    """One for each moment at which the program stands still."""
    program = generate(seed)
    is_doomed = deadlocks(program)
    for machine in Machine(program).states(seed):
        if not machine.hosts:
            return
        snapshot = snapshot_of(machine)
        stall = assess(snapshot, snapshot.worlds[0])
        truth = "doomed" if is_doomed else "healthy"
        if machine.is_deadlocked:
            truth = "deadlocked" if is_observable(machine) else "deadlocked unobservably"
        verdict = "suspected" if stall.stuck_for or stall.cannot_pair else "left alone"
        yield (
            seed,
            truth,
            "proven" if stall.deadlocked_for else "machine" if stall.agreed_for else verdict,
        )


def tally(snapshots, first_seed=0):
    """The seeds, by truth and verdict."""
    every = itertools.chain.from_iterable(map(outcomes, itertools.count(first_seed)))
    found = {}
    for seed, *outcome in itertools.islice(every, snapshots):
        found.setdefault(tuple(outcome), []).append(seed)
    return found


def main(snapshots=100_000, first_seed=0):
    for (truth, verdict), seeds in sorted(tally(snapshots, first_seed).items()):
        print(f"{truth:24} {verdict:11} {len(seeds):7,}  as for seeds {list(Counter(seeds))[:5]}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
