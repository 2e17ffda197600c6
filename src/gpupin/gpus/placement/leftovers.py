"""What the workers of one pool tell each other about the GPUs that they keep between tasks.

A process cannot close its CUDA context, so NVML lists it on its GPU until it ends. To strangers that GPU is rightly
busy. Its siblings, and its parent, may use it. Each mark is the name of an abstract socket, as in sockets.py, so it
ends with its process.
"""

import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from gpupin.base import procfs
from gpupin.gpus.devices.model import Gpu

# The kinds of mark.
LEFT = "left"  # the process has ended its claim on the GPU, and never started CUDA as far as gpupin can tell
BOUND = "bound"  # the same, but CUDA has started, so the process can never use another GPU
OPEN = "open"  # the same, and torch says that it has a context there
KEPT = "kept"  # the process keeps its claim for as long as its pool lasts

_ROW = re.compile(r" 00000000 0001 01 +\d+ @gpupin-worker/(\d+)/[0-9a-f]+/(\w+)/(\S+)")

heeded = False  # `pin()` sets it. The commands are nobody's siblings, and need not read the marks


class Mark(NamedTuple):
    pid: int
    kind: str
    uuid: str


def publish(kind: str, uuids: Iterable[str]) -> list[socket.socket]:
    """The marks last until `sockets.withdraw` is given the result."""
    bound = []
    for uuid in uuids:
        with suppress(OSError):
            bound.append(mark := socket.socket(socket.AF_UNIX))
            mark.bind(f"\0gpupin-worker/{os.getpid()}/{os.urandom(3).hex()}/{kind}/{uuid}")
    return bound


def of_family() -> list[Mark]:
    """The marks of this process, its siblings and its children."""
    try:
        with open("/proc/net/unix", errors="replace") as table:
            marks = [Mark(int(pid), kind, uuid) for pid, kind, uuid in _ROW.findall(table.read())]
    except OSError:
        return []
    return [mark for mark in marks if is_family(mark.pid)]


def is_family(pid: int) -> bool:
    return procfs.status(pid).get("PPid") in (str(os.getpid()), str(os.getppid()))


def among(jobs: set[int], gpu: Gpu) -> set[int]:
    """Those of the pids that NVML lists on the GPU which are only leftover contexts of this process's family."""
    if not heeded or not jobs:
        return set()
    marks = [mark for mark in of_family() if mark.uuid == gpu.uuid and mark.kind != KEPT]
    if gpu.one_process:  # any other process's context locks this one out
        marks = [mark for mark in marks if mark.pid == os.getpid()]
    opened = {mark.pid for mark in marks if mark.kind == OPEN}
    # In a container NVML gives the host's pids. If there are no more of them than known contexts, they are those.
    if opened.isdisjoint(jobs) and len(jobs) <= len(opened):
        return jobs
    return jobs.intersection(mark.pid for mark in marks)
