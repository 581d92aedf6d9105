"""Turns the faults that the search has found into findings."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from whyhang.doctor import search
from whyhang.doctor.records import Machine, Result, Trial
from whyhang.doctor.search import Fault
from whyhang.model import words
from whyhang.model.finding import Blame, Evidence, Finding, Kind, Severity, Tried

_NAMES = {"gloo": "gloo", "nccl": "NCCL"}
_ROUTE_COST = "that costs nothing, unless a faster interface joins the same ranks"
_FOR_THE_JOB = "put that line in the job's script, or on a cluster in its environment module"
_ON_PCIE = (
    "have ACS switched off in the BIOS, or boot with `iommu=pt`. Most GeForce cards have no "
    "working peer-to-peer copies at all; there, keep the setting"
)
# What each setting costs, and the lasting cure.
_MEANINGS = {
    search.GLOO_ROUTE: (_ROUTE_COST, _FOR_THE_JOB),
    search.NCCL_ROUTE: (_ROUTE_COST, f"{_FOR_THE_JOB}, or into /etc/nccl.conf without `export`"),
    search.NO_CUMEM_HOST: (
        "NCCL shares host memory through /dev/shm, which needs room there",
        "give the container or virtual machine NUMA support (`--cap-add SYS_NICE` for Docker), or "
        "keep the setting",
    ),
    search.NO_NVLS: (
        "the NVSwitch no longer does the sums, so large all-reduces are slower",
        "have the Fabric Manager checked: it must run, in the driver's version, and after it is "
        "restarted the GPUs need a reset",
    ),
    search.NO_PLUGIN: (
        "NCCL uses its own InfiniBand or TCP, which is far slower on a fabric such as EFA",
        "install the network plugin, libnccl-net.so, that was built for this NCCL and this fabric",
    ),
    search.NO_GDR: (
        "data between the GPUs and the network goes through the host's memory",
        "have GPUDirect RDMA mended: load `nvidia-peermem`, and switch off ACS",
    ),
    search.NO_P2P: ("copies between GPUs go through the host's memory", _ON_PCIE),
    search.NVLINK_ONLY: ("GPUs without NVLink between them go through the host's memory", _ON_PCIE),
    search.NO_INFINIBAND: (
        "the nodes talk over TCP, which is far slower than InfiniBand",
        "have the InfiniBand ports brought up, and lift the limit on locked memory: `ulimit -l "
        "unlimited`, or `--ulimit memlock=-1` for Docker",
    ),
    search.NO_SHM: (
        "GPUs without peer-to-peer copies talk over sockets",
        "enlarge /dev/shm: `--shm-size=8g` or `--ipc=host` for Docker, and in Kubernetes an "
        "emptyDir with `medium: Memory`",
    ),
}


def rows(machines: Sequence[Machine], results: Mapping[Trial, Result]) -> tuple[Tried, ...]:
    return tuple(
        Tried(
            t.backend, " ".join(_assignments(t, machines[0])), not r.failure, r.failure, r.bandwidth
        )
        for t, r in results.items()
    )


def findings(
    machines: Sequence[Machine], results: Mapping[Trial, Result], faults: Sequence[Fault]
) -> tuple[Finding, ...]:
    unexplained = any(fault.backend == "nccl" and not fault.cure for fault in faults)
    lost = list(_lost(machines, is_fatal=unexplained or not search.has_nccl(machines)))
    own = (f for f in faults if f.cure or f.backend != "nccl" or not lost)
    return (*(_of_fault(machines, results, fault) for fault in own), *lost, *_skew(machines))


def _lost(machines: Sequence[Machine], *, is_fatal: bool) -> Iterator[Finding]:
    for machine in {each.host: each for each in machines if each.lost_gpus}.values():
        gpus = words.listed(list(map(str, machine.lost_gpus)))
        yield Finding(
            kind=Kind.TRANSPORT,
            severity=Severity.ERROR if is_fatal else Severity.WARNING,
            blame=Blame.MACHINE,
            summary=f"the driver of {machine.host} has lost GPU {gpus}",
            fix=(
                "have the machine restarted, and give the Xid lines of `dmesg` to the "
                "administrator. Until then, NCCL may fail there even on the other GPUs"
            ),
            evidence=Evidence(why=f"the driver says: {min(machine.lost_gpus.values())}"),
        )


def _assignments(trial: Trial, machine: Machine) -> list[str]:
    settings = [(name, search.spelled(value, machine)) for name, value in trial.settings]
    if trial.gpus is not None:
        settings.append(("CUDA_VISIBLE_DEVICES", ",".join(machine.gpus[at] for at in trial.gpus)))
    return [f"{name}={shlex.quote(value)}" for name, value in settings]


def _of_fault(
    machines: Sequence[Machine], results: Mapping[Trial, Result], fault: Fault
) -> Finding:
    name, cure = _NAMES[fault.backend], fault.cure
    variable = f"{fault.backend.upper()}_SOCKET_IFNAME"
    misnamed = [m for m in machines if _names_no_interface(m, variable)]
    if cure is None:
        summary, fix = (
            f"{name} does not work here under any setting that was tried",
            _no_cure(machines),
        )
    elif cure.gpus is not None:
        bad = [gpu for at, gpu in enumerate(machines[0].gpus) if at not in cure.gpus]
        summary = f"{name} works only without GPU {words.listed(bad)}"
        fix = (
            "leave it out:\n"
            f"{_exports(machines, cure)}\n"
            "For good, give the output of `nvidia-smi -q` and any Xid lines of `dmesg` to the "
            "administrator"
        )
    else:
        costs, cures = zip(*(_MEANINGS[setting] for setting in cure.settings), strict=True)
        summary = (
            f"{name} fails as it is, and works with {words.listed(_assignments(cure, machines[0]))}"
        )
        fix = (
            f"set this before the job:\n{_exports(machines, cure)}\nWith it, an all-reduce moved "
            f"{words.bandwidth(results[cure].bandwidth)}; {words.listed(costs)}.\nFor good, "
            + "; and ".join(cures)
        )
    return Finding(
        kind=Kind.TRANSPORT,
        blame=Blame.LAUNCH if misnamed else Blame.MACHINE,
        proven=cure is not None,
        summary=summary,
        fix=fix,
        evidence=Evidence(
            why=(
                f"{variable} is {misnamed[0].settings[variable]}, and {misnamed[0].host} has no "
                f"such interface, but {words.listed(misnamed[0].interfaces)}"
            )
            if misnamed
            else "",
            notes=tuple(dict.fromkeys(_signs(machines))) if fault.backend == "nccl" else (),
        ),
    )


def _exports(machines: Sequence[Machine], cure: Trial) -> str:
    lines: dict[str, list[str]] = {}
    for machine in machines:
        lines.setdefault(" ".join(_assignments(cure, machine)), []).append(machine.host)
    return "\n".join(
        f"    export {line}" + f"  # on {words.listed(hosts)}" * (len(lines) > 1)
        for line, hosts in lines.items()
    )


def _names_no_interface(machine: Machine, variable: str) -> bool:
    given = machine.settings.get(variable, "")
    if not given or given.startswith("^"):
        return False
    names = given.removeprefix("=").split(",")
    if variable.startswith("GLOO"):
        return not set(names) <= set(machine.interfaces)
    return not any(each.startswith(tuple(names)) for each in machine.interfaces)


def _no_cure(machines: Sequence[Machine]) -> str:
    if len(machines) > 1:
        return (
            "the nodes reach the master's port, but the ranks also connect on ports of the "
            "system's choice: open all ports between the nodes. Then run `whyhang doctor` on "
            "each node alone"
        )
    return (
        "check that this torch was built for the driver's CUDA version, then give the table above "
        "and the output of `nvidia-smi -q` to the administrator"
    )


def _signs(machines: Sequence[Machine]) -> Iterator[str]:
    for machine in machines[:8]:
        if machine.iommu_translates:
            yield f"on {machine.host}, the IOMMU translates the GPUs' addresses"
        if down := [port for port, state in machine.infiniband.items() if state != "ACTIVE"]:
            yield f"on {machine.host}, InfiniBand is not active on {words.listed(down)}"
        if machine.infiniband and machine.memlock is not None:
            yield f"on {machine.host}, locked memory is limited to {machine.memlock >> 10:,} kB"
        if machine.shm < search.SMALL_SHM:
            yield f"on {machine.host}, /dev/shm has only {machine.shm >> 20} MB free"


def _skew(machines: Sequence[Machine]) -> Iterator[Finding]:
    facts = {"torch": "torch", "nccl": "NCCL", "driver": "the driver"}
    found = []
    for field, name in facts.items():
        hosts: dict[str, list[str]] = {}
        for machine in machines:
            hosts.setdefault(getattr(machine, field) or "none", []).append(machine.host)
        if len(hosts) > 1:
            sides = (f"{version} on {words.listed(each)}" for version, each in hosts.items())
            found.append(f"{name} is {words.listed(sides)}")
    if found:
        yield Finding(
            kind=Kind.TRANSPORT,
            severity=Severity.WARNING,
            blame=Blame.LAUNCH,
            summary=f"the nodes differ: {'; '.join(found)}",
            fix="install the same versions on all nodes",
        )


def unmet(address: str, port: int, failure: str) -> Finding:
    """The nodes could not even meet at the master's port."""
    fixes = {
        "in use": f"choose another `--master-port`; `ss -ltnp 'sport = :{port}'` shows what has it",
        "unknown": "give `--master-addr` the IP address of the node with `--node-rank=0`",
        "refused": (
            "start this on the node with `--node-rank=0` too, and give its address to all. If "
            "that is done, a firewall rejects the port"
        ),
        "silent": f"open port {port} on {address} in its firewall, or give an address of the first "
        "node that this one can reach",
        "alone": (
            "start this on every node, each with its own `--node-rank`, and see what they print"
        ),
    }
    what = {
        "in use": "that port is in use",
        "unknown": "that name does not resolve",
        "refused": "nothing listens there",
        "silent": "nothing comes back from there",
        "alone": "not all of them came, or one has left",
    }
    return Finding(
        kind=Kind.RENDEZVOUS,
        blame=Blame.LAUNCH,
        summary=f"the nodes cannot meet at {address}:{port}: {what[failure]}",
        fix=fixes[failure],
    )
