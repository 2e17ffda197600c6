"""A loss as it stands when its backward is called: its nodes, and the account of them that goes to the other ranks."""

import bisect
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from gpupin.in_job.rowwise.layouts import MixedError
from gpupin.in_job.training.data.batch_shares import Share
from gpupin.in_job.training.loss import accounts, entering, propagation, rows, sites, tags, tail
from gpupin.in_job.training.loss.accounts import ROWS, UNKNOWN, Account, Count, Entry, Fact, Role, Trait
from gpupin.in_job.training.loss.kinds import (
    Form,
    Meant,
    Node,
    Number,
    Operation,
    Own,
    Part,
    Rows,
    Same,
    below,
    newest,
)
from gpupin.in_job.training.loss.numbers import Meanings
from gpupin.in_job.training.loss.step import step, thread

# The sites of backward calls that have been given a sum of several samples, made in Python.
_sums_in_python: set[int] = set()


class Loss:
    def __init__(self, outputs: Sequence[Any], gradients: Sequence[Any]) -> None:
        self.outputs, self.gradients = outputs, gradients
        self.objection: Own | None = None
        # For each output, its node. One without a node is the same on all ranks, as a penalty or a total is.
        self.roots = [
            self._root(output, gradient) for output, gradient in zip(outputs, gradients, strict=True)
        ]
        self.nodes = below(root for root in self.roots if root)
        self.parts = [node for node in self.nodes if isinstance(node, Part)]
        scales = [scale for part in self.parts for scale in _marked_scales(part)]
        leaves = (
            node
            for node in self.nodes
            if isinstance(node, (Part, Number)) or (isinstance(node, Same) and node.is_live)
        )
        self.leaves: list[Node] = sorted({*leaves, *scales}, key=lambda node: node.born)
        self.shares = sorted(
            {share for part in self.parts for share in part.shares}, key=lambda share: share.born
        )
        self.needs_total = _needing_totals(self.nodes)
        numbers = [node for node in self.leaves if isinstance(node, Number)]
        self.keys: dict[Node, Hashable] = dict(
            zip(numbers, accounts.numbered(n.site.key for n in numbers), strict=True)
        )
        self._check_sums_in_python()

    def _root(self, output: Any, gradient: Any) -> Node | None:
        kind = tags.kind_of(output) if isinstance(output, Tensor) else None
        of_gradient = tags.kind_of(gradient) if isinstance(gradient, Tensor) else None
        own = next((each for each in (kind, of_gradient) if isinstance(each, Own)), None)
        if own and thread.in_per_rank:
            kind = Meant(frozenset(entering.current.shares()[-1:])) if entering.current.shares() else None
        elif own:
            self.objection = own.plain()
            return None
        if kind is None:
            return None
        propagation.note_use(kind)
        if isinstance(kind, Rows) and not kind.layout.is_spread and not self._is_sum_in_python(kind):
            kind = Meant(kind.shares)
        try:
            root = tail.node_of(output, kind)
        except MixedError as why:
            self.objection = Own(sites.here(), f"the loss {why}")
            return None
        if (
            isinstance(kind, Rows)
            and kind.layout.is_spread
            and of_gradient is None
            and isinstance(root, Part)
        ):
            # The gradient that the script has made may be full of 1 / len(x).
            scale = rows.number(gradient.mean(), 1)
            scale.may_be_own = True
            root.scales += (scale,)
        return root

    def _is_sum_in_python(self, kind: Rows) -> bool:
        """If every rank has one sample, and nothing has been added up, a loss of that sample stands for a mean."""
        key, share = sites.here().key, newest(kind.shares)
        if not kind.layout.owners.is_single or share.cut.total > share.size:
            _sums_in_python.add(key)
        is_divided = any(scale.power == -1 for scale in kind.scales)
        is_sum = kind.is_summed or is_divided or key in _sums_in_python
        return (
            is_sum
            and kind.layout.dim is None
            and not (kind.is_assumed and not rows.covers(kind.layout.owners.samples, kind.shares))
        )

    def _check_sums_in_python(self) -> None:
        by_site: dict[int, list[Part]] = {}
        for part in self.parts:
            if not rows.covers(part.samples, part.shares):
                by_site.setdefault(part.site.key, []).append(part)
        for parts in by_site.values():
            samples = {sample for part in parts for sample in part.samples}
            is_whole = self.found_nothing or rows.covers(samples, parts[0].shares)
            if not parts[0].is_assumed and (
                not is_whole or (len(parts) > 1 and parts[0] in self.needs_total)
            ):
                self.objection = Own(parts[0].site, "the loss uses only some of the rank's samples")

    @property
    def found_nothing(self) -> bool:
        return step.found_nothing or any(share.has_empty_tensors for share in self.shares)

    @property
    def is_certain(self) -> bool:
        return any(not part.is_assumed for part in self.parts)

    def account(self, meanings: Meanings, facts: int = 0) -> Account:
        times, events = [time for time, _ in step.events], [site for _, site in step.events]
        entries, values = [], []
        for node in self.leaves:
            entry, value = self._entry(node, bisect.bisect_left(times, node.born), meanings)
            entries.append(entry)
            values.append(value)
        is_nonlinear = any(root and root.form is Form.OTHER for root in self.roots)
        for holds, fact in (
            (self.found_nothing, Fact.FOUND_NOTHING),
            (step.was_random(), Fact.IS_RANDOM),
            (step.carries_state, Fact.CARRIES_STATE),
            (self.is_certain, Fact.IS_CERTAIN),
            (is_nonlinear, Fact.IS_NONLINEAR),
            (self.objection, Fact.MUST_TELL),
        ):
            if holds:
                facts |= fact
        notes = frozenset().union(*(part.notes for part in self.parts if not part.is_assumed))
        last = max((entry.turn for entry in entries), default=0)
        sizes = tuple(size for share in self.shares for size in (share.cut.total, *share.loader_sizes))
        return Account(
            entries, values, self._counts(meanings), events[:last], notes, facts, sizes, self.objection
        )

    def _entry(self, node: Node, turn: int, meanings: Meanings) -> tuple[Entry, float]:
        if isinstance(node, Number):
            value = node.value
            if isinstance(value, Tensor):
                may_read = value.is_cpu or step.is_careful or not meanings.is_known(self.keys[node])
                value = float(value) if may_read else None
            return Entry(Role.NUMBER, node.site, turn, (), _traits(node)), UNKNOWN if value is None else value
        if isinstance(node, Same):
            return Entry(Role.SAME, node.site, turn), UNKNOWN
        assert isinstance(node, Part) and node.value is not None
        traits = Trait.IN_PYTHON * node.is_added_in_python
        traits |= Trait.COUNT_ON_DEVICE * isinstance(node.count, Tensor)
        shape: tuple[int, ...] = ()
        if node in self.needs_total:
            traits, shape = traits | Trait.NEEDS_TOTAL, tuple(node.value.shape)
        if node.count is None or isinstance(node.count, Tensor):
            return Entry(
                Role.SUM if node.count is None else Role.MEAN, node.site, turn, shape, traits
            ), UNKNOWN
        return Entry(Role.MEAN, node.site, turn, shape, traits), 0 if node.is_stand_in else node.count

    def _counts(self, meanings: Meanings) -> dict[tuple[int, int], Count]:
        shares = self.shares or entering.current.shares()[-1:]
        counts = {(ROWS, n): _rows_of([share]) for n, share in enumerate(shares[:8])}
        if not self.keys:
            return counts
        if len(shares) > 1:
            counts[ROWS, 8] = _rows_of(shares)
        found: list[tuple[int, float, bool]] = [
            (part.site.key, part.size, not part.is_stand_in) for part in self.parts
        ]
        found += [(site, value, is_real) for site, kept in step.counts.items() for value, is_real in kept]
        wanted = {
            site for site in {site for site, _, _ in found} if meanings.may_go_with(self.keys.values(), site)
        }
        found = [each for each in found if each[0] in wanted]
        names = accounts.numbered(site for site, _, _ in found)
        for name, (_, value, is_real) in sorted(zip(names, found, strict=True)):
            counts[name] = Count(value, value * is_real)  # type: ignore[index]
        return counts


