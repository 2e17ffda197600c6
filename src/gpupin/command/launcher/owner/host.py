"""What a job needs from this machine besides GPUs: a port, a network interface and a share of the cores."""

import math
import os
import re
import socket
from contextlib import suppress

from gpupin.gpus.cluster.task_group import LOOPBACK


def reserve_port() -> socket.socket:
    """A port that the kernel will offer to nobody else while this socket is open.

    The socket never listens, so a server of the job that sets SO_REUSEADDR, as torch's does, can bind it too.
    """
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((LOOPBACK, 0))
    return reserved


def usable_cores() -> int:
    """Physical cores, as torch counts its threads, within this process's affinity and container quota."""
    cpus = os.sched_getaffinity(0)
    cores = {_read(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in cpus}
    version_1 = " ".join(_read(f"/sys/fs/cgroup/cpu/cpu.cfs_{part}_us") for part in ("quota", "period"))
    quota = re.fullmatch(r"(\d+) (\d+)", _read("/sys/fs/cgroup/cpu.max") or version_1)
    return min(len(cores), math.ceil(int(quota[1]) / int(quota[2]))) if quota else len(cores)


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def network_interface(master: str) -> str | None:
    """The interface that gloo should use, or None if it finds the right one itself.

    It picks loopback where /etc/hosts gives this machine's name a loopback address, as on Debian.
    """
    with suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    import psutil

    interfaces = psutil.net_if_addrs().items()
    addresses = {a.address: name for name, own in interfaces for a in own if a.family == socket.AF_INET}
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 9))  # this only looks the route up, and sends nothing
        local = probe.getsockname()[0]
        if not local.startswith("127.") or master.startswith("127.") or master == "localhost":
            return addresses.get(local)
    # On the master itself, the route to its own name says nothing.
    for route in _read("/proc/net/route").splitlines()[1:]:
        if route.split()[1] == "00000000":
            return route.split()[0]
    return next((name for address, name in addresses.items() if not address.startswith("127.")), None)
