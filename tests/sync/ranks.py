"""The program of each rank: runs every scenario, and leaves a file with the outcome of each."""

import os
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from tests.sync import checkpoints, meetings, misuse, updates

SCENARIOS = {
    name: function
    for module in (meetings, updates, misuse, checkpoints)
    for name, function in vars(module).items()
    if getattr(function, "__module__", "") == module.__name__ and name.startswith("that_")
}


def main(backend):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if backend == "nccl":
        if torch.cuda.device_count() < size:
            os.environ["NCCL_HOSTID"] = str(rank)
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.set_default_device("cuda")
    if size > 1:
        dist.init_process_group(backend)
    for name, scenario in SCENARIOS.items():
        try:
            scenario()
        except BaseException:
            Path(f"{name}.{rank}").write_text(traceback.format_exc())
            raise
        Path(f"{name}.{rank}").write_text("holds")
