"""`whyhang check` beside pyflakes: `python -m benchmarks.check_speed PATH...`."""

import sys
from pathlib import Path

from benchmarks.timing import measure

if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        files = list(path.rglob("*.py")) if path.is_dir() else [path]
        print(f"{path.name}: {sum(file.read_bytes().count(10) for file in files):,} lines")
        measure("pyflakes", [sys.executable, "-m", "pyflakes", path])
        measure("whyhang", [sys.executable, "-m", "whyhang", "check", path])
