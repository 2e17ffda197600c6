"""Compute a loss's tail again from the totals of all ranks. That is one process's loss, and so is its gradient.

Each part then passes its gradient on to the rank's own samples. Gradients are averaged over the ranks afterwards, so
a part's slope includes their number.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupin.in_job.training.loss import accounts as accounting
from gpupin.in_job.training.loss import tail
from gpupin.in_job.training.loss.accounts import Account, Entry, Fact, Name, Role, Trait
from gpupin.in_job.training.loss.kinds import PER_RANK, TOTAL, Node, Number, Own, Part, Same
from gpupin.in_job.training.loss.numbers import Meanings, Value
from gpupin.in_job.training.loss.reading import Loss

Starts = tuple[Sequence[Any], Sequence[Any]]  # the outputs of a backward, and their gradients


class Ranks(NamedTuple):
    """The ranks that take this step. Both calls are collective."""

    rank: int
    add: Callable[[Tensor], None]  # in place
    exchange: Callable[[Any], list[Any]]
    device: torch.device


class _Total(torch.autograd.Function):
    """It has the value of all ranks, and gives this rank's part its share of the gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, total: Tensor, slope: float | Tensor) -> Tensor:
        ctx.slope = slope
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (gradient * ctx.slope).to(gradient.dtype), None, None


class _Column(NamedTuple):
    """One entry, across the ranks."""

    entry: Entry
    entries: list[Entry | None]
    values: list[float | None]

    @property
    def ranks(self) -> list[int]:
        return [rank for rank, entry in enumerate(self.entries) if entry]

    @property
    def is_plain_sum(self) -> bool:
        return self.entry.role is Role.SUM and not self.has(Trait.NEEDS_TOTAL)

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        return {entry.shape for entry in self.entries if entry}

    def has(self, trait: int) -> bool:
        return any(entry and entry.traits & trait for entry in self.entries)


