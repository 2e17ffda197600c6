"""The kinds of the results of an operator on `Rows`."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpupin.in_job.rowwise import indexing, probing, reductions, rules
from gpupin.in_job.rowwise.layouts import SQUEEZED, Layout, MixedError, Owners, among
from gpupin.in_job.rowwise.operators import LIKE, Call, tensors_in
from gpupin.in_job.training.data.batch_shares import Share
from gpupin.in_job.training.loss import sites, sizes
from gpupin.in_job.training.loss.kinds import (
    Kind,
    Meant,
    Node,
    Note,
    Notes,
    Number,
    Operation,
    Part,
    Rows,
    newest,
)
from gpupin.in_job.training.loss.step import step, thread

# A factor of the first argument is a factor of the result.
KEEPS_FACTORS = {
    *rules.RESHAPES,
    *("unsqueeze", "t", "transpose", "permute", "expand"),
    *("select", "unbind", "slice", "index", "masked_select"),
    *("clone", "detach", "alias", "_to_copy", "neg", "sum", "mean"),
}

_findings: dict[Any, list[probing.Finding]] = {}
# What each site has been seen to do with several samples. A rank that has only one cannot always tell.
_dims_after_reshape: dict[Any, set[int | None]] = {}
_reduces_other_dims: set[tuple[int, str]] = set()
_reduces_one_sample: set[int] = set()
_counting_indices: set[int] = set()  # the sites whose index has been 0, 1, 2 and so on


def derived(layout: Layout, sources: Sequence[Rows], notes: Notes = frozenset(), **changes: Any) -> Rows:
    """Rows that were computed from these. Their scales become notes, unless `changes` passes them on."""
    kept = changes.get("scales", ())
    for source in sources:
        if source.step == step.number and source.notes is not notes:
            notes = notes | source.notes if notes else source.notes
        for scale in source.scales:
            if scale not in kept:
                notes = notes | scale.as_note(of_one_sample=source.layout.dim is None)
    is_assumed = all(source.is_assumed for source in sources)
    return Rows(layout, joint_shares(sources), notes, is_assumed=is_assumed, step=step.number, **changes)


def joint_shares(sources: Iterable[Rows | Meant]) -> frozenset[Share]:
    """State that is carried from batch to batch must not collect all their shares."""
    first, *others = (source.shares for source in sources)
    if all(shares == first for shares in others):
        return first
    shares = first.union(*others)
    by_source = {share.source: share for share in sorted(shares, key=lambda share: share.born)}
    earlier = {share for share in shares if share is not by_source[share.source]}
    if not all(share.is_trained for share in shares):
        step.carries_state |= any(share.is_tilted and share.is_trained for share in shares)
    return shares - {share for share in earlier if share.is_trained or share.is_own}


def covers(samples: Iterable[int], shares: frozenset[Share]) -> bool:
    """Whether these are all the rank's samples of each batch that they are from."""
    if len(shares) == 1 and samples == next(iter(shares)).samples:
        return True
    present = set(samples)
    touched = [share for share in shares if not present.isdisjoint(share.samples)]
    return all(present.issuperset(share.samples) for share in touched)


def number(value: float | Tensor, power: int = 0) -> Number:
    made = Number(sites.here(), value.detach().clone() if isinstance(value, Tensor) else value, power)
    if isinstance(value, Tensor) or value not in step.totals:
        made.is_after_read, made.sizes_asked = step.has_read, sizes.asked()
    else:
        made.sizes_asked = 0
    return made


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.requires_grad and not value.is_complex()
    return type(value) in (int, float)


def kinds_after(call: Call, sources: list[Rows]) -> Sequence[Kind | None]:
    """`sources` are the kinds of `call.batched`. It raises `MixedError`."""
    name = call.operator.name
    if name in ("mul", "div") and (scaled := _scaled(call, sources)):
        return [scaled]
    if name in ("add", "sub") and all(source.layout.dim is None for source in sources):
        return [_added(call, sources)]
    may_reduce = name in ("sum", "mean", "linalg_vector_norm") and sources[0].layout.dim is not None
    if may_reduce and (kept := _within_one_sample(call, sources[0])):
        return [kept]
    if reduction := reductions.over_samples(call):
        return _reduced(call, sources, reduction)
    layouts = _layouts(call, sources)
    changes: dict[str, Any] = {}
    if name in KEEPS_FACTORS and call.batched[0][0] is call.arguments.get("self"):
        changes = {"scales": sources[0].scales, "is_summed": sources[0].is_summed}
    if name in ("cat", "stack") and len(sources) == len(call.arguments["tensors"]):
        changes["scales"], sources = _factored_out(sources)
    if name in LIKE or (name in KEEPS_FACTORS and all(source.is_blank for source in sources)):
        changes["is_blank"] = True
    notes = _notes(call) if call.operator.is_pointwise and sources[0].layout.dim is not None else frozenset()
    if name in indexing.NAMES and layouts[0] and layouts[0].is_spread and indexing.fills_a_table(call):
        if thread.in_per_rank:
            return [Meant(joint_shares(sources))]
        notes = frozenset([Note(sites.here(), call.outputs[0].shape[layouts[0].dim or 0], is_table=True)])
    return [layout and derived(layout, sources, notes, **changes) for layout in layouts]


