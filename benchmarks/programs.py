"""Seeded training programs. Each is healthy as generated, and has a twin with one fault.

A program is a set of parts (data, model, step, epoch's end, ...) laid out as one function, as
helpers, as a class or over several files, with innocent branches on the rank strewn about. A fault
replaces a part or two. Lines that a right verdict may name end in `# cause`.
"""

import random
import re
import textwrap
from dataclasses import dataclass, field

CAUSE = "  # cause"
IMPORTS = """\
import contextlib
import os
import queue
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
"""


@dataclass(frozen=True)
class Program:
    fault: str
    layout: str
    ranks: int
    kinds: tuple[str, ...]
    culprits: tuple[tuple[int, ...], ...]  # the acceptable sets
    provable: bool
    faulty: dict[str, str]  # by file name, without marks
    healthy: dict[str, str]
    causes: set[tuple[str, int]]

    def is_right(self, finding):
        cause = finding["cause"] and (finding["cause"]["file"], finding["cause"]["line"])
        return (
            finding["kind"] in self.kinds
            and tuple(finding["culprits"]) in self.culprits
            and cause in self.causes
        )


@dataclass
class Draft:
    """The parts. A `-` line is in the faulty program only, and a `+` line in the healthy one."""

    rng: random.Random
    ranks: int
    culprit: int
    kinds: tuple[str, ...] = ("divergent-branch",)
    culprits: tuple[tuple[int, ...], ...] = ()
    provable: bool = True
    parts: dict[str, str] = field(default_factory=dict)

    def add(self, part, code):
        self.parts[part] = self.parts.get(part, "") + textwrap.dedent(code).strip("\n") + "\n"

    def pick(self, *choices):
        return self.rng.choice(choices)

    def is_main(self):
        return self.pick("rank == 0", "dist.get_rank() == 0", "is_main()", "not rank")

    def poison(self, value):
        """One batch of the culprit's share, in the first epoch, is all this value."""
        batch = self.rng.randrange(1, 4)
        self.add("data", f"x[{self.culprit}::world][{4 * batch} : {4 * batch + 4}] = {value}")


def early_stop(draft):
    draft.add("data", f"held_out[{draft.culprit}::world] *= 0")
    draft.add(
        "epoch_end",
        """
        score = validate(model, held_out_loader)
        + shared = torch.tensor(score)
        + dist.all_reduce(shared)
        + score = shared.item()
    """,
    )
    leave = draft.pick("break", "return")
    style = draft.pick("threshold", "counter", "object")
    if style == "threshold":
        draft.add("epoch_end", f"if score < 1e-6:{CAUSE}\n    {leave}{CAUSE}")
    elif style == "counter":
        draft.add("setup", "calm = 0")
        draft.add(
            "epoch_end",
            f"calm = calm + 1 if score < 1e-6 else 0\nif calm >= 2:{CAUSE}\n    {leave}{CAUSE}",
        )
    else:
        draft.add(
            "helpers",
            """
            class Plateau:
                def __init__(self):
                    self.calm, self.reached = 0, False

                def observe(self, score):
                    if score < 1e-6:
                        self.calm += 1
                    self.reached = self.calm >= 2
        """,
        )
        draft.add("setup", "plateau = Plateau()")
        draft.add(
            "epoch_end", f"plateau.observe(score)\nif plateau.reached:{CAUSE}\n    {leave}{CAUSE}"
        )


def skipped_batch(draft):
    draft.poison('float("nan")')
    draft.add("helpers", "def is_broken(tensor):\n    return not tensor.isfinite().all()")
    part, name = draft.pick(("before_forward", "inputs"), ("before_backward", "loss"))
    test = draft.pick(f"{name}.isnan().any()", f"is_broken({name})")
    agreed = f"+ if world_mean(float({test})) > 0:"
    draft.add(part, f"- if {test}:{CAUSE}\n{agreed}\n    continue{CAUSE}")


