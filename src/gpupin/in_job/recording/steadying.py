"""Take out of a script what would make two runs of it differ for no reason that matters."""

import random
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from gpupin.in_job.hooking.imports import when_imported
from gpupin.in_job.hooking.patching import around

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def steady(rank: int) -> None:
    """The script's own seeds come later, and win. Without any, the ranks' streams differ, as in a real run."""
    random.seed(rank)
    torch.manual_seed(rank)
    when_imported("numpy.random", lambda generators: generators.seed(rank))
    torch.backends.cudnn.allow_tf32 = False  # it keeps only 10 bits, and is on by default
    for name in _DROPOUTS:
        around(functional, name)(_without_dropout)
    around(functional, "scaled_dot_product_attention")(_attend_to_all)
    around(nn.RNNBase, "__init__")(_make_rnn)


def _without_dropout(original: Any, input: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return input


def _attend_to_all(original: Any, *args: Any, **kwargs: Any) -> Any:
    """`dropout_p` is the fifth argument."""
    kwargs.pop("dropout_p", None)
    return original(*args[:4], *([0.0, *args[5:]] if args[4:] else []), **kwargs)


def _make_rnn(original: Any, rnn: nn.RNNBase, *args: Any, **kwargs: Any) -> None:
    original(rnn, *args, **kwargs)
    rnn.dropout = 0.0
