"""Warn of `device_map="auto"` in a rank, which takes every GPU that the rank can see."""

from __future__ import annotations

import sys
from typing import Any

from gpupin.base.job_info import JobInfo
from gpupin.in_job.hooking import channel
from gpupin.in_job.hooking.callsite import script_line
from gpupin.in_job.hooking.patching import before


def warn_of_device_maps(job: JobInfo) -> None:
    """transformers, diffusers and accelerate all measure the GPUs with this function, before they spread a model."""

    @before(sys.modules["accelerate.utils.modeling"], "get_max_memory", hook="device map")
    def check(arguments: dict[str, Any]) -> None:
        if arguments["max_memory"] is None and sys.modules["torch"].cuda.device_count() > 1:
            channel.warn(
                "device_map=\"auto\" or its like spreads each rank's model over the other ranks' GPUs",
                [f"at {script_line()}"],
                [
                    'device_map={"": int(os.environ["LOCAL_RANK"])}, for a whole copy on each rank\'s GPU',
                    "gpupin launch --isolate, which does that with no edit",
                    f"gpupin run --gpus {len(job.uuids)} ..., to split one model over the GPUs",
                ],
            )
