"""Which trial comes next, and what the results so far mean. Nothing here runs a trial."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from whyhang.doctor.records import ROUTE, Machine, Result, Settings, Trial

GLOO_ROUTE = ("GLOO_SOCKET_IFNAME", ROUTE)
NCCL_ROUTE = ("NCCL_SOCKET_IFNAME", f"={ROUTE}")  # without the sign, NCCL matches a prefix
NO_P2P, NVLINK_ONLY = ("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "NVL")
NO_INFINIBAND, NO_SHM = ("NCCL_IB_DISABLE", "1"), ("NCCL_SHM_DISABLE", "1")
SMALL_SHM = 2**30


@dataclass(frozen=True)
class Fault:
    """A backend that fails as it is, and the smallest trial of it that passed, if any did."""

    backend: str
    cure: Trial | None


class _Untried(Exception):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial


def search(machines: Sequence[Machine], results: Mapping[Trial, Result]) -> Trial | list[Fault]:
    """The next trial, or the faults as soon as they are known."""
    try:
        return _Search(machines, results).faults()
    except _Untried as untried:
        return untried.trial


def has_nccl(machines: Sequence[Machine]) -> bool:
    return all(machine.gpus and machine.nccl for machine in machines)


def spelled(value: str, machine: Machine) -> str:
    return value.replace(ROUTE, machine.route)


class _Search:
    def __init__(self, machines: Sequence[Machine], results: Mapping[Trial, Result]) -> None:
        self._machines, self._results = machines, results

    def faults(self) -> list[Fault]:
        found = []
        if not self._passes(Trial("gloo")):
            found.append(Fault("gloo", self._smallest("gloo", self._untried([GLOO_ROUTE]))))
        if has_nccl(self._machines) and not self._passes(Trial("nccl")):
            cure = self._smallest("nccl", self._suspects())
            found.append(Fault("nccl", self._milder(cure) if cure else self._without_bad_gpus()))
        return found

    def _passes(self, trial: Trial) -> bool:
        if trial not in self._results:
            raise _Untried(trial)
        return not self._results[trial].failure

    def _suspects(self) -> Settings:
        """Those that the facts point to come first. Shared memory off costs most, so it is last."""
        machines = self._machines
        is_spread, shares_a_host = len(machines) > 1, any(len(m.gpus) > 1 for m in machines)
        pointed_to = {
            NCCL_ROUTE: is_spread or any("NCCL_SOCKET_IFNAME" in m.settings for m in machines),
            NO_P2P: any(m.iommu_translates for m in machines),
            NO_INFINIBAND: any(
                m.memlock is not None or "DOWN" in m.infiniband.values() for m in machines
            ),
            NO_SHM: any(m.shm < SMALL_SHM for m in machines),
        }
        possible = {
            NO_P2P: shares_a_host,
            NO_INFINIBAND: any(m.infiniband for m in machines),
            NCCL_ROUTE: True,
            NO_SHM: shares_a_host,
        }
        return self._untried(
            sorted(filter(possible.get, possible), key=lambda s: not pointed_to[s])
        )

    def _untried(self, settings: Sequence[tuple[str, str]]) -> Settings:
        """Without those that are in force already."""
        return tuple(
            (name, value)
            for name, value in settings
            if any(m.settings.get(name) != spelled(value, m) for m in self._machines)
        )

    def _smallest(self, backend: str, suspects: Settings) -> Trial | None:
        for setting in suspects:
            if self._passes(alone := Trial(backend, (setting,))):
                return alone
        if not suspects or not self._passes(Trial(backend, suspects)):
            return None
        for setting in reversed(suspects):
            fewer = tuple(each for each in suspects if each != setting)
            suspects = fewer if self._passes(Trial(backend, fewer)) else suspects
        return Trial(backend, suspects)

    def _milder(self, cure: Trial) -> Trial:
        """Where only copies over PCIe are broken, NVLink can stay in use."""
        if NO_P2P not in cure.settings or not any(m.has_nvlink for m in self._machines):
            return cure
        milder = Trial("nccl", tuple(NVLINK_ONLY if s == NO_P2P else s for s in cure.settings))
        return milder if self._passes(milder) else cure

    def _without_bad_gpus(self) -> Trial | None:
        """A GPU is good if it works with a good one. Of only two, each is tried alone."""
        count = len(self._machines[0].gpus)
        if len(self._machines) > 1 or count < 2:
            return None
        if count == 2:
            good = [gpu for gpu in range(2) if self._work(gpu)]
        else:
            pairs = [(0, 1), (count - 2, count - 1), (0, count - 1)]
            pair = next((pair for pair in pairs if self._work(*pair)), ())
            good = [
                gpu for gpu in range(count) if gpu in pair or (pair and self._work(pair[0], gpu))
            ]
        return (
            Trial("nccl", gpus=tuple(good)) if 0 < len(good) < count and self._work(*good) else None
        )

    def _work(self, *gpus: int) -> bool:
        return self._passes(Trial("nccl", gpus=tuple(sorted(gpus))))
