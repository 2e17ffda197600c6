"""Ranks whose own loaders end at different steps finish together."""

import pytest

import gpupin


@pytest.mark.gpus(3, ranks=3, strict=True)
@pytest.mark.parametrize(
    "steps", [(4, 2, 2), *(pytest.param(s, marks=pytest.mark.slow) for s in [(1, 3, 20), (14, 20, 12)])]
)
def test_the_steps_that_are_left_are_averaged_over_the_ranks_that_take_them(steps):
    import copy

    import torch
    from torch import nn

    job = gpupin.init(seed=0)
    data = torch.randn(2, 20, 3, 5, 4)  # by epoch, step and rank
    alone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    model = gpupin.parallel(copy.deepcopy(alone))

    def train(model, batches, after_an_epoch):
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
        for epoch in data:
            for x in batches(epoch):
                optimizer.zero_grad()
                (model(x) - x[:, :1]).square().mean().backward()
                optimizer.step()
                schedule.step()
            after_an_epoch()

    def of_all_ranks(epoch):
        return [
            torch.cat([x for x, last in zip(step, steps, strict=True) if n < last])
            for n, step in enumerate(epoch[: max(steps)])
        ]

    with gpupin.local():
        train(alone, of_all_ranks, lambda: None)
    train(model, lambda epoch: epoch[: steps[job.rank], job.rank].to(job.device), job.barrier)
    torch.testing.assert_close(copy.deepcopy(model).cpu().state_dict(), alone.state_dict())


@pytest.mark.slow
def test_a_script_that_ends_right_after_its_loop(host):
    script = host.script("""
        import torch, gpupin
        job = gpupin.init(seed=0)
        model = gpupin.parallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for file in torch.randn(3, 4, 8, 4)[job.rank :: job.world_size]:
            for x in file:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    """)
    stderr = host.gpupin("launch", "--cpu", "--nproc", "2", script).stderr
    assert "rank 1 is at the end of the script after 4 backward passes, so the others go on alone" in stderr
    assert "different weights" not in stderr
