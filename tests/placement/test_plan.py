"""The plan and the layout of ranks are pure, so they are tested directly."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupin import GpupinError
from gpupin.gpus.cluster.task_group import TaskGroup
from gpupin.gpus.cluster.torchrun import Rank
from gpupin.gpus.devices.model import Gpu, Machine
from gpupin.gpus.placement.plan import JobSpec, Resources, plan_ranks, plan_run
from gpupin.gpus.placement.rank_layout import ranks_of_node, ranks_of_task

GPUS = (Gpu(6, "GPU-aa"), Gpu(7, "GPU-bb"))
GIVEN = Resources(GPUS, Machine(GPUS), port=4711)
COMMAND = ("train", "{rank}/{local_rank}/{nproc}/{port}/{run_id}")


def task(node, nodes, local=0, tasks=1):
    return Rank(node * tasks + local, local, nodes * tasks, tasks, node, nodes, "node0", 4711)


def test_run_is_one_process_with_all_gpus_and_no_rank():
    (process,) = plan_run(JobSpec(COMMAND, "id", as_ranks=False), GIVEN, {}).processes
    assert (process.env["CUDA_VISIBLE_DEVICES"], process.command[1]) == ("6,7", "0/0/2/4711/id")
    assert "RANK" not in process.env


@pytest.mark.parametrize(
    ("isolate", "mask", "argument"), [(False, "6,7", "4/1/2/4711/id"), (True, "7", "4/0/2/4711/id")]
)
def test_a_ranks_local_rank_is_the_ordinal_of_its_gpu(isolate, mask, argument):
    job = JobSpec(COMMAND, "id", as_ranks=True, isolate=isolate)
    plan = plan_ranks(job, ranks_of_node(task(1, 2), [3, 2]), GIVEN, {})
    last = plan.processes[-1]
    assert (plan.world_size, last.env["CUDA_VISIBLE_DEVICES"], last.command[1]) == (5, mask, argument)
    assert last.gpus == {int(last.env["LOCAL_RANK"]): GPUS[1]}


@given(st.integers(1, 4), st.integers(2, 4), st.integers(1, 3), st.booleans())
def test_tasks_that_plan_alone_number_every_gpu_once(nodes, tasks, each, bound):
    on_node, ranks = tasks * each, []
    for node in range(nodes):
        for local in range(tasks):
            group = TaskGroup(
                task(node, nodes, local, tasks), "id", on_node, gpus_by_node=lambda n: [n] * nodes
            )
            for slot in ranks_of_task(group, each if bound else on_node):
                assert slot.position == slot.rank.local_rank - (local * each if bound else 0)
                ranks.append((slot.rank.rank, slot.rank.local_rank, slot.rank.world_size))
    assert ranks == [(n, n % on_node, nodes * on_node) for n in range(nodes * on_node)]


def test_tasks_that_cannot_divide_the_gpus_are_refused():
    with pytest.raises(GpupinError, match="3 tasks cannot divide 4 GPUs evenly"):
        ranks_of_task(TaskGroup(task(0, 1, 0, 3), "id", 4), 4)
