from collections import Counter
from contextlib import nullcontext

import numpy
import pytest

import gpupin

three_ranks = pytest.mark.gpus(3, ranks=3, strict=True)


@three_ranks
def test_it_adds_numbers_tensors_and_containers():
    import torch

    job = gpupin.init()
    ones = torch.ones(2, device=job.device)
    value = {
        "n": 10**30 + job.rank,
        "pair": (0.5, ones.bool()),
        "array": numpy.ones(2),
        "cpu": ones.cpu().half(),
        "name": "x",
    }
    total = gpupin.total(value)
    assert (total["n"], total["pair"][0], total["name"]) == (3 * 10**30 + 3, 1.5, "x")
    assert [total["pair"][1].tolist(), total["array"].tolist(), total["cpu"].tolist()] == [[3, 3]] * 3
    assert (total["pair"][1].device, total["cpu"].dtype, total["cpu"].is_cpu) == (
        job.device,
        torch.float16,
        True,
    )
    assert ones.tolist() == [1, 1]
    assert gpupin.total(Counter("abc"[job.rank :])) == Counter(a=1, b=2, c=3)
    assert gpupin.total({"a": 1, "b": 10} if job.rank else {"b": 10, "a": 1}) == {"a": 3, "b": 30}
    assert gpupin.total(ones if job.rank else 0).tolist() == [2, 2]
    with pytest.raises(gpupin.GpupinError, match=r"cannot add shapes \[1\] and \[2\]"):
        gpupin.total(torch.ones(1 + job.rank))
    with pytest.raises(gpupin.GpupinError, match="not object"):
        gpupin.total(object())


@pytest.mark.gpus(1)
def test_alone_both_calls_keep_the_graph():
    import torch

    x = torch.ones(2, requires_grad=True)
    (gpupin.total({"x": x})["x"].sum() + gpupin.gather(x, grad=True).sum()).backward()
    assert x.grad.tolist() == [2, 2]


@pytest.mark.slow
@three_ranks
@pytest.mark.parametrize("call", ["total", "gather"])
def test_an_input_gets_one_processes_gradient_even_if_a_rank_has_no_rows(call):
    import torch

    job = gpupin.init(seed=0)
    whole = torch.randn(3, 2, requires_grad=True)
    expected = whole.square().mean().sqrt()
    (gradient,) = torch.autograd.grad(expected, whole)
    rows = [slice(0, 2), slice(2, 3), slice(3, 3)][job.rank]
    mine = whole.detach()[rows].to(job.device).requires_grad_(job.rank < 2)
    if call == "total":
        loss = (gpupin.total(mine.square().sum()) / gpupin.total(mine.numel())).sqrt()
    else:
        loss = gpupin.gather(mine, grad=True).square().mean().sqrt()
    loss.backward()
    torch.testing.assert_close(loss.cpu(), expected)
    if job.rank < 2:
        torch.testing.assert_close(mine.grad.cpu(), gradient[rows])


@pytest.mark.slow
@three_ranks
@pytest.mark.filterwarnings("error:gpupin")
@pytest.mark.parametrize("length", [1, 2, 7, 8, 10, 12])
def test_an_evaluation_counts_each_sample_once(length):
    import torch

    loader = gpupin.shard(torch.utils.data.DataLoader(torch.arange(1, length + 1), 6))
    expected = [length * (length + 1) // 2, length]
    with torch.no_grad():
        added, seen, rows = 0, 0, []
        for x in loader:
            added, seen = added + x.sum().item(), seen + len(x)
            rows.append(x)
        assert gpupin.total([added, seen]) == expected
        assert gpupin.gather(torch.cat(rows)).tolist() == list(range(1, length + 1))
        by_batch = [gpupin.total([x.sum(), len(x), x.sum().item()]) for x in loader]
    assert [sum(column) for column in zip(*by_batch, strict=True)] == [*expected, expected[0]]


@three_ranks
def test_a_running_sum_that_has_a_stand_in_is_warned_of():
    import torch

    job, model = gpupin.init(), gpupin.parallel(torch.nn.Linear(1, 1))
    running, seen = 0, 0
    for x in gpupin.shard(torch.utils.data.DataLoader(torch.arange(7.0)[:, None], 6)):
        model(x).mean().backward()
        running, seen = running + x.sum().item(), seen + len(x)
    assert gpupin.total(seen) == 7
    with nullcontext() if job.rank else pytest.warns(UserWarning, match="count a sample twice"):
        gpupin.total(running)


@pytest.mark.gpus(2, ranks=2, strict=True)
@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_training_loops_running_loss_is_judged_apart_from_the_evaluation(recwarn, is_reduced):
    import torch

    job, model = gpupin.init(seed=0), gpupin.parallel(torch.nn.Linear(4, 1))
    training, validation = (
        gpupin.shard(torch.utils.data.DataLoader(torch.randn(32, 4), 8)) for _ in range(2)
    )
    for _ in range(2):
        running = 0
        for x in training:
            loss = model(x).square().sum()
            loss.backward()
            running += loss.item()
        if is_reduced:
            gpupin.total(running)
        with torch.no_grad():
            gpupin.total(sum(model(x).sum().item() for x in validation))
    said = [str(warning.message) for warning in recwarn if "one rank's share" in str(warning.message)]
    assert len(said) == (job.is_main and not is_reduced)
    assert all("loss = model(x).square().sum()" in text for text in said)


@pytest.mark.slow
def test_naming_total_does_not_change_which_batches_a_rank_gets(host):
    script = host.script("""
        import torch, gpupin
        gpupin.init()
        loader = gpupin.shard(torch.utils.data.DataLoader(range(9), 4))
        with torch.no_grad():
            before = len(list(loader))
            gpupin.total
            assert len(list(loader)) == before
    """)
    host.gpupin("launch", "--cpu", "--nproc", "2", script)
