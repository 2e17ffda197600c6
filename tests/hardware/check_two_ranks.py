"""What two NCCL ranks can confirm, on two GPUs or sharing one."""

import pytest

TOLERANCE = 1e-4  # the GPU rounds differently from the CPU, on which one process trains


def test_two_ranks_reach_the_weights_of_one_process(machine, measured):
    job = machine.launch_two_ranks("same_weights.py").finish()
    first, second = job.results
    measured(f"{len(first)} ways of training, at most {max(first.values()):.0e} apart")
    assert {"plain", "sync_batch_norm", "overflow_on_one_rank", "side_stream", "compiled"} <= first.keys()
    assert {name: gap for name, gap in first.items() if not gap < TOLERANCE} == {}
    assert second == first
    assert "gpupin: warning" not in job.output


def test_losses_are_exact_without_device_syncs_and_cuda_graphs_work(machine, measured):
    job = machine.launch_two_ranks("quick_steps.py", "simulated" if machine.simulated else "real")
    (result,) = job.finish().results
    measured(f"{result['synced']} of 32 steps wait for the GPU")
    assert result["faults"] == {}
    assert result["synced"] == 2
    if not machine.simulated:
        assert all(gap < TOLERANCE for gap in result["graphs"]) and result["refused"], result


def test_rank_0_may_work_on_after_the_others_have_ended(machine):
    """NCCL's teardown waits only for ranks of the same host, so this proves more on two GPUs than on one."""
    seconds = 4 if machine.simulated else 70
    job = machine.launch_two_ranks("slow_rank_0.py", seconds).finish()
    assert job.results == ["saved"]


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_device_assert_is_reported_as_its_own_ranks(machine, when):
    job = machine.launch_two_ranks("assert_on_rank_1.py", when).expect("rank 1 failed")
    (verdict,) = (line for line in job.output.splitlines() if line.startswith("gpupin: rank 1 failed"))
    assert "another rank" not in verdict, job.output
    assert "gpupin: device-assert:" in job.output


def test_stacks_shows_who_keeps_a_collective_waiting(machine):
    job = machine.launch_two_ranks("stuck_collective.py").expect("result ", times=2)
    stacks = machine.gpupin("stacks", job.results[0]).finish().output
    by_rank = {block[:6]: block for block in stacks.split("\n\n")}
    assert "in waits_for_the_sum" in by_rank["rank 0"] and "in never_comes" in by_rank["rank 1"]


@pytest.mark.parametrize("model", ["few large layers", "many small layers"])
def test_a_step_beside_ddp(machine, measured, model):
    size = "tiny" if machine.simulated else "real"
    (figures,) = machine.launch_two_ranks("beside_ddp.py", size, model).finish().results
    ddp, control, ours = (figures[kind] for kind in ("DDP", "DDP again", "gpupin"))
    measured(
        f"DDP {ddp['ms']:.1f} ms, gpupin {ours['ms'] / ddp['ms']:.2f} times that, "
        f"DDP again {control['ms'] / ddp['ms']:.2f}"
    )
    measured(f"{ours['copies']:.2f} copies of the gradients between steps, DDP {ddp['copies']:.2f}")
    assert ours["copies"] < ddp["copies"] + 0.25
