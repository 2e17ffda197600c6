"""Tell the keeper which GPUs this process opened, so that it can name those that no process used."""

from __future__ import annotations

import sys

from gpupin.base.job_info import JobInfo
from gpupin.in_job.hooking import channel, interactive, torch_compat
from gpupin.in_job.hooking.failures import attempt
from gpupin.in_job.hooking.patching import at_exit

_POOLS = ("multiprocessing.pool", "concurrent.futures.process", "joblib", "optuna", "ray", "distributed")


def report_usage(job: JobInfo) -> None:
    cuda = sys.modules["torch"].cuda

    def report_pool() -> None:
        if interactive.has_prompt() or any(name in sys.modules for name in _POOLS):
            channel.tell(channel.POOL)

    def report_start() -> None:
        report_pool()  # now too, because pools and servers kill their workers
        channel.tell(channel.CUDA_STARTED)

    def report() -> None:
        report_pool()
        uuids = torch_compat.visible_uuids() if cuda.is_initialized() else []
        used = [uuid for ordinal, uuid in enumerate(uuids) if torch_compat.has_context(ordinal)]
        channel.tell(channel.USED, ",".join(used))

    torch_compat.when_cuda_starts(report_start)
    at_exit(lambda: attempt("usage", report))
