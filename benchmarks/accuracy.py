"""Scores whyhang on generated faults and their healthy twins: `python -m benchmarks.accuracy`."""

import argparse
import tempfile

from benchmarks.programs import generate
from tests.support.jobs import Jobs


def run(files, ranks, *flags):
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(folder)
        try:
            for name, text in files.items():
                jobs.write(text, name)
            return jobs.run(jobs.forked(files["train.py"], ranks), *flags)
        finally:
            jobs.clean_up()


def score(program):
    """The fault's result if its verdict is wrong, and the twin's if it is not left alone."""
    # The long timeout only keeps a missing proof from hanging the benchmark, and counts as a miss.
    faulty = run(program.faulty, program.ranks, "--timeout", "30" if program.provable else "3")
    healthy = run(program.healthy, program.ranks)
    is_right = len(faulty.errors) == 1 and program.is_right(faulty.error)
    is_right = is_right and not (program.provable and "no progress for" in faulty.stderr)
    return None if is_right else faulty, healthy if healthy.status or healthy.errors else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    right = accused = 0
    for seed in range(options.first_seed, options.first_seed + options.count):
        program = generate(seed)
        miss, alarm = score(program)
        right, accused = right + (miss is None), accused + (alarm is not None)
        print(
            f"{'MISS' if miss or alarm else 'ok  '} {seed:4} {program.fault}, {program.ranks} "
            f"ranks, {program.layout}",
            flush=True,
        )
        for result in filter(None, (miss, alarm)):
            print(
                f"expected {program.kinds} {program.culprits} {sorted(program.causes)}\n"
                f"{result.stderr[-3000:]}",
                flush=True,
            )
    print(f"{right} of {options.count} faults right; {accused} healthy twins accused or harmed")
    return int(100 * right < 95 * options.count or accused > 0)


if __name__ == "__main__":
    raise SystemExit(main())
