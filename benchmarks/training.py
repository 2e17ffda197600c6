"""A training step under gpupin.parallel beside DistributedDataParallel, on two ranks.

DDP's SyncBatchNorm does not run on the CPU, so the model with BatchNorm is compared on simulated GPUs.
"""

import contextlib
import copy
import gc
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

WARM_UP, ROUNDS, STEPS, ROWS = 8, 64, 4, 32


def models(*, with_batch_norm: bool) -> dict[str, Any]:
    from torch import nn

    if with_batch_norm:
        # ResNet-50 has 53 convolutions without a bias, each with a BatchNorm, and one linear layer.
        layers = [layer for _ in range(53) for layer in (nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))]
        return {"53 layers with BatchNorm": nn.Sequential(*layers, nn.Linear(8, 8))}
    blocks = [nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True) for _ in range(4)]
    return {
        "3 layers of 1024 x 1024": nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3))),
        "400 small tensors": nn.Sequential(*(nn.Linear(32, 32) for _ in range(200))),
        "a transformer of 4 layers and width 64": nn.Sequential(
            nn.Linear(8, 16 * 64), nn.Unflatten(1, (16, 64)), *blocks, nn.Flatten(), nn.Linear(16 * 64, 8)
        ),
    }


def stepper(model: Any, loader: Any, device: Any) -> Callable[[], None]:
    import torch

    optimizer, batches = torch.optim.SGD(model.parameters(), 1e-4), iter(loader)

    def step() -> None:
        x, labels = next(batches)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.to(device)), labels.to(device)).backward()
        optimizer.step()

    return step


def compare(name: str, base: Any) -> None:
    import torch
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    import gpupin

    job = gpupin.init(seed=0)
    samples = (WARM_UP + ROUNDS) * STEPS * ROWS * job.world_size
    data = TensorDataset(torch.randn(samples, base[0].in_features), torch.randint(8, (samples,)))
    rivals = {}
    for kind in ("DDP", "DDP again"):
        # Without a group of its own, SyncBatchNorm would keep to its rank inside gpupin.local().
        model = copy.deepcopy(base).to(job.device)
        model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model, torch.distributed.group.WORLD)
        loader = DataLoader(data, ROWS, sampler=DistributedSampler(data))
        rivals[kind] = stepper(DistributedDataParallel(model), loader, job.device)
    model = gpupin.parallel(base)
    rivals["gpupin"] = stepper(model, gpupin.shard(DataLoader(data, ROWS * job.world_size, True)), job.device)
    seconds: dict[str, list[float]] = {kind: [] for kind in rivals}
    order = random.Random(0)
    for _ in range(WARM_UP + ROUNDS):
        for kind in order.sample(list(rivals), len(rivals)):
            job.barrier()
            start = time.process_time()
            with contextlib.nullcontext() if kind == "gpupin" else gpupin.local():
                for _ in range(STEPS):
                    rivals[kind]()
            seconds[kind].append(time.process_time() - start)
    # Summed over the ranks, and over four rounds, so that each figure has one of the periodic checks.
    total = {
        kind: gpupin.total(torch.tensor(times[WARM_UP:])).view(-1, 4).sum(1)
        for kind, times in seconds.items()
    }
    ratio = {kind: statistics.median((total[kind] / total["DDP"]).tolist()) for kind in total}
    step = total["DDP"].median() / (4 * STEPS * job.world_size) * 1000
    job.print(f"{name}: DDP {step:.1f} ms; gpupin {ratio['gpupin']:.3f}; control {ratio['DDP again']:.3f}")


def on_rank() -> None:
    import torch

    import gpupin

    torch.set_flush_denormal(True)  # the deep model's gradients vanish, and would slow all rivals alike
    on_gpus = gpupin.init(seed=0).device.type == "cuda"
    for name in models(with_batch_norm=on_gpus):
        compare(name, models(with_batch_norm=on_gpus)[name])
        gc.collect()


if __name__ == "__main__":
    if sys.argv[1:]:
        on_rank()
    else:
        for place in ("--no-hooks --cpu --nproc 2", "--simulate 2 --gpus 2"):
            launch = [sys.executable, "-m", "gpupin", "launch", "--quiet", *place.split()]
            subprocess.run([*launch, sys.executable, "-W", "ignore", __file__, "rank"], check=True)
