"""Let gloo's worker threads finish before Python ends or forks.

A worker frees a collective's tensors after it has woken the caller, and it needs the GIL for that.

- If Python has begun to finalize by then, it ends the thread inside a C++ destructor, and a job that succeeded dies
  of SIGABRT.
- If a DataLoader forks just then, its worker can inherit the lock on Python's list of threads, and never start.

torch has no call that waits for the workers, and `destroy_process_group` stops them only if nothing else refers to
the group. So this module watches them in /proc until they are all asleep.
"""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from gpupin.base import procfs
from gpupin.in_job.hooking import torch_compat
from gpupin.in_job.hooking.patching import around

_THREADS = "/proc/self/task"
_WORKER_NAME = "pt_gloo_runloop"
_EXIT_PATIENCE = 10  # seconds
_FORK_PATIENCE = 2  # seconds; it is short, because another thread may keep the workers busy for good

_installed = False


def wait_at_exit_and_fork(job: object = None) -> None:
    """Only the first call counts. So the wait follows every exit handler that is registered after that call."""
    global _installed
    if _installed or not os.path.isdir(_THREADS):
        return
    _installed = True
    atexit.register(wait_for_workers)
    os.register_at_fork(before=lambda: wait_for_workers(_FORK_PATIENCE))
    gloo_class = torch_compat.gloo_class_with_unnamed_threads()
    if gloo_class:
        around(gloo_class, "__init__")(_name_new_threads)


def _name_new_threads(original: Any, *args: Any, **kwargs: Any) -> None:
    """Give a new group's workers the name that newer releases of torch give them."""
    earlier = set(os.listdir(_THREADS))
    original(*args, **kwargs)
    inherited_name = procfs.status("thread-self").get("Name")
    for thread in set(os.listdir(_THREADS)) - earlier:
        if procfs.status(f"self/task/{thread}").get("Name") == inherited_name:
            with suppress(OSError), open(f"{_THREADS}/{thread}/comm", "w") as name:
                name.write(_WORKER_NAME)


def wait_for_workers(patience: float = _EXIT_PATIENCE) -> None:
    if not _installed:
        return
    deadline = time.monotonic() + patience
    earlier = _workers(os.listdir(_THREADS))
    while earlier and time.monotonic() < deadline:
        time.sleep(0.001)  # a worker that is asleep only because it waits for the GIL wakes now
        later = _workers(earlier)
        if later == earlier and all(asleep for asleep, _ in later.values()):
            return
        earlier = later


def _workers(threads: Iterable[str]) -> dict[str, tuple[bool, str | None]]:
    """For each of gloo's workers among these threads: whether it is asleep, and how often it has fallen asleep."""
    found = {}
    for thread in threads:
        status = procfs.status(f"self/task/{thread}")
        if status.get("Name") == _WORKER_NAME:
            found[thread] = status["State"].startswith("S"), status.get("voluntary_ctxt_switches")
    return found
