"""Keep the gradients of inputs as one process has them.

A backward carries the number of ranks as a factor, to make up for the average over them. Only parameters are averaged,
so inputs have it taken out again.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from gpupin.in_job.training.gradients.graph import nodes_below, roots
from gpupin.in_job.training.loss import rows, sites, tags
from gpupin.in_job.training.loss.kinds import Rows

_SEARCHES = 16


class Inputs:
    """Finding them takes a walk through the whole graph, so it is given up for a line whose first graphs had none."""

    def __init__(self) -> None:
        self._searches: Counter[int] = Counter()

    @contextmanager
    def scaled_back(self, outputs: Sequence[Any], size: int, *, has_sums: bool) -> Iterator[None]:
        """Under a mean, an input that did not come from shard() keeps the gradient of the rank's own loss."""
        site = sites.here().key
        if self._searches[site] >= _SEARCHES:
            yield
            return
        leaves = (getattr(node, "variable", None) for node in nodes_below(roots(outputs)))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)]
        self._searches[site] = 0 if inputs else self._searches[site] + 1
        kinds = [tags.kind_of(leaf) for leaf in inputs]
        with ExitStack() as hooks:
            for leaf, kind in zip(inputs, kinds, strict=True):
                if has_sums or (isinstance(kind, Rows) and not kind.is_assumed):
                    hooks.callback(
                        leaf.register_hook(
                            lambda gradient: gradient if gradient is None else gradient / size
                        ).remove
                    )
            yield
        for leaf, kind in zip(inputs, kinds, strict=True):
            if isinstance(kind, Rows) and leaf.grad is not None:
                tags.give(leaf.grad, rows.derived(kind.layout, [kind]))
