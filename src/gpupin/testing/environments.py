"""The GPUs of one test, real or simulated, and the environment of each of its processes."""

import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gpupin.base import variables
from gpupin.base.errors import GpupinError
from gpupin.command.launcher.owner.planning import planned
from gpupin.gpus.cluster.run_id import new_run_id
from gpupin.gpus.cluster.scheduler import find_scheduler
from gpupin.gpus.placement.plan import JobSpec
from gpupin.gpus.placement.request import Request
from gpupin.testing.marker import Needs


def outer_environment() -> dict[str, str]:
    """This environment, without the variables that would tie a test to a job around pytest."""
    unwanted = (*variables.OF_ONE_JOB, variables.CHANNEL, variables.SIMULATE, "TORCHELASTIC_RUN_ID")
    return {name: value for name, value in os.environ.items() if name not in unwanted}


def simulating(env: Mapping[str, str], machine: str) -> dict[str, str]:
    """The inherited mask and allocation are about real GPUs, so they do not apply."""
    unwanted = (variables.MASK, *find_scheduler(env).job_variables)
    kept = {name: value for name, value in env.items() if name not in unwanted}
    return {**kept, variables.SIMULATE: machine}


def usable_gpus() -> int:
    """How many real GPUs this process could use, idle or not."""
    env = outer_environment()
    try:
        return sum(not gpu.problem for gpu in find_scheduler(env).look_at_grant()[1].gpus)
    except GpupinError:
        return 0


def torch_has_cuda() -> bool:
    """It reads torch's files, because importing torch is slow."""
    spec = importlib.util.find_spec("torch")
    version = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    return bool(
        version and version.exists() and re.search(r"^cuda\b.*= ['\"]", version.read_text(), re.MULTILINE)
    )


@contextmanager
def for_test(needs: Needs, *, real: bool, wait: float | None = None) -> Iterator[list[dict[str, str]]]:
    """Yield each process's environment. Real GPUs are claimed meanwhile; if too few are idle, it raises."""
    env = outer_environment() if real else simulating(outer_environment(), needs.machine)
    job = JobSpec(("pytest",), new_run_id(), as_ranks=needs.ranks is not None, ranks=needs.ranks)
    job = job._replace(strict=needs.strict and not real, independent=needs.independent)
    with planned(job, Request(needs.gpus, wait=wait), env) as (plan, _):
        yield [{**env, **process.env} for process in plan.processes]