def call_on_one_rank(draft):
    draft.culprits = ((0,),)
    call = draft.pick(
        "dist.barrier()",
        "dist.all_reduce(torch.ones(1))",
        "world_mean(1.0)",
        "dist.all_gather_object([None] * world, epoch)",
    )
    if draft.pick(True, False):
        draft.add("epoch_end", f"- if {draft.is_main()}:{CAUSE}\n-     {call}{CAUSE}\n+ {call}")
    else:
        draft.add(
            "helpers",
            (
                "def publish(epoch, world):\n"
                f"-     if dist.get_rank() != 0:{CAUSE}\n"
                f"-         return{CAUSE}\n"
                f"    {call}"
            ),
        )
        draft.add("epoch_end", "publish(epoch, world)")


def stop_on_one_rank(draft):
    draft.culprits = ((0,),)
    draft.add(
        "epoch_end",
        f"- if {draft.is_main()} and epoch == 1:{CAUSE}\n+ if epoch == 1:\n    break{CAUSE}",
    )


def time_limit(draft):
    draft.add(
        "setup",
        (
            "started = time.monotonic()\n"
            f"head_start = torch.eye(world)[{draft.culprit}, rank].item() * 1e4"
        ),
    )
    draft.add(
        "epoch_end",
        f"""
        - if time.monotonic() - started + head_start > 5e3:{CAUSE}
        + if world_mean(time.monotonic() - started + head_start) > 5e2:
            break{CAUSE}
    """,
    )


def uneven_shards(draft):
    draft.kinds = ("uneven-inputs",)
    draft.add("data", f"sizes = [20] * world\n- sizes[{draft.culprit}] -= {draft.pick(4, 8)}")
    draft.parts["loader"] = (
        "loader = DataLoader(TensorDataset(x[rank::world][: sizes[rank]], y[rank::world][: "
        "sizes[rank]]), 4)\n"
    )
    draft.parts["loop_mark"] = CAUSE


def unequal_sizes(draft):
    draft.kinds = ("collective-mismatch",)
    draft.culprits = ((draft.culprit,),) if draft.ranks > 2 else ((0, 1),)
    draft.add("data", f"held_out[{draft.culprit}] = 0")
    call = draft.pick(
        "dist.all_reduce(kept)",
        "dist.all_gather([torch.empty_like(kept) for _ in range(world)], kept)",
    )
    draft.add(
        "epoch_end",
        f"kept = held_out[rank::world].clone()\n- kept = kept[kept.any(1)]\n{call}{CAUSE}",
    )


def unused_head(draft):
    draft.kinds = ("unused-parameters",)
    draft.poison(0)
    draft.parts["wrap"] = (
        "- model = DDP(Net())\n+ model = DDP(Net(), find_unused_parameters=True)\n"
    )
    draft.parts["forward"] = draft.pick(
        f"if inputs.any():{CAUSE}\n    output = output + self.extra(inputs)\n",
        (
            f"if not inputs.any():{CAUSE}\n"
            f"    return output{CAUSE}\n"
            "output = output + self.extra(inputs)\n"
        ),
    )


def caught_error(draft):
    draft.kinds = ("swallowed-exception",)
    draft.poison(0)
    draft.add(
        "helpers",
        (
            "def normalise(tensor):\n"
            f"-     return tensor * (1 / tensor.abs().sum().item()){CAUSE}\n"
            "+     return tensor"
        ),
    )
    caught = draft.pick("ZeroDivisionError", "Exception")
    draft.add(
        "before_forward",
        f"try:\n    inputs = normalise(inputs)\nexcept {caught}:{CAUSE}\n    continue{CAUSE}",
    )


def barrier_in_finally(draft):
    draft.kinds = ("swallowed-exception",)
    draft.poison(0)
    draft.add("before_forward", f"- assert inputs.any(){CAUSE}")
    draft.parts["run"] = f"try:\n    train()\nfinally:{CAUSE}\n    dist.barrier(){CAUSE}\n"


def crash(draft):
    draft.kinds = ("rank-died",)
    draft.poison(0)
    draft.add("before_forward", f"- weight = 1 / inputs.abs().sum().item(){CAUSE}")


