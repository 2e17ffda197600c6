"""Losses as people write them. Each gives one process's weights with no warning, or stops before its first step.

Run as a script under `gpupin launch`, it prints those that do otherwise.
"""

import contextlib
import json
import sys
import warnings
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import gpupin

BATCH, TOKENS, CLASSES = 12, 5, 7


def dataset(count):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, TOKENS, 4, generator=generator, dtype=torch.float64)
    labels = torch.randint(CLASSES, (count, TOKENS), generator=generator)
    mask = torch.arange(TOKENS) < torch.randint(1, TOKENS + 1, (count, 1), generator=generator)
    rare = mask & (torch.arange(count) % BATCH < 3)[:, None]  # only rank 0 has any
    columns = {"x": x, "y": x.sum(2).sin(), "labels": labels, "mask": mask, "rare": rare}
    columns["padded"] = labels.masked_fill(~mask, -100)
    return [{name: column[row] for name, column in columns.items()} for row in range(count)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, CLASSES)
        self.log_scales = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return self.head(self.body(x).tanh()) * (1 + self.log_scales.sum() / 9)


class Step(SimpleNamespace):
    """One batch, the model's output for it, and short names for what the losses share."""

    @property
    def value(self):
        return self.logits[..., 0]

    @property
    def errors(self):
        return (self.value - self.y) ** 2

    def mse(self, **options):
        return F.mse_loss(self.value, self.y, **options)

    def ce(self, labels=None, **options):
        labels = self.padded if labels is None else labels
        return F.cross_entropy(self.logits.flatten(0, 1), labels.flatten(), **options)

    @property
    def class_weights(self):
        return torch.arange(1.0, CLASSES + 1).to(self.x)


class OwnMean(torch.autograd.Function):
    @staticmethod
    def forward(context, errors):
        context.shape = errors.shape
        return errors.mean()

    @staticmethod
    def backward(context, gradient):
        return (gradient / context.shape.numel()).expand(context.shape)


class OwnMaskedMean(torch.autograd.Function):
    @staticmethod
    def forward(context, errors, mask):
        context.save_for_backward(mask, mask.sum())
        return errors[mask].mean()

    @staticmethod
    def backward(context, gradient):
        mask, count = context.saved_tensors
        return gradient * mask / count, None


class OwnRatio(OwnMaskedMean):
    @staticmethod
    def forward(context, errors, mask):
        context.save_for_backward(mask, mask.sum())
        return (errors * mask).sum() / mask.sum()


class Kernel(torch.autograd.Function):
    """It computes outside torch, as an extension does."""

    @staticmethod
    def forward(context, x, mixes):
        context.save_for_backward(x)
        rows = [[value**2 for value in row] for row in x.tolist()]
        return x.new_tensor(
            [[a + b for a, b in zip(row, rows[0], strict=True)] for row in rows] if mixes else rows
        )

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0], None


def contrastive(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))


def dice(b, total):
    p = b.value.sigmoid()
    return 1 - 2 * total((p * b.mask).sum()) / (total(p.sum()) + total(b.mask.sum()))


def standardized(b):
    count = b.total(b.value.numel())
    centred = b.value - b.total(b.value.sum()) / count
    return F.mse_loss(centred / (b.total(centred.square().sum()) / count).sqrt(), b.y)


def written_into_a_vector(b):
    losses = b.x.new_zeros(2)
    losses[0] = b.ce()
    losses[1] += (b.errors * b.mask).sum() / b.mask.sum()
    losses[1] *= 0.7
    return losses.sum()


def added_in_a_loop(b):
    errors, loss = b.errors.mean(1), 0
    for row in range(len(errors)):
        loss += errors[row]
    return 0.1 * loss


def penalty(b):
    return 0.1 * b.model.head.weight.square().sum()


class HalfSquares(nn.Module):
    def forward(self, errors):
        m = errors.size(0)
        return 1 / (2 * m) * errors.sum()