def _rows_of(shares: Sequence[Share]) -> Count:
    return Count(
        sum(share.rows for share in shares), sum(0 if share.is_own else share.cut.total for share in shares)
    )


def _marked_scales(part: Part) -> Sequence[Number]:
    """Of a sum's divisors, only the last that may be its count is taken for that."""
    is_sum = part.count is None
    for scale in reversed(part.scales):
        scale.scales_a_sum = is_sum
        if scale.power == -1 and part.share and isinstance(scale.value, (int, float)):
            is_sum &= scale.value % part.share.rows != 0
    return part.scales


def _traits(number: Number) -> int:
    return sum(
        trait
        for holds, trait in (
            (number.power == 1, Trait.MULTIPLIES),
            (number.power == -1, Trait.DIVIDES),
            (number.scales_a_sum, Trait.SCALES_A_SUM),
            (isinstance(number.value, int), Trait.IS_INT),
            (number.scales_a_penalty, Trait.SCALES_A_PENALTY),
            (isinstance(number.value, Tensor), Trait.IS_TENSOR),
            (number.may_be_own, Trait.MAY_BE_OWN),
            (number.is_after_read, Trait.AFTER_READ),
            (number.sizes_asked > 0, Trait.SIZE_ASKED),
            (number.sizes_asked < 0, Trait.SIZES_UNWATCHED),
            (number.sizes_asked == 2, Trait.SIZE_ASKED_HERE),
        )
        if holds
    )


def _needing_totals(nodes: list[Node]) -> set[Node]:
    """The nodes on whose values the gradient depends. Any other only needs its weight."""
    needed: set[Node] = {node for node in nodes if isinstance(node, Part) and node.power != 1}
    for node in reversed(nodes):
        if not isinstance(node, Operation) or not (node.is_live or node in needed):
            continue
        is_linear = node.name in tail.LINEAR
        if node.name in ("mul", "div") and len(node.operands) == 2 and not node.kwargs:
            factors = node.operands if node.name == "mul" else node.operands[1:]
            is_linear = any(not factor.share and not factor.is_live for factor in factors)
        if node in needed or not is_linear:
            needed.update(node.operands)
    return needed
