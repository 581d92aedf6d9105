"""`sync.steps` beside plain DDP, in time and memory: `python -m benchmarks.sync_cost`."""

import copy
import statistics
import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from whyhang import sync

ROUNDS, STEPS = 10, 5


def with_ddp(model, optimizer, batches):
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def with_steps(model, optimizer, batches):
    with sync.steps(batches, model, optimizer) as loop:
        for batch in loop:
            loop.backward(model(batch).square().mean())
            yield


def seconds_per_step(steps):
    """Between the first step and the last, which leaves out what a loop costs once."""
    times = [time.perf_counter() for _ in steps]
    return (times[-1] - times[0]) / (len(times) - 1)


def peak_bytes(make_steps):
    """Of the tensors that are made from here on, by the allocator's own events."""
    with torch.profiler.profile(profile_memory=True) as profile:
        list(make_steps())
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    held = peak = 0
    for _, change in changes:
        held += change
        peak = max(peak, held)
    return peak


def measure():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    bare = nn.Sequential(*(copy.deepcopy(layer) for _ in range(4)))
    batches = [torch.randn(4, 64, 256)] * (STEPS + 1)

    def trainee(wrap):
        model = copy.deepcopy(bare)
        return lambda: (wrap(model), torch.optim.SGD(model.parameters(), 1e-3))

    loops = {
        "DDP": (with_ddp, trainee(DistributedDataParallel)),
        "sync.steps": (with_steps, trainee(lambda model: model)),
    }
    ready = {name: make() for name, (_, make) in loops.items()}
    times = {name: [] for name in loops}
    for _ in range(ROUNDS + 1):
        for name, (loop, _) in loops.items():
            times[name].append(seconds_per_step(loop(*ready[name], batches)))
    fresh = {"DDP": trainee(DistributedDataParallel), "sync.steps": trainee(lambda model: model)}
    peaks = {
        name: peak_bytes(lambda name=name: loops[name][0](*fresh[name](), batches[:3]))
        for name in loops
    }
    return times, peaks, sum(4 * each.numel() for each in bare.parameters())


def main():
    times, peaks, gradients = sync.launch(measure, nprocs=2, backend="gloo")
    for name, (_, *taken) in times.items():
        low, middle, high = (1000 * each for each in statistics.quantiles(taken))
        print(
            f"{name:10} {middle:.0f} ms a step (quartiles {low:.0f} to {high:.0f}), peak "
            f"{peaks[name] / 1e6:.1f} MB"
        )
    ratios = [ours / theirs for theirs, ours in list(zip(*times.values(), strict=True))[1:]]
    print(
        f"median ratio {statistics.median(ratios):.3f}; one copy of the gradients is "
        f"{gradients / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    main()