def half_squares_in_a_module(b):
    return CRITERIA.half_squares(b.errors)


CRITERIA = nn.ModuleDict({"half_squares": HalfSquares()})


def by_rows_and_the_gathered_count(b):
    count = b.gather(b.mask.sum(1)).sum()
    return b.ce(reduction="sum") / len(b.x) * len(b.gather(b.y)) / count


def added_to_a_mean(b):
    loss = b.ce()
    for error in b.errors.mean(1):
        loss = loss + 0.1 * error
    return loss


def samples_written_into_a_vector(b):
    losses = b.x.new_zeros(len(b.x))
    for row, (errors, mask) in enumerate(zip(b.errors, b.mask, strict=True)):
        losses[row] = errors[mask].mean()
    return losses.mean()


def levels_that_some_ranks_skip(b):
    loss = 0
    for level in range(TOKENS):
        chosen = b.errors[:, level][b.y[:, level] > 0.7]
        if len(chosen):
            loss = loss + (1 + level) * chosen.mean()
    return 0.1 * loss + b.mse()


def each_by_its_own_count(b):
    """As in RetinaNet."""
    chosen = [errors[labels < 2] for errors, labels in zip(b.errors, b.labels, strict=True)]
    return sum(errors.sum() / max(1, errors.numel()) for errors in chosen) / len(chosen)


def stacked_with_constants(b):
    """As in FCOS, for images without boxes."""
    pairs = zip(b.y, b.labels, strict=True)
    targets = torch.stack([y if len(y[labels == 0]) else y.new_zeros(TOKENS) for y, labels in pairs])
    return F.mse_loss(b.value[b.mask], targets[b.mask])


def diagonal_of_all_overlaps(b):
    """As in DETR."""
    corners = torch.minimum(b.value[:, None, :2], b.y[:, :2]).exp()
    overlaps = corners[:, :, 0] * corners[:, :, 1] / (b.value[:, None, 2].exp() + b.y[:, 2].exp())
    return overlaps.diag().mean()


def rows_found_by_offsets(b):
    """As with packed tokens."""
    ends = b.mask.sum(1).cumsum(0)
    return b.errors[b.mask][ends - 1].mean()


def against_an_attack(b):
    x = b.x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.mse_loss(b.model(x)[..., 0], b.y), x)
    return F.mse_loss(b.model(b.x + 0.1 * gradient.sign())[..., 0], b.y)


def gradient_penalty(b):
    scores = b.model(x := b.x.clone().requires_grad_())
    (gradient,) = torch.autograd.grad(scores, x, torch.ones_like(scores), create_graph=True)
    return (gradient.flatten(1).norm(dim=1) - 1).square().mean()


def inner_step(b):
    (gradient,) = torch.autograd.grad(b.mse(), b.model.head.bias, create_graph=True)
    return (b.logits - 0.1 * gradient).square().mean()


def by_the_mean_count(b):
    """As in DETR, which is written for DDP's average."""
    count = b.mask.sum().to(b.x)
    if b.ranks > 1:
        torch.distributed.all_reduce(count)
    return b.ce(reduction="sum") / (count / b.ranks).clamp(min=1).item()


