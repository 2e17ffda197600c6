"""What a tensor can be to the samples. One that has no kind is taken to be the same on all ranks.

- `Rows` has a part for each sample, which is just what one process would have computed for that sample.
- A `Node` follows a sum or mean over the samples. Its value is the rank's own, but it can be computed again from the
  totals of all ranks.
- `Own` has no relation to what one process would have. That is an error only once it reaches a backward or a model.
- `Meant` is like `Own`, but the script has said that it wants it so, or has divided the data itself.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from gpupin.base.errors import GpupinError
from gpupin.in_job.rowwise.layouts import Layout
from gpupin.in_job.training.data.batch_shares import Share
from gpupin.in_job.training.loss.sites import Site

GATHER = "compute it from gpupin.gather(x, grad=True) or gpupin.total(x), which have all ranks' samples"
TOTAL = "pass each sum or count through gpupin.total(), which adds it over the ranks"
PER_RANK = (
    "`with gpupin.per_rank():` around it, if each rank is meant to use only its own samples, as under DDP"
)

STATISTIC = "makes each sample's value depend on a sum or mean over this rank's samples"

clock = itertools.count()


class Note(NamedTuple):
    """A number that went into each sample's value. It must not have come from the rank's share."""

    site: Site
    value: float
    is_after_read: bool = False
    # It is the length of a table that samples were added into, which must follow the share.
    is_table: bool = False
    # It scaled a single sample in a Python loop, so it may well be that sample's own, such as its number of boxes.
    is_of_one_sample: bool = False


Notes = frozenset[Note]


@dataclass(eq=False)
class ModuleCall:
    """A call of a module that is being followed. If a tensor leaves it other than as a result, it must always be."""

    outer: "ModuleCall | None"
    distrust: Callable[[], None]
    is_over: bool = False


class Kind:
    made_in: ModuleCall | None = None
    is_assumed = False


Kinds = dict[int, Kind]  # by the tensor's id


@dataclass(eq=False)
class Own(Kind):
    site: Site
    why: str
    cures: Sequence[str] = (GATHER, PER_RANK)

    def __reduce__(self) -> Any:
        return Own, (self.site, self.why, self.cures)

    def plain(self) -> "Own":
        """The same verdict, without what a subclass keeps."""
        return Own(self.site, self.why, self.cures)

    def error(self) -> GpupinError:
        summary = f"this step would not be one process's: {self.why}"
        return GpupinError(summary, [f"at {line}" for line in self.site.lines()], self.cures)


class Reduced(Own):
    """The script's own all-reduce has made it the same on all ranks. Only as the divisor of a sum is it in doubt."""


@dataclass(eq=False)
class Meant(Kind):
    shares: frozenset[Share]


class Form(IntEnum):
    """How a node depends on the parts below it."""

    LINEAR = 0  # its gradient does not depend on their values
    RATIO = 1  # they are also multiplied or divided by counts, or by learned weights
    OTHER = 2


class Node(Kind):
    share: Share | None = None  # of one of the parts below it. None if there are none
    is_live = False  # it has a gradient
    is_assumed = True  # every part below it is of assumed rows
    is_sum = False  # it grows with the number of samples
    form = Form.LINEAR
    depth = elements = 0  # of the longest chain below it, and of the tensors that this chain keeps

    def __init__(self, site: Site) -> None:
        self.site, self.born = site, next(clock)


class Number(Node):
    """A Python number, or a tensor of one element. It may be a constant, or have come from `len(x)`.

    `power` is 1 if it multiplies, -1 if it divides, and else 0. Its value is None where only its site is known.
    """

    def __init__(self, site: Site, value: float | Tensor | None, power: int = 0) -> None:
        super().__init__(site)
        self.value, self.power = value, power
        self.scales_a_sum = self.scales_a_penalty = False
        self.may_be_own = False  # it was applied to a single sample, so it may be that sample's
        self.is_after_read = False  # the script had read one of the rank's sums, from which it may have come
        self.sizes_asked = -1  # as sizes.asked() gave it

    def as_note(self, *, of_one_sample: bool = False) -> Notes:
        if isinstance(self.value, (int, float)) and math.isfinite(self.value):
            return frozenset(
                [Note(self.site, self.value, self.is_after_read, is_of_one_sample=of_one_sample)]
            )
        return frozenset()


class Same(Node):
    """A tensor that owes nothing to the samples, such as a penalty on the weights."""

    def __init__(self, site: Site, value: Tensor) -> None:
        super().__init__(site)
        self.value, self.is_live, self.elements = value, value.requires_grad, value.numel()


