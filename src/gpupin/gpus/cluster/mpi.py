"""A process that the mpirun or mpiexec of Open MPI, MPICH or Cray's PALS started."""

import os
import zlib
from collections.abc import Mapping

from gpupin.base import procfs
from gpupin.base.errors import GpupinError
from gpupin.gpus.cluster.run_id import as_run_id
from gpupin.gpus.cluster.scheduler import Scheduler
from gpupin.gpus.cluster.task_group import LOOPBACK, TaskGroup, port_for
from gpupin.gpus.cluster.torchrun import Rank

# Each MPI's names for the rank, the size, the local rank and the local size.
_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_PALS = ("PALS_RANKID", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")


def task_group(scheduler: Scheduler, master: tuple[str, int] | None) -> TaskGroup | None:
    env = scheduler.env
    found = [names for names in _VARIABLES if all(env.get(name, "").isdecimal() for name in names)]
    if not found:
        return None
    rank, size, local_rank, local_size = (int(env[name]) for name in found[0])
    return _group(scheduler, master, rank, size, local_rank, local_size)


def pals_task_group(scheduler: Scheduler, master: tuple[str, int] | None) -> TaskGroup | None:
    """The mpiexec of Cray's PALS need not say how many processes it started. It then counts as using every node."""
    env = scheduler.env
    if not all(env.get(name, "").isdecimal() for name in _PALS):
        return None
    rank, local_rank, local_size = (int(env[name]) for name in _PALS)
    size = (
        int(env["PMI_SIZE"]) if env.get("PMI_SIZE", "").isdecimal() else local_size * len(scheduler.hosts())
    )
    if rank >= size:
        fix = "one process on each node, with --nodes N --node-rank $PALS_NODEID --master HOST:PORT"
        raise GpupinError("mpiexec does not tell this process how many others it started", fixes=[fix])
    return _group(scheduler, master, rank, size, local_rank, local_size)


def _group(
    scheduler: Scheduler,
    master: tuple[str, int] | None,
    rank: int,
    size: int,
    local_rank: int,
    local_size: int,
) -> TaskGroup | None:
    env = scheduler.env
    if size == 1:
        return None
    job = _job_name(env, one_machine=size == local_size)
    batch_job = scheduler.job_name() if scheduler.name_holds_under_mpi else None
    port = port_for(zlib.crc32((job or batch_job or "").encode()))
    if master is None and "MASTER_ADDR" in env:
        master = env["MASTER_ADDR"], int(env.get("MASTER_PORT", port))
    if master is None and size == local_size:
        master = LOOPBACK, port
    if master is None and scheduler.hosts():
        master = scheduler.hosts()[0], port
    if master is None:
        fix = "--master HOST:PORT, with rank 0's host"
        raise GpupinError("mpirun does not tell a process where rank 0 runs", fixes=[fix])
    # MPI does not number the nodes. This is right where ranks fill one node after another.
    nodes = -(-size // local_size)
    task = Rank(rank, local_rank, size, local_size, min(rank // local_size, nodes - 1), nodes, *master)
    job = job or f"{master[0]}-{master[1]}"
    run_id = scheduler.run_id([job]) if batch_job else f"mpi-{as_run_id(job)}"
    return TaskGroup(
        task, str(run_id), scheduler.gpus_on_node(), "mpirun with one process for each GPU or node"
    )


def _job_name(env: Mapping[str, str], *, one_machine: bool) -> str:
    if name := env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or env.get("PALS_APID"):
        return name
    # MPICH names its job only over its own protocol, but one proxy starts all the ranks of a machine.
    return str(hydra_proxy() or os.getppid()) if one_machine else ""


def hydra_proxy() -> int | None:
    """The ancestor through which MPICH or Intel MPI starts this node's processes."""
    for pid in procfs.lineage(os.getppid()):
        if "".join(procfs.arguments(pid)[:1]).endswith("pmi_proxy"):
            return pid
    return None
