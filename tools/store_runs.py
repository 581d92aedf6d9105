"""Keeps a run folder of each form, which every later release must open: `python -m
tools.store_runs`.

Run it for a release that changes a format, as root: the jobs get a host name and a network of
their own, so that nothing of this machine is stored.
"""

import io
import os
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

from tests.jobs import test_shared_folder
from tests.support.jobs import ROOT, Jobs, read_until, script
from tests.support.programs import EARLY_STOP, patched

FOLDER = Path("/tmp/job")
STORED = ROOT / "tests" / "stored_runs" / metadata.version("whyhang")


def ended(jobs):
    jobs.run(jobs.forked(script(EARLY_STOP)))
    return jobs.out


def killed(jobs):
    never_judges = patched(
        "watcher.stall_detector", "StallDetector._assess = lambda *_: print('silent', flush=True)"
    )
    process = jobs.start(jobs.forked(script(EARLY_STOP)), whyhang=never_judges)
    for _ in range(3):
        read_until(process.stdout, "silent")
    process.kill()
    jobs.clean_up()
    return jobs.out


def nodes(jobs):
    started = test_shared_folder.start(jobs, script(EARLY_STOP), "--timeout=3", out="runs/node-{}")
    test_shared_folder.finish(jobs, started)
    return jobs.folder / "runs"


def store(path, folder):
    """Paths are replaced by others of the same length, which binary files need."""
    with tarfile.open(path, "w:gz") as archive:
        for file in sorted(each for each in folder.rglob("*") if each.is_file()):
            content = file.read_bytes()
            for own in sorted({sys.prefix, sys.base_prefix, str(ROOT)}, key=len, reverse=True):
                content = content.replace(own.encode(), b"/opt/".ljust(len(own), b"x"))
            entry = tarfile.TarInfo(str(file.relative_to(folder)))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def isolate():
    """Starts this program again with a network, a host name and a FOLDER of its own."""
    if not sys.argv[1:]:
        os.execvp("unshare", ["unshare", "--net", "--uts", "--mount", *sys.orig_argv, "inside"])
    subprocess.run("hostname node0 && ip link set lo up", shell=True, check=True)
    FOLDER.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", FOLDER], check=True)


if __name__ == "__main__":
    isolate()
    STORED.mkdir(parents=True)
    jobs = Jobs(FOLDER)
    for make in (ended, killed, nodes):
        store(STORED / f"{make.__name__}.tar.gz", make(jobs))