def _within_one_sample(call: Call, source: Rows) -> Rows | None:
    """A rank with one sample may have taken the wrong dimension for its samples. It goes by what it has seen before."""
    key, layout = (sites.here().key, call.operator.name), source.layout
    is_across = layout.dim in call.dims(call.batched[0][0])
    if not layout.owners.is_single and not is_across:
        _reduces_other_dims.add(key)
    elif not layout.owners.is_single:
        _reduces_other_dims.discard(key)
    elif is_across and key in _reduces_other_dims and call.outputs[0].ndim:
        return derived(layout.along(SQUEEZED), [source])
    return None


def _notes(call: Call) -> Notes:
    if call.operator.name in LIKE:
        return frozenset()
    defaults = call.operator.defaults
    values = [v for name, v in call.arguments.items() if type(v) in (int, float) and v != defaults[name]]
    return frozenset(Note(sites.here(), value, step.has_read) for value in values if math.isfinite(value))


def _layouts(call: Call, sources: list[Rows]) -> Sequence[Layout | None]:
    name, (tensor, before) = call.operator.name, call.batched[0]
    if name in rules.RESHAPES and before.is_spread:
        return [_reshaped(call, before)]
    if name == "stack" and (batch := _stacked_batch(call, sources)):
        return [batch]
    layouts = rules.layouts_after(call, _read_index)
    if layouts is None:
        key: Any = (call.operator,)
        if "dim" in call.arguments or call.operator.is_view:
            key += (repr([value for value in call.arguments.values() if isinstance(value, int)]),)
        return measured(key, call.operator.overload.op, (), call.arguments, call.batched, call.outputs)
    result, output = layouts[0] if layouts else None, call.outputs[0]
    if result is None or not result.is_spread:
        return layouts
    if name in indexing.NAMES and indexing.fills_a_table(call):
        return layouts
    if not result.owners.repeat and (name in indexing.NAMES or name == "nonzero") and output is not tensor:
        step.note_event(site := sites.here())
        step.note_count(site, output.shape[result.dim or 0], newest(sources[0].shares))
    elif name in ("cat", "stack") and before.dim is None and step.found_nothing:
        # The script may have left out the samples that have nothing to add.
        shares = joint_shares(sources)
        if not covers(result.owners.samples, shares):
            return [Layout(result.dim, among(Owners(share.samples) for share in shares))]
    return layouts


def _stacked_batch(call: Call, sources: list[Rows]) -> Layout | None:
    """Each sample is in its own place in the stack, but some are constants, as for an image without boxes."""
    parts, samples = call.arguments["tensors"], newest(sources[0].shares).samples
    if not step.found_nothing or not len(sources) < len(parts) == len(samples):
        return None
    for part, sample in zip(parts, samples, strict=True):
        if call.layout_of(part) not in (None, Layout(None, Owners((sample,)))):
            return None
    return Layout(call.arguments["dim"] % call.outputs[0].ndim, Owners(samples))


def _reshaped(call: Call, before: Layout) -> Layout | None:
    key = sites.here().key, call.batched[0][0].ndim, before.dim, call.outputs[0].ndim
    if before.owners.is_single and len(seen := _dims_after_reshape.get(key, ())) == 1:
        return before.along(*seen)
    (after,) = rules.layouts_after(call) or [None]
    if after and not before.owners.is_single and call.outputs[0].numel():
        _dims_after_reshape.setdefault(key, set()).add(after.dim)
    return after


def _read_index(index: Tensor, length: int) -> list[int] | None:
    """`arange(len(x))` is the usual index. Between the careful steps it is not read from the GPU again."""
    key = sites.here().key
    if key in _counting_indices and index.numel() == length and not (step.is_careful or index.is_cpu):
        return None
    values = indexing.read(index, length)
    if values is None:
        _counting_indices.add(key)
    else:
        _counting_indices.discard(key)
    return values


def measured(
    key: Any,
    function: Any,
    args: Any,
    kwargs: Any,
    batched: list[tuple[Tensor, Layout]],
    outputs: list[Tensor],
) -> list[Layout | None]:
    """The layouts after a function that has no rule. It is probed once for each form of its arguments."""
    given = tensors_in((*args, *kwargs.values()))
    options = tuple(value for value in (*args, *kwargs.values()) if isinstance(value, (bool, str)))
    key = key, options, tuple(t.ndim for t in given), tuple((t.ndim, layout.dim) for t, layout in batched)
    if key not in _findings and (findings := probing.probe(function, args, kwargs, batched)):
        _findings[key] = findings
    if len(_findings.get(key, ())) != len(outputs):
        # Nothing can be measured of an empty selection. A rank with a single sample relies on those that have more.
        tensor, layout = next(pair for pair in batched if pair[1].is_spread)
        size, dim = tensor.shape[layout.dim or 0], layout.dim or 0
        dims = [
            next((d for d in (dim, *range(t.ndim)) if t.shape[d : d + 1] == (size,)), None) for t in outputs
        ]
        if all(each is None for each in dims):
            raise MixedError("mixes samples")
        return [None if each is None else layout.along(each) for each in dims]
    pairs = list(zip(_findings[key], outputs, strict=True))
    # A kernel may return a workspace beside its result, in which the samples have no order.
    return [
        None if n and finding.is_mixed and output.dtype == torch.uint8 else finding.layout(batched, output)
        for n, (finding, output) in enumerate(pairs)
    ]


