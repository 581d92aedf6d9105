"""Seeded programs over groups, streams, messages and delays. It imports nothing of whyhang's.

A program starts as one order of calls that all ranks share, and is then disturbed. Whether it still
finishes is for the simulator to say.
"""

import random
from dataclasses import dataclass, replace

SMALL, LARGE = 16, 2**21  # floats; only the first fits NCCL's buffer
_COLLECTIVES = ("all_reduce", "all_reduce", "all_gather", "broadcast", "reduce", "barrier")


@dataclass(frozen=True)
class Step:
    """A call, or one of: wait, stream, wait_stream, kernel, sleep, read, synchronize."""

    op: str
    group: int = 0
    size: int = SMALL
    peer: int = -1  # the root or the other end
    handle: int = 0  # of an asynchronous call, or of the one to wait for
    stream: int = 0
    parts: tuple["Step", ...] = ()  # of a batch


@dataclass(frozen=True)
class Program:
    groups: tuple[tuple[str, tuple[int, ...]], ...]  # the first is the world
    ranks: tuple[tuple[Step, ...], ...]
    is_eager: bool = False
    completes_mismatches: bool = False
    has_recorder: bool = True


def generate(seed):
    draw = random.Random(seed)
    size = draw.choice((2, 2, 3, 3, 4))
    everyone = tuple(range(size))
    groups = [("nccl", everyone)]
    for _ in range(draw.randint(1, 3)):
        members = tuple(sorted(draw.sample(everyone, draw.randint(2, size))))
        groups.append((draw.choice(("nccl", "nccl", "gloo")), members))
    ranks = [[] for _ in everyone]
    # Most jobs have built their communicators before they go wrong.
    for group, (_, members) in enumerate(groups) if draw.random() < 0.7 else ():
        for rank in members:
            ranks[rank].append(Step("all_reduce", group))
    for handle in range(1, draw.randint(4, 12)):
        for rank, step in _shared_step(draw, groups, handle):
            _place(draw, ranks[rank], step)
    ranks = [_with_waits(draw, steps) for steps in ranks]
    for _ in range(draw.choice((0, 1, 1, 1, 2))):
        _disturb(draw, draw.choice(ranks), groups)
    options = (draw.random() < chance for chance in (0.4, 0.2, 0.7))
    return Program(tuple(groups), tuple(map(tuple, ranks)), *options)


def _shared_step(draw, groups, handle):
    group = draw.randrange(len(groups))
    backend, members = groups[group]
    size = LARGE if backend == "nccl" and draw.random() < 0.15 else SMALL
    kind = draw.random()
    if kind < 0.25:
        sender, receiver = draw.sample(members, 2)
        sends, receives = Step("send", group, size, receiver), Step("recv", group, size, sender)
        return [(sender, sends), (receiver, receives)]
    if kind < 0.35 and backend == "nccl":
        ring = zip(members, members[1:] + members[:1], members[-1:] + members[:-1], strict=True)
        return [
            (me, Step("batch", group, parts=(Step("send", group, size, to), Step("recv", group, size, source))))
            for me, to, source in ring
        ]  # fmt: skip
    op = draw.choice(_COLLECTIVES)
    root = draw.choice(members) if op in ("broadcast", "reduce") else -1
    may_go_on = backend == "nccl" and op != "barrier"
    return [
        (rank, Step(op, group, size, root, handle * (may_go_on and draw.random() < 0.3)))
        for rank in members
    ]


def _place(draw, steps, step):
    for op, chance in (("kernel", 0.2), ("sleep", 0.1), ("stream", 0.12), ("wait_stream", 0.08)):
        if draw.random() < chance:
            steps.append(Step(op, stream=draw.randrange(3)))
    steps.append(step)
    for op, chance in (("kernel", 0.1), ("read", 0.3), ("synchronize", 0.05)):
        if draw.random() < chance:
            steps.append(Step(op))


def _with_waits(draw, steps):
    for step in [step for step in steps if step.handle]:
        if draw.random() < 0.9:
            at = draw.randint(steps.index(step) + 1, len(steps))
            steps.insert(at, Step("wait", handle=step.handle))
    return steps


def _disturb(draw, steps, groups):
    calls = [at for at, step in enumerate(steps) if is_call(step)]
    if len(calls) < 2:
        return
    at, fault = (
        draw.choice(calls),
        draw.choice(("drop", "swap", "swap", "swap", "size", "twice", "leave")),
    )
    if fault == "drop":
        del steps[at]
    elif fault == "swap" and at != calls[-1]:
        following = calls[calls.index(at) + 1]
        steps[at], steps[following] = steps[following], steps[at]
    elif fault == "size" and groups[steps[at].group][0] == "nccl":
        steps[at] = replace(steps[at], size=steps[at].size // 2)
    elif fault == "twice":
        steps.insert(at, replace(steps[at], handle=0))
    elif fault == "leave":
        del steps[at:]


def is_call(step):
    return step.op in (*_COLLECTIVES, "send", "recv", "batch")


def script(program, delay):
    """The program for torch, with delays of that many seconds."""
    lines = [
        "import os, time, torch",
        "import torch.distributed as dist",
        'rank = int(os.environ["RANK"])',
        'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        'device = torch.device("cuda", torch.cuda.current_device())',
        f'dist.init_process_group("nccl"{", device_id=device" * program.is_eager})',
        "groups, works = [None], {}",
        "streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]",
        "flag = torch.ones(1, device=device)",
    ]
    for backend, members in program.groups[1:]:
        # Under an eager world, torch cannot make a gloo group of only some ranks in the usual way.
        alone = backend == "gloo" and len(members) < len(program.ranks)
        made = f"dist.new_group({list(members)}, backend={backend!r}, use_local_synchronization={alone})"
        lines.append(f"groups.append({made} if rank in {members} or {not alone} else None)")
        # Else the ranks that took no part would give the next group another name.
        lines.append("dist.distributed_c10d._world.group_count = len(groups)")
    for rank, steps in enumerate(program.ranks):
        lines += [f"if rank == {rank}:", "    pass"]
        lines += [f"    {_line(program, step, delay)}" for step in steps]
    return "\n".join([*lines, "torch.cuda.synchronize()", ""])


def _line(program, step, delay):
    backend, members = program.groups[step.group]

    def tensor(size=step.size):
        return f"torch.empty({size}, device={'device' if backend == 'nccl' else repr('cpu')})"

    group = f"group=groups[{step.group}]"
    parts = (f"dist.P2POp(dist.i{p.op}, {tensor(p.size)}, {p.peer}, {group})" for p in step.parts)
    given = {"all_gather": f"{tensor(step.size * len(members))}, {tensor()}, ", "barrier": ""}
    arguments = given.get(step.op, f"{tensor()}, " + f"{step.peer}, " * (step.peer >= 0))
    name = "all_gather_into_tensor" if step.op == "all_gather" else step.op
    call = f"dist.{name}({arguments}{group}{', async_op=True' * bool(step.handle)})"
    return {
        "wait": f"{step.handle} in works and works[{step.handle}].wait()",
        "stream": f"torch.cuda.set_stream(streams[{step.stream}])",
        "wait_stream": f"torch.cuda.current_stream().wait_stream(streams[{step.stream}])",
        "kernel": f"torch.cuda._sleep({int(delay * 1e9)})",
        "sleep": f"time.sleep({delay})",
        "read": "flag.item()",
        "synchronize": "torch.cuda.synchronize()",
        "batch": f"for work in dist.batch_isend_irecv([{', '.join(parts)}]): work.wait()",
    }.get(step.op, f"works[{step.handle}] = {call}")
