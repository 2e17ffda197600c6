"""What the batch script or the manifest of `gpupin submit` tells the tasks that it starts."""

from collections.abc import Mapping
from typing import NamedTuple

from gpupin.base import variables

POD_FAILURES = "GPUPIN_POD_FAILURES"  # how many pods have failed before this one


class Batch(NamedTuple):
    retries: int  # how often the scheduler starts the job again
    warning: int  # the signal that announces the time limit, or TERM if none does
    overlap: int = 0  # the seconds for which the last attempt may still be saving when the next one starts
    restarts: int = 0  # how often the scheduler has done so

    def encode(self) -> str:
        return f"{self.retries},{self.warning},{self.overlap}"


def read_batch(env: Mapping[str, str]) -> Batch | None:
    try:
        retries, warning, *overlap = map(int, env[variables.BATCH].split(","))
        restarts = int(env.get("SLURM_RESTART_COUNT") or env.get(POD_FAILURES) or 0)
        return Batch(retries, warning, sum(overlap[:1]), restarts)
    except (KeyError, ValueError):
        return None
