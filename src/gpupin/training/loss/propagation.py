"""Run one operator, and work out the kinds of its results from those of its arguments."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpupin.rowwise import internals as trees
from gpupin.rowwise import rules
from gpupin.rowwise.layouts import SQUEEZED, MixedError, common
from gpupin.rowwise.operators import LIKE, Call, Operator, tensors_in
from gpupin.training.loss import internals, rows, sites, tags, tail, writing
from gpupin.training.loss.kinds import (
    PER_RANK,
    TOTAL,
    Form,
    Kind,
    Meant,
    Node,
    Own,
    Reduced,
    Rows,
    Scaled,
)
from gpupin.training.loss.step import step, thread

_NEW = {"new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"}
_OVERWRITES = {"zero", "fill", "copy", "normal", "uniform"}
_ADDS = {"add", "sub", "stack", "cat", "copy"}
_STATISTIC = "makes each sample's value depend on a sum or mean over this rank's samples"
_OWN_COLLECTIVE = "the script reduces over the ranks itself, so it may also correct for DDP's average"
# The sites at which a sum in Python has been seen to be complete. A rank that has one sample cannot tell.
_ends_of_sums: set[int] = set()

Kinds = dict[int, Kind]  # by the tensor's id


def run_without_samples(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if operator.namespace == "c10d":
        return _run_collective(operator, args, kwargs, {})
    if operator.name in ("mul", "div") and _scales_a_penalty(args):
        return run(operator, args, kwargs, {})
    result = operator.overload(*args, **kwargs)
    if operator.is_random and isinstance(result, Tensor):
        step.drew_noise = True
        step.drew_a_number |= result.numel() == 1
    return result


def _scales_a_penalty(args: Sequence[Any]) -> bool:
    """A penalty on the weights has no samples, but it may be divided by `len(x)`."""
    if len(args) != 2 or type(args[1]) not in (int, float) or not isinstance(args[0], Tensor):
        return False
    return args[0].requires_grad and args[0].numel() == 1 and torch.is_grad_enabled()


def run(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], kinds: Kinds) -> Any:
    name = operator.name
    for kind in kinds.values():
        note_use(kind)
    if name == "_local_scalar_dense":
        return _read(operator.overload(*args), kinds[id(args[0])])
    if operator.namespace == "c10d":
        return _run_collective(operator, args, kwargs, kinds)
    if name in _NEW or (name in LIKE and not isinstance(kinds.get(id(args[0])), Rows)):
        return operator.overload(*args, **kwargs)
    arguments = operator.bind(args, kwargs)
    targets = tensors_in(arguments[each] for each in operator.written)
    before = [(target, writing.before(target, kinds)) for target in targets]
    # What is overwritten has no part in the result, though rows keep their shape.
    if (
        targets
        and (name in _OVERWRITES or "out" in operator.written)
        and not isinstance(kinds.get(id(targets[0])), Rows)
    ):
        if sum(tensor is targets[0] for tensor in tensors_in(arguments.values())) == 1:
            kinds = {key: kind for key, kind in kinds.items() if key != id(targets[0])}
    work = _Work(operator, args, kwargs, arguments, kinds)
    result = operator.overload(*args, **kwargs)
    outputs = tensors_in([result]) or targets
    for output, kind in zip(
        outputs, work.results(outputs, is_single=isinstance(result, Tensor)), strict=False
    ):
        earlier = next((state for target, state in before if target is output), None)
        if earlier is not None and not operator.changes_shape_in_place:
            writing.write(output, kind, earlier)
        elif kind is not None and (
            operator.is_view
            or operator.changes_shape_in_place
            or name.startswith(("unsafe_", "_unsafe_view"))
        ):
            tags.label(output, kind)
        elif kind is not None:
            tags.give(output, kind)
        if isinstance(kind, Rows) and not output.numel():
            step.found_nothing = True
    return result


def note_use(kind: Kind) -> None:
    """A tensor that has left a module as an attribute, or through a hook, would have no kind if that were trusted."""
    call = kind.made_in
    while call is not None and call.is_over:
        call.distrust()
        call = call.outer


class _Work:
    """It is made before the operator runs, to keep what that may overwrite."""

    def __init__(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        arguments: dict[str, Any],
        kinds: Kinds,
    ) -> None:
        self.operator, self.arguments = operator, arguments
        self.tensors = tensors_in(arguments.values())
        self.kinds = kinds = _without_reduced(operator, arguments, kinds)
        if not _follows_penalties(operator, self.tensors, kinds):
            self.kinds = kinds = {key: kind for key, kind in kinds.items() if not _is_penalty(kind)}
        self.operands: tail.Operands | None = None
        self.result: Kind | None = None  # of all outputs, if it is known already
        try:
            owns = [kind for kind in kinds.values() if isinstance(kind, Own)]
            if owns:
                is_scaled = len(owns) == 1 and isinstance(owns[0], Scaled) and not thread.in_per_rank
                self.result = self._scaled_again(owns[0], args, kwargs) if is_scaled else self._own(owns[0])
            elif operator.name.startswith("_foreach") and kinds:
                raise MixedError("works on a list of tensors, some of which are this rank's own")
            elif self._is_in_tail() or (
                not kinds and operator.name in ("mul", "div") and _scales_a_penalty(args)
            ):
                self.operands = tail.record(operator, args, kwargs, kinds)
            elif any(isinstance(kind, Meant) for kind in kinds.values()):
                self.result = self._meant()
            elif any(isinstance(kind, Node) for kind in self.kinds.values()):
                self.result = self._scaled(args)
        except MixedError as why:
            self.result = self._mixed(why)

    def results(self, outputs: list[Tensor], *, is_single: bool) -> Sequence[Kind | None]:
        if not outputs or not (self.kinds or self.operands):
            return [None] * len(outputs)
        try:
            if self.operator.name == "div" and (self.operands or isinstance(self.result, (Scaled, Node))):
                self._clear_empty_ratio(outputs[0])
            if self.operands is not None:
                numbers = [None] if is_single else range(len(outputs))
                return [tail.operation(self.operator, self.operands, number) for number in numbers]
            if self.result is None:
                return self._rows(outputs)
        except MixedError as why:
            self.result = self._mixed(why)
        return [self.result] * len(outputs)

    def _batched(self) -> list[tuple[Tensor, Rows]]:
        return [(t, kind) for t in self.tensors if isinstance(kind := self.kinds.get(id(t)), Rows)]

    def _rows(self, outputs: list[Tensor]) -> Sequence[Kind | None]:
        def attempt(batched: list[tuple[Tensor, Rows]]) -> Sequence[Kind | None]:
            call = Call(self.operator, self.arguments, [(t, kind.layout) for t, kind in batched], outputs)
            return rows.kinds_after(call, [kind for _, kind in batched])

        batched = self._batched()
        if (
            step.allows_own_statistics
            and self.operator.name in rules.BATCH_NORMS
            and batched[0][1].layout.dim != 1
        ):
            return [rows.derived(batched[0][1].layout, [batched[0][1]])]
        try:
            return attempt(batched)
        except MixedError:
            certain = [(tensor, kind) for tensor, kind in batched if not kind.is_assumed]
            if not 0 < len(certain) < len(batched):
                raise
        return attempt(certain)  # the assumption was wrong

    def _mixed(self, why: MixedError) -> Kind:
        if thread.in_per_rank or all(
            getattr(kind, "is_assumed", isinstance(kind, Meant)) for kind in self.kinds.values()
        ):
            return self._meant()
        if sources := self._single_samples():
            return rows.derived(sources[0].layout.along(SQUEEZED), sources)
        return Own(sites.here(), f"`{self.operator.name.lstrip('_')}` {why}")

    def _single_samples(self) -> list[Rows]:
        """A rank with one sample cannot be sure of its dimension. It leaves the verdict to batches that have more."""
        sources = [kind for kind in self.kinds.values() if isinstance(kind, Rows)]
        if len(sources) < len(self.kinds) or any(
            kind.is_relative or kind.layout.dim is None for kind in sources
        ):
            return []
        shares = rows.joint_shares(sources)
        have_more = step.has_had_several_rows or all(share.cut.total > share.size for share in shares)
        return sources if have_more and len(shares) == 1 and all(share.rows == 1 for share in shares) else []

    def _own(self, own: Own) -> Kind:
        if thread.in_per_rank and (shares := self._shares()):
            return Meant(shares)
        return Own(own.site, own.why, own.cures) if isinstance(own, Scaled) else own

    def _shares(self) -> Any:
        spread = [kind for kind in self.kinds.values() if isinstance(kind, (Rows, Meant))]
        if spread:
            return rows.joint_shares(spread)
        return frozenset(kind.share for kind in self.kinds.values() if isinstance(kind, Node) and kind.share)

    def _meant(self) -> Meant:
        return Meant(self._shares())

    def _is_in_tail(self) -> bool:
        name, kinds = self.operator.name, self.kinds
        has_nodes = any(isinstance(kind, Node) for kind in kinds.values())
        if any(
            isinstance(kinds.get(id(t)), Meant) and (t.numel() != 1 or not has_nodes) for t in self.tensors
        ):
            return False
        sums = [kind for _, kind in self._batched()]
        if any(kind.layout.dim is not None for kind in sums):
            return False
        are_several = [kind.layout.owners.repeat and not kind.layout.owners.is_single for kind in sums]
        if has_nodes and sums and not any(isinstance(kind, Node) and kind.share for kind in kinds.values()):
            if self._ends_a_sum(sums, are_several):
                return True
            self.kinds = {key: kind for key, kind in kinds.items() if not _is_penalty(kind)}
            return False
        if has_nodes:
            return name in _ADDS or all(are_several) or all(kind.is_summed for kind in sums)
        return bool(sums) and self._ends_a_sum(sums, are_several)

    def _ends_a_sum(self, sums: list[Rows], are_several: list[Any]) -> bool:
        """Whether these values of single samples, or sums of them in Python, are complete and get worked on."""
        name = self.operator.name
        others = [tensor for tensor in self.tensors if not isinstance(self.kinds.get(id(tensor)), Rows)]
        if name in rows.KEEPS_FACTORS or (name in ("add", "sub") and len(sums) == 1 and not others):
            return False
        if name in ("mul", "div") and len(sums) == 1 and all(map(rows.is_number, others)):
            return False
        if not any(are_several):
            if not rows.covers(sums[0].layout.owners.samples, sums[0].shares):
                return False
            has_penalty = name == "add" and any(tensor.requires_grad for tensor in others)
            is_whole = all(kind.is_summed for kind in sums) and (
                has_penalty or (name == "div" and len(sums) == 2)
            )
            return is_whole or sites.here().key in _ends_of_sums
        if name in ("add", "sub") and len(sums) == 2:
            first, second = (set(kind.layout.owners.samples) for kind in sums)
            if first != second or not rows.covers(first, sums[0].shares):
                return False
        elif not all(are_several) or not (
            step.found_nothing or rows.covers(sums[0].layout.owners.samples, sums[0].shares)
        ):
            if name == "copy" or (
                name in ("add", "sub") and not any(tensor.requires_grad for tensor in others)
            ):
                return False
            raise MixedError(_STATISTIC)
        _ends_of_sums.add(sites.here().key)
        return True

    def _scaled(self, args: Sequence[Any]) -> Kind:
        """Rows meet a node. That is mixing, unless it is a factor that can wait until the rows are added up."""
        name = self.operator.name
        if name in ("mul", "div") and len(self.arguments) == 2 and not thread.in_per_rank:
            base, factor = args if isinstance(self.kinds.get(id(args[0])), Rows) else reversed(args)
            if factor.numel() == 1 and factor.ndim <= base.ndim and (name == "mul" or base is args[0]):
                kind = self.kinds[id(base)]
                if self.operator.written:
                    tags.give(base := tail.copy_of(base), kind)
                node = tail.node_of(factor, self.kinds[id(factor)])
                why = f"`{name}` {_STATISTIC}"
                if not getattr(kind, "is_assumed", False):
                    return Scaled(sites.here(), why, base=base, factors=((node, 1 if name == "mul" else -1),))
        raise MixedError(_STATISTIC)

    def _scaled_again(self, scaled: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Kind:
        """Run a linear operator on the rows as they were before they were scaled."""
        name, position = (
            self.operator.name,
            next(
                n
                for n, v in enumerate(self.arguments.values())
                if tensors_in([v]) and any(self.kinds.get(id(t)) is scaled for t in tensors_in([v]))
            ),
        )
        uses = sum(self.kinds.get(id(tensor)) is scaled for tensor in self.tensors)
        is_linear = name == "mul" or (
            position == 0 and (name == "div" or name in rows.KEEPS_FACTORS - {"unbind"})
        )
        others = {key: kind for key, kind in self.kinds.items() if kind is not scaled}
        base = scaled.base
        if name == "add" and len(args) == 2 and type(args[1]) is int and args[1] == 0:
            return dataclasses.replace(scaled)
        if not is_linear or uses > 1 or not all(isinstance(kind, Rows) for kind in others.values()):
            return self._own(scaled)
        if self.operator.written:
            base = tail.copy_of(base)
        args = [base if n == position else value for n, value in enumerate(args)]
        kinds = {**others, id(base): tags.kind_of(scaled.base)}
        if self.operator.written and position:
            return self._own(scaled)
        with internals.recording_gradients():
            result = run(self.operator, args, kwargs, kinds)  # type: ignore[arg-type]
        kind = tags.kind_of(result)
        if not isinstance(kind, Node):
            return dataclasses.replace(scaled, base=result) if isinstance(kind, Rows) else self._own(scaled)
        node = tail.node_of(result, kind)
        for factor, power in scaled.factors:
            name, function = ("mul", torch.mul) if power == 1 else ("div", torch.div)
            node = tail.made(name, function, tail.Operands([node, factor], {}))
        return node

    def _clear_empty_ratio(self, output: Tensor) -> None:
        """0 / 0 is NaN, which would trip the script's guard although other ranks have labels."""
        divisor = self.arguments["other"]
        if not output.is_floating_point():
            return
        if isinstance(divisor, Tensor) and id(divisor) in self.kinds and divisor is not output:
            output.masked_fill_((divisor == 0) & output.isnan(), 0)
        elif not isinstance(divisor, Tensor) and divisor == 0:
            output.masked_fill_(output.isnan(), 0)


