import json

import pytest

# Each word on the command line changes one thing in a right script.
SCRIPT = """
import random, sys, numpy, torch, gpupin
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
has, job = set(sys.argv[1:]).__contains__, gpupin.init(seed=0)
rows, generator = torch.randn(33 if has("short") else 64, 4), numpy.random.default_rng(0)
own = random.Random(0) if has("own generator") else random

class Rows(Dataset):
    def __len__(self):
        return len(rows)

    def __getitem__(self, index):
        return rows[index] * (own.random() if has("augmented") else 1)

class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows[job.rank :: job.world_size])

middle = nn.BatchNorm1d(8) if has("batch norm") else nn.Tanh()
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), middle, nn.Linear(8, 1)).to(job.device)
model = nn.parallel.DistributedDataParallel(model) if has("ddp") else gpupin.parallel(model)
if has("own seeds"):
    job.seed_per_rank()
optimizer = None if has("by hand") else torch.optim.SGD(model.parameters(), 0.1)
size = 16 // job.world_size if has("divided size") else 16
if has("sampler"):
    batches = DataLoader(Rows(), size, sampler=DistributedSampler(Rows(), rank=0 if has("one part") else None))
elif has("stream"):
    batches = DataLoader(Stream(), 8)
elif has("no loader"):
    batches = (rows[torch.randint(64, (size,))] for _ in range(4))
else:
    batches = DataLoader(Rows(), size, shuffle=True, num_workers=1)
    batches = batches if has("no shard") else gpupin.shard(batches)
jitter = torch.compile(lambda x: x + torch.randn_like(x), backend="aot_eager") if has("compiled noise") else None
for epoch in range(2):
    for number, x in enumerate(batches):
        if has("schedule"):
            optimizer.param_groups[0]["lr"] = 1 - number / len(batches)
        x = jitter(x) if jitter else x.to(job.device)
        if has("noise"):
            x = x + torch.randn_like(x) * torch.empty(len(x), 1, device=job.device).uniform_()
            x = x + torch.tensor(generator.normal(size=x.shape) * numpy.random.rand(len(x), 1)).to(x)
            x = x * torch.distributions.Beta(2.0, 2.0).sample((len(x), 1)).to(x)
        if has("noise in a loop"):
            x = torch.stack([row + torch.randn(4) for row in x])
        if has("noise for the step"):
            x = x * random.uniform(1, 2)
        if has("unknown noise"):
            x = x + torch.tensor(numpy.random.standard_t(5, x.shape)).to(x)
        if has("mixup"):
            x = 0.7 * x + 0.3 * x.roll(1, 0)
        errors = (model(x) - x.prod(1, keepdim=True)).square()
        (gpupin.total(errors.sum()) / 16 if has("total") else errors.mean()).backward()
        if has("accumulated") and number + 1 < len(batches):
            continue
        if optimizer:
            optimizer.step()
        model.zero_grad()
"""


def verify(host, *words, status):
    return json.loads(host.gpupin("verify", "--json", "--steps", "3", *words, status=status).stdout)


def changed(host, changes, *, status, on=("--cpu",)):
    return verify(host, *on, host.script(SCRIPT), *changes.split(", "), status=status)


@pytest.mark.slow
def test_noise_and_augmentation_on_simulated_gpus(host):
    verdict = changed(host, "noise, augmented", status=0, on=["--simulate", "2"])
    assert verdict["summary"] == "3 steps on 2 ranks had one process's gradients"
    assert host.jobs() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        "noise in a loop, noise for the step",
        "by hand, total",
        "augmented, own generator",
        "compiled noise",
        "short, noise",
        "ddp, sampler, divided size, noise",
    ],
)
def test_a_right_script_is_the_same(host, changes):
    assert "per rank" not in changed(host, changes, status=0)["summary"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        "ddp, sampler, schedule, noise",
        "ddp, sampler, accumulated",
        "ddp, stream",
        "no loader, own seeds",
    ],
)
def test_a_batch_size_that_is_per_rank(host, changes):
    assert changed(host, changes, status=0)["summary"].endswith("the script's batch size is per rank")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        "no loader",
        "ddp, no shard, own seeds",
        "no shard, noise",
        "ddp, no shard, own seeds, divided size",
    ],
)
def test_ranks_that_do_not_divide_the_work(host, changes):
    assert changed(host, changes, status=1)["cause"] == "not-divided"


