"""Which trial comes next, and what the results so far mean. Nothing here runs a trial."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from whyhang.doctor.records import ROUTE, Machine, Result, Settings, Trial

GLOO_ROUTE = ("GLOO_SOCKET_IFNAME", ROUTE)
NCCL_ROUTE = ("NCCL_SOCKET_IFNAME", f"={ROUTE}")  # without the sign, NCCL matches a prefix
NO_P2P, NVLINK_ONLY = ("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "NVL")
NO_INFINIBAND, NO_SHM = ("NCCL_IB_DISABLE", "1"), ("NCCL_SHM_DISABLE", "1")
NO_CUMEM_HOST, NO_NVLS = ("NCCL_CUMEM_HOST_ENABLE", "0"), ("NCCL_NVLS_ENABLE", "0")
NO_PLUGIN, NO_GDR = ("NCCL_NET_PLUGIN", "none"), ("NCCL_NET_GDR_LEVEL", "LOC")
# NCCL sets up its network even on one machine, so none of these can be ruled out by the facts.
_CHEAPEST_FIRST = (
    NCCL_ROUTE, NO_CUMEM_HOST, NO_NVLS, NO_PLUGIN, NO_GDR, NVLINK_ONLY, NO_P2P, NO_INFINIBAND,
    NO_SHM,
)  # fmt: skip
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


def _has_weak_infiniband(machine: Machine) -> bool:
    ports = machine.infiniband.values()
    return "DOWN" in ports or (bool(ports) and machine.memlock is not None)


class _Search:
    def __init__(self, machines: Sequence[Machine], results: Mapping[Trial, Result]) -> None:
        self._machines, self._results = machines, results

    def faults(self) -> list[Fault]:
        found = []
        if not self._passes(Trial("gloo")):
            found.append(Fault("gloo", self._alone("gloo", [GLOO_ROUTE])))
        if has_nccl(self._machines) and not self._passes(Trial("nccl")):
            found.append(Fault("nccl", self._cure()))
        return found

    def _cure(self) -> Trial | None:
        """A trial that hangs takes far longer than one that passes, so few are made singly."""
        if any(machine.lost_gpus for machine in self._machines):
            return self._without_bad_gpus()
        cure = self._alone("nccl", self._suspects()) or self._fewest()
        if cure:
            return self._milder(cure)
        # One of the settings may itself have made the trial of them all fail.
        return self._without_bad_gpus() or self._alone("nccl", _CHEAPEST_FIRST)

    def _passes(self, trial: Trial) -> bool:
        if trial not in self._results:
            raise _Untried(trial)
        return not self._results[trial].failure

    def _suspects(self) -> Settings:
        """Those that the facts point to. Broken peer-to-peer copies are common without a sign."""
        machines = self._machines
        is_spread, shares_a_host = len(machines) > 1, any(len(m.gpus) > 1 for m in machines)
        pointed_to = [
            (NO_P2P, shares_a_host and any(m.iommu_translates for m in machines)),
            (NO_INFINIBAND, any(map(_has_weak_infiniband, machines))),
            (NCCL_ROUTE, is_spread or any("NCCL_SOCKET_IFNAME" in m.settings for m in machines)),
            (NO_SHM, shares_a_host and any(m.shm < SMALL_SHM for m in machines)),
            (NO_P2P, shares_a_host),
        ]
        return tuple(setting for setting, is_so in pointed_to if is_so)

    def _untried(self, settings: Sequence[tuple[str, str]]) -> Settings:
        """Without those that are in force already."""
        return tuple(
            (name, value)
            for name, value in settings
            if any(m.settings.get(name) != spelled(value, m) for m in self._machines)
        )

    def _alone(self, backend: str, settings: Sequence[tuple[str, str]]) -> Trial | None:
        trials = (Trial(backend, (setting,)) for setting in self._untried(settings))
        return next(filter(self._passes, trials), None)

    def _fewest(self) -> Trial | None:
        """All at once, and then without each in turn, the dearest first."""
        needed = self._untried(_CHEAPEST_FIRST)
        if not self._passes(Trial("nccl", needed)):
            return None
        for setting in reversed(needed):
            fewer = tuple(each for each in needed if each != setting)
            needed = fewer if self._passes(Trial("nccl", fewer)) else needed
        return Trial("nccl", needed)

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
