"""What the kernel knows of a machine's addresses and of a process's connections."""

import contextlib
import ipaddress
import os
import re
import socket
import struct
import threading
from collections.abc import Collection, Iterable
from pathlib import Path

import psutil

from whyhang.model.process import Link
from whyhang.model.snapshot import Host

_OPEN, _OPENING = "01", "02"
_UNANSWERED = {_OPEN: 3, _OPENING: 1}  # times that a packet was sent again
_CONNECT = 1.5  # seconds, enough for one packet to be sent again
_LOOKUP = 1.0  # seconds; a name server that is out of reach would take far longer


def this_host() -> Host:
    interfaces = psutil.net_if_addrs().values()
    families = (socket.AF_INET, socket.AF_INET6)
    found = (each.address for listed in interfaces for each in listed if each.family in families)
    addresses = [each for each in found if "%" not in each and not is_loopback(each)]
    driver = None
    with contextlib.suppress(OSError):
        driver = re.search(r"\d+\.\d[\d.]*", Path("/proc/driver/nvidia/version").read_text())
    return Host(socket.gethostname(), tuple(sorted(addresses)), driver[0] if driver else "")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve(name: str) -> str | None:
    found: list[str] = []

    def look_up() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            found.append(str(socket.getaddrinfo(name, None)[0][4][0]))

    lookup = threading.Thread(target=look_up, daemon=True)
    lookup.start()
    lookup.join(_LOOKUP)
    return next(iter(found), None)


def leading_to_loopback(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if (found := resolve(name)) and is_loopback(found))


def taken_ports(ports: Collection[int], own: Collection[int]) -> tuple[int, ...]:
    """Those on which a process listens that is not among `own`."""
    listening = (each for each in psutil.net_connections("tcp") if each.status == "LISTEN")
    return tuple(
        {each.laddr[1] for each in listening if each.laddr and each.pid not in own} & {*ports}
    )


def failing_link(name: str, port: int) -> tuple[Link, ...]:
    """Connects and hangs up. A refusal is an answer too."""
    if address := name and resolve(name):
        try:
            with contextlib.suppress(ConnectionRefusedError):
                socket.create_connection((address, port), _CONNECT).close()
        except OSError:
            return (Link(address, port, was_open=False),)
    return ()


def dead_links(pid: int) -> tuple[Link, ...]:
    found: dict[str, Link] = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
                _, _, remote, state, _, _, resent, _, probed, inode, *_ = row.split()
                if state in _UNANSWERED and max(int(resent, 16), int(probed)) >= _UNANSWERED[state]:
                    found[f"socket:[{inode}]"] = _link(remote, was_open=state == _OPEN)
    own = set(map(_target, Path(f"/proc/{pid}/fd").glob("*"))) if found else set()
    return tuple(dict.fromkeys(link for name, link in found.items() if name in own))


def _target(descriptor: Path) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(descriptor)
    return ""


def _link(remote: str, *, was_open: bool) -> Link:
    """The kernel prints an address as 32-bit words in the machine's own byte order."""
    words, port = remote.split(":")
    packed = b"".join(struct.pack("=I", int(word, 16)) for word in re.findall(".{8}", words))
    address = ipaddress.ip_address(packed)
    return Link(str(getattr(address, "ipv4_mapped", None) or address), int(port, 16), was_open)
