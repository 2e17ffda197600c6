"""Ask the CUDA driver how it would number the GPUs. A child process asks, so that CUDA does not start in this one."""

import subprocess
import sys
from collections.abc import Mapping

from gpupin.base import libcuda

_PATIENCE = 30  # seconds; without persistence mode, the driver starts each GPU in turn


def ask_visible(env: Mapping[str, str]) -> list[str] | None:
    """The UUIDs of cuda:0, cuda:1 and so on under `env`, without a prefix, or None if the driver cannot say."""
    command = [sys.executable, "-I", "-S", libcuda.__file__]
    try:
        answer = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.decode().split()
