"""What this process knows about itself as a rank. Training's own state is in `training.state`."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from gpupin.in_job.runtime import dist_compat

if TYPE_CHECKING:
    from gpupin.in_job.runtime.job import Job
    from gpupin.in_job.runtime.lockstep import Lockstep


@dataclass
class RankState:
    job: "Job | None" = None  # as init() last returned it
    device: torch.device | None = None  # once it is settled, it is the same for every thread
    timeout: timedelta | None = None  # as init() was last given it
    lockstep: "Lockstep | None" = None
    in_main_first: bool = False


this_rank = RankState()


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def group_options() -> dict[str, Any]:
    """The options of gpupin's own groups. torch gives a new group its default timeout, not the first group's."""
    return dist_compat.group_options(this_rank.timeout or dist_compat.timeout_of_default_group())
