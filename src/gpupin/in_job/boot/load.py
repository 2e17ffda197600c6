"""Make `torch.load` put GPU tensors on the current GPU, and not on the one from which they were saved."""

from __future__ import annotations

import sys
from typing import Any

from gpupin.base.job_info import JobInfo
from gpupin.in_job.hooking import torch_compat
from gpupin.in_job.hooking.patching import before


def load_on_own_gpu(job: JobInfo) -> None:
    torch = sys.modules["torch"]

    def on_current_gpu(storage: Any, location: str) -> Any:
        if location.startswith("cuda") and torch.cuda.is_available():
            location = f"cuda:{torch.cuda.current_device()}"
        return torch.serialization.default_restore_location(storage, location)

    # torch's public `register_package` would override an explicit map_location too.
    @before(*torch_compat.map_location_reader(), hook="load")
    def supply_map_location(arguments: dict[str, Any]) -> None:
        if arguments["map_location"] is None:
            arguments["map_location"] = on_current_gpu
