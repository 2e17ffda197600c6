"""Sums over the samples that are made in a Python loop. No operator says where such a sum ends, so this does."""

from torch import Tensor

from gpupin.in_job.rowwise.layouts import MixedError
from gpupin.in_job.training.loss import rows, sites
from gpupin.in_job.training.loss.kinds import STATISTIC, Rows
from gpupin.in_job.training.loss.step import step

# The sites at which a sum has been seen to be complete. A rank that has one sample cannot tell.
_ends: set[int] = set()


def has_several(kind: Rows) -> bool:
    """Whether values of more than one sample have been added into it."""
    return bool(kind.layout.owners.repeat) and not kind.layout.owners.is_single


def ends_here(name: str, sums: list[Rows], others: list[Tensor]) -> bool:
    """Whether this operator works on complete sums, and so begins the loss's tail.

    `sums` are the values of single samples among its arguments, or sums of such values. `others` are its other tensors.
    """
    is_addition = name in ("add", "sub")
    if name in rows.KEEPS_FACTORS or (is_addition and len(sums) == 1 and not others):
        return False
    if name in ("mul", "div") and len(sums) == 1 and all(map(rows.is_number, others)):
        return False
    is_complete = rows.covers(sums[0].layout.owners.samples, sums[0].shares)
    has_penalty = any(tensor.requires_grad for tensor in others)
    if not any(map(has_several, sums)):
        works_on_sums = (name == "add" and has_penalty) or (name == "div" and len(sums) == 2)
        is_evident = works_on_sums and all(kind.is_summed for kind in sums)
        return is_complete and (is_evident or sites.here().key in _ends)
    if is_addition and len(sums) == 2:
        first, second = (set(kind.layout.owners.samples) for kind in sums)
        if first != second or not is_complete:
            return False
    elif not all(map(has_several, sums)) or not (step.found_nothing or is_complete):
        if name == "copy" or (is_addition and not has_penalty):
            return False
        raise MixedError(STATISTIC)
    _ends.add(sites.here().key)
    return True