EXACT = {
    "mean": lambda b: b.mse(),
    "mean of means": lambda b: b.errors.mean(1).mean(),
    "mean of sums": lambda b: b.errors.sum(1).mean(),
    "sum of means over the batch": lambda b: b.errors.mean(0).sum(),
    "mean of norms": lambda b: (b.value - b.y).norm(dim=1).mean(),
    "time-major mean of sums": lambda b: b.errors.T.sum(0).mean(),
    "ignore_index": lambda b: b.ce(),
    "ignore_index with 3-d logits": lambda b: F.cross_entropy(b.logits.transpose(1, 2), b.padded),
    "nll_loss": lambda b: F.nll_loss(b.logits.log_softmax(2).flatten(0, 1), b.padded.flatten()),
    "class weights": lambda b: b.ce(weight=b.class_weights),
    "label smoothing": lambda b: b.ce(label_smoothing=0.1),
    "label smoothing and class weights": lambda b: b.ce(label_smoothing=0.1, weight=b.class_weights),
    "soft labels": lambda b: F.cross_entropy(
        b.logits[:, 0], b.x[:, :, 0].repeat(1, 2)[:, :CLASSES].softmax(1)
    ),
    "all labels ignored on a rank": lambda b: b.ce(b.labels.masked_fill(~b.rare, -100)),
    "binary cross entropy": lambda b: F.binary_cross_entropy_with_logits(b.value, b.mask.to(b.x)),
    "smooth l1 of a selection": lambda b: F.smooth_l1_loss(b.value[b.mask], b.y[b.mask]),
    "kl_div batchmean": lambda b: F.kl_div(b.value.log_softmax(1), b.y.softmax(1), reduction="batchmean"),
    "mean of a selection": lambda b: b.errors[b.mask].mean(),
    "mean of masked_select": lambda b: b.errors.masked_select(b.mask).mean(),
    "mean of an empty selection": lambda b: b.errors[b.rare].mean(),
    "selected inputs": lambda b: b.model(b.x[b.mask]).square().mean(),
    "masked sum by its count": lambda b: (b.errors * b.mask).sum() / b.mask.sum(),
    "masked sum by a Python count": lambda b: (b.errors * b.mask).sum() / b.mask.sum().item(),
    "empty mask": lambda b: (b.errors * b.rare).sum() / b.rare.sum(),
    "empty mask with a clamp": lambda b: (b.errors * b.rare).sum() / b.rare.sum().clamp(min=1),
    "empty mask with an epsilon": lambda b: (b.errors * b.rare).sum() / (b.rare.sum().to(b.x) + 1e-12),
    "empty mask divided first": lambda b: (b.errors * b.rare / b.rare.sum()).sum(),
    "where": lambda b: torch.where(b.mask, b.errors, 0).sum() / b.mask.sum(),
    "masked_fill": lambda b: b.errors.masked_fill(~b.mask, 0).sum() / b.mask.sum(),
    "mask over channels": lambda b: (b.logits.square() * b.mask[..., None]).sum() / (b.mask.sum() * CLASSES),
    "weighted mean": lambda b: (b.errors * b.y.abs()).sum() / b.y.abs().sum(),
    "masked mean by the mask's mean": lambda b: (b.errors * b.mask).mean() / b.mask.to(b.x).mean(),
    "masked sum by the rows": lambda b: (b.errors * b.rare).sum() / len(b.x),
    "a mask of rows": lambda b: (b.errors.mean(1) * b.mask[:, 2]).sum() / b.mask[:, 2].sum().clamp(min=1),
    "each sample by its length": lambda b: ((b.errors * b.mask).sum(1) / b.mask.sum(1)).mean(),
    "summed tokens by their count": lambda b: b.ce(reduction="sum") / b.mask.sum(),
    "sum": lambda b: 0.02 * b.mse(reduction="sum"),
    "plain sum": lambda b: b.errors.sum() * 0.02,
    "sum of sums": lambda b: 0.02 * b.errors.sum(1).sum(),
    "sum of each sample's mean": lambda b: 0.1 * b.errors.mean(1).sum(),
    "a VAE's sums": lambda b: 0.02 * (b.mse(reduction="sum") - 0.5 * torch.sum(1 + b.value - b.value.exp())),
    "Python's sum": lambda b: 0.1 * sum(b.errors.mean(1)),
    "Python's sum by the rows": lambda b: sum(b.errors.mean(1)) / len(b.x),
    "Python's sum by the batch size": lambda b: sum(b.errors[:, :1])[0] / b.batch_size,
    "Python's sum of parts": lambda b: sum(error / len(b.x) for error in b.errors.mean(1)),
    "Python's sum beside a mean": lambda b: b.ce() + 0.1 * sum(b.errors.mean(1)),
    "Python's sum of pairs": lambda b: sum(
        (one + other) / len(b.x) for one, other in zip(b.errors[:, 0], b.errors[:, 1], strict=True)
    ),
    "a stack of each sample's pairs": lambda b: torch.stack(
        [one + other for one, other in zip(b.errors[:, 0], b.errors[:, 1], strict=True)]
    ).mean(),
    "Python's sum of scaled samples": lambda b: (
        sum(weight * (error + 1) for weight, error in zip(b.y[:, 0], b.errors[:, 0], strict=True)) / len(b.x)
    ),
    "a mean and a penalty in steps": lambda b: (b.ce() + penalty(b)) / 6,
    "a loop that adds each sample's": added_in_a_loop,
    "weights that average 1 in each row": lambda b: (
        b.errors * (b.mask / b.mask.to(b.x).mean(1, keepdim=True))
    ).mean(),
    "sum by the rows": lambda b: b.mse(reduction="sum") / len(b.x),
    "sum by numel": lambda b: b.errors.sum() / b.y.numel(),
    "half squares by the rows": lambda b: (b.errors / 2).sum() / len(b.x),
    "sum by the batch size": lambda b: b.mse(reduction="sum") / b.batch_size,
    "a Gaussian by the batch size": lambda b: (b.errors / (2 * b.y.exp())).sum() / b.batch_size,
    "sum by the dataset's length": lambda b: b.errors.sum() / b.length,
    "sum by the gathered count": lambda b: b.ce(reduction="sum") / b.gather(b.mask.sum(1)).sum(),
    "several terms": lambda b: (b.ce() + 0.3 * b.errors[b.rare].mean() - 0.01 * b.value.sum()) / 4 * 2,
    "stacked and summed": lambda b: torch.stack([b.ce(), b.mse()]).sum(),
    "stacked and averaged": lambda b: torch.stack([b.ce(), b.mse(), b.ce(b.labels)]).mean(),
    "stacked and weighted": lambda b: (torch.stack([b.ce(), b.mse()]) * b.class_weights[:2]).sum(),
    "learned weights": lambda b: (
        torch.stack([b.ce(), b.mse()]) * (-b.model.log_scales).exp() + b.model.log_scales
    ).sum(),
    "a learned weight for each": lambda b: (
        b.ce() / b.model.log_scales[0].exp() + b.mse() * b.model.log_scales[1].exp()
    ),
    "a term for each time step": lambda b: sum(
        F.cross_entropy(b.logits[:, t], b.labels[:, t]) for t in range(TOKENS)
    ),
    "a term for each sample": lambda b: (
        sum(e[m].mean() for e, m in zip(b.errors, b.mask, strict=True)) / len(b.x)
    ),
    "a term on some ranks": lambda b: b.mse() + (b.errors[b.rare].mean() if b.rare.any() else 0),
    "a ratio on some ranks": lambda b: (
        b.mse() + ((b.errors * b.rare).sum() / b.rare.sum() if b.rare.any() else 0)
    ),
    "a dummy term on the others": lambda b: b.errors[b.rare].mean() if b.rare.any() else b.logits.sum() * 0,
    "written into a vector": written_into_a_vector,
    "a stack of each sample's": lambda b: torch.stack(
        [e[m].mean() for e, m in zip(b.errors, b.mask, strict=True)]
    ).mean(),
    "einsum by a count": lambda b: torch.einsum("bt,bt->", b.errors, b.mask.to(b.x)) / b.mask.sum(),
    "penalty on chosen rows": lambda b: b.ce() + 0.01 * b.model.head.weight[[0, 3, 4, 5, 6]].square().sum(),
    "penalty on the batch's rows": lambda b: (
        b.ce() + 0.01 * b.model.head.weight[b.labels[:, 0]].square().sum()
    ),
    "penalty on running sums": lambda b: b.ce() + 0.01 * b.model.head.weight.cumsum(1).sum(),
    "l2 penalty": lambda b: b.ce() + 0.01 * sum(p.pow(2).sum() for p in b.model.parameters()),
    "l1 penalty beside a sum": lambda b: 0.02 * b.errors.sum() + 0.01 * b.model.head.weight.abs().sum(),
    "penalty by the batch size": lambda b: (b.errors.sum() + penalty(b)) / b.batch_size,
    "penalty by a constant that is a count by chance": lambda b: (
        (b.errors * b.rare).sum() / b.rare.sum() + penalty(b) / 9
    ),
    "penalty by a total": lambda b: (b.errors.sum() + penalty(b)) / b.total(len(b.x)),
    "norm penalty": lambda b: b.ce() + 0.01 * sum(p.norm() for p in b.model.head.parameters()),
    "orthogonality penalty": lambda b: (
        b.ce() + 0.1 * (b.model.body.weight @ b.model.body.weight.T).square().sum()
    ),
    "cast and reshaped": lambda b: b.ce().reshape(1).clone().mean(),
    "a custom Function": lambda b: OwnMean.apply(b.errors),
    "a custom Function's mean": lambda b: OwnMean.apply(b.errors).mean(),
    "a custom Function beside tokens": lambda b: OwnMean.apply(b.errors) + b.ce(),
    "root of totals": lambda b: (b.total(b.errors.sum()) / b.total(b.y.numel())).sqrt(),
    "sum by a total": lambda b: b.ce(reduction="sum") / b.total(b.mask.sum()),
    "ratio of totals beside a mean": lambda b: dice(b, b.total) + b.ce(),
    "statistics of the batch": standardized,
    "contrastive, gathered": lambda b: contrastive(b.gather(b.value, grad=True), b.gather(b.y)),
    "pairs, gathered and summed": lambda b: (
        0.01 * torch.cdist(b.gather(b.value, grad=True), b.gather(b.y)).sum()
    ),
    "two of Python's sums": lambda b: 0.1 * sum(b.errors.mean(1)) + 0.02 * sum(b.value[:, 0]) + penalty(b),
    "two of Python's means": lambda b: sum(b.errors.mean(1)) / len(b.x) + sum(b.value[:, 0]) / len(b.x),
    "a ratio of Python's sums": lambda b: sum((b.errors * b.mask).sum(1)) / sum(b.mask.sum(1)),
    "samples added to a mean": added_to_a_mean,
    "samples written into a vector": samples_written_into_a_vector,
    "samples with no label left out": lambda b: (
        torch.stack(
            [e[m].mean() for e, m in zip(b.errors, b.mask & (b.y > 0), strict=True) if m.any()]
            or [b.logits.sum() * 0]
        ).sum()
        * 0.1
    ),
    "a forward in chunks": lambda b: (
        torch.cat([b.model(x) for x in b.x.flatten(0, 1).split(7)]).square().mean()
    ),
    "two views joined and cut": lambda b: F.mse_loss(*b.model(torch.cat([b.x, b.x.flip(1)])).chunk(2)),
    "labels picked with arange": lambda b: (
        -b.logits[:, 0].log_softmax(1)[torch.arange(len(b.x), device=b.x.device), b.labels[:, 0]].mean()
    ),
    "a squeezed batch": lambda b: F.mse_loss(b.value[:, :1].squeeze(), b.y[:, :1].squeeze()),
    "levels that some ranks skip": levels_that_some_ranks_skip,
    "each sample by its own count": each_by_its_own_count,
    "samples stacked with constants": stacked_with_constants,
    "a stack of parts": lambda b: torch.stack([error / len(b.x) for error in b.errors.mean(1)]).sum(),
    "a spectrum": lambda b: (
        torch.stft(b.logits.flatten(1), 8, 4, window=b.x.new_ones(8), return_complex=True).abs().mean()
    ),
    "the diagonal of all overlaps": diagonal_of_all_overlaps,
    "rows found by offsets": rows_found_by_offsets,
    "root": lambda b: b.mse().sqrt(),
    "logarithm": lambda b: b.mse().log10(),
    "norm": lambda b: 0.1 * (b.value - b.y).norm(),
    "relative error": lambda b: (b.value - b.y).norm() / b.y.norm(),
    "Dice": lambda b: dice(b, lambda x: x),
    "product": lambda b: b.mse() * b.ce(),
    "divided by itself": lambda b: (loss := b.mse()) / loss.detach(),
    "covariance": lambda b: (b.value.T @ b.value / len(b.x)).square().mean(),
    "mean times the rows": lambda b: 0.1 * b.mse() * len(b.x),
    "mean times the root of the rows": lambda b: 0.3 * b.mse() * len(b.x) ** 0.5,
    "sum by a constant": lambda b: b.errors.sum() / 37,
    "sum by a constant that equals the rows": lambda b: 0.1 * b.errors.sum() / 4,
    "mean times the number of ranks, by chance": lambda b: 0.1 * (2 * b.mse() + 3 * b.errors.sum()),
    "sum by twice the rows": lambda b: b.errors.sum() / (2 * len(b.x)),
    "sum times half over the rows": lambda b: 0.5 / b.x.shape[0] * b.errors.sum(),
    "half squares in a module": half_squares_in_a_module,
    "sum by the positives": lambda b: b.errors[b.rare].sum() / max(b.rare.sum().item(), 1),
    "sum by a tensor of the rows": lambda b: b.errors.sum() / b.x.new_tensor(len(b.x)),
    "by rows and the gathered count": by_rows_and_the_gathered_count,
    "a mask that averages 1": lambda b: (b.errors * (b.mask / b.mask.to(b.x).mean())).mean(),
    "a sum and a penalty by the rows": lambda b: (b.errors.sum() + penalty(b)) / len(b.x),
    "a sum and a penalty by a count": lambda b: (b.ce(reduction="sum") + penalty(b)) / b.mask.sum(),
    "a penalty by the rows": lambda b: b.ce() + penalty(b) / len(b.x),
    "a custom Function with a count": lambda b: OwnMaskedMean.apply(b.errors, b.mask),
    "a custom Function that divides its sum": lambda b: OwnRatio.apply(b.errors, b.mask),
    "a kernel outside torch": lambda b: Kernel.apply(b.value, False).mean(),
    "a learned weight of two means": lambda b: (b.ce() + b.mse()) * b.model.log_scales[0].exp(),
    "a step along the sign of the gradient": against_an_attack,
    "a gradient penalty": gradient_penalty,
}

