"""Functions whose operators cannot be seen, such as an extension's kernel or `torch.cond`. They are probed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpupin.in_job.rowwise import internals as trees
from gpupin.in_job.rowwise.layouts import MixedError, common
from gpupin.in_job.training.loss import rows, sites, tags
from gpupin.in_job.training.loss.kinds import STATISTIC, Kind, Meant, Own, Rows
from gpupin.in_job.training.loss.step import thread


def run(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = function(*args, **kwargs)
    outputs = [leaf for leaf in trees.leaves(result) if isinstance(leaf, Tensor)]
    label_results(function, function, args, kwargs, outputs)
    return result


def label_results(
    key: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]
) -> None:
    """What the probe finds is remembered under `key`."""
    kinds = _kinds_of_results(key, function, args, kwargs, outputs)
    for output, kind in zip(outputs, kinds, strict=False):
        if kind is not None:
            tags.give(output, kind)


def _kinds_of_results(
    key: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]
) -> Sequence[Kind | None]:
    tensors = [leaf for leaf in trees.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    given = [(tensor, kind) for tensor in tensors if (kind := tags.kind_of(tensor))]
    for _, kind in given:
        if isinstance(kind, (Own, Meant)):
            return [kind] * len(outputs)
    sources = [kind for _, kind in given if isinstance(kind, Rows)]
    if not sources:
        return []
    batched = [(tensor, kind.layout) for tensor, kind in given if isinstance(kind, Rows)]
    try:
        if len(sources) < len(given):
            raise MixedError(STATISTIC)
        if any(source.layout.is_spread for source in sources):
            layouts = rows.measured(key, function, args, kwargs, batched, outputs)
        else:
            layouts = [common([source.layout for source in sources])] * len(outputs)
    except MixedError as why:
        if thread.in_per_rank or all(source.is_assumed for source in sources):
            return [Meant(rows.joint_shares(sources))] * len(outputs)
        return [Own(sites.here(), f"a function whose operators cannot be seen {why}")] * len(outputs)
    return [layout and rows.derived(layout, sources) for layout in layouts]
