"""What watching costs a healthy job, beside the bare job and torch's own aids.

python -m benchmarks.cost [calls] [steps] [trail] [start] [growth] [verdict]
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.jobs import PYTHON, Jobs, read_until, script
from whyhang.evidence.live import Probes
from whyhang.probe import imports, layout

JOB = str(Path(__file__).with_name("cost_job.py"))
OFF = {"TORCH_FR_BUFFER_SIZE": "0"}
VARIANTS = {
    "bare": OFF,
    "whyhang": OFF,
    "DETAIL": OFF | {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
    "Flight Recorder": {"TORCH_FR_BUFFER_SIZE": "2000"},
}
TRACERS = ("bare", "whyhang --no-trace", "whyhang --trace", "coverage.py")


class Server:
    def __init__(self, jobs, variant, ranks):
        jobs.env = VARIANTS.get(variant, OFF)
        coverage = ["-m", "coverage", "run", f"--data-file={jobs.folder}/coverage"]
        command = [PYTHON, *(coverage if variant == "coverage.py" else ()), JOB, str(ranks)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None}
        if variant.startswith("whyhang"):
            self.process = jobs.start(command, *variant.split()[1:], **pipes)
        else:
            self.process = subprocess.Popen(command, env=jobs.environment(), text=True, **pipes)
        self.out = jobs.out

    def __call__(self, order):
        print(order, file=self.process.stdin, flush=True)
        return float(read_until(self.process.stdout, "figure").split()[-1])

    def events(self):
        return max(
            layout.HEAD.unpack_from(ring.read_bytes())[0]
            for ring in self.out.glob("journal/*.ring")
        )


@contextlib.contextmanager
def folder():
    with tempfile.TemporaryDirectory() as path:
        jobs = Jobs(path)
        try:
            yield jobs
        finally:
            jobs.clean_up()


def spread(values, scale=1.0, unit=""):
    low, middle, high = (scale * each for each in statistics.quantiles(values))
    return f"{middle:.3g}{unit} ({low:.3g} to {high:.3g})"


def interleaved(servers, order, rounds):
    """Each variant's figures, and how they differ from the bare job's in the same round."""
    figures = {name: [] for name in servers}
    for turn in range(rounds + 2):
        for name in sorted(servers, reverse=bool(turn % 2)):
            figures[name].append(servers[name](order))
    bare = figures.pop("bare")[2:]
    return bare, {
        n: [f - b for f, b in zip(each[2:], bare, strict=True)] for n, each in figures.items()
    }


def added_per_call(ranks, order, variants=VARIANTS):
    with folder() as jobs:
        bare, added = interleaved({name: Server(jobs, name, ranks) for name in variants}, order, 30)
    print(f"all_reduce, {ranks} ranks, {order.split()[0]}: bare {spread(bare, 1e6, ' µs')}")
    for name, each in added.items():
        print(f"  {name} adds {spread(each, 1e6, ' µs')}")
    return statistics.median(added["whyhang"])


def calls():
    added_per_call(1, "warm 1000")
    added_per_call(2, "warm 100")


def steps():
    """The cost of a step is lost in its noise, so it is also derived from its events."""
    cold = added_per_call(1, "cold 10", ("bare", "whyhang"))
    with folder() as jobs:
        # DETAIL crashes a healthy DDP job on gloo.
        servers = {name: Server(jobs, name, 2) for name in VARIANTS if name != "DETAIL"}
        for wrapper in ("ddp", "fsdp"):
            for seconds, rounds in ((0.125, 30), (1.0, 6)):
                one, nine = (
                    min(servers["bare"](f"{wrapper} {n}") for _ in range(3)) for n in (1, 9)
                )
                order = f"{wrapper} {max(1, round(1 + 8 * (seconds - one) / (nine - one)))}"
                bare, added = interleaved(servers, order, rounds)
                before, _, after = (
                    servers["whyhang"].events(),
                    servers["whyhang"](order),
                    servers["whyhang"].events(),
                )
                step = statistics.median(bare)
                print(
                    f"{wrapper} step of {spread(bare, 1e3, ' ms')}: {after - before} events, "
                    f"derived {100 * (after - before) * cold / step:.2f}%"
                )
                for name, each in added.items():
                    print(f"  {name} adds {spread(each, 100 / step, '%')}")


def trail():
    with folder() as jobs:
        servers = {name: Server(jobs, name, 1) for name in TRACERS}
        for order in ("branches 200", "tokens 100000", "raises 10000"):
            bare, added = interleaved(servers, order, 30)
            print(f"{order.split()[0]}: bare {spread(bare, 1e6, ' µs')}")
            for name, each in added.items():
                print(f"  {name} adds {spread(each, 1e6, ' µs')}")


# A rank's start is timed from inside, since importing torch varies by more than the probe takes.
_RANK_START = """
import sys, time, torch, torch.distributed as dist
began = time.process_time()
if sys.argv[1:]:
    sys.modules["probe"] = probe = type(sys)("probe")
    probe.__path__ = [sys.argv[2]]
    from probe import imports
    finder = imports.ImportWatch(sys.argv[1])
    for name in list(sys.modules):
        finder.find_spec(name + "_")
    finder.loaded(sys.modules[imports.C10D])
    finder.loaded(torch)
