"""What an operator that works in place does to the kind of a tensor, and of the tensor that this is a view of."""

from typing import NamedTuple

from torch import Tensor

from gpupin.in_job.rowwise.layouts import Layout, MixedError, Owners
from gpupin.in_job.training.loss import internals, rows, sites, tags, tail
from gpupin.in_job.training.loss.kinds import Kind, Meant, Node, Own, Rows, Same, Scaled, newest, shares_of
from gpupin.in_job.training.loss.step import step, thread


class Before(NamedTuple):
    kind: Kind | None
    whole: Node | None = None  # the tensor that it is a view of, in case a node is written to it


def before(target: Tensor, kinds: dict[int, Kind]) -> Before:
    kind, base = kinds.get(id(target)), internals.base_of(target)
    of_base = tags.kind_of(base)
    may_get_a_node = any(
        isinstance(each, Node) or (isinstance(each, Rows) and each.layout.dim is None)
        for each in kinds.values()
    )
    if base is target or tags.is_whole(target) or not may_get_a_node or not base.is_contiguous():
        return Before(kind)
    if isinstance(of_base, Node):
        return Before(kind, tail.node_of(base, of_base))
    is_small = base.numel() <= 1 << 16
    return Before(kind, Same(sites.here(), tail.copy_of(base)) if of_base is None and is_small else None)


def write(target: Tensor, kind: Kind | None, earlier: Before) -> None:
    if kind is None:
        tags.forget(target)
        return
    is_one_sample = isinstance(kind, Rows) and kind.layout.dim is None
    step.wrote_in_place |= earlier.kind is None
    if isinstance(kind, Rows) and isinstance(earlier.kind, Rows) and not tags.is_whole(target):
        base = internals.base_of(target)
        of_base = tags.kind_of(base)
        if base is not target and isinstance(of_base, Rows) and of_base.layout.dim is None:
            tags.give(base, _joint(of_base, kind))
        elif (
            kind.layout.owners != earlier.kind.layout.owners
            and kind.layout.dim is None
            and kind.layout.owners.repeat
        ):
            tags.give(base, Own(sites.here(), "the assignment adds one sample to another"))
            return
        elif base is not target and isinstance(of_base, Rows):
            tags.label(base, rows.derived(of_base.layout, [of_base, kind]))
    elif internals.base_of(target) is target or (tags.is_whole(target) and not is_one_sample):
        of_memory = kind.plain() if isinstance(kind, Scaled) and not tags.is_whole(target) else kind
        tags.give(target, of_memory, None if earlier.kind else sites.here())
    else:
        base = internals.base_of(target)
        try:
            tags.give(base, _kind_of_base(base, target, kind, earlier), sites.here())
        except MixedError as why:
            is_meant = isinstance(kind, (Rows, Node)) and (thread.in_per_rank or kind.is_assumed)
            tags.give(
                base, Meant(shares_of(kind)) if is_meant else Own(sites.here(), f"the assignment {why}")
            )
    tags.label(target, kind)


def _joint(one: Rows, other: Rows) -> Rows:
    """Slots of one tensor in which samples are added up."""
    samples = tuple(dict.fromkeys((*one.layout.owners.samples, *other.layout.owners.samples)))
    return rows.derived(Layout(None, Owners(samples)), [one, other], is_summed=True)


def _kind_of_base(base: Tensor, view: Tensor, kind: Kind, earlier: Before) -> Kind:
    of_base = tags.kind_of(base)
    if isinstance(kind, Own):
        return kind.plain() if isinstance(kind, Scaled) else kind
    if isinstance(of_base, (Own, Meant)):
        return of_base
    if isinstance(kind, Meant):
        return kind
    if isinstance(kind, Node) and earlier.whole is not None:
        return tail.written_into(earlier.whole, kind, view)
    if not isinstance(kind, Rows) or of_base is not None:
        raise MixedError("puts a sum over this rank's samples beside single samples")
    if kind.layout.is_spread:
        length, stride = view.shape[kind.layout.dim or 0], view.stride(kind.layout.dim or 0)
        dims = [dim for dim in range(base.ndim) if base.stride(dim) == stride and base.shape[dim] >= length]
        if not dims:
            raise MixedError("spreads the samples over two dimensions")
        dim = min(dims, key=lambda each: base.shape[each])
        owners = kind.layout.owners
        if base.shape[dim] != length:  # a batch that is filled piece by piece, or a queue
            share = newest(kind.shares)
            if rows.covers(owners.samples, kind.shares) and owners.repeat and base.shape[dim] % share.rows:
                raise MixedError("keeps this rank's samples among others")
            owners = Owners(share.samples, 1 if base.shape[dim] == share.rows else 0)
        return rows.derived(Layout(dim, owners), [kind])
    share, owners = newest(kind.shares), kind.layout.owners
    spanned = {view.stride(dim) for dim in range(view.ndim) if view.shape[dim] > 1}
    for dim in (dim for dim in range(base.ndim) if base.shape[dim] == share.rows):
        position = (view.storage_offset() - base.storage_offset()) // max(base.stride(dim), 1) % share.rows
        is_own_row = not owners.repeat or owners.samples == (share.samples[position],)
        if is_own_row and (base.stride(dim) not in spanned or share.rows == 1):
            return rows.derived(Layout(dim, Owners(share.samples)), [kind])
    return rows.derived(kind.layout, [kind], is_summed=True)
