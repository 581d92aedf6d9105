"""Reads what a machine shows without root. Nothing is changed, and no packet is sent."""

import contextlib
import os
import re
import resource
import shutil
import socket
from pathlib import Path

import psutil
import pynvml
from msgspec.structs import replace

from whyhang.doctor.records import Machine

_SETTING = re.compile(
    r"(NCCL|GLOO)_SOCKET_IFNAME|NCCL_(P2P_(DISABLE|LEVEL)|IB_(DISABLE|HCA)|SHM_DISABLE|ALGO|PROTO"
    r"|NET(_PLUGIN|_GDR_LEVEL)?|(CUMEM_HOST|NVLS)_ENABLE)"
)
# Others, such as a lack of permission, say nothing against the GPU.
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_RESET_REQUIRED)


def read(torch: Machine, master: str) -> Machine:
    """`torch` holds what the job's own Python has said."""
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    ports = Path("/sys/class/infiniband").glob("*/ports/*/state")
    groups = Path("/sys/bus/pci/drivers/nvidia").glob("*/iommu_group/type")
    machine = replace(
        torch,
        route=_route(master),
        interfaces=tuple(name for name, stats in psutil.net_if_stats().items() if stats.isup),
        settings=_settings(),
        infiniband={f"{p.parts[-4]}:{p.parts[-2]}": _text(p).rpartition(" ")[2] for p in ports},
        memlock=None if memlock == resource.RLIM_INFINITY else memlock,
        shm=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0,
        iommu_translates=any(_text(each).startswith("DMA") for each in groups),
    )
    with contextlib.suppress(pynvml.NVMLError):
        return _with_gpus(machine)
    return machine


def _with_gpus(machine: Machine) -> Machine:
    pynvml.nvmlInit()
    try:
        models = {}
        lost: dict[int, str] = {}
        for number in range(pynvml.nvmlDeviceGetCount()):
            try:
                gpu = pynvml.nvmlDeviceGetHandleByIndex(number)
                models[number] = pynvml.nvmlDeviceGetName(gpu), _has_nvlink(gpu)
            except pynvml.NVMLError as error:
                lost |= {number: str(error)} if error.value in _LOST else {}
        return replace(
            machine,
            models=tuple(sorted({name for name, _ in models.values()})),
            lost_gpus=lost,
            driver=pynvml.nvmlSystemGetDriverVersion(),
            has_nvlink=any(has_nvlink for _, has_nvlink in models.values()),
        )
    finally:
        pynvml.nvmlShutdown()


def _has_nvlink(gpu: object) -> bool:
    with contextlib.suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetNvLinkState(gpu, 0))
    return False


def _route(master: str) -> str:
    """Connecting a datagram socket only looks up the route."""
    with contextlib.suppress(OSError, UnicodeError):
        family, kind, _, _, address = socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own = probe.getsockname()[0]
        interfaces = psutil.net_if_addrs().items()
        return next((n for n, listed in interfaces if any(a.address == own for a in listed)), "lo")
    return "lo"


def _settings() -> dict[str, str]:
    """The environment outranks the user's file, and that the system's."""
    files = (
        "/etc/nccl.conf",
        os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"),
    )
    found: dict[str, str] = {}
    for file in files:
        found |= dict(re.findall(r"^(\w+)=(.*)$", _text(Path(file)), re.MULTILINE))
    return {
        name: value
        for name, value in (found | dict(os.environ)).items()
        if _SETTING.fullmatch(name)
    }


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
