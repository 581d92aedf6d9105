"""Who this process is. Settings come from an allow-list, since any other may be a secret."""

import os
import re
import socket
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from . import stacks

Fork = tuple[list[stacks.Place], list[list[stacks.Place]]]  # where it was, and the other threads

_VARIABLES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT", "CUDA_VISIBLE_DEVICES",
    "NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE", "SLURM_TRES_BIND",
)  # fmt: skip
_LAUNCHER_FLAG = re.compile(
    r"--(nnodes|nproc[-_]per[-_]node|node[-_]rank|master[-_]port)[= ]([\d:]+)(?= |$)"
)


def settings(command: Iterable[object], environment: Mapping[str, str]) -> dict[str, str]:
    flags = _LAUNCHER_FLAG.findall(" ".join(map(str, command)))
    variables = {name: environment[name] for name in _VARIABLES if name in environment}
    return variables | {f"--{name.replace('_', '-')}": value for name, value in flags}


def of_process(fork: Fork | None) -> dict[str, Any]:
    return {
        "pid": os.getpid(),
        "parent": os.getppid(),
        "host": socket.gethostname(),
        "python": sys.version.split()[0],
        "torch": str(getattr(sys.modules.get("torch"), "__version__", "")),
        "settings": settings(getattr(sys, "argv", ()), os.environ),
        "notebook": "ipykernel.kernelapp" in sys.modules
        and "ipykernel" in getattr(sys, "argv", [""])[0],
        "fork": fork
        and {
            "stack": stacks.spell(fork[0]),
            "lost_threads": [stacks.spell(each) for each in fork[1] if each],
        },
    }
