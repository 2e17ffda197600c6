"""Where a batch has its samples.

A `collate_fn` may put them anywhere: along dimension 1 of padded sequences, end to end in a table of boxes, or in a
list. A size that happens to equal the batch's proves nothing, so it is shown two and three copies of one sample.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from gpupin.in_job.training.data import rng
from gpupin.in_job.training.data.rows import is_array

Path = tuple[Any, ...]
# By the path to each array that has samples, their dimension. A list with an item for each sample is LISTED.
Dims = dict[Path, int]
LISTED = -1
_DEPTH = 8


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, (list, tuple)):
        yield from enumerate(value)
    elif not isinstance(value, (Tensor, type)) and not callable(value):
        yield from getattr(value, "__dict__", {}).items()


def walk(
    value: Any, dims: Dims | None, path: Path = (), sample: int | None = None
) -> Iterator[tuple[Path, Any, int | None]]:
    """Each value in a batch, with its path and, inside a list of samples, the number of its sample."""
    yield path, value, sample
    is_listed = sample is None and dims is not None and dims.get(path) == LISTED
    for key, member in _members(value) if len(path) < _DEPTH else ():
        if not isinstance(member, (int, float)):
            yield from walk(member, dims, (*path, key), key if is_listed else sample)


def by_length(batch: Any, total: int, dim: int = 0) -> Dims:
    """For a batch that is cut: what has `total` entries along `dim`, or along its first if it has no such dimension."""
    dims = {}
    for path, value, _ in walk(batch, None):
        if is_array(value):
            axis = dim % value.ndim if -value.ndim <= dim < value.ndim else 0
            if value.shape[axis] == total:
                dims[path] = axis
    return dims


class Collate:
    """A collate_fn that also returns where the batch has its samples. None means along dimension 0 of every tensor."""

    def __init__(self, collate: Any) -> None:
        self.collate = collate
        self._dims: Dims | None = None
        self._is_measured = collate is default_collate

    def __call__(self, samples: Any) -> tuple[Any, "Found"]:
        if not self._is_measured and isinstance(samples, list):
            self._is_measured, self._dims = True, self._measure(samples[0])
        return self.collate(samples), Found(self._dims)

    def _measure(self, sample: Any) -> Dims | None:
        state, batches = rng.get_state(), []
        try:
            for count in (2, 3):
                with rng.SharedGenerators(state).in_use():
                    batches.append(self.collate([copy.deepcopy(sample) for _ in range(count)]))
        except Exception:  # it may insist on a number of samples, or on different ones
            return None
        return dict(_grown(batches[0], batches[1], ()))


class Found:
    """It keeps the dimensions from the loader's thread that pins memory, which rebuilds all containers."""

    def __init__(self, dims: Dims | None) -> None:
        self.dims = dims


def _grown(two: Any, three: Any, path: Path) -> Iterator[tuple[Path, int]]:
    if is_array(two) and is_array(three):
        sizes = list(zip(two.shape, three.shape, strict=False))
        grown = [dim for dim, (few, more) in enumerate(sizes) if few != more]
        # The sample may have no boxes, and then nothing grows.
        for dim in grown[:1] or [dim for dim, (few, _) in enumerate(sizes) if not few][:1]:
            yield path, dim
    elif (
        isinstance(two, (list, tuple))
        and isinstance(three, (list, tuple))
        and (len(two), len(three)) == (2, 3)
    ):
        yield path, LISTED
    elif len(path) < _DEPTH:
        others = dict(_members(three))
        for key, member in _members(two):
            yield from _grown(member, others.get(key), (*path, key))
