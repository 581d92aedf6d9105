"""`whyhang explain` beside its peers.

python -m benchmarks.explain_speed log
python -m benchmarks.explain_speed dumps FOLDER...

A folder holds one job's Flight Recorder dumps, named trace_RANK.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import measure
from tests.records.support import timeout

WHYHANG = [sys.executable, "-m", "whyhang", "explain"]
ONE_REGEX = """
import re, sys
search = re.compile(r"Watchdog caught collective operation timeout").search
print(sum(1 for line in open(sys.argv[1], errors="replace") if search(line)))
"""


def on_a_log():
    lines = "".join(
        (
            f"[rank{step % 8}]: 2026-01-01 10:00:00 INFO step {step} loss 0.{step * 7919 % 10**6} "
            f"lr 3e-4 tokens/s {step * 31 % 9999} grad_norm 1.25\n"
        )
        for step in range(10_000)
    )
    with tempfile.NamedTemporaryFile("w") as log:
        log.writelines([lines] * (2**30 // len(lines)))
        log.writelines(map(timeout, range(1, 8)))
        log.flush()
        print("a log of 1 GB")
        measure("one regex", [sys.executable, "-c", ONE_REGEX, log.name])
        measure("whyhang", [*WHYHANG, log.name])


def on_dumps(folder, *, has_peer):
    files = list(Path(folder).iterdir())
    print(f"{len(files):,} dumps, {sum(file.stat().st_size for file in files) / 1e6:,.0f} MB")
    measure("whyhang", [*WHYHANG, folder])
    if has_peer:
        measure(
            "torchfrtrace",
            [Path(sys.executable).with_name("torchfrtrace"), folder, "--prefix=trace_"],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["log", "dumps"])
    parser.add_argument("folders", nargs="*")
    parser.add_argument("--alone", action="store_true", help="leave out torchfrtrace")
    options = parser.parse_intermixed_args()
    if options.kind == "log":
        on_a_log()
    for folder in options.folders:
        on_dumps(folder, has_peer=not options.alone)


if __name__ == "__main__":
    main()
