"""Where a tensor has its samples."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_MOST_LISTED = 1 << 12  # beyond this many indices, an irregular order is not written down
# A batch of one sample has lost its dimension, as to squeeze(). The tensor still stands for the batch.
SQUEEZED = -1


class MixedError(Exception):
    """A result is no longer one value for each sample. The text says why, as in "pairs different samples"."""


class Owners(NamedTuple):
    """The sample at each index of a dimension: each of `samples` `repeat` times, and then all of that again.

    A `repeat` of 0 means that the data decides, as after a mask. Such a dimension may also be only a part of what
    the data chose, cut out by position.
    """

    samples: tuple[int, ...]
    repeat: int = 1
    is_part: bool = False

    @property
    def is_single(self) -> bool:
        return self.samples[:1] == self.samples[-1:] and len(set(self.samples)) == 1

    def unordered(self) -> "Owners":
        return Owners(tuple(dict.fromkeys(self.samples)), 0, self.is_part)

    def at(self, indices: Iterable[int]) -> "Owners":
        """The owners of these indices, in their order. The order must be known."""
        return listed([self.samples[index // self.repeat % len(self.samples)] for index in indices])

    def between(self, indices: range) -> "Owners":
        if not self.repeat:
            return self._replace(is_part=True)
        if not indices:
            return self.unordered()
        cycle = self.repeat * len(self.samples)
        if indices.step == 1 and indices.start % cycle == len(indices) % cycle == 0:
            return self
        if indices.step == 1 and indices.start % self.repeat == len(indices) % self.repeat == 0:
            blocks = Owners(self.samples).at(range(indices.start // self.repeat, indices.stop // self.repeat))
            return blocks.stretched(self.repeat)
        if len(indices) > _MOST_LISTED:
            return self.unordered()._replace(is_part=True)
        return self.at(indices)

    def stretched(self, times: int) -> "Owners":
        """Each index becomes so many."""
        return self if self.is_single else self._replace(repeat=self.repeat * times)

    def shrunk(self, times: int) -> "Owners | None":
        """So many indices become one. It is None if they belong to different samples."""
        if self.is_single or not self.repeat:
            return self
        return None if self.repeat % times else self._replace(repeat=self.repeat // times)


def listed(samples: Sequence[int]) -> Owners:
    """The shortest description of these owners, so that equal orders compare equal."""
    starts = [index for index in range(1, len(samples)) if samples[index] != samples[index - 1]]
    repeat = math.gcd(len(samples), *starts)
    blocks = tuple(samples[::repeat])
    cycle = next(n for n in range(1, len(blocks) + 1) if blocks == blocks[:n] * (len(blocks) // n))
    return Owners(blocks[:cycle], repeat if cycle > 1 else 1)


def chained(parts: Sequence[tuple[Owners, int]]) -> Owners:
    """The owners of dimensions that are joined end to end. Each part comes with its length."""
    filled = [(owners, length) for owners, length in parts if length]
    if filled and all(owners.repeat for owners, _ in filled):
        step = math.gcd(
            *(length if owners.is_single else math.gcd(owners.repeat, length) for owners, length in filled)
        )
        if sum(length for _, length in filled) <= step * _MOST_LISTED:
            samples = [
                owners.samples[index // owners.repeat % len(owners.samples)]
                for owners, length in filled
                for index in range(0, length, step)
            ]
            return listed(samples).stretched(step)
    return among(owners for owners, _ in parts)


def among(all_owners: Iterable[Owners]) -> Owners:
    """All these samples, in an order that is not known."""
    return Owners(tuple(dict.fromkeys(sample for owners in all_owners for sample in owners.samples)), 0)


class Layout(NamedTuple):
    """With `dim` None, the whole tensor belongs to its owners, as when a loop has taken one sample from the batch."""

    dim: int | None
    owners: Owners

    @property
    def is_spread(self) -> bool:
        return self.dim is not None and self.dim != SQUEEZED

    def along(self, dim: int | None) -> "Layout":
        return Layout(dim, self.owners)

    def moved(self, by: int) -> "Layout":
        return Layout(self.dim + by, self.owners) if self.dim is not None and self.is_spread else self


def common(layouts: Sequence[Layout]) -> Layout:
    """The layout of operands that meet element by element, once their dimensions have been aligned."""
    first = layouts[0]
    if all(layout == first for layout in layouts):
        return first
    spread = [layout for layout in layouts if layout.is_spread]
    if len({layout.dim for layout in spread}) > 1:
        raise MixedError("pairs every sample with every other")
    ordered = {layout.owners for layout in layouts if layout.owners.repeat}
    if len(ordered) > 1:
        raise MixedError("pairs different samples")
    if spread and len(spread) < len(layouts):
        lone = next(layout for layout in layouts if not layout.is_spread)
        if lone.owners.repeat and not all(layout.owners.is_single for layout in spread):
            raise MixedError("pairs one sample with the others")
    return max(layouts, key=lambda layout: (layout.is_spread, layout.owners.repeat, layout.dim is not None))


def reshaped(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout:
    """The layout after `view`. With a single sample several dimensions may fit, and the likeliest is taken."""
    assert layout.dim is not None
    owners = layout.owners
    if not new:
        return layout.along(SQUEEZED)
    if 0 in old:
        return Layout(
            layout.dim
            if tuple(old[: layout.dim + 1]) == tuple(new[: layout.dim + 1])
            else list(new).index(0),
            owners,
        )
    before, after = math.prod(old[: layout.dim]), math.prod(old[layout.dim + 1 :])
    dims = list(range(len(new)))
    if owners.is_single:
        dims.sort(key=lambda dim: (dim == len(new) - 1, new[dim] != 1, math.prod(new[:dim]) != before))
    else:
        dims.sort(key=lambda dim: new[dim] == 1)
    for dim in dims:
        leading, trailing = math.prod(new[:dim]), math.prod(new[dim + 1 :])
        if before % leading == 0 and after % trailing == 0:  # the dimension has taken in its neighbours
            return Layout(dim, owners.stretched(after // trailing))
        # The new dimension is a part of the old, or overlaps it.
        stretched = owners.stretched(after).shrunk(trailing)
        if stretched is None or leading % before or leading > before * old[layout.dim]:
            continue
        if new[dim] == 1 and not owners.is_single:
            continue
        if not owners.repeat:
            if leading == before and trailing % after == 0:
                return Layout(dim, stretched)
        elif leading == before or new[dim] % (stretched.repeat * len(stretched.samples)) == 0:
            return Layout(dim, stretched)
    raise MixedError("spreads the samples over two dimensions")
