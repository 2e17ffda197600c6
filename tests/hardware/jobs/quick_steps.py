"""Train on some losses, and count the steps that wait for the GPU. On a real one, try CUDA graphs too."""

import json
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import gpupin

sys.path.insert(0, str(Path(__file__).parents[2] / "training"))
import cases
import losses

NAMES = [
    "label smoothing",
    "empty mask with a clamp",
    "learned weights",
    "mean times the rows",
    "Dice",
    "a spectrum",
    "in-batch negatives",
    "root of totals",
    "contrastive, gathered",
]


def steps_that_sync(job):
    model = gpupin.parallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x, labels = (
        torch.randn(4, 4, device=job.device) + job.rank,
        torch.tensor([1, 2, 3, -100 * job.rank]).cuda(),
    )
    torch.cuda.set_sync_debug_mode("warn")
    synced = []
    for _ in range(48):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            output = model(x)
            masked = (output[:, 0] * (labels >= 0)).sum() / (labels >= 0).sum()
            (nn.functional.cross_entropy(output, labels) + masked).backward()
            optimizer.step()
        synced.append(any("synchroniz" in str(each.message) for each in caught))
    torch.cuda.set_sync_debug_mode("default")
    return sum(synced[16:])


def graphed(s):
    model = s.parallel(cases.Net())
    predict = torch.cuda.make_graphed_callables(model, (s.batch(0)[0],)) if s.job else model
    optimizer = cases.sgd(model)
    for number in range(cases.STEPS):
        x, y = s.batch(number)
        optimizer.zero_grad()
        (predict(x) - y).square().mean().backward()
        optimizer.step()
    return model


def with_less_overhead(s):
    return cases.fit(
        s, torch.compile(cases.Net.render, mode="reduce-overhead") if s.job else cases.Net.render
    )


def capture_is_refused():
    model = gpupin.parallel(nn.Linear(1, 1))
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            (model.bias * 2).mean().backward()
    except gpupin.GpupinError:
        return True
    return False


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    job = gpupin.init(timeout=120)
    result = {"synced": steps_that_sync(job), "faults": losses.faults(job, NAMES)}
    if sys.argv[1] == "real":
        result["graphs"] = [cases.gap(train, job) for train in (graphed, with_less_overhead)]
        result["refused"] = capture_is_refused()
    job.print("result", json.dumps(result))