def metric_inside_join(draft):
    uneven_shards(draft)
    draft.kinds, draft.parts["loop_mark"] = ("join-misuse",), ""
    draft.culprits = (tuple(rank for rank in range(draft.ranks) if rank != draft.culprit),)
    draft.parts["data"] = draft.parts["data"].replace("- sizes", "sizes")
    draft.parts["block"] = "model.join()"
    draft.add(
        "after_step", f"- {draft.pick('dist.barrier()', 'dist.all_reduce(loss.detach())')}{CAUSE}"
    )


def blocked_call(draft):
    draft.kinds, draft.provable = ("stuck-in-code",), False
    draft.poison(0)
    wait = draft.pick(
        "queue.Queue().get()",
        "threading.Event().wait()",
        "os.read(os.pipe()[0], 1)",
        "while True: pass",
    )
    draft.add(
        "helpers",
        f"def refill(inputs):\n    if not inputs.any():\n-         {wait}{CAUSE}\n+         pass",
    )
    draft.add(draft.pick("before_forward", "before_backward", "after_step"), "refill(inputs)")


def ring_of_sends(draft):
    draft.kinds, draft.culprits = ("wait-cycle",), (tuple(range(draft.ranks)),)
    draft.add(
        "epoch_end",
        f"""
        - dist.send(torch.ones(3), (rank + 1) % world){CAUSE}
        + sending = dist.isend(torch.ones(3), (rank + 1) % world)
        dist.recv(torch.ones(3), (rank - 1) % world)
        + sending.wait()
    """,
    )


FAULTS = (
    early_stop, early_stop, skipped_batch, skipped_batch, call_on_one_rank, call_on_one_rank,
    stop_on_one_rank, time_limit, uneven_shards, unequal_sizes, unused_head, caught_error,
    barrier_in_finally, crash, metric_inside_join, blocked_call, ring_of_sends,
)  # fmt: skip


def _innocents(draft):
    """Each differs by rank, and is healthy."""
    main = draft.is_main
    options = [
        (
            "setup",
            (
                f"if not ({main()}):\n"
                "    dist.barrier()\n"
                "cache = x.sum()\n"
                f"if {main()}:\n"
                "    dist.barrier()"
            ),
        ),
        ("before_forward", "if inputs.mean() > 0:\n    inputs = inputs * 0.9"),
        ("after_step", f"if {main()} and step % 2 == 0:\n    print(epoch, step, loss.item())"),
        ("after_step", "if loss.item() > 1e9:\n    print('large')"),
        (
            "epoch_end",
            f"if {main()}:\n    torch.save(model.module.state_dict(), 'last.pt')\ndist.barrier()",
        ),
        (
            "epoch_end",
            (
                f"if {main()}:\n"
                "    dist.broadcast(torch.ones(2), 0)\n"
                "else:\n"
                "    dist.broadcast(torch.zeros(2), 0)"
            ),
        ),
        ("epoch_end", f"if {main()}:\n    validate(model, held_out_loader)"),
        ("epoch_end", "for sample in DataLoader(held_out[: 1 + rank]):\n    sample.sum()"),
        ("epoch_end", "try:\n    os.remove(f'old-{rank}.pt')\nexcept FileNotFoundError:\n    pass"),
        ("epoch_end", "if epoch % 2 == 0:\n    world_mean(float(rank))"),
    ]
    return draft.rng.sample(options, draft.rng.randrange(1, 6))


