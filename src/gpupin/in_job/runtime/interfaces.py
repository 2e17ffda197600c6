"""The network interface of gpupin's own gloo group."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915


@contextmanager
def gloo_follows_nccl() -> Iterator[None]:
    """A script that uses only NCCL has told only NCCL which interface reaches the other machines.

    gloo would take the address of the host's name, which is often 127.0.1.1.
    """
    name = None if _GLOO in os.environ else chosen_by_nccl(os.environ.get(_NCCL, ""))
    if name is None:
        yield
        return
    os.environ[_GLOO] = name
    try:
        yield
    finally:
        del os.environ[_GLOO]


def chosen_by_nccl(setting: str) -> str | None:
    """NCCL takes a list of prefixes. A leading `^` excludes them, and `=` makes them whole names."""
    if not setting:
        return None
    excludes, exact = setting.startswith("^"), setting.lstrip("^").startswith("=")
    wanted = [entry.partition(":")[0] for entry in setting.lstrip("^=").split(",") if entry]
    for _, name in socket.if_nameindex():
        listed = name in wanted if exact else name.startswith(tuple(wanted))
        # Loopback reaches no other machine, so it is taken only by name.
        if listed != excludes and (listed or name != "lo") and _has_address(name):
            return name
    return None


def _has_address(interface: str) -> bool:
    """psutil would tell, but a job's Python need not have it. With IPv6 alone, gloo keeps its own choice."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            fcntl.ioctl(probe, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))
    except OSError:
        return False
    return True