@pytest.mark.parametrize(
    "update",
    [
        "torch.optim.SGD(model.parameters(), 0.1).step()",
        pytest.param("model.zero_grad()", marks=pytest.mark.slow),
    ],
)
def test_a_script_that_was_never_ported(host, update):
    script = host.script(f"""
        import torch
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        for x in torch.randn(8, 16, 4):
            model(x).square().mean().backward()
            {update}
    """)
    assert verify(host, "--cpu", script, status=1)["cause"] == "not-divided"


@pytest.mark.slow
def test_it_names_the_first_difference_in_spite_of_noise(host):
    verdict = changed(host, "ddp, sampler, noise, mixup", status=1)
    assert (verdict["step"], verdict["cause"]) == (1, "between-samples")
    assert verdict["parameter"] == "Sequential.0.weight"
    assert verdict["error"] > 0.01


@pytest.mark.slow
def test_ranks_that_load_the_same_part_are_not_saved_by_their_augmentation(host):
    changes = "ddp, sampler, divided size, one part, augmented, own seeds"
    assert changed(host, changes, status=1)["cause"] == "other-batches"


@pytest.mark.slow
def test_batch_norm_that_sees_one_ranks_rows(host):
    assert changed(host, "ddp, sampler, batch norm", status=1)["cause"] == "batch-norm"


@pytest.mark.slow
def test_noise_that_cannot_be_followed_is_no_difference(host):
    assert changed(host, "unknown noise", status=2)["cause"] == "randomness"


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["list(rows)", "Stream()"])
def test_accelerate(host, rows):
    """For a stream, its rank 0 loads a batch for each rank."""
    pytest.importorskip("accelerate")
    script = host.script(f"""
        import accelerate, torch
        accelerator = accelerate.Accelerator()
        torch.manual_seed(0)
        model, rows = torch.nn.Linear(4, 1), torch.randn(64, 4)
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(rows)
        loader, optimizer = torch.utils.data.DataLoader({rows}, 4), torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for x in loader:
            optimizer.zero_grad()
            accelerator.backward(model(x).square().mean())
            optimizer.step()
    """)
    assert "per rank" in verify(host, "--simulate", "2", script, status=0)["summary"]


@pytest.mark.slow
def test_lightning_past_the_end_of_an_epoch(host):
    pytest.importorskip("lightning")
    script = host.script("""
        import os, torch, lightning
        from torch.utils.data import DataLoader
        torch.manual_seed(0)
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 4)
            def training_step(self, x, _):
                return self.layer(x + torch.randn_like(x)).square().mean()
            validation_step = training_step
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        trainer = lightning.Trainer(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy="ddp")
        trainer.fit(Model(), DataLoader(torch.randn(32, 4), 8, shuffle=True), DataLoader(torch.randn(20, 4), 8))
    """)
    assert "per rank" in verify(host, "--cpu", script, status=0)["summary"]


def test_what_keeps_it_from_comparing(host):
    assert verify(host, "--cpu", "true", status=2)["cause"] == "no-steps"
    assert verify(host, "--cpu", host.script("1 / 0"), status=2)["cause"] == "failed"
    assert verify(host, "--gpus", "9", "true", status=2)["cause"] == "refused"
    assert "daemon" in verify(host, "--cpu", "docker", "run", "image", status=2)["summary"]
    assert "at least 2" in host.refusal("verify", "--gpus", "1", "true", status=2)
    assert "from 1 to" in host.refusal("verify", "--steps", "0", "true", status=2)
