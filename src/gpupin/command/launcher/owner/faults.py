"""After a failed attempt: whether a card was at fault, so that a retry must go to another."""

import threading
from collections.abc import Mapping
from contextlib import suppress

from gpupin.base.errors import GpupinError
from gpupin.command.launcher.outcome import HARDWARE_FAULT, Outcome
from gpupin.gpus.devices.inventory import look_again
from gpupin.gpus.placement.plan import Plan
from gpupin.gpus.placement.pool import Candidates

_PATIENCE = 10.0  # seconds for a look at the GPUs, since a sick driver can block any call


def faulty_gpus(outcome: Outcome, plan: Plan, env: Mapping[str, str]) -> set[str]:
    """The UUIDs of the job's GPUs that the driver has lost, or else those of a rank whose error blames its card."""
    lost: set[str] = set()

    def find_lost() -> None:
        with suppress(GpupinError):
            usable = {gpu.uuid for gpu in look_again(env, plan.gpus) if not gpu.problem}
            lost.update(gpu.uuid for gpu in plan.gpus if gpu.uuid not in usable)

    if plan.gpus:
        thread = threading.Thread(target=find_lost, daemon=True)
        thread.start()
        thread.join(_PATIENCE)
    if lost or not outcome.cause or outcome.cause.cause != HARDWARE_FAULT:
        return lost
    blamed = (process for process in plan.processes if process.rank == outcome.rank)
    return {gpu.uuid for process in blamed for gpu in process.gpus.values()}


def has_others(plan: Plan, faulty: set[str], candidates: Candidates | None) -> bool:
    """Whether the request's pool still has as many GPUs as the job had."""
    pool = candidates.pool if candidates else []
    return sum(gpu.uuid not in faulty for gpu in pool) >= len(plan.gpus)
