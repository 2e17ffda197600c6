"""Where this user's records of this machine lie: `$XDG_STATE_HOME/gpupin/HOST`.

Machines may share a home, so each has a folder, named as it was at its first job. A machine can be renamed, so a link
in `.machines` leads from what does not change to that folder.
"""

import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from gpupin.gpus.devices.processes import pid_space

_LINKS = ".machines"
_NETWORK = "/sys/class/net"
_ETHERNET_ADDRESS = len("00:00:00:00:00:00")  # InfiniBand's are longer, and change at each boot


def folder_of_this_machine(env: Mapping[str, str]) -> str:
    top = _top(env)
    try:
        name = os.path.basename(os.readlink(os.path.join(top, _LINKS, _identity())))
    except OSError:
        name = os.uname().nodename
    return os.path.join(top, name)


def folders_of_other_machines(own: str) -> list[str]:
    top, name = os.path.split(own)
    try:
        return [os.path.join(top, other) for other in os.listdir(top) if other not in (name, _LINKS)]
    except OSError:
        return []


def make(folder: str) -> None:
    """Make this machine's folder and its link, if they are missing."""
    top, name = os.path.split(folder)
    for path in (top, folder):
        os.makedirs(path, 0o700, exist_ok=True)
    with suppress(OSError):  # the link is there, or the file system has none
        os.makedirs(os.path.join(top, _LINKS), 0o700, exist_ok=True)
        os.symlink(os.path.join("..", name), os.path.join(top, _LINKS, _identity()))


def _top(env: Mapping[str, str]) -> str:
    state = env.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # the XDG specification says to ignore such a value
        state = os.path.join(env.get("HOME") or os.path.expanduser("~"), ".local", "state")
    top = os.path.join(state, "gpupin")
    # sudo may keep a user's variables. That user could neither use nor remove what root made there.
    if os.geteuid() == 0 and _owner(top) != 0:
        return os.path.expanduser("~root/.local/state/gpupin")
    return top


def _owner(path: str) -> int:
    """The user who owns the folder, or else the one in which it would be made."""
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return os.stat(path or ".").st_uid


@cache
def _identity() -> str:
    """The nodes of a cluster often have one image, and so one machine id, but their network cards differ.

    A container shows no cards. It is known by its first process, and so only for as long as it runs.
    """
    machine, addresses = _text("/etc/machine-id"), set()
    with suppress(OSError):
        cards = [name for name in os.listdir(_NETWORK) if os.path.exists(f"{_NETWORK}/{name}/device")]
        addresses = {_text(f"{_NETWORK}/{name}/address") for name in cards}
    parts = sorted(address for address in addresses if len(address) == _ETHERNET_ADDRESS)
    if machine and parts:
        parts.append(machine)
    else:
        start_time = _text("/proc/1/stat").rpartition(")")[2].split()[19:20]
        parts = [pid_space(), *start_time]
    text = " ".join(parts).encode()
    return f"{zlib.crc32(text):08x}{zlib.crc32(text[::-1]):08x}"  # hashlib would slow every launch


def _text(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read(4096).strip()
    except OSError:
        return ""