def _is_penalty(kind: Kind) -> bool:
    return isinstance(kind, Node) and kind.share is None


def _follows_penalties(operator: Operator, tensors: list[Tensor], kinds: Kinds) -> bool:
    """A scaled penalty is a node only on its way into a tail. Anywhere else it is a tensor like any other."""
    if any(isinstance(kind, Node) and kind.share for kind in kinds.values()):
        return True
    has_rows = any(isinstance(kind, Rows) and kind.layout.dim is not None for kind in kinds.values())
    is_arithmetic = operator.name in ("mul", "div", "add", "sub", "neg", "stack", "sum", "mean")
    return (
        is_arithmetic
        and not has_rows
        and all(isinstance(k, (Node, Rows)) for k in kinds.values())
        and all(t.numel() <= 64 for t in tensors)
    )


def _without_reduced(operator: Operator, arguments: dict[str, Any], kinds: Kinds) -> Kinds:
    """What the script has reduced itself counts as the same on all ranks, unless it divides a sum."""
    if len(kinds) == 1 and not step.own_values:
        return kinds
    read = [
        step.own_values[v] for v in arguments.values() if type(v) in (int, float) and v in step.own_values
    ]
    if read and not isinstance(read[0], Reduced):
        return {**kinds, 0: read[0]}
    reduced = [*read, *(kind for kind in kinds.values() if isinstance(kind, Reduced))]
    others = {key: kind for key, kind in kinds.items() if not isinstance(kind, Reduced)}
    if not reduced or not others:
        return kinds
    has_sums = any(isinstance(kind, Rows) or getattr(kind, "is_sum", False) for kind in others.values())
    is_own_data = all(getattr(kind, "is_assumed", False) for kind in others.values())
    if operator.name != "div" or not has_sums:
        return others
    if is_own_data:
        return {
            key: Meant(k.shares if isinstance(k, Rows) else frozenset([k.share])) for key, k in others.items()
        }  # type: ignore[attr-defined]
    return {**others, 0: Own(reduced[0].site, reduced[0].why, reduced[0].cures)}


