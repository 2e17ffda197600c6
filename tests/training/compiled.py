"""Losses inside torch.compile. Run under `gpupin launch`, it prints how far each ends from one process, and how many of
its steps ran compiled. `python compiled.py BACKEND [NAME...]`
"""

import contextlib
import json
import sys
import warnings

import torch
from losses import CLASSES, Model, dataset
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import gpupin


def tokens(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["padded"].flatten())


def several(logits, batch):
    errors = (logits[..., 0] - batch["y"]).square()
    return tokens(logits, batch) + errors.mean().sqrt() + (errors / len(errors)).sum() / 4


def selection(logits, batch):
    """The mask breaks the graph."""
    return F.mse_loss(logits[..., 0][batch["rare"]], batch["y"][batch["rare"]]) + logits.square().mean()


class WithLoss(Model):
    def forward(self, x, labels):
        with torch.autocast("cpu", enabled=False):
            logits = super().forward(x)
            return logits, F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), label_smoothing=0.1)


class WithNorm(Model):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)

    def forward(self, x):
        return super().forward(self.norm(x * 2))


def a_loss(loss):
    def make(compile_):
        compiled = compile_(loss)
        return Model(), lambda model, batch: compiled(model(batch["x"]), batch).backward()

    return make


def a_model(compile_, kind=Model):
    model = kind()
    compiled = compile_(model)
    return model, lambda _, batch: several(compiled(batch["x"]), batch).backward()


def a_model_that_holds_its_loss(compile_):
    model = WithLoss()
    compiled = compile_(model, fullgraph=True)
    return model, lambda _, batch: compiled(batch["x"], batch["padded"])[1].backward()


def a_step(compile_):
    return Model(), compile_(lambda model, batch: several(model(batch["x"]), batch).backward())


def mixing(compile_):
    return a_loss(lambda logits, batch: (logits - logits.mean(0)).square().mean())(compile_)


CASES = {
    "a loss over tokens": a_loss(tokens),
    "a loss of several terms": a_loss(several),
    "a loss with a graph break": a_loss(selection),
    "a model": a_model,
    "a model with BatchNorm": lambda compile_: a_model(compile_, WithNorm),
    "a model that holds its loss": a_model_that_holds_its_loss,
    "a step": a_step,
    "mixing": mixing,
}


def train(make, job, compile_, on_step=lambda: None):
    torch.manual_seed(0)
    model, step = make(compile_)
    model, batches = model.double(), DataLoader(dataset(12 * 7 + 5), 12)
    if job:
        model, batches = gpupin.parallel(model), gpupin.shard(batches)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with contextlib.nullcontext() if job else gpupin.local():
        for batch in batches:
            optimizer.zero_grad()
            on_step()
            step(model, batch)
            optimizer.step()
    return torch.cat([value.double().flatten() for value in model.state_dict().values()])


def compare(make, job, backend):
    runs = []  # for each step, whether compiled code ran

    def counting(graph, inputs):
        compiled = torch._dynamo.backends.registry.lookup_backend(backend)(graph, inputs)

        def run(*args):
            runs[-1] = True
            return compiled(*args)

        return run

    torch._dynamo.reset()
    try:
        together = train(
            make,
            job,
            lambda f, **options: torch.compile(f, backend=counting, **options),
            lambda: runs.append(False),
        )
    except gpupin.GpupinError as error:
        return {"stopped": str(error)}
    alone = train(make, None, lambda f, **_: f)
    return {"gap": (together - alone).abs().max().item(), "compiled": runs}


if __name__ == "__main__":
    import torch._dynamo

    warnings.filterwarnings("error", "gpupin")
    job = gpupin.init(timeout=600)
    job.print(json.dumps({name: compare(CASES[name], job, sys.argv[1]) for name in sys.argv[2:] or CASES}))