class Replay:
    """All ranks make one from the same accounts, so they make the same collective calls, and raise alike."""

    def __init__(self, loss: Loss, accounts: Sequence[Account], meanings: Meanings, ranks: Ranks) -> None:
        self._loss, self._accounts, self._meanings, self._ranks = loss, accounts, meanings, ranks
        self._size = len(accounts)
        names = accounting.names(accounts)
        self._nodes: dict[Name, Node] = dict(zip(names[ranks.rank], loss.leaves, strict=True))
        self._columns: dict[Name, _Column] = {}
        self._keys: dict[Name, Any] = {}  # under which each number's meaning is remembered
        for rank, account in enumerate(accounts):
            keys = iter(accounting.numbered(e.site.key for e in account.entries if e.role is Role.NUMBER))
            for name, entry, value in zip(names[rank], account.entries, account.values, strict=True):
                if name not in self._columns:
                    self._columns[name] = _Column(entry, [None] * self._size, [None] * self._size)
                self._columns[name].entries[rank], self._columns[name].values[rank] = entry, value
                if entry.role is Role.NUMBER:
                    self._keys.setdefault(name, next(keys))
        self._is_certain = self._holds(Fact.IS_CERTAIN)

    def _holds(self, fact: int) -> bool:
        return any(account.facts & fact for account in self._accounts)

    def starts(self) -> Starts:
        if self._holds(Fact.HAS_OWN_PIECES) or (self._holds(Fact.IS_NONLINEAR) and not self._is_certain):
            return own_starts(self._loss)
        terms = {
            name: column for name, column in self._columns.items() if column.entry.role is not Role.NUMBER
        }
        if odd := self._misfit(terms):
            return self._otherwise(odd)
        values = self._numbers()
        weights = self._weights(terms, values)
        if any(len(column.ranks) < self._size for column in terms.values()):
            if odd := self._odd_term(terms, values, weights):
                return self._otherwise(odd)
        elif _change_nothing(values, weights):
            return self._loss.outputs, self._loss.gradients
        leaves = {node: _weighted(node, *weight) for node, weight in weights.items()}
        return self._roots(leaves, values), self._loss.gradients

    def _otherwise(self, odd: Own) -> Starts:
        """The ranks' losses do not line up. That is no fault if the data is their own, or each has tossed a coin."""
        if self._is_certain and not all(account.facts & Fact.IS_RANDOM for account in self._accounts):
            raise odd.error()
        return own_starts(self._loss)

    def _misfit(self, terms: dict[Name, _Column]) -> Own | None:
        for name, column in terms.items():
            if column.has(Trait.NEEDS_TOTAL) and len(column.shapes) > 1:
                why = "a sum over the samples has another shape on each rank, as when each has padded its own"
                return Own(column.entry.site, why, ["reduce over all dimensions at once", PER_RANK])
            if not isinstance(name, tuple) or column.entry.role is Role.SAME or column.is_plain_sum:
                continue
            if len(column.ranks) < len(terms[name[0], 0].ranks):
                why = "the ranks run this line a different number of times, so its means do not line up"
                cure = "add up sums in the loop, and divide once after it"
                return Own(column.entry.site, why, [cure, PER_RANK])
        return None

    def _numbers(self) -> dict[Node, Value]:
        values = {}
        for name, key in self._keys.items():
            column = self._columns[name]
            traits = 0
            for entry in filter(None, column.entries):
                traits |= entry.traits
            value = self._meanings.resolve(
                key, column.entry._replace(traits=traits), column.values, self._accounts, self._ranks.rank
            )
            if name in self._nodes:
                values[self._nodes[name]] = value
        return values

    def _weights(
        self, terms: dict[Name, _Column], values: dict[Node, Value]
    ) -> dict[Node, tuple[Tensor | None, Any]]:
        """For each of this rank's terms: one process's value, if that is needed, and the slope."""
        corrections = {
            node: 0
            if node.is_stand_in
            else math.prod(values[scale].factor ** scale.power for scale in node.scales)
            for node in self._loss.parts
        }
        totals, counts = self._add_over_ranks(terms, corrections)
        weights: dict[Node, tuple[Tensor | None, Any]] = {}
        for name, node in self._nodes.items():
            if isinstance(node, Same):
                weights[node] = None, self._size / len(terms[name].ranks)
            elif isinstance(node, Part):
                total, slope = totals.get(name), self._size * corrections[node]
                if node.count is not None:
                    whole: Any = counts[name] if name in counts else sum(filter(None, terms[name].values))
                    whole = whole + (whole == 0)
                    total, slope = None if total is None else total / whole, slope * node.count / whole
                weights[node] = total, slope
        return weights

    def _add_over_ranks(
        self, terms: dict[Name, _Column], corrections: dict[Part, float]
    ) -> tuple[dict[Name, Tensor], dict[Name, Tensor]]:
        """One all-reduce on the device, of the values that are needed and of the counts that the hosts do not know."""
        summed = {name: min(c.shapes) for name, c in terms.items() if c.has(Trait.NEEDS_TOTAL)}
        counted = [name for name, column in terms.items() if column.has(Trait.COUNT_ON_DEVICE)]
        sizes = [math.prod(shape) for shape in summed.values()]
        if not summed and not counted:
            return {}, {}
        flat = torch.zeros(sum(sizes) + len(counted), dtype=torch.float64, device=self._ranks.device)
        *pieces, rest = flat.split([*sizes, len(counted)])
        totals = {name: piece.view(summed[name]) for name, piece in zip(summed, pieces, strict=True)}
        counts = dict(zip(counted, rest.unbind(), strict=True))
        for name, node in self._nodes.items():
            if not isinstance(node, Part) or node.is_stand_in or node.value is None:
                continue
            count = 1 if node.count is None else node.count
            if name in counts:
                counts[name].add_(count)
            if name in totals:
                total = totals[name].copy_(node.value.detach(), non_blocking=True)
                if node.power != 1:
                    total.pow_(node.power)
                factor = corrections[node] * count
                if isinstance(factor, Tensor) or factor != 1:
                    total.mul_(factor)
        self._ranks.add(flat)
        return totals, counts

    def _roots(self, leaves: dict[Node, Any], values: dict[Node, Value]) -> list[Any]:
        known = dict(leaves)
        for node in self._loss.nodes:
            if isinstance(node, Number):
                known[node] = _number(node, values[node])
            elif isinstance(node, Same):
                known.setdefault(node, node.value)
            elif isinstance(node, Part) and node.power != 1:
                known[node] = known[node] ** (1 / node.power)
        tail.evaluate(self._loss.nodes, known)
        return [
            known[root] if root else output
            for root, output in zip(self._loss.roots, self._loss.outputs, strict=True)
        ]

    def _odd_term(
        self,
        terms: dict[Name, _Column],
        values: dict[Node, Value],
        weights: dict[Node, tuple[Tensor | None, Any]],
    ) -> Own | None:
        """Some ranks lack a term. That is right if they had nothing to add to it, and all weight the rest alike."""
        all_slopes = self._ranks.exchange(self._slopes(values, weights))
        for name, column in terms.items():
            slopes = [each[name] for each in all_slopes if name in each]
            if not any(slopes):
                continue
            if not all(math.isclose(slope, slopes[0], rel_tol=1e-2) for slope in slopes):
                return Own(
                    column.entry.site,
                    "the ranks took different branches, which weight this term differently",
                    [TOTAL, PER_RANK],
                )
            for rank, account in enumerate(self._accounts):
                if column.entries[rank] or account.facts & Fact.FOUND_NOTHING:
                    continue
                # Sums add up however the ranks have grouped them.
                has_site = any(entry.site == column.entry.site for entry in account.entries)
                in_python = column.has(Trait.IN_PYTHON) or any(
                    e.traits & Trait.IN_PYTHON for e in account.entries if e.role is Role.SUM
                )
                if not (column.is_plain_sum and (has_site or in_python)):
                    why = f"rank {column.ranks[0]} has this term, and rank {rank} lacks it despite having samples"
                    cure = "decide on a branch from gpupin.total(x), so that all ranks take the same"
                    return Own(column.entry.site, why, [cure, PER_RANK])
        return None

    def _slopes(
        self, values: dict[Node, Value], weights: dict[Node, tuple[Tensor | None, Any]]
    ) -> dict[Name, float]:
        """How the loss changes with each term. This reads from the GPU, as the script's own branch has done."""
        leaves = {
            node: _weighted(node, *weight).detach().requires_grad_(node.is_live)
            for node, weight in weights.items()
        }
        pairs = zip(self._loss.roots, self._roots(leaves, values), self._loss.gradients, strict=True)
        whole = sum((root * gradient).sum() for node, root, gradient in pairs if node and root.requires_grad)
        live = {name: leaves[node] for name, node in self._nodes.items() if node.is_live}
        if not live or not isinstance(whole, Tensor):
            return {}
        slopes = torch.autograd.grad(whole, list(live.values()), allow_unused=True)
        return {
            name: 0 if slope is None else float(slope.mean())
            for name, slope in zip(live, slopes, strict=True)
        }


