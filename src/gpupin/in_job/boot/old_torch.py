"""The hooks that mend old releases of torch."""

from __future__ import annotations

import os
import sys
from typing import Any

from gpupin.base import variables
from gpupin.base.mask import names_uuids
from gpupin.in_job.hooking.patching import around
from gpupin.in_job.hooking.torch_compat import forget_device_count, release


def count_devices_of_uuid_masks(job: object = None) -> None:
    """torch 1.13 reads the mask itself, and finds no GPU in one that has UUIDs."""
    if release() != (1, 13):
        return

    @around(sys.modules["torch"].cuda, "_device_count_nvml")
    def count(original: Any) -> Any:
        mask = os.environ.get(variables.MASK, "")
        return mask.count(",") + 1 if names_uuids(mask) else original()

    forget_device_count()


def set_old_nccl_variables(job: object = None) -> None:
    """torch 2.2 added TORCH_ to this name, and warns of the old one. So only older releases may be given it.

    The launcher of torch 1.8 never set it, and scripts of that time may rely on collectives that do not time out.
    """
    if (1, 9) <= release() < (2, 2) and variables.NCCL_ERRORS in os.environ:
        os.environ.setdefault(variables.OLD_NCCL_ERRORS, os.environ[variables.NCCL_ERRORS])