class Part(Node):
    """This rank's part of a sum or a mean. `value` is a copy of the script's tensor, made when that is first used."""

    def __init__(
        self, site: Site, of: "Rows", size: int, count: float | Tensor | None, power: float = 1
    ) -> None:
        super().__init__(site)
        self.value: Tensor | None = None
        self.size, self.count, self.power = size, count, power
        self.shares, self.scales, self.notes = of.shares, of.scales, of.notes
        self.share, self.is_assumed, self.is_sum = newest(of.shares), of.is_assumed, count is None
        self.samples = of.layout.owners.samples
        # Whether its count goes with len(x).
        self.counts_rows = isinstance(count, int) and of.layout.owners.repeat > 0
        self.is_added_in_python = of.layout.dim is None
        self.is_function_result = self.is_meant = False
        self.form = Form.LINEAR if power == 1 else Form.OTHER

    @property
    def is_stand_in(self) -> bool:
        return self.share is not None and self.share.is_stand_in


class Operation(Node):
    """An operator on other nodes. `index` picks one of its results, if it has several."""

    def __init__(
        self,
        site: Site,
        name: str,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        index: int | None = None,
    ) -> None:
        super().__init__(site)
        self.name, self.function, self.args, self.kwargs, self.index = name, function, args, kwargs, index
        self.operands = list(_nodes_in((*args, *kwargs.values())))
        with_parts = [node for node in self.operands if node.share]
        self.share = with_parts[-1].share if with_parts else None
        self.is_assumed = all(node.is_assumed for node in with_parts)
        self.is_live = name != "detach" and any(node.is_live for node in self.operands)
        self.is_sum = any(node.is_sum for node in with_parts)
        self.form = max((node.form for node in with_parts), default=Form.LINEAR)
        deepest = max(self.operands, key=lambda node: node.depth)
        self.depth = deepest.depth + 1
        self.elements = deepest.elements + sum(
            n.elements for n in self.operands if not n.depth and n is not deepest
        )


@dataclass(eq=False)
class Rows(Kind):
    layout: Layout
    shares: frozenset[Share]
    notes: Notes = frozenset()
    # The numbers by which it was last multiplied or divided. A sum of it can still be corrected for them.
    scales: tuple[Number, ...] = ()
    # shard() did not give it. It entered a module with no kind, and its first dimension was taken for the samples.
    is_assumed: bool = False
    is_summed: bool = False  # it is a sum in Python that began at 0, though it may be of one sample
    is_relative: bool = False  # it is the gradient of a mean, and so is off by a positive factor
    is_offset: bool = False  # it says where rows lie in this rank's share, so it may only be an index
    is_blank: bool = False  # it has only the shape of rows, as after empty_like()
    step: int = 0  # the notes of earlier steps have been checked

    @property
    def is_restricted(self) -> bool:
        return self.is_relative or self.is_offset


@dataclass(eq=False)
class Scaled(Own):
    """Rows that were multiplied or divided by a node. A sum of them is the sum of `base`, so scaled."""

    base: Any = None  # the tensor before that, which has its own kind
    factors: tuple[tuple[Node, int], ...] = field(default_factory=tuple)  # each with its power


def _nodes_in(values: Iterable[Any]) -> Iterator[Node]:
    for value in values:
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, Node):
                yield item


def below(roots: Iterable[Node]) -> list[Node]:
    """These nodes and all that they were computed from, in the order in which they were made."""
    found, stack = {}, list(roots)
    while stack:
        node = stack.pop()
        if node.born not in found:
            found[node.born] = node
            if isinstance(node, Operation):
                stack += node.operands
    return [found[born] for born in sorted(found)]


def newest(shares: frozenset[Share]) -> Share:
    return max(shares, key=lambda share: (not share.is_own, share.born))


def shares_of(kind: Kind) -> frozenset[Share]:
    if isinstance(kind, (Rows, Meant)):
        return kind.shares
    return frozenset([kind.share] if isinstance(kind, Node) and kind.share else [])


def is_penalty(kind: Kind | None) -> bool:
    """Whether it is a node that owes nothing to the samples."""
    return isinstance(kind, Node) and kind.share is None


def is_from_shard(kind: Kind | None) -> bool:
    """Whether it depends on this rank's share, where the script has not said that it may."""
    return kind is not None and not isinstance(kind, (Meant, Reduced)) and not kind.is_assumed
