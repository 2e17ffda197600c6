"""Where ranks cannot give one process's weights, they say so: never a hang or a silent drift."""

import random
from contextlib import nullcontext

import pytest

import gpupin

pytestmark = pytest.mark.gpus(2, ranks=2, strict=True)


def raises(words):
    return pytest.raises(gpupin.GpupinError, match=words)


def test_a_rank_with_fewer_steps(s, cases):
    model = s.parallel(cases.Net())
    with raises("rank 0 is at a backward after 0 backward passes; rank 1 is at barrier"):
        s.job.barrier() if s.is_rank(1) else model(s.batch(0)[0]).mean().backward()


def test_a_backward_on_one_rank_belongs_in_local(s, cases):
    def step(m, x, y, _):
        if s.is_rank(0):
            with gpupin.local():
                m(x).mean().backward()
            m.zero_grad()
        (m(x) - y).square().mean().backward()

    assert cases.gap(lambda s: cases.train(s, step), s.job) < 1e-6


def test_models_that_differ(s, cases):
    with raises(r"rank 0 has Net.c.weight \[1, 8\] torch.float32, and rank 1 Net.c.weight \[2, 8\]"):
        gpupin.parallel(cases.Net(1 + s.job.rank))
    with raises(r"rank 0 has Net.points \[4, 4\]"):
        cases.densify(s, 1 + s.job.rank)


def test_drift_names_the_rank_and_the_parameter_and_sync_mends_it(s, cases):
    model = s.parallel(cases.Net())
    model.b.bias.data += s.job.rank * 1e-3
    with raises("rank 1's Net.b.bias differs from rank 0's, by up to 0.001"):
        model(s.batch(0)[0]).mean().backward()
    assert gpupin.sync(model) is model
    model(s.batch(0)[0]).mean().backward()


def test_a_late_drift_is_caught_too(s, cases):
    model = cases.fit(s, cases.Net.render)
    model.a.weight.data[0, 0] += s.job.rank
    with raises("drifted apart"):
        for _ in range(16):
            model(s.batch(0)[0]).mean().backward()


def test_gradients_that_bypass_backward(s, cases):
    import torch

    model = s.parallel(cases.Net())
    (model.c.weight.grad,) = torch.autograd.grad(model(s.batch(0)[0]).mean(), model.c.weight)
    with raises("Net.c.weight differs"):
        cases.sgd(model).step()


def test_a_step_after_no_sync(s, cases):
    model = s.parallel(cases.Net())
    with gpupin.no_sync():
        model(s.batch(0)[0]).mean().backward()
    with raises("was never averaged"):
        cases.sgd(model).step()


def test_a_parameter_outside_the_model(s, cases):
    import torch

    model, pose = s.parallel(cases.Net()), torch.zeros(4, device=s.device, requires_grad=True)
    model(s.batch(0)[0] + pose).mean().backward()
    with raises(r"parameters of no parallel model \(of shape \[4\]\)"):
        torch.optim.SGD([pose, *model.parameters()], 0.1).step()


def test_a_backward_that_fails_on_one_rank(s, cases):
    model = s.parallel(cases.Net())
    hidden = model.a(s.batch(0)[0])
    hidden.register_hook(lambda gradient: gradient / (1 / (1 - s.job.rank)))
    with pytest.raises(ZeroDivisionError) if s.is_rank(1) else raises("rank 1, in its backward"):
        model.c(model.b(hidden)).mean().backward()


def test_in_a_steady_step_the_others_hear_of_a_fault_at_their_next_call(s, cases):
    model = s.parallel(cases.Net())
    with pytest.raises(ZeroDivisionError) if s.is_rank(1) else nullcontext():
        for step in range(20):
            hidden = model.a(s.batch(0)[0])
            if step == 19:
                hidden.register_hook(lambda gradient: gradient / (1 / (1 - s.job.rank)))
            model.c(model.b(hidden)).mean().backward()
    with raises("rank 1, in its backward"):
        s.job.barrier()


def test_a_loss_that_changes_on_one_rank_stops_even_a_steady_step(s, cases):
    model, taken = s.parallel(cases.Net()), 0
    with raises("rank 1 has this term, and rank 0 lacks it"):
        for x, y in cases.loader(s, 100, 4):
            loss = (model(x) - y).square().mean()
            (loss + model.a(x).mean() if taken == 18 and s.is_rank(1) else loss).backward()
            taken += 1
    assert taken == 18


def test_a_parameter_outside_the_model_that_is_stepped_only_now_and_then(s, cases, recwarn):
    import torch

    model, pose = cases.fit(s, cases.Net.render), torch.zeros(4, device=s.device, requires_grad=True)
    model(s.batch(0)[0] + pose).mean().backward()
    torch.optim.SGD([pose], 0.1).step()
    assert s.is_rank(1) or "parameters of no parallel model" in warnings_of(s, recwarn)


def test_an_evaluation_that_is_never_reduced_is_warned_of(s, cases, recwarn):
    import torch

    validation = cases.loader(s, 8, 4)
    with torch.no_grad():
        for _ in range(2):
            assert "one rank's share" not in warnings_of(s, recwarn)
            sum(x.sum() for x, _ in validation)
    assert s.is_rank(1) or "one rank's share" in warnings_of(s, recwarn)


