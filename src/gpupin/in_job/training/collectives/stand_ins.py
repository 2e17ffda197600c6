"""Keep stand-in samples out of `gpupin.total`.

A batch may have fewer samples than there are ranks. A rank with no share then gets a copy of the first sample, so that
it takes the same steps as the others. A tensor's kind says what that copy has added to it. A Python number has none:

- A value of that batch alone is known by being equal to rank 0's, which has the same single sample. It is dropped.
- A value that was added up over the pass cannot be corrected. So in an evaluation that needs no collective, such ranks
  are simply not given the batch.
"""

import numbers
from typing import Any

import torch
from torch import Tensor

from gpupin.in_job.runtime.lockstep import Lockstep
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.data.batch_shares import BatchHistory, Pass
from gpupin.in_job.training.loss import tags, tail
from gpupin.in_job.training.loss.kinds import Meant, Node, Number, Part, Rows, Same, below

_COUNTED_TWICE = (
    "total() may count a sample twice. A batch had fewer samples than there are ranks, so some ranks got a copy. "
    "Add up tensors in place of .item() values, or call total() on each batch's own value, inside the loop"
)


def without_stand_ins(parts: list[Any], lockstep: Lockstep, batches: BatchHistory) -> list[Any]:
    """This rank's parts, less what stand-ins have added. It is collective only right after a batch that has some."""
    newest = batches.passes[-1] if batches.passes else Pass("")
    in_doubt = bool(newest.short_batches) and (newest.finished or newest.cuts[-1].total < lockstep.size)
    known = [_by_its_kind(part) for part in parts]
    mine = [
        None if found is not None else _comparable(part) for part, found in zip(parts, known, strict=True)
    ]
    values = lockstep.exchange(mine) if in_doubt else []
    result = []
    for n, (part, found) in enumerate(zip(parts, known, strict=True)):
        if found is None and in_doubt and values[-1][n] is not None:
            found = _by_its_value(part, [each[n] for each in values], newest, lockstep)
        result.append(part if found is None else found)
    return result


def is_of_stand_in(value: Any) -> bool:
    kind = tags.kind_of(value) if isinstance(value, Tensor) else None
    return isinstance(kind, (Rows, Meant)) and all(share.is_stand_in for share in kind.shares)


def _by_its_kind(value: Any) -> Tensor | None:
    kind = tags.kind_of(value) if isinstance(value, Tensor) else None
    if isinstance(kind, (Rows, Meant)) and len({share.is_stand_in for share in kind.shares}) == 1:
        return _zero(value) if is_of_stand_in(value) else value  # type: ignore[no-any-return]
    if not isinstance(kind, Node):
        return None
    nodes = below([kind])
    copies = [node.is_stand_in for node in nodes if isinstance(node, Part)]
    if not any(copies) or all(copies):
        return _zero(value) if any(copies) else value  # type: ignore[no-any-return]
    values: dict[Node, Any] = {node: node.value for node in nodes if isinstance(node, (Part, Same, Number))}
    values.update({node: _zero(node.value) for node in nodes if isinstance(node, Part) and node.is_stand_in})
    tail.evaluate(nodes, values)
    return values[kind]  # type: ignore[no-any-return]


def _by_its_value(part: Any, values: list[Any], within: Pass, lockstep: Lockstep) -> Any:
    total = min(within.short_batches)
    is_stand_in = lockstep.rank >= total
    if within.short_batches == [total] * within.count:
        return _zero(part) if is_stand_in else part  # such a rank has had nothing else
    if all(value == values[0] for value in values[total:]) and not within.finished:
        return _zero(part) if is_stand_in else part
    if values == within.rows_by_rank:  # it counts the rows of the pass
        return part - sum(each <= lockstep.rank for each in within.short_batches)
    warn_once(_COUNTED_TWICE)
    return part


def _comparable(part: Any) -> Any:
    if hasattr(part, "flatten"):
        head = part.flatten()[:64].tolist()
        return head[0] if len(head) == 1 else head
    return part if isinstance(part, numbers.Number) else None


def _zero(part: Any) -> Any:
    """A tensor keeps its graph, because the other ranks run theirs."""
    if isinstance(part, Tensor):
        return torch.where(part.new_zeros((), dtype=torch.bool), part, torch.zeros_like(part))
    return part * 0
