"""Runs the trials that the search asks for, until it knows."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import time
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from whyhang.doctor import advice, machine, search
from whyhang.doctor.helper import Answer, Helper, answers
from whyhang.doctor.meeting import Meeting, Nodes, Unmet
from whyhang.doctor.records import Machine, Result, Trial
from whyhang.model import words
from whyhang.model.finding import Checkup, Tried

_IMPORT = 180.0  # seconds; torch on a cold network file system
_LIMITS = {"gloo": 10.0, "nccl": 30.0}
_EXTRA_PER_RANK = 0.05
_EXTRA_TO_CONNECT = 20.0  # for each GPU of a node, until NCCL has been seen to connect
_MARGIN = 3  # and then, as a multiple of the time that it took


class NoTorch(Exception):
    """Its argument says what went wrong."""


def examine(python: str, nodes: Nodes, on_trial: Callable[[Tried], None]) -> Checkup:
    with Helper(python, "courier", dataclasses.asdict(nodes)) as courier:
        (said,) = answers([courier], _IMPORT, "it took too long to import torch")
        if "failure" in said:
            raise NoTorch(said["failure"])
        own = machine.read(msgspec.convert(said, Machine), nodes.address)
        try:
            return _Checkup(python, nodes, Meeting(courier, nodes), own).run(on_trial)
        except Unmet as unmet:
            finding = advice.unmet(nodes.address, nodes.port, str(unmet))
            return Checkup(
                ranks=0, outcome=None, findings=(finding,), machines=(_described(own),), trials=()
            )


class _Checkup:
    def __init__(self, python: str, nodes: Nodes, meeting: Meeting, own: Machine) -> None:
        self._python, self._nodes, self._meeting = python, nodes, meeting
        told = meeting.exchange(msgspec.to_builtins(own))
        self._machines = _sharing_gpus_out(msgspec.convert(told, list[Machine]))
        self._results: dict[Trial, Result] = {}
        self._connected_in: dict[str, float] = {}  # by backend, the longest so far

    def run(self, on_trial: Callable[[Tried], None]) -> Checkup:
        machines, results = self._machines, self._results
        while isinstance(outcome := search.search(machines, results), Trial):
            results[outcome] = self._try(outcome)
            on_trial(advice.rows(machines, results)[-1])
        return Checkup(
            ranks=max(sum(map(len, self._seats(trial))) for trial in results),
            outcome=None,
            findings=advice.findings(machines, results, outcome),
            machines=tuple(dict.fromkeys(map(_described, machines))),
            trials=advice.rows(machines, results),
            untried=_untried(machines),
        )

    def _seats(self, trial: Trial) -> list[Sequence[int]]:
        """For each node, the GPU of each of its ranks."""
        if trial.backend == "gloo":
            return [range(2 if len(self._machines) == 1 else 1) for _ in self._machines]
        return [trial.gpus or range(len(each.gpus)) for each in self._machines]

    def _try(self, trial: Trial) -> Result:
        seats, node = self._seats(trial), self._nodes.node
        own, size = self._machines[node], sum(map(len, seats))
        settings = {name: search.spelled(value, own) for name, value in trial.settings}
        if trial.backend == "nccl":  # CUDA may not start at all while it sees a bad GPU
            settings["CUDA_VISIBLE_DEVICES"] = ",".join(own.gpus[at] for at in seats[node])
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="whyhang-"))
            given = dataclasses.asdict(self._nodes) | {
                "backend": trial.backend,
                "size": size,
                "name": f"trial-{len(self._results)}",
                "file": os.path.join(folder, "store") if len(seats) == 1 else "",
            }
            ranks = [
                stack.enter_context(
                    Helper(self._python, "rank", given | {"rank": n, "gpu": gpu}, settings)
                )
                for n, gpu in enumerate(range(len(seats[node])), sum(map(len, seats[:node])))
            ]
            said = self._follow(ranks, trial.backend, size)
        failures = sorted(
            (each["failure"] for each in said if "failure" in each), key=_is_an_effect
        )
        return Result(failures[0]) if failures else Result("", min(e["bandwidth"] for e in said))

    def _follow(self, ranks: list[Helper], backend: str, size: int) -> list[Answer]:
        """Starting, connecting and moving data have a limit each. Returns each node's answer."""
        to_move = _LIMITS[backend] + _EXTRA_PER_RANK * size
        to_connect = to_move + _EXTRA_TO_CONNECT * len(ranks) * (backend == "nccl")
        if backend in self._connected_in:
            to_connect = to_move + _MARGIN * self._connected_in[backend]
        if any(said := self._meeting.exchange(answers(ranks, _IMPORT, "did not start")[0])):
            return said
        began = time.monotonic()
        if any(said := self._go_on(ranks, to_connect, " while connecting")):
            return said
        took = time.monotonic() - began
        self._connected_in[backend] = max(took, self._connected_in.get(backend, 0.0))
        return self._go_on(ranks, to_move, "")

    def _go_on(self, ranks: list[Helper], limit: float, doing: str) -> list[Answer]:
        for rank in ranks:
            rank.tell()
        late = f"hung for {words.duration(limit)}{doing}"
        return self._meeting.exchange(answers(ranks, limit, late)[0])


def _is_an_effect(failure: str) -> bool:
    return failure.startswith("hung") or "by peer" in failure


def _sharing_gpus_out(machines: list[Machine]) -> list[Machine]:
    """Several tasks on one host that all see the same GPUs take them in turn."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for at, each in enumerate(machines):
        alike.setdefault((each.host, each.gpus), []).append(at)
    shared = list(machines)
    for tasks in alike.values():
        for turn, at in enumerate(tasks if len(machines[tasks[0]].gpus) >= len(tasks) else ()):
            shared[at] = replace(machines[at], gpus=machines[at].gpus[turn :: len(tasks)])
    return shared


def _described(each: Machine) -> str:
    gpus = f"{words.amount(len(each.gpus), 'GPU')} ({', '.join(each.models)})".removesuffix(" ()")
    facts = (
        f"torch {each.torch}",
        each.nccl and f"NCCL {each.nccl}",
        gpus if each.gpus else "no GPU",
        each.driver and f"driver {each.driver}",
        *(f"{name}={value}" for name, value in sorted(each.settings.items())),
    )
    return f"{each.host}: {', '.join(filter(None, facts))}"


def _untried(machines: Sequence[Machine]) -> str:
    lacking = next((each for each in machines if not search.has_nccl([each])), None)
    if lacking is None:
        is_alone = sum(len(each.gpus) for each in machines) == 1
        return "with one GPU, NCCL had no peer to reach" if is_alone else ""
    reason = "has no GPU that its torch can use" if not lacking.gpus else "has a torch without NCCL"
    return f"NCCL was not tried, since {lacking.host} {reason}" + (
        lacking.cuda_failure and f" ({lacking.cuda_failure})"
    )
