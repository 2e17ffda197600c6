"""Who started this process, and as what. Launchers nest, so the inner one's variables come first."""

from collections.abc import Mapping

from gpupin.base import variables
from gpupin.gpus.cluster import mpi, nodes, torchrun
from gpupin.gpus.cluster.run_id import as_run_id
from gpupin.gpus.cluster.scheduler import find_scheduler
from gpupin.gpus.cluster.task_group import TaskGroup
from gpupin.gpus.cluster.torchrun import Rank


def find_task_group(
    env: Mapping[str, str], count: int | None = None, node_rank: int | None = None, master: str | None = None
) -> TaskGroup | None:
    """The tasks among which `gpupin launch` is one. The other arguments are its --nodes, --node-rank and --master."""
    if rank := torchrun.current_rank(env):
        fix = "torchrun with one process for each GPU, or gpupin launch alone"
        return TaskGroup(rank, _run_id(env, rank), fix=fix)
    address = None if master is None else nodes.parse_master(master)
    if variables.JOB_INFO in env:  # an outer gpupin job was the task, and this one runs inside it
        return nodes.task_group({}, count, node_rank, address)
    group = _started_together(env, address) if node_rank is None else None
    if group and address:
        return group._replace(task=group.task._replace(master_addr=address[0], master_port=address[1]))
    return group or nodes.task_group(env, count, node_rank, address)


def find_rank(env: Mapping[str, str]) -> tuple[Rank, str] | None:
    """The rank that a script is, and its job's run id."""
    if rank := torchrun.read_rank(env):
        return rank, _run_id(env, rank)
    if variables.JOB_INFO in env:  # the command of `gpupin run` is no rank, even if srun started gpupin
        return None
    group = _started_together(env, None)
    return group and (group.task, env.get(variables.RUN_ID) or group.run_id)


def _started_together(env: Mapping[str, str], master: tuple[str, int] | None) -> TaskGroup | None:
    scheduler = find_scheduler(env)
    # On a Cray, srun sets the variables of PALS too, and knows more.
    return (
        mpi.task_group(scheduler, master) or scheduler.task_group() or mpi.pals_task_group(scheduler, master)
    )


def _run_id(env: Mapping[str, str], rank: Rank) -> str:
    """All of torchrun's ranks must arrive at the same id without talking."""
    name = env.get("TORCHELASTIC_RUN_ID", "none")
    if name in ("none", ""):  # the first is torchrun's default
        name = f"torchrun-{rank.master_addr}-{rank.master_port}"
    return env.get(variables.RUN_ID) or as_run_id(name)
