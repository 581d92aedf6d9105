"""Where the time that is added to a collective goes: `python -m benchmarks.cost_profile`.

One part after another is taken out of the probe, in one process, and the call is timed again.
"""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.cost_job import warm
from whyhang.evidence.live import Probes
from whyhang.probe import collectives, imports, journal, wire


def microseconds():
    return 1e6 * min(warm(300) for _ in range(100))


def main(folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "0"}
    torch.set_num_threads(1)
    watcher, plain_wait = Probes(Path(folder)), dist.Work.wait
    hooks = []
    install = collectives.Collectives.install
    collectives.Collectives.install = lambda self: (hooks.append(self), install(self))
    imports.watch(folder)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parts = {
        "walking the stack": lambda: setattr(journal.Journal, "stack", lambda _: 1),
        "reading the reduce operator": lambda: setattr(wire.Reader, "reduce_op", lambda *_: ""),
        "following the wait": lambda: setattr(dist.Work, "wait", plain_wait),
        "reading the arguments and writing the journal": lambda: setattr(
            hooks[0]._guard, "on", False
        ),
        "torch's call into a Python kernel that does nothing": lambda: hooks[0]._library._destroy(),
    }
    before = whole = microseconds()
    for name, take_out in parts.items():
        take_out()
        print(f"{before - (before := microseconds()):5.1f} µs  {name}")
    print(f"{whole - before:5.1f} µs  in all, on a bare call of {before:.1f} µs")
    watcher.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
