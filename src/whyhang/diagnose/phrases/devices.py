"""How a fix spells the rank's own device, since NCCL takes no tensor from anywhere else."""

import re

from whyhang.diagnose.case import Case
from whyhang.diagnose.phrases import frameworks

_CHOOSES = re.compile(r"^[^#\n]*\b(set_device(_index|_idx)?|init_device_mesh)\(", re.MULTILINE)
_NAMES_NCCL = re.compile(r"""^[^#\n]*["'][\w:,]*nccl""", re.MULTILINE)


def spelled(case: Case, torch: str, dist: str) -> str:
    """An expression, or nothing where the CPU will do."""
    used = {
        number: event.call.device.partition(":")
        for number, rank in case.ranks.items()
        for event in rank.events
        if event.call and not event.call.lane.blocks_host and event.call.op != "barrier"
    }
    kind = min({kind for kind, _, _ in used.values()} - {"cpu"}, default="")
    if not kind and not _is_on_nccl(case):
        return ""
    gpus = {number: int(index) for number, (_, _, index) in used.items() if index.isdecimal()}
    is_the_first = len(gpus) > 1 and not any(gpus.values())
    if is_the_first or frameworks.in_use(case) or _in_the_source(case, _CHOOSES):
        return f'"{kind or "cuda"}"'
    # Nothing has chosen the current GPU, which is then the first on every rank.
    local = {n: rank.process.settings.get("LOCAL_RANK", "") for n, rank in case.ranks.items()}
    if all(local.values()) and all(local[number] == str(gpu) for number, gpu in gpus.items()):
        return f"{dist}.get_node_local_rank()"
    if len(gpus) == case.world.size and any(number != gpu for number, gpu in gpus.items()):
        turn = _shortest_turn([gpus[number] for number in sorted(gpus)])
        return f"{turn}[{dist}.get_rank() % {len(turn)}]"
    return f"{dist}.get_rank() % {torch}.cuda.device_count()"


def _is_on_nccl(case: Case) -> bool:
    """Stacks alone do not show the backend, so there the source has to."""
    if not case.world.sight.has_groups:
        return _in_the_source(case, _NAMES_NCCL)
    return any(lane.backend == "nccl" for rank in case.ranks.values() for lane in rank.counts)


def _in_the_source(case: Case, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(module.text) for module in case.project.modules.values())


def _shortest_turn(gpus: list[int]) -> list[int]:
    turns = (gpus[:count] for count in range(1, len(gpus) + 1) if len(gpus) % count == 0)
    return next(turn for turn in turns if turn * (len(gpus) // len(turn)) == gpus)