def _change_nothing(values: dict[Node, Value], weights: dict[Node, tuple[Tensor | None, Any]]) -> bool:
    """It is so in the usual step, which has a mean over equal shares."""
    return all(value.factor == 1 for value in values.values()) and all(
        total is None and not isinstance(slope, Tensor) and slope == 1 for total, slope in weights.values()
    )


def _weighted(node: Node, total: Tensor | None, slope: Any) -> Any:
    value = node.value  # type: ignore[attr-defined]
    if isinstance(node, Same):
        total = None if slope == 1 else value.detach()
    elif total is None:
        return (value * slope).to(value.dtype) if value.is_floating_point() else value
    if total is None:
        return value
    total = total.to(value.device, value.dtype)
    if not value.requires_grad:
        return total
    power = getattr(node, "power", 1)
    return _Total.apply(value if power == 1 else value**power, total, slope)  # type: ignore[no-untyped-call]


def _number(node: Number, value: Value) -> Any:
    if not isinstance(node.value, Tensor):
        return node.value if value.value is None else value.value
    if value.value is not None:
        return torch.full_like(
            node.value, value.value if node.value.is_floating_point() else round(value.value)
        )
    return node.value if value.factor == 1 else node.value * value.factor


def own_starts(loss: Loss) -> Starts:
    """Each rank's loss is its own, as under DDP. It counts by the rank's rows."""
    gradients = []
    for root, gradient in zip(loss.roots, loss.gradients, strict=True):
        factor: float = 1
        if root and root.share and not root.share.is_own:
            factor = root.share.size * (not root.share.is_stand_in) if root.is_sum else root.share.factor
        gradients.append(gradient if factor == 1 else gradient * factor)
    return loss.outputs, gradients