def _scaled(call: Call, sources: list[Rows]) -> Rows | None:
    """Rows times a number, or divided by one."""
    left, right, *rest = call.arguments.values()
    is_first = call.batched[0][0] is left
    other = right if is_first else left
    if len(sources) > 1 or any(rest) or not is_number(other) or not (is_first or call.operator.name == "mul"):
        return None
    scale = number(other, 1 if call.operator.name == "mul" else -1)
    source, layout = sources[0], rules.broadcast(call.batched, call.outputs[0].shape)
    scale.may_be_own = layout.dim is None and (layout.owners.is_single or not layout.owners.repeat)
    return derived(layout, sources, scales=(*source.scales[-7:], scale), is_summed=source.is_summed)


def _added(call: Call, sources: list[Rows]) -> Rows:
    """One turn of a sum in Python, or an addition within one sample. They keep the scales that all terms have."""
    all_owners = [source.layout.owners for source in sources]
    owners = among(all_owners)
    if all(each.repeat for each in all_owners):
        owners = Owners(owners.samples)
    first = sources[0]
    other = next((value for value in call.arguments.values() if not call.layout_of(value)), None)
    is_start = len(sources) == 1 and (
        other == 0 if type(other) in (int, float) else bool(call.operator.written)
    )
    scales = first.scales if is_start else ()
    if len(sources) == 2:
        scales, sources = _factored_out(sources)
    return derived(Layout(None, owners), sources, scales=scales, is_summed=is_start or first.is_summed)


def _factored_out(sources: list[Rows]) -> tuple[tuple[Number, ...], list[Rows]]:
    """The first source's scales that all others have too, and the sources without the others' copies of these."""

    def form(scale: Number) -> object:
        return scale if isinstance(scale.value, Tensor) else (scale.value, scale.power)

    first, *others = sources
    shared = set(map(form, first.scales)).intersection(*(map(form, other.scales) for other in others))
    rest = [
        dataclasses.replace(other, scales=tuple(scale for scale in other.scales if form(scale) not in shared))
        for other in others
    ]
    return tuple(scale for scale in first.scales if form(scale) in shared), [first, *rest]


def _reduced(call: Call, sources: list[Rows], reduction: reductions.Reduction) -> list[Kind | None]:
    name, output, site = call.operator.name, call.outputs[0], sites.here()
    keeps_scales = name in ("sum", "mean", "nansum")
    values = derived(reduction.layout, sources, scales=sources[0].scales if keeps_scales else ())
    owners, count = reduction.layout.owners, reduction.count
    is_whole = not owners.is_part and covers(owners.samples, values.shares)
    if owners.is_single and (not is_whole or site.key in _reduces_one_sample):
        _reduces_one_sample.add(site.key)
        return [dataclasses.replace(values, layout=Layout(None, owners))] * len(call.outputs)
    _reduces_one_sample.discard(site.key)
    if not is_whole:
        if count is not None or reduction.power != 1 or name == "any" or owners.is_part:
            raise MixedError("reduces only some of the rank's samples")
        return [dataclasses.replace(values, layout=Layout(None, Owners(owners.unordered().samples)))] * len(
            call.outputs
        )
    # The mean of nothing is NaN, which would trip the script's guard although other ranks have labels.
    if isinstance(count, Tensor) and not count.is_cpu:
        output.masked_fill_(count == 0, 0)
    elif count is not None and not (count := count if isinstance(count, int) else float(count)):
        output.zero_()
    if thread.in_per_rank or (values.is_assumed and output.numel() > 1):
        return [Meant(values.shares)] * len(call.outputs)
    check_stand_ins(values.shares)
    step.note_event(site)
    total: Node = Part(site, values, reduction.size, count, reduction.power)
    if name == "any":
        assert isinstance(total, Part)
        total.value = output.long()
        total = Operation(site, "gt", torch.gt, (total, 0), {})
    # nll_loss also returns the sum of its labels' weights.
    plain = dataclasses.replace(values, notes=frozenset())
    return [total, *(Part(site, plain, reduction.size, None) for _ in call.outputs[1:])]


def check_stand_ins(shares: frozenset[Share]) -> None:
    if len(shares) > 1 and len({share.is_stand_in for share in shares if not share.is_own}) > 1:
        raise MixedError("adds up two batches, of which one has fewer samples than there are ranks")
