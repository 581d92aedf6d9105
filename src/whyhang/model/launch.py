"""What a process's allow-listed settings say of how its job was launched."""

from collections.abc import Mapping

_DEFAULT_PORT, _DEFAULT_C10D_PORT = 29500, 29400


def master(settings: Mapping[str, str]) -> tuple[str, int]:
    """Where it goes to meet the others. The host is empty if the script names it."""
    if endpoint := settings.get("--rdzv-endpoint"):
        host, _, port = endpoint.rpartition(":")
        if host and port.isdecimal():
            return host.strip("[]"), int(port)
        return endpoint.strip("[]"), _DEFAULT_C10D_PORT
    is_launcher = any(name.startswith("--") for name in settings)
    names = ("--master-addr", "--master-port") if is_launcher else ("MASTER_ADDR", "MASTER_PORT")
    return settings.get(names[0], "127.0.0.1" * is_launcher), number(
        settings, names[1], _DEFAULT_PORT
    )


def number(settings: Mapping[str, str], name: str, default: int = 0) -> int:
    """Of a range such as `--nnodes=2:4`, the least."""
    given = settings.get(name, "").partition(":")[0]
    return int(given) if given.isdecimal() else default
