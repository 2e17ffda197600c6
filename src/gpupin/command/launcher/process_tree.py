"""The Linux calls that keep a job's processes from getting away."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpupin.base import procfs

_SET_PDEATHSIG = 1
_SET_NAME = 15
_SET_CHILD_SUBREAPER = 36

_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """From now on a descendant that loses its parent becomes this process's child, even after setsid."""
    _prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def die_with_parent() -> None:
    _prctl(_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


@contextmanager
def leaving_session() -> Iterator[None]:
    """Leave the process group now, and the session after the block, in which children can `join` that group."""
    if os.getpgrp():  # it is 0 for a group made outside this pid namespace, which no child could rejoin
        # A group's leader may not call setsid, so a short-lived child founds the new group.
        if not (founder := os.fork()):
            try:
                os.setpgid(0, 0)
            finally:
                os._exit(0)
        os.waitid(os.P_PID, founder, os.WEXITED | os.WNOWAIT)
        join(founder)
        os.waitpid(founder, 0)
    try:
        yield
    finally:
        os.setsid()


def join(group: int) -> None:
    if group:
        with suppress(PermissionError):  # the group has no members left
            os.setpgid(0, group)


def rename(name: str) -> None:
    _prctl(_SET_NAME, name.encode())


def children() -> list[int]:
    import psutil  # it is slow to import, and a job that leaves nothing behind does not need it

    return [child.pid for child in psutil.Process().children()]


def catchers(pid: int, number: int) -> list[int]:
    """The process, if it has a handler for the signal. Otherwise its nearest descendants that have one."""
    import psutil

    if procfs.catches(pid, number) is not False:
        return [pid]
    try:
        below = psutil.Process(pid).children()
    except psutil.Error:
        return []
    return [catcher for child in below for catcher in catchers(child.pid, number)]


def send(pid: int, number: int) -> bool:
    """Send a signal. Return False if the process is gone or, as after sudo, belongs to another user."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def kill_descendants() -> None:
    """Kill all children. Their children then become this process's, and the next round kills those."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            killed = [pid for pid in children() if send(pid, signal.SIGKILL)]
            if not killed:
                return
            for pid in killed:
                os.waitpid(pid, 0)
