"""Read Linux's /proc. The hooks and `pin()` cannot use psutil, because the job's Python may lack it."""

from __future__ import annotations

import os
import time


def status(pid: int | str) -> dict[str, str]:
    """The fields of a process's or thread's status, such as Name, State, PPid and Uid. Empty if it is gone."""
    fields = (line.partition(":") for line in _read(pid, "status").split("\n"))
    return {name: value.strip() for name, _, value in fields if name}


def arguments(pid: int) -> list[str]:
    text = _read(pid, "cmdline").rstrip("\0")
    return text.split("\0") if text else []


def environment(pid: int) -> dict[str, str]:
    """The variables with which the process's program was started."""
    entries = (entry.partition("=") for entry in _read(pid, "environ").split("\0"))
    return {name: value for name, _, value in entries if name}


def age(pid: int) -> float | None:
    """The seconds since the process started, or None if it is gone."""
    fields = _read(pid, "stat").rpartition(")")[2].split()
    if len(fields) < 20:
        return None
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK"))


def catches(pid: int, number: int) -> bool | None:
    """Whether the process has a handler for the signal. None if that is unknown, as in some sandboxes."""
    caught = status(pid).get("SigCgt")  # one bit for each signal
    return bool(int(caught, 16) & (1 << (number - 1))) if caught else None


def lineage(pid: int) -> list[int]:
    """The pid and its ancestors, as far as they can be seen."""
    found: list[int] = []
    while pid > 0 and pid not in found:
        found.append(pid)
        fields = _read(pid, "stat").rpartition(")")[2].split(None, 2)  # the state, the parent, and the rest
        pid = int(fields[1]) if fields else 0
    return found


def _read(pid: int | str, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
