"""Values that may come back into the loss after a detour: through `item()`, or through the script's collectives."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpupin.in_job.rowwise import internals as trees
from gpupin.in_job.rowwise.operators import Operator
from gpupin.in_job.training.loss import sites, tags
from gpupin.in_job.training.loss.kinds import (
    PER_RANK,
    TOTAL,
    Form,
    Kind,
    Kinds,
    Meant,
    Node,
    Own,
    Reduced,
    Rows,
    shares_of,
)
from gpupin.in_job.training.loss.step import step, thread

_OWN_COLLECTIVE = "the script reduces over the ranks itself, so it may also correct for DDP's average"
_NO_TENSOR = 0  # the key of a kind that belongs to a Python number


def note_read(value: Any, kind: Kind) -> None:
    """The script has read a tensor's value, as with item() or `if`."""
    if isinstance(kind, Reduced):
        step.own_values[value] = kind
    elif not value and not (isinstance(kind, Node) and kind.is_live):
        step.found_nothing = True
    elif isinstance(kind, Own) and isinstance(value, float) and not value.is_integer():
        step.own_values[value], step.has_read = kind.plain(), True
    if isinstance(kind, Node) and kind.share and not isinstance(value, bool):
        step.has_read = True
        step.on_read(kind.site, kind.is_sum)
        is_count = kind.is_sum and not isinstance(value, complex)
        if is_count and (kind.form is Form.LINEAR or not kind.is_live):
            step.note_count(sites.here(), value, kind.share)


def run_collective(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], kinds: Kinds) -> Any:
    """The script's own call of torch.distributed. Its results are in its first argument."""
    result, site = operator.overload(*args, **kwargs), sites.here()
    for tensor in (leaf for leaf in trees.leaves(args[:1]) if isinstance(leaf, Tensor)):
        kind = kinds.get(id(tensor))
        if operator.name == "broadcast" or thread.in_per_rank:
            tags.forget(tensor)
        elif operator.name == "allreduce" and not isinstance(kind, Own):
            if tensor.numel() == 1 or kind is not None:
                cures = f"{TOTAL}, with no factor for their number", PER_RANK
                tags.give(tensor, Reduced(site, _OWN_COLLECTIVE, cures))
        elif kinds and "gather" in operator.name:
            tags.give(tensor, Own(site, "the script gathers samples itself, which needs equal shares"))
    return result


def with_what_came_back(operator: Operator, arguments: dict[str, Any], kinds: Kinds) -> Kinds:
    """The kinds that count for this call.

    A number that was read from a tensor has that tensor's kind. What the script has reduced itself counts as the same
    on all ranks, unless it divides a sum.
    """
    if len(kinds) == 1 and not step.own_values:
        return kinds
    numbers = [value for value in arguments.values() if type(value) in (int, float)]
    read = [step.own_values[number] for number in numbers if number in step.own_values]
    if read and not isinstance(read[0], Reduced):
        return {**kinds, _NO_TENSOR: read[0]}
    reduced = [*read, *(kind for kind in kinds.values() if isinstance(kind, Reduced))]
    others = {key: kind for key, kind in kinds.items() if not isinstance(kind, Reduced)}
    if not reduced or not others:
        return kinds
    has_sums = any(
        isinstance(kind, Rows) or (isinstance(kind, Node) and kind.is_sum) for kind in others.values()
    )
    if operator.name != "div" or not has_sums:
        return others
    if all(kind.is_assumed for kind in others.values()):
        return {key: Meant(shares_of(kind)) for key, kind in others.items()}
    return {**others, _NO_TENSOR: reduced[0].plain()}
