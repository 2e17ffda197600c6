"""Report a mask that is set after CUDA has read the earlier one, and so does nothing for this process.

Such a mask is right if it is meant for a worker that is about to start. So where torch has only counted the GPUs so
far, the warning waits for its first use of one.
"""

from __future__ import annotations

import sys
from typing import Any

from gpupin.base import libcuda, variables
from gpupin.in_job.hooking import channel, torch_compat
from gpupin.in_job.hooking.callsite import calling_line

_read: str | None = None  # the mask that CUDA has read, once another has been set
_line: str | None = None  # the one that has set the present mask, unless that is the one that was read


def note_change(old: str, new: str) -> None:
    global _read, _line
    cuda: Any = sys.modules.get("torch.cuda")
    has_torch = hasattr(cuda, "is_initialized")
    if not (has_torch and cuda.is_initialized()) and not libcuda.has_started():
        return
    _read = old if _read is None else _read
    _line = None if new == _read else calling_line()
    if has_torch:
        torch_compat.when_cuda_starts(_warn)
    else:
        _warn()


def _warn() -> None:
    if _line:
        channel.warn(
            f"{variables.MASK} was changed after CUDA had read it, so this process ignores the change",
            [
                f"at {_line}",
                f"the process keeps the GPUs of {_read!r}, and only those that it starts get the new mask",
            ],
            ["set it before any use of CUDA; even torch.cuda.is_available() or an import can be one"],
        )
