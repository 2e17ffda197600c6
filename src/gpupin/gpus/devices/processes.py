"""What /proc says about a process: its user, its command, and whether it is stopped."""

import os
import pwd
from functools import cache
from typing import NamedTuple

from gpupin.base import procfs
from gpupin.base.text import printable

_COMMAND_LIMIT = 200


class Identity(NamedTuple):
    user: str | None = None
    command: str | None = None


def identify(pid: int) -> Identity:
    status = procfs.status(pid)
    if not status:
        return Identity()
    command = " ".join(procfs.arguments(pid)) or status["Name"]
    return Identity(user_name(int(status["Uid"].split()[0])), printable(command, _COMMAND_LIMIT))


def is_stopped(pid: int) -> bool:
    """Whether Ctrl-Z or a debugger has stopped the process."""
    return procfs.status(pid).get("State", "").startswith(("T", "t"))


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


@cache
def pid_space() -> str:
    """An id of this boot and pid namespace. Two processes can compare pids only if their ids are equal."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.uname().nodename
