"""How the doctors of several nodes find each other and stay in step."""

from __future__ import annotations

import os
import re
import socket
import time
from dataclasses import dataclass
from typing import Any

from whyhang.doctor.helper import Helper, answers
from whyhang.model import launch

_ARRIVAL = 60.0  # seconds for all nodes to be started
_SILENCE = 10.0
_EXCHANGE = 300.0


class Unmet(Exception):
    """Its argument is one of the failures that `advice.unmet` knows."""


@dataclass(frozen=True)
class Nodes:
    nodes: int = 1
    node: int = 0
    address: str = "127.0.0.1"
    port: int = 29500


def under_slurm() -> Nodes | None:
    """Each task of a step counts as a node."""
    tasks = launch.number(os.environ, "SLURM_STEP_NUM_TASKS")
    if tasks < 2:
        return None
    listed = re.match(r"(?:[^,\[]|\[[^\]]*\])*", os.environ.get("SLURM_STEP_NODELIST", ""))
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", listed[0] if listed else "")
    job, step = (launch.number(os.environ, f"SLURM_{name}_ID") for name in ("JOB", "STEP"))
    return Nodes(
        tasks,
        launch.number(os.environ, "SLURM_PROCID"),
        os.environ.get("MASTER_ADDR") or first,
        launch.number(os.environ, "MASTER_PORT", 20000 + (job * 16 + step) % 10000),
    )


class Meeting:
    def __init__(self, courier: Helper, nodes: Nodes) -> None:
        self._courier, self._is_alone, self._patience = courier, nodes.nodes == 1, _ARRIVAL
        if self._is_alone:
            return
        if nodes.node:
            _reach(nodes)
        courier.tell()
        if "failure" in answers([courier], _ARRIVAL, "late")[0]:
            raise Unmet("alone" if nodes.node else "in use")

    def exchange(self, message: object) -> list[Any]:
        """Each node's message, once all have given theirs."""
        if self._is_alone:
            return [message]
        self._courier.tell(message)
        (answer,) = answers([self._courier], self._patience, "late")
        if "failure" in answer:
            raise Unmet("alone")
        self._patience = _EXCHANGE
        return list(answer["messages"])


def _reach(nodes: Nodes) -> None:
    """A closed port refuses at once, and the master may be late. A firewall says nothing."""
    deadline = time.monotonic() + _ARRIVAL
    while True:
        try:
            socket.create_connection((nodes.address, nodes.port), _SILENCE).close()
            return
        except (socket.gaierror, UnicodeError) as error:
            raise Unmet("unknown") from error
        except ConnectionRefusedError as error:
            if time.monotonic() >= deadline:
                raise Unmet("refused") from error
            time.sleep(0.2)
        except OSError as error:
            raise Unmet("silent") from error