def test_loaders_that_are_refused(s, cases):
    from torch.utils.data import DataLoader, DistributedSampler, random_split

    with raises(r"batch_size=1 is the total(.|\n)*batch_size=2(.|\n)*seed_per_rank"):
        gpupin.shard(DataLoader(range(4), 1))
    with raises("divides its data already"):
        gpupin.shard(DataLoader(range(4), 2, sampler=DistributedSampler(range(4))))
    s.job.seed_per_rank()
    with raises("loaders differ"):
        iter(gpupin.shard(DataLoader(random_split(range(50), [25, 25])[0], 2)))


def test_a_stream_that_differs_between_ranks(s, cases):
    import torch

    class Unseeded(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([random.SystemRandom().random()] * 4)

    with raises("rank 1 and rank 0 read different data for batch 0"):
        list(gpupin.shard(torch.utils.data.DataLoader(Unseeded(), 2)))


def test_one_loss_over_two_uneven_batches_needs_its_own_count(s, cases):
    import torch

    def train(s, reduce):
        model = s.parallel(cases.Net())
        (x, _), (u, _) = next(zip(cases.loader(s, 4, 4), cases.loader(s, 5, 5), strict=True))
        reduce(model(torch.cat([x, u]))).backward()
        cases.sgd(model).step()
        return model

    assert cases.gap(lambda s: train(s, torch.mean), s.job) < 1e-6
    with raises("`std` works across samples"):
        train(s, torch.std)


def warnings_of(s, recwarn):
    said = " ".join(str(warning.message) for warning in recwarn if "gpupin" in str(warning.message))
    assert s.is_rank(0) or not said
    return said


def test_batch_norm_dropout_and_a_norm_need_no_warning(s, cases, recwarn):
    from torch import nn

    model = s.parallel(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)))
    for x, _ in cases.loader(s, 4, 4):
        model(x).norm().backward()
    assert not warnings_of(s, recwarn)


@pytest.mark.parametrize("same", [True, False])
def test_ranks_that_compute_the_same_gradient_are_told(s, cases, recwarn, same):
    cases.train(s, lambda m, x, y, _: m(x * 0 + 1 if same else x).mean().backward())
    assert s.is_rank(1) or ("gain nothing" in warnings_of(s, recwarn)) == same


def test_a_frozen_parameter_that_drifts(s, cases):
    model = s.parallel(cases.Net())
    model.a.requires_grad_(False).bias.data += s.job.rank
    with raises("rank 1's Net.a.bias differs"):
        model(s.batch(0)[0]).mean().backward()


@pytest.mark.parametrize("averaged", [False, True], ids=["by nothing", "by DDP"])
def test_a_sharded_loader_without_a_parallel_model(s, cases, averaged):
    from torch.nn.parallel import DistributedDataParallel

    model = cases.Net().to(s.device)
    optimizer = cases.sgd(model)
    model = DistributedDataParallel(model) if averaged else model
    with nullcontext() if averaged else raises("nothing averages their gradients"):
        for x, _ in cases.loader(s, 4, 4):
            model(x).mean().backward()
            optimizer.step()


def test_ranks_that_skip_different_batches(s, cases):
    model = s.parallel(cases.Net())
    with raises("rank 0 is at batch 1, and rank 1 at batch 0"):
        for number, (x, _) in enumerate(cases.loader(s, 8, 4)):
            if number != s.job.rank:
                model(x).mean().backward()


def test_a_pass_on_one_rank_only(s, cases):
    training, validation = cases.loader(s, 8, 4), cases.loader(s, 4, 4)
    with raises("for a pass on one rank, use the plain DataLoader"):
        iter(validation if s.is_rank(0) else training)


def test_a_step_inside_backward(s, cases):
    model = s.parallel(cases.Net())
    optimizer = cases.sgd(model)
    model.c.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with raises("step once backward has ended"):
        model(s.batch(0)[0]).mean().backward()


def test_what_one_rank_may_do_alone(s, cases):
    import torch

    probe = cases.Net().to(s.device)
    features = gpupin.gather(torch.cat([x for x, _ in cases.loader(s, 8, 4)]))
    if s.is_rank(0):
        probe(features).mean().backward()
        cases.sgd(probe).step()
    model, previews = s.parallel(cases.Net()), iter(cases.loader(s, 8, 4))
    for number, (x, _) in enumerate(cases.loader(s, 8, 4)):
        if s.is_rank(0) and number:
            next(previews)
        model.late = torch.nn.Parameter(torch.full((1,), float(s.job.rank), device=s.device), False)
        model(x).mean().backward()
    assert s.job.is_main == (probe.c.bias.grad is not None)


def test_ranks_whose_backwards_all_fail_may_go_on(s, cases):
    model = cases.fit(s, cases.Net.render)
    hidden = model.a(s.batch(0)[0])
    hidden.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.c(model.b(hidden)).mean().backward()
    assert gpupin.total(1) == 2