_HELPERS = """
def is_main():
    return dist.get_rank() == 0

def world_mean(value):
    total = torch.tensor(value)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()

@torch.no_grad()
def validate(model, loader):
    return sum((model.module(rows) * rows).abs().mean().item() for rows in loader)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(6, 1), nn.Linear(6, 1)

    def forward(self, inputs):
        output = self.body(inputs)
        {forward}
        return output

{helpers}
"""
_SETUP = """
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x, y, held_out = torch.randn(20 * world, 6), torch.randn(20 * world, 1), torch.randn(4 * world, 6)
{data}
{loader}
held_out_loader = DataLoader(held_out[rank::world], batch_size=2)
{wrap}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
{setup}
"""
_EPOCH = """
with {block}:
    for step, (inputs, targets) in enumerate(loader):{loop_mark}
        {before_forward}
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        {before_backward}
        loss.backward()
        optimizer.step()
        {after_step}
"""
_LAYOUTS = {
    "one function": """
{shared}
def train():
    {start}
    for epoch in range(4):
        {epoch}
        {epoch_end}
""",
    "helpers": """
{shared}
def run_epoch(model, optimizer, loader, epoch, rank):
    {epoch}

def train():
    {start}
    for epoch in range(4):
        run_epoch(model, optimizer, loader, epoch, rank)
        {epoch_end}
""",
    "a class": """
{shared}
class Trainer:
    def __init__(self, model, optimizer, loader):
        self.model, self.optimizer, self.loader = model, optimizer, loader

    def run_epoch(self, epoch):
        model, optimizer, loader, rank = self.model, self.optimizer, self.loader, dist.get_rank()
        {epoch}

def train():
    {start}
    trainer = Trainer(model, optimizer, loader)
    for epoch in range(4):
        trainer.run_epoch(epoch)
        {epoch_end}
""",
}
_MAIN = """
dist.init_process_group("gloo")
{run}
dist.barrier()
dist.destroy_process_group()
"""
_DEFAULTS = {
    "forward": "output = output + self.extra(inputs)\n",
    "wrap": "model = DDP(Net())\n",
    "block": "contextlib.nullcontext()",
    "loader": (
        "dataset = TensorDataset(x, y)\n"
        "loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False))\n"
    ),
    "run": "train()\n",
}


def _fill(template, parts):
    """A slot on a line of its own takes a block, at that line's indent."""

    def block(slot):
        return textwrap.indent(parts.get(slot[2], "").strip("\n"), slot[1])

    inline = re.sub(r"\{(block|loop_mark)\}", lambda slot: parts.get(slot[1], ""), template)
    return re.sub(r"^( *)\{(\w+)\}$", block, inline, flags=re.MULTILINE)


def _files(parts, layout, splits):
    parts = _DEFAULTS | parts
    pieces = parts | {"start": _fill(_SETUP, parts), "epoch": _fill(_EPOCH, parts)}
    shared, main = _fill(_HELPERS, parts), _fill(_MAIN, parts)
    if not splits:
        return {"train.py": IMPORTS + _fill(_LAYOUTS[layout], pieces | {"shared": shared}) + main}
    names = ", ".join(re.findall(r"^(?:def|class) (\w+)", shared, flags=re.MULTILINE))
    return {
        "common.py": IMPORTS + shared,
        "engine.py": IMPORTS
        + _fill(_LAYOUTS[layout], pieces | {"shared": f"from common import {names}"}),
        "train.py": IMPORTS + "from engine import train\n" + main,
    }


def _version(text, dropped):
    lines = (line for line in text.split("\n") if not line.lstrip().startswith(f"{dropped} "))
    return [re.sub(r"^( *)[-+] ", r"\1", line) for line in lines]


def generate(seed):
    rng = random.Random(seed)
    ranks = rng.choice((2, 3, 3, 4))
    draft, fault = Draft(rng, ranks, rng.randrange(ranks)), FAULTS[seed % len(FAULTS)]
    innocents = _innocents(draft)
    before = rng.randrange(len(innocents) + 1)
    for innocent in innocents[:before]:
        draft.add(*innocent)
    fault(draft)
    for innocent in innocents[before:]:
        draft.add(*innocent)
    layout, splits = rng.choice(list(_LAYOUTS)), rng.random() < 0.4
    files = _files(draft.parts, layout, splits)
    faulty, healthy = (
        {name: _version(text, dropped) for name, text in files.items()} for dropped in "+-"
    )
    causes = {
        (name, at)
        for name, lines in faulty.items()
        for at, line in enumerate(lines, 1)
        if line.endswith(CAUSE)
    }
    texts = (
        {name: "\n".join(lines).replace(CAUSE, "") for name, lines in each.items()}
        for each in (faulty, healthy)
    )
    return Program(
        fault.__name__, layout + ", several files" * splits, ranks, draft.kinds,
        draft.culprits or ((draft.culprit,),), draft.provable, *texts, causes,
    )  # fmt: skip