dist.distributed_c10d.init_process_group("gloo", rank=0, world_size=1)
dist.barrier()
print("figure", time.process_time() - began)
"""


def start():
    with folder() as jobs, contextlib.closing(Probes(jobs.folder)):

        def plain(variables):
            began = time.perf_counter()
            subprocess.run([PYTHON, "-c", "pass"], env=variables, check=True)
            return time.perf_counter() - began

        def rank(*words):
            return float(jobs.bare([PYTHON, "-c", _RANK_START, *words]).stdout.split()[-1])

        bare, probe = jobs.environment(), str(Path(imports.__file__).parent)
        watched = bare | imports.environment(str(jobs.folder))
        pair = {"bare": lambda _: plain(bare), "whyhang": lambda _: plain(watched)}
        print(
            "Python without torch: adds",
            spread(interleaved(pair, "", 100)[1]["whyhang"], 1e3, " ms"),
        )
        pair = {"bare": lambda _: rank(), "whyhang": lambda _: rank(str(jobs.folder), probe)}
        print("a rank: adds", spread(interleaved(pair, "", 5)[1]["whyhang"], 1e3, " ms"))


def growth():
    with folder() as jobs:
        bare, watched = (Server(jobs, name, 1) for name in ("bare", "whyhang"))
        watcher, done = psutil.Process(watched.process.pid), 0
        for total in (100_000, 1_000_000):
            bare(f"warm {total - done}")
            used, began = sum(watcher.cpu_times()[:2]), time.monotonic()
            watched(f"warm {total - done}")
            share = (sum(watcher.cpu_times()[:2]) - used) / (time.monotonic() - began)
            added, done = watched("memory 0") - bare("memory 0"), total
            stored = sum(each.stat().st_size for each in watched.out.rglob("*"))
            print(
                f"after {total:,} calls: {added / 1e6:.1f} MB more memory, {stored / 1e6:.1f} MB "
                f"of run folder, the watcher at {100 * share:.2f}% of a core"
            )


def verdict():
    text = script(
        "print('blocking', time.monotonic(), flush=True)\n"
        "dist.barrier() if rank else train_step(torch.ones(4, 2))"
    )
    times = []
    for _ in range(7):
        with folder() as jobs:
            process = jobs.start(jobs.torchrun(text), stderr=subprocess.STDOUT)
            said = read_until(process.stdout, "error[").splitlines()
            times.append(
                time.monotonic() - max(float(e.split()[-1]) for e in said if "blocking" in e)
            )
            process.communicate()
    print(
        f"from the last rank blocking to the verdict: {spread(times, 1, ' s')}, at most "
        f"{max(times):.1f}"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("calls", "steps", "trail", "start", "growth", "verdict"):
        globals()[part]()
