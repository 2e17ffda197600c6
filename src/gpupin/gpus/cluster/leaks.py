"""Variables that leak from an outer job must not decide what this process is.

sbatch, srun and `qsub -V` pass the caller's whole environment on. So a job that was submitted from a rank of gpupin,
torchrun or MPI starts with that rank's variables, although it is no rank. MPICH's mpiexec likewise passes
the first node's mask to all others.
"""

import os
from collections.abc import Mapping, MutableMapping

from gpupin.base import procfs, variables
from gpupin.base.errors import GpupinError
from gpupin.base.job_info import read_job_info
from gpupin.base.mask import read_mask
from gpupin.gpus.cluster.mpi import hydra_proxy
from gpupin.gpus.cluster.scheduler import find_scheduler
from gpupin.gpus.devices.inventory import look

_OF_GPUPIN = (*variables.OF_ONE_JOB, variables.RUN_ID, variables.CLAIMS, variables.CHANNEL)
_TORCHRUN_NAMES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TORCHRUN_PREFIXES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_")
_MPI_PREFIXES = ("OMPI_COMM_WORLD_", "MPI_LOCAL", "PMIX_NAMESPACE", "PMI_RANK", "PMI_SIZE", "PMI_FD")


def drop_leaks(env: MutableMapping[str, str]) -> None:
    """In a scheduler's job, remove the variables that describe a launcher outside it."""
    scheduler = find_scheduler(env)
    if not scheduler.in_allocation:
        return
    leaked: list[str] = []
    of_torchrun, of_mpi = _of_torchrun(env), _of_mpi(env)
    if variables.JOB_INFO in env and read_job_info(env) is None:
        leaked += _OF_GPUPIN
        if env.get("TORCHELASTIC_RUN_ID") == env.get(variables.RUN_ID):  # no inner torchrun has replaced them
            leaked += of_torchrun
    # A launcher's variables have leaked if the scheduler's own process had them all, with the same values.
    at_start = scheduler.environment_at_start() if of_torchrun or of_mpi else {}
    for names in (of_torchrun, of_mpi):
        if all(at_start.get(name) == env[name] for name in names):
            leaked += names
    for name in leaked:
        env.pop(name, None)
    if "MPI_LOCALRANKID" in env and variables.JOB_INFO not in env and variables.SIMULATE not in env:
        _take_mask_of_this_node(env)


def _take_mask_of_this_node(env: MutableMapping[str, str]) -> None:
    """The proxy through which MPICH starts a node's processes still has the mask that the scheduler set there."""
    proxy = hydra_proxy()
    if proxy is None or not (of_proxy := procfs.environment(proxy)) or not env.get(variables.MASK):
        return
    entries = set(env[variables.MASK].split(","))
    if variables.MASK in of_proxy:
        if not entries.issubset(of_proxy[variables.MASK].split(",")):  # a wrapper may have narrowed it
            env[variables.MASK] = of_proxy[variables.MASK]
    elif not _runs_beside_mpiexec(proxy) and not _names_every_gpu(env):
        del env[variables.MASK]  # the proxy came by ssh, so nothing says which GPUs are the job's here


def _runs_beside_mpiexec(proxy: int) -> bool:
    parent = procfs.arguments(int(procfs.status(proxy).get("PPid", 0)))
    return bool(parent) and os.path.basename(parent[0]).startswith(("mpiexec", "mpirun"))


def _names_every_gpu(env: Mapping[str, str]) -> bool:
    """A job that has whole nodes may export such a mask for all of them."""
    try:
        gpus = look(env).whole_gpus
    except GpupinError:
        return True  # whoever needs a GPU will report that
    return len(read_mask(env[variables.MASK], [gpu.uuid for gpu in gpus]).positions) == len(gpus)


def outside_any_launcher(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for a new job, without what describes the launcher around this process."""
    unwanted = {*_of_torchrun(env), *_of_mpi(env)}
    if variables.JOB_INFO in env:
        unwanted.update(_OF_GPUPIN, [variables.MASK])
    return {name: value for name, value in env.items() if name not in unwanted}


def _of_torchrun(env: Mapping[str, str]) -> list[str]:
    """Without torchrun's own marker, RANK and the others are the user's settings."""
    if "TORCHELASTIC_RUN_ID" not in env:
        return []
    return [name for name in env if name in _TORCHRUN_NAMES or name.startswith(_TORCHRUN_PREFIXES)]


def _of_mpi(env: Mapping[str, str]) -> list[str]:
    """srun sets the PMI variables itself, so those count only beside mpirun's own."""
    if "OMPI_COMM_WORLD_RANK" not in env and "MPI_LOCALRANKID" not in env:
        return []
    return [name for name in env if name.startswith(_MPI_PREFIXES)]
