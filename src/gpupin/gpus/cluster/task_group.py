"""A job in which an outer launcher, such as srun, mpirun or torchrun, has started gpupin several times.

Each of those processes is a task. A task may go on to start several ranks.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpupin.gpus.cluster.torchrun import Rank

LOOPBACK = "127.0.0.1"

# These lie below the ports that the kernel hands out. Their number is a prime, so that job ids spread over them all.
_PORTS = range(15000, 15000 + 16993)


class TaskGroup(NamedTuple):
    task: Rank  # this task's position, as if each task were one rank
    run_id: str
    gpus_on_node: int | None = None  # how many all the tasks here have together, if the launcher says
    fix: str = "start one process on each node, or one for each GPU"  # for tasks that do not fit the GPUs
    # With a task on each node, this gives every node's GPU count from this node's. Without it, all are equal.
    gpus_by_node: Callable[[int], list[int]] | None = None
    # If the launcher can give each task GPUs that the others do not see, this says how to turn that off.
    unbind: str | None = None
    # If the launcher lets the other tasks run on when one fails, this ends them.
    end_tasks: Callable[[], None] | None = None
    # No launcher has started the tasks together, so a task of another job may have been given the same master.
    started_apart: bool = False

    @property
    def one_for_each_node(self) -> bool:
        return self.task.world_size == self.task.nodes


def port_for(job: int, step: int = 0) -> int:
    """Every node arrives at the same port. Jobs with nearby ids, and the steps of one job, get different ones."""
    return _PORTS[(job * 64 + step) % len(_PORTS)]