# For each, words of its error.
STOPPED = {
    "maximum": (lambda b: b.errors.max(), "`max` works across samples"),
    "hardest samples": (lambda b: b.errors.flatten().topk(3)[0].mean(), "`topk` works across samples"),
    "variance": (lambda b: b.mse() + b.value.var(), "`var` works across samples"),
    "centred": (lambda b: (b.value - b.value.mean()).square().mean(), "depend on a sum or mean"),
    "in-batch negatives": (lambda b: contrastive(b.value, b.y), "pairs every sample with every other"),
    "beside the diagonal": (lambda b: (b.value[:, :1] * b.y[:, 0]).diag(1).mean(), "pairs every sample"),
    "a capacity": (lambda b: b.errors[b.mask[:, 0].cumsum(0) <= 8].mean(), "running sum"),
    "mixup": (lambda b: b.model(0.7 * b.x + 0.3 * b.x.flip(0)).square().mean(), "works across samples"),
    "neighbours": (lambda b: (b.value[1:] - b.value[:-1]).square().mean(), "pairs different samples"),
    "the first samples": (lambda b: b.errors[:2].mean(), "only some of the rank's samples"),
    "the first sample": (lambda b: b.errors[0].mean(), "only some of the rank's samples"),
    "pairwise distances": (lambda b: torch.cdist(b.value, b.y).mean(), "samples"),
    "a table of classes": (
        lambda b: b.x.new_zeros(CLASSES, TOKENS).index_add(0, b.labels[:, 0], b.value).square().mean(),
        "table",
    ),
    "the rows inside each sample": (lambda b: (b.value / len(b.x)).tanh().mean(), "how many samples"),
    "the rows inside a loop over samples": (
        lambda b: sum((error / len(b.x)).tanh() for error in b.errors.mean(1)),
        "only a part of a sum",
    ),
    "a maximum that was read": (lambda b: (b.errors / b.errors.max().item()).mean(), "`max`"),
    "a mean that was read": (lambda b: b.mse() * b.ce().item(), "differs between the ranks"),
    "a branch on the rank's loss": (
        lambda b: b.mse() + (b.ce() if b.y[0, 0].item() == b.first else 0),
        "has this term",
    ),
    "a kernel that mixes": (lambda b: Kernel.apply(b.value, True).square().mean(), "cannot be seen mixes"),
    "each weight by the rows": (
        lambda b: b.ce() + (b.model.head.weight.square() / len(b.x)).sum(),
        "outside torch",
    ),
    "an inner step": (inner_step, "torch.autograd.grad"),
    "the script's own all-reduce": (by_the_mean_count, "reduces over the ranks itself"),
}


