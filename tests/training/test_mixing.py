"""Samples that mix, or that are written into the model, stop the job unless the script says that it means them."""

from contextlib import nullcontext

import pytest

import gpupin

pytestmark = pytest.mark.gpus(2, ranks=2, strict=True)


def standardized(values):
    return ((values - values.mean()) / values.std()).pow(3).mean()


def test_inside_per_rank_mixing_is_averaged_as_under_ddp(s, cases):
    import copy

    import torch

    model, (x, _) = s.parallel(cases.Net()), cases.samples(8)
    with gpupin.local():
        alone = copy.deepcopy(model).cpu()
        (sum(standardized(alone(half)) for half in x.chunk(2)) / 2).backward()
    mine = gpupin.shard(x, equal_shares=True)
    with pytest.raises(gpupin.GpupinError, match=r"test_mixing.py:\d+: return \(\(values(.|\n)*per_rank"):
        standardized(model(mine)).backward()
    assert model.a.weight.grad is None
    with gpupin.per_rank():
        loss = standardized(model(mine))
    loss.backward()
    torch.testing.assert_close(model.a.weight.grad.cpu(), alone.a.weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize("is_meant", [False, True])
@pytest.mark.parametrize("how", ["in place", "replaced", "through .data"])
def test_a_ranks_own_samples_may_enter_a_buffer_only_inside_per_rank(s, cases, how, is_meant):
    import torch

    model = cases.Net()
    model.register_buffer("centre", torch.zeros(4))
    model = s.parallel(model)

    def update(x):
        if how == "replaced":
            model.centre = 0.9 * model.centre + 0.1 * x.mean(0)
        else:
            (model.centre.data if how == "through .data" else model.centre).lerp_(x.mean(0), 0.1)

    with nullcontext() if is_meant else pytest.raises(gpupin.GpupinError, match=r"written to Net.centre"):
        for step, (x, _) in enumerate(cases.loader(s, 80, 4)):
            if step >= 18:
                with gpupin.per_rank() if is_meant else nullcontext():
                    update(x)
            model(x).mean().backward()
    assert step == (19 if is_meant else 18)


@pytest.mark.parametrize("period", [1, 6])
def test_a_trusted_module_that_begins_to_mix_is_found_the_next_time(s, cases, period):
    class Late(cases.Net):
        mixes = False

        def forward(self, x):
            return self.render(x).softmax(0) if self.mixes else self.render(x)

    model = s.parallel(Late())
    with pytest.raises(gpupin.GpupinError, match="`softmax` works across samples"):
        for step, (x, _) in enumerate(cases.loader(s, 120, 4)):
            model.mixes = step >= 20 and (step - 20) % period == 0
            model(x).square().mean().backward()
    assert step == 20 + period


def test_without_sync_batch_norm_each_rank_has_its_own_statistics(s, cases):
    from torch import nn

    model = gpupin.parallel(nn.BatchNorm1d(4), sync_batch_norm=False)
    for x, _ in cases.loader(s, 16, 8):
        normalised = model(x)
        assert normalised.mean(0).abs().max() < 1e-5
        normalised.pow(3).mean().backward()


def test_the_first_shares_are_unequal_unless_the_script_objects(s, cases):
    from torch.utils.data import DataLoader

    def lengths(**options):
        model, found = s.parallel(cases.Net()), []
        for x in gpupin.shard(DataLoader(cases.samples(32)[0], 8), **options):
            model(x).mean().backward()
            found.append(len(x))
        return found

    assert lengths() == [[5, 5, 4, 4], [3, 3, 4, 4]][s.job.rank]
    assert lengths(equal_shares=True) == [4] * 4


def test_a_share_without_labels_does_not_trip_a_guard_against_nan(s, cases):
    import torch

    model, labels = s.parallel(cases.Net(3)), torch.tensor([1, 2, -100, -100, -100, -100])
    x, labels = gpupin.shard((cases.samples(6)[0], labels))
    loss = torch.nn.functional.cross_entropy(model(x), labels)
    assert not loss.isnan()
    loss.backward()
    assert model.a.weight.grad.isfinite().all()
