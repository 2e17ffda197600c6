"""gpupin's own all-reduces on the default group, which are told from the script's."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from gpupin.in_job.runtime import dist_compat

_own_count = 0


def add_over_ranks(tensor: Tensor, group: Any = None) -> None:
    global _own_count
    _own_count += group is None
    dist.all_reduce(tensor, group=group)


def of_the_script() -> int:
    """It changes whenever the script starts a collective on the default group."""
    return dist_compat.collectives_so_far() - _own_count
