"""Which device is this process's own."""

import os

import torch

from gpupin.base import variables
from gpupin.base.errors import GpupinError
from gpupin.base.job_info import read_job_info
from gpupin.gpus.cluster.identity import find_rank
from gpupin.gpus.cluster.leaks import drop_leaks
from gpupin.gpus.cluster.scheduler import find_scheduler
from gpupin.in_job.boot.bind import own_ordinal
from gpupin.in_job.boot.startup import activate
from gpupin.in_job.runtime.process import this_rank


def own_device() -> torch.device:
    """In a rank, or after `init()`, every thread gets the same answer. The current device does not change."""
    if this_rank.device:
        return this_rank.device
    activate()  # this turns the simulator on in a process that gpupin did not start
    drop_leaks(os.environ)
    info = read_job_info()
    if not torch.cuda.is_available():
        if info and info.uuids and os.environ.get(variables.MASK) not in ("", "-1"):
            build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
            evidence = [f"torch {torch.__version__} is built {build}"]
            fixes = [
                "a CUDA build of this torch that suits the driver",
                "--cpu or --simulate, to use no GPUs",
            ]
            raise GpupinError("the job was given GPUs, but torch cannot use them", evidence, fixes)
        return torch.device("cpu")
    find_scheduler(os.environ).check_unmasked_gpus()
    found = find_rank(os.environ)
    if found is None or found[0].world_size == 1:
        return torch.device("cuda", torch.cuda.current_device())
    ordinal = own_ordinal(info) if info and info.is_rank else None
    if ordinal is None:
        rank, visible = found[0], torch.cuda.device_count()
        # One visible GPU means that the launcher gave each rank its own. If it did not, NCCL refuses the pair.
        ordinal = rank.local_rank if visible > 1 else 0
        if ordinal >= visible:
            raise GpupinError(
                f"{rank.local_world_size} ranks were started on this machine, but they see only {visible} GPUs",
                fixes=["one rank for each GPU"],
            )
    this_rank.device = torch.device("cuda", ordinal)
    return this_rank.device
