"""Judge whether anything outside gpupin is using a GPU, and say so where the answer is only a guess.

A listed job settles it. But NVML hides the processes of other containers, so memory that no listed process
explains also counts as a job. On a few machines that memory proves nothing, and there the load decides.
"""

import os
from typing import NamedTuple

from gpupin.base.procfs import lineage
from gpupin.base.units import MIB, format_size
from gpupin.gpus.devices.model import Gpu
from gpupin.gpus.placement import leftovers

_IDLE_SHARE = 0.1  # the share of a GPU's memory that may be in use, by no listed process, on an idle GPU
_DESKTOP_MEMORY = 1536 * MIB  # what a desktop may hold instead, if that is at most twice the share
_WORKING_LOAD = 30  # percent; Windows' desktop alone can cause nearly as much


class Verdict(NamedTuple):
    busy: bool
    doubt: str | None = None  # for an idle GPU, why that is only a guess


def judge(gpu: Gpu) -> Verdict:
    jobs = {process.pid for process in gpu.processes or () if process.is_job}
    # In the exclusive compute mode, even an ancestor's context locks a job out.
    family = lineage(os.getpid()) if jobs and not gpu.one_process else [os.getpid()]
    if not jobs.issubset({*family, *leftovers.among(jobs, gpu)}):
        return Verdict(True)
    verdict = _judge_unlisted(gpu, caller_computes=bool(jobs))
    guessed = next((process for process in gpu.processes or () if process.guessed), None)
    if guessed and not verdict.busy:
        size = format_size(guessed.memory)
        return Verdict(False, f"pid {guessed.pid} ({size}) only looks like {guessed.service}")
    return verdict


def _judge_unlisted(gpu: Gpu, caller_computes: bool) -> Verdict:
    """Look for a job that NVML does not list."""
    allowance = (gpu.total or 0) * _IDLE_SHARE
    if gpu.unlisted is not None and gpu.unlisted <= allowance:
        return Verdict(False)
    if gpu.blind_spot:
        working = (gpu.load or 0) >= _WORKING_LOAD and not caller_computes
        return Verdict(True) if working else Verdict(False, gpu.blind_spot)
    if gpu.unlisted is None:
        return Verdict(gpu.processes is None)  # if nothing can be read, nothing shows that the GPU is idle
    if any(process.memory is None for process in gpu.processes or ()):
        return Verdict(False)  # the memory may be that of a listed process, and none of those is a rival
    # From inside a container, the desktop's processes are hidden too.
    may_have_desktop = not gpu.processes and (gpu.display or "GeForce" in (gpu.name or ""))
    if may_have_desktop and gpu.at_rest and gpu.unlisted <= min(_DESKTOP_MEMORY, 2 * allowance):
        return Verdict(
            False, f"no listed process holds {format_size(gpu.unlisted)}, which may be a desktop's"
        )
    return Verdict(True)