def _read(value: Any, kind: Kind) -> Any:
    """The script reads a value, as with item() or `if`."""
    if isinstance(kind, Reduced):
        step.own_values[value] = kind
    elif not value and not getattr(kind, "is_live", False):
        step.found_nothing = True
    elif isinstance(kind, Own) and isinstance(value, float) and not value.is_integer():
        step.own_values[value], step.has_read = Own(kind.site, kind.why, kind.cures), True
    if isinstance(kind, Node) and kind.share and not isinstance(value, bool):
        site, step.has_read = sites.here(), True
        step.on_read(kind.site, kind.is_sum)
        is_count = kind.is_sum and not isinstance(value, complex)
        if is_count and (kind.form is Form.LINEAR or not kind.is_live):
            step.note_count(site, value, kind.share)
    return value


def _run_collective(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], kinds: Kinds) -> Any:
    """The script's own call of torch.distributed. Its results are in its first argument."""
    result, site = operator.overload(*args, **kwargs), sites.here()
    for tensor in (leaf for leaf in trees.leaves(args[:1]) if isinstance(leaf, Tensor)):
        kind = kinds.get(id(tensor))
        if operator.name == "broadcast" or thread.in_per_rank:
            tags.forget(tensor)
        elif operator.name == "allreduce" and not isinstance(kind, Own):
            if tensor.numel() == 1 or kind is not None:
                tags.give(
                    tensor,
                    Reduced(site, _OWN_COLLECTIVE, (f"{TOTAL}, with no factor for their number", PER_RANK)),
                )
        elif kinds and "gather" in operator.name:
            tags.give(tensor, Own(site, "the script gathers samples itself, which needs equal shares"))
    return result


