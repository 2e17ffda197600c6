"""Against the simulator's real limit."""

import pytest

import gpupin

WIDTH = 1 << 16  # floats of activation for each sample: 256 KiB


def make(device):
    import torch

    torch.manual_seed(0)
    return torch.nn.Linear(4, 1).to(device)


def hungry_in(phase):
    import torch

    class Scratch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if phase == "forward":
                x.new_empty(len(x), WIDTH)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if phase == "backward":
                gradient.new_empty(len(gradient), WIDTH)
            return gradient

    return Scratch.apply


@pytest.mark.slow
@pytest.mark.gpus(2, ranks=2, memory="8MiB", strict=True, mode="simulated")
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("cramped", [[1], [0, 1]], ids=["one rank", "all ranks"])
def test_pieces_give_the_whole_batchs_gradient(phase, cramped):
    import torch
    from torch.utils.data import DataLoader

    job = gpupin.init(seed=0)
    data, scratch, sizes = torch.randn(34, 4), hungry_in(phase), []
    ballast = torch.empty(7 << 18 if job.rank in cramped else 0, device=job.device)

    def loss_of(model, x):
        sizes.append(len(x))
        # The bias gets its gradient before backward fails.
        return (scratch(x @ model.weight.T) + model.bias - x[:, :1]).square().mean()

    alone, model = make("cpu"), gpupin.parallel(make(job.device))
    with gpupin.local():
        for x in DataLoader(data, 21):
            loss_of(alone, x).backward()
    sizes.clear()
    scaler = torch.amp.GradScaler("cuda", init_scale=4.0)
    first, second = gpupin.shard(DataLoader(data, 21))
    with gpupin.no_sync():
        loss = gpupin.backward(lambda x: loss_of(model, x), first, scaler=scaler)
    gpupin.backward(lambda x: loss_of(model, x), second, scaler=scaler)

    assert (min(sizes) <= 3) == (job.rank in cramped)
    for name in ("weight", "bias"):
        torch.testing.assert_close(
            getattr(model, name).grad.cpu() / 4, getattr(alone, name).grad, rtol=0, atol=1e-6
        )
    torch.testing.assert_close(loss.cpu(), loss_of(alone, first.cpu()).detach())
    del ballast


@pytest.mark.gpus(1, memory="1MiB", mode="simulated")
def test_the_size_that_fitted_is_remembered_and_other_arguments_stay_whole():
    import torch

    model, scratch, seen = make("cuda"), hungry_in("forward"), []

    def loss_of(batch, names, scale):
        seen.append((len(batch["x"]), len(names), len(scale)))
        return (scratch(model(batch["x"])) * scale.sum()).mean()

    for _ in range(2):
        gpupin.backward(loss_of, {"x": torch.ones(6, 4).cuda()}, list("abcdef"), torch.ones(2).cuda())
    assert seen == [(6, 6, 2), *[(3, 3, 2)] * 4]
    assert model.bias.grad.item() == pytest.approx(4)


@pytest.mark.slow
def test_if_one_sample_does_not_fit_it_shows_what_does_fill_the_gpu(host):
    host.script('[[gpu]]\nmemory = "64MiB"\nused = "40MiB"', "machine.toml")
    script = host.script("""
        import torch, gpupin
        model = torch.nn.Linear(1024, 1024, bias=False).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        model.weight.grad = torch.zeros_like(model.weight)
        optimizer.step()
        def loss_of(x):
            return model(x).mean() + torch.ones(4 << 20, device="cuda").mean()
        gpupin.backward(loss_of, torch.ones(4, 1024).cuda())
    """)
    stderr = host.gpupin("run", "--simulate", "machine.toml", "--on", "0", script, status=1).stderr
    for text in [
        "the batch size is not the cause",
        "weights: 4 MiB",
        "optimizer state: 8 MiB",
        "other processes, and CUDA itself: 40 MiB",
        "asked at script.py:8: return model(x).mean()",
        "Tried to allocate 16.00 MiB",
    ]:
        assert text in stderr


LOSSES = {
    "a sum": lambda values, kept: values.sum(),
    "a sum by the rows": lambda values, kept: values.sum() / len(values),
    "a mean over tokens": lambda values, kept: values[kept].mean(),
    "a masked sum by its count": lambda values, kept: (values * kept).sum() / kept.sum(),
    "two means": lambda values, kept: values.mean() + 0.3 * values.square().mean(),
}


@pytest.mark.slow
@pytest.mark.gpus(2, ranks=2, memory="1MiB", strict=True, mode="simulated")
@pytest.mark.parametrize("name", LOSSES)
def test_each_piece_counts_as_it_would_in_the_whole_batch(name):
    import torch

    job, scratch = gpupin.init(seed=0), hungry_in("forward")
    x, kept = torch.randn(13, 4), torch.arange(13) % 5 < 2
    alone, model = make("cpu"), gpupin.parallel(make(job.device))
    with gpupin.local():
        LOSSES[name](alone(x)[:, 0].tanh(), kept).backward()
    gpupin.backward(
        lambda x, kept: LOSSES[name](scratch(model(x))[:, 0].tanh(), kept), *gpupin.shard((x, kept))
    )
    torch.testing.assert_close(model.weight.grad.cpu(), alone.weight.grad)


@pytest.mark.gpus(1, memory="1MiB", mode="simulated")
def test_a_loss_that_cannot_be_split_stops_and_leaves_no_gradient():
    import torch

    model, scratch = make("cuda"), hungry_in("forward")
    with pytest.raises(gpupin.GpupinError, match="cannot be split, because the loss is no plain sum"):
        gpupin.backward(lambda x: scratch(model(x)).square().mean().sqrt(), torch.ones(6, 4).cuda())
    assert model.weight.grad is None


@pytest.mark.gpus(1, mode="simulated")
@pytest.mark.parametrize(
    "text",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_cudnns_words_for_no_memory_split_the_batch_too(text):
    """The simulator has no cuDNN, so here the error is injected."""
    import torch

    def loss_of(x):
        if len(x) > 3:
            raise RuntimeError(text)
        return model(x).mean()

    model = make("cuda")
    gpupin.backward(loss_of, torch.ones(6, 4).cuda())
    assert model.bias.grad.item() == pytest.approx(1)
