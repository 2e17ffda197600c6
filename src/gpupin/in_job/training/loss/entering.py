"""Where following begins: the tensors of a share, and tensors without a kind that enter a model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpupin.in_job.rowwise.layouts import Layout, Owners
from gpupin.in_job.training.data.batch_shares import Share, own_share
from gpupin.in_job.training.data.sample_dims import LISTED, Dims, walk
from gpupin.in_job.training.loss import sizes, tags
from gpupin.in_job.training.loss.kinds import Rows
from gpupin.in_job.training.loss.step import step


class _Current:
    shares: Any = list  # it returns the shares that the script may be working on
    buffers: Any = set  # it returns the ids of the parallel models' buffers


current = _Current()


def begin_step() -> None:
    step.begin()
    sizes.askers.clear()


def label_batch(batch: Any, share: Share, dims: Dims | None) -> None:
    """Without `dims`, each tensor has a row for each sample."""
    shares, whole = frozenset([share]), Owners(share.samples)
    for path, value, sample in walk(batch, dims):
        dim = 0 if dims is None else dims.get(path)
        if dim == LISTED or isinstance(value, str):
            sizes.askers.add(None)  # the length of a list cannot be watched
        if not isinstance(value, Tensor) or (sample is None and (dim is None or not 0 <= dim < value.ndim)):
            continue
        if sample is not None:
            layout = Layout(None, Owners((share.samples[sample % share.rows],)))
        else:
            layout = Layout(dim, whole if value.shape[dim or 0] == share.rows else whole.unordered())
        share.has_empty_tensors |= not value.numel()
        tags.label(value, Rows(layout, shares, step=step.number))
    step.found_nothing |= share.has_empty_tensors


def assume_rows(tensors: Iterable[Tensor]) -> Sequence[Tensor]:
    """Take these inputs of a model for samples, and return those that were so taken.

    Beside a sharded loader they are noise, or data that has passed through NumPy, if they have as many rows as a
    current share. Without one they are the rank's own data. Where the assumption fails, the rank is left to itself.
    """
    given = [t for t in tensors if t.ndim and not isinstance(t, nn.Parameter) and t.layout == torch.strided]
    if not given or not torch.is_grad_enabled() or given[0].is_nested or not (rows := given[0].shape[0]):
        return []
    shares = current.shares()
    fitting = [share for share in shares if share.rows == rows]
    if shares and not fitting:
        return []
    share = min(fitting, key=lambda share: share.is_trained) if fitting else own_share(rows)
    taken = [tensor for tensor in given if tensor.shape[0] == rows]
    for tensor in taken:
        kind = Rows(Layout(0, Owners(share.samples)), frozenset([share]), is_assumed=True, step=step.number)
        tags.label(tensor, kind)
    return taken