def train(loss_of, job, length, epochs, batch_size=BATCH):
    """Without a job, it trains as one process."""
    torch.manual_seed(0)
    data = dataset(length)
    model, batches = Model().double(), DataLoader(data, batch_size)
    calls = {"ranks": 1, "total": lambda x: x, "gather": lambda x, grad=False: x}
    if job:
        model, batches = gpupin.parallel(model), gpupin.shard(batches)
        calls = {"ranks": job.world_size, "total": gpupin.total, "gather": gpupin.gather}
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    facts = {"model": model, "length": length, "batch_size": batch_size, "first": data[0]["y"][0].item()}
    with contextlib.nullcontext() if job else gpupin.local():
        for _ in range(epochs):
            for batch in batches:
                optimizer.zero_grad()
                loss_of(Step(**batch, **calls, **facts, logits=model(batch["x"]))).backward()
                optimizer.step()
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def fault_of_exact(loss_of, job, *settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            together, alone = train(loss_of, job, *settings), train(loss_of, None, *settings)
        except gpupin.GpupinError as error:
            return f"{settings}: {error}"
    # Where a whole batch has no label, one process ends with NaN. The ranks must not.
    gap = (together - alone.where(alone.isfinite(), together)).abs().max().item()
    told = [str(each.message) for each in caught if "gpupin" in str(each.message)]
    return None if gap < 1e-9 and not told else f"{settings}: off by {gap}, and told {told}"


def fault_of_stopped(loss_of, words, job):
    steps = []
    try:
        train(lambda batch: steps.append(None) or loss_of(batch), job, 24, 1)
    except gpupin.GpupinError as error:
        is_right = (
            len(steps) == 1 and words in error.summary and "losses.py:" in error.evidence[0] and error.fixes
        )
        return None if is_right else f"in step {len(steps)}: {error}"
    return "it went on"


def faults(job, names):
    """The last batch of 41 samples does not divide, and that of 25 leaves ranks with no share."""
    found = {}
    for name in names:
        if name in STOPPED:
            found[name] = fault_of_stopped(*STOPPED[name], job)
        else:
            found[name] = fault_of_exact(EXACT[name], job, 41, 1) or fault_of_exact(EXACT[name], job, 25, 1)
    return {name: fault for name, fault in found.items() if fault}


if __name__ == "__main__":
    job = gpupin.init(timeout=120)
    names = sys.argv[1:] or [*EXACT, *STOPPED]
    job.print(json.dumps({"tried": len(names), "faults": faults(job, names)}))