def run_unknown(key: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function whose operators cannot be seen."""
    result = function(*args, **kwargs)
    explain(key, function, args, kwargs, [leaf for leaf in trees.leaves(result) if isinstance(leaf, Tensor)])
    return result


def explain(
    key: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]
) -> None:
    """Give kinds to the results of a function whose operators cannot be seen, by probing it."""
    given = [
        (t, kind) for t in trees.leaves((args, kwargs)) if isinstance(t, Tensor) and (kind := tags.kind_of(t))
    ]
    sources = [kind for _, kind in given if isinstance(kind, Rows)]
    kinds: Sequence[Kind | None] = [kind for _, kind in given if isinstance(kind, (Own, Meant))][:1] * len(
        outputs
    )
    if sources and not kinds:
        batched = [(tensor, kind.layout) for tensor, kind in given if isinstance(kind, Rows)]
        try:
            if len(sources) < len(given):
                raise MixedError(_STATISTIC)
            if any(source.layout.is_spread for source in sources):
                layouts = rows.measured(key, function, args, kwargs, batched, outputs)
            else:
                layouts = [common([source.layout for source in sources])] * len(outputs)
            kinds = [layout and rows.derived(layout, sources) for layout in layouts]
        except MixedError as why:
            is_meant = thread.in_per_rank or all(source.is_assumed for source in sources)
            own = Own(sites.here(), f"a function whose operators cannot be seen {why}")
            kinds = [Meant(rows.joint_shares(sources)) if is_meant else own] * len(outputs)
    for output, kind in zip(outputs, kinds, strict=False):
        if kind is not None:
            tags.give(output, kind)
