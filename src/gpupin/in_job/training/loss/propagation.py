"""Run one operator, and work out the kinds of its results from those of its arguments."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpupin.in_job.rowwise import rules
from gpupin.in_job.rowwise.layouts import SQUEEZED, MixedError
from gpupin.in_job.rowwise.operators import LIKE, Call, Operator, tensors_in
from gpupin.in_job.training.data.batch_shares import Share
from gpupin.in_job.training.loss import (
    detours,
    internals,
    pairs,
    python_sums,
    restricted,
    rows,
    sites,
    tags,
    tail,
    writing,
)
from gpupin.in_job.training.loss.kinds import (
    STATISTIC,
    Kind,
    Kinds,
    Meant,
    Node,
    Own,
    Rows,
    Scaled,
    is_penalty,
    shares_of,
)
from gpupin.in_job.training.loss.step import step, thread

_NEW = {"new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided"}
_OVERWRITES = {"zero", "fill", "copy", "normal", "uniform"}
_UNSAFE_VIEWS = "unsafe_", "_unsafe_view"
_ADDS = {"add", "sub", "stack", "cat", "copy"}


def run_without_samples(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if operator.namespace == "c10d":
        return detours.run_collective(operator, args, kwargs, {})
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
        value = operator.overload(*args)
        detours.note_read(value, kinds[id(args[0])])
        return value
    if operator.namespace == "c10d":
        return detours.run_collective(operator, args, kwargs, kinds)
    if name in _NEW or (name in LIKE and not isinstance(kinds.get(id(args[0])), Rows)):
        return operator.overload(*args, **kwargs)
    arguments = operator.bind(args, kwargs)
    targets = tensors_in(arguments[each] for each in operator.written)
    before = [(target, writing.before(target, kinds)) for target in targets]
    if targets and (name in _OVERWRITES or "out" in operator.written):
        kinds = _without_overwritten(targets[0], arguments, kinds)
    work = _Work(operator, args, kwargs, arguments, kinds)
    result = operator.overload(*args, **kwargs)
    outputs = tensors_in([result]) or targets
    results = work.results(outputs, is_single=isinstance(result, Tensor))
    shares_memory = operator.is_view or operator.changes_shape_in_place or name.startswith(_UNSAFE_VIEWS)
    for output, found in zip(outputs, results, strict=False):
        earlier = next((state for target, state in before if target is output), None)
        if earlier is not None and not operator.changes_shape_in_place:
            writing.write(output, found, earlier)
        elif found is not None and shares_memory:
            tags.label(output, found)
        elif found is not None:
            tags.give(output, found)
        if isinstance(found, Rows) and not output.numel():
            step.found_nothing = True
    return result


def _without_overwritten(target: Tensor, arguments: dict[str, Any], kinds: Kinds) -> Kinds:
    """What is overwritten has no part in the result, though rows keep their shape."""
    uses = sum(tensor is target for tensor in tensors_in(arguments.values()))
    if uses > 1 or isinstance(kinds.get(id(target)), Rows):
        return kinds
    return {key: kind for key, kind in kinds.items() if key != id(target)}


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
        self.operands: tail.Operands | None = None
        self.result: Kind | None = None  # of all outputs, if it is known already
        self.kinds = kinds
        if kinds and not step.own_values and all(map(_is_a_batch, kinds.values())):
            return  # the usual case, which needs nothing from before
        self.kinds = kinds = detours.with_what_came_back(operator, arguments, kinds)
        if not _follows_penalties(operator, self.tensors, kinds):
            self.kinds = kinds = _without_penalties(kinds)
        try:
            owns = [kind for kind in kinds.values() if isinstance(kind, Own)]
            if owns:
                own, *more = owns
                if isinstance(own, Scaled) and not more and not thread.in_per_rank:
                    self.result = self._scaled_again(own, args, kwargs)
                else:
                    self.result = self._in_a_table_of_pairs() or self._own(own)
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
            return restricted.kinds_after(call, [kind for _, kind in batched])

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
        is_own_data = all(kind.is_assumed or isinstance(kind, Meant) for kind in self.kinds.values())
        if thread.in_per_rank or is_own_data:
            return self._meant()
        if sources := self._single_samples():
            return rows.derived(sources[0].layout.along(SQUEEZED), sources)
        return self._in_a_table_of_pairs() or Own(sites.here(), f"`{self.operator.name.lstrip('_')}` {why}")

    def _in_a_table_of_pairs(self) -> Kind | None:
        given = [(tensor, self.kinds[id(tensor)]) for tensor in self.tensors if id(tensor) in self.kinds]
        if thread.in_per_rank or len(given) < len(self.kinds):
            return None
        return pairs.kind_after(self.operator, self.arguments, given)

    def _single_samples(self) -> list[Rows]:
        """A rank with one sample cannot be sure of its dimension. It leaves the verdict to batches that have more."""
        sources = [kind for kind in self.kinds.values() if isinstance(kind, Rows)]
        if len(sources) < len(self.kinds) or any(
            kind.is_restricted or kind.layout.dim is None for kind in sources
        ):
            return []
        shares = rows.joint_shares(sources)
        have_more = step.has_had_several_rows or all(share.cut.total > share.size for share in shares)
        is_safe = have_more or all(share.cut.total == 1 for share in shares)  # one sample cannot mix
        return sources if is_safe and len(shares) == 1 and all(share.rows == 1 for share in shares) else []

    def _own(self, own: Own) -> Kind:
        if thread.in_per_rank and (shares := self._shares()):
            return Meant(shares)
        return own.plain() if isinstance(own, (Scaled, pairs.Pairs)) else own

    def _shares(self) -> frozenset[Share]:
        spread = [kind for kind in self.kinds.values() if isinstance(kind, (Rows, Meant))]
        if spread:
            return rows.joint_shares(spread)
        return frozenset().union(*map(shares_of, self.kinds.values()))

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
        others = [tensor for tensor in self.tensors if not isinstance(kinds.get(id(tensor)), Rows)]
        if has_nodes and sums and not any(isinstance(kind, Node) and kind.share for kind in kinds.values()):
            if python_sums.ends_here(name, sums, others):
                return True
            self.kinds = _without_penalties(kinds)
            return False
        if has_nodes:
            return (
                name in _ADDS
                or all(map(python_sums.has_several, sums))
                or all(kind.is_summed for kind in sums)
            )
        return bool(sums) and python_sums.ends_here(name, sums, others)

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
                why = f"`{name}` {STATISTIC}"
                if not kind.is_assumed:
                    return Scaled(sites.here(), why, base=base, factors=((node, 1 if name == "mul" else -1),))
        raise MixedError(STATISTIC)

    def _scaled_again(self, scaled: Scaled, args: Sequence[Any], kwargs: dict[str, Any]) -> Kind:
        """Run a linear operator on the rows as they were before they were scaled."""
        name = self.operator.name
        position = next(
            number
            for number, value in enumerate(self.arguments.values())
            if any(self.kinds.get(id(tensor)) is scaled for tensor in tensors_in([value]))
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


def _is_a_batch(kind: Kind) -> bool:
    return type(kind) is Rows and kind.layout.dim is not None


def _without_penalties(kinds: Kinds) -> Kinds:
    return {key: kind for key, kind in kinds.items() if not is_penalty(kind)}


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
