"""Make the rank's GPU current in every thread, once the script starts CUDA."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from gpupin.base import variables
from gpupin.base.job_info import JobInfo
from gpupin.in_job.hooking import channel, threads, torch_compat
from gpupin.in_job.hooking.failures import attempt


def own_ordinal(job: JobInfo) -> int | None:
    """The ordinal of the rank's GPU. It need not be the local rank, because the script may have narrowed the mask.

    This starts CUDA.
    """
    uuids, own = torch_compat.visible_uuids(), job.uuids[job.local_rank]
    entries = os.environ.get(variables.MASK, "").split(",")
    if own in uuids:
        if len(entries) != len(uuids) and not job.hooks:  # with the hooks, late_mask.py says so
            channel.note(
                f"warning: {variables.MASK} was changed after CUDA had read it, so the change is ignored"
            )
        return uuids.index(own)
    entry = job.entries[job.local_rank]
    return entries.index(entry) if entry in entries else None


def watch_threads(job: JobInfo) -> None:
    threads.watch("CUDA")


def bind(job: JobInfo) -> None:
    """Make the rank's GPU current in every thread. CUDA has a current device for each thread, which starts at 0."""
    cuda = sys.modules["torch"].cuda
    own = 0

    def use(ordinal: int) -> None:
        if ordinal and not torch_compat.is_in_bad_fork():
            cuda.set_device(ordinal)

    def bind_running_threads() -> None:
        nonlocal own
        own = own_ordinal(job) or 0
        use(own)
        if threads.in_running_threads("CUDA", lambda: attempt("bind", lambda: use(own))) and own:
            channel.note(
                "warning: a thread that is being profiled could not be bound to its rank's GPU; "
                "call torch.cuda.init() before it starts"
            )

    def bind_new_thread() -> Callable[[Callable[[], Any]], None]:
        # A thread takes the device of the thread that starts it, so that the script's own set_device wins.
        inherited = cuda.current_device() if cuda.is_initialized() else None

        def run(work: Callable[[], Any]) -> None:
            attempt("bind", lambda: use(own if inherited is None else inherited))
            work()

        return run

    torch_compat.when_cuda_starts(lambda: attempt("bind", bind_running_threads))
    threads.in_new_threads(bind_new_thread)
