"""Which ranks a task starts, on which of its GPUs. The tasks cannot talk, so each must reach the same layout alone."""

from collections.abc import Sequence
from typing import NamedTuple

from gpupin.base.errors import GpupinError
from gpupin.base.text import count
from gpupin.gpus.cluster.task_group import TaskGroup
from gpupin.gpus.cluster.torchrun import Rank


class RankSlot(NamedTuple):
    rank: Rank
    position: int  # that of the rank's GPU, among the GPUs that the task sees


def ranks_of_node(task: Rank, counts: Sequence[int]) -> list[RankSlot]:
    """The ranks of a task that is alone on its node. `counts` has the number of ranks on each node."""
    first, here = sum(counts[: task.node_rank]), counts[task.node_rank]
    base = task._replace(world_size=sum(counts), local_world_size=here)
    return [RankSlot(base._replace(rank=first + n, local_rank=n), n) for n in range(here)]


def ranks_of_task(group: TaskGroup, visible: int) -> list[RankSlot]:
    """The ranks of one of several tasks on a node. Either each task sees only its own GPUs, or all see all."""
    task, tasks, on_node = group.task, group.task.local_world_size, group.gpus_on_node
    if on_node is None:  # no allocation says how many GPUs there are, so each task is one rank
        if visible == 1 and group.unbind:
            return [RankSlot(task, 0)]
        if visible < tasks:
            raise _mismatch(group, f"this node has {count(tasks, 'task')} for {count(visible, 'GPU')}")
        return [RankSlot(task, task.local_rank)]

    each = on_node // tasks
    if not each or on_node % tasks:
        raise _mismatch(group, f"this node's {tasks} tasks cannot divide {count(on_node, 'GPU')} evenly")
    if visible not in (each, on_node):
        raise _mismatch(group, f"this task sees {visible} of the node's {on_node} GPUs")
    if each > 1 and task.nodes > 1:
        same_tasks = task.world_size == tasks * task.nodes
        if not (same_tasks and group.gpus_by_node and set(group.gpus_by_node(on_node)) == {on_node}):
            raise _mismatch(group, "the nodes may have different numbers of tasks or GPUs")
    base = task._replace(world_size=task.world_size * each, local_world_size=on_node)
    first = task.local_rank * each
    offset = first if visible == on_node else 0
    ranks = (base._replace(rank=task.rank * each + n, local_rank=first + n) for n in range(each))
    return [RankSlot(rank, position) for position, rank in enumerate(ranks, offset)]


def _mismatch(group: TaskGroup, reason: str) -> GpupinError:
    return GpupinError(f"cannot start one rank per GPU: {reason}", fixes=[group.fix])
