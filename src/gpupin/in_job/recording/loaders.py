"""Measure how the ranks divide each DataLoader's batches, and give one process what they loaded together.

Each rank writes down the indices and samples of its batches. One process loads its own batch too, and the first batch
of a pass shows how the two relate. It keeps its own samples wherever it can, so that a rank with other data is noticed.
"""

import copy
import pickle
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from operator import ne
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from gpupin.in_job.hooking.callsite import script_line
from gpupin.in_job.hooking.patching import around
from gpupin.in_job.recording.following import Following, generators_checksum
from gpupin.in_job.recording.tape import pickled
from gpupin.in_job.training import torch_internals


class _Division(Enum):
    SHARES = auto()  # the ranks' batches add up to one process's
    PER_RANK = auto()  # they add up to more, because the batch size is each rank's
    IN_TURN = auto()  # rank 0 loads a batch for each rank, and sends it there
    ALIKE = auto()  # all ranks load the same samples, and may cut the batch later
    WHOLE_PASSES = auto()  # each rank goes through as many samples as one process
    OTHER = auto()  # they add up to less, or are one and the same part of it
    UNKNOWN = auto()  # some ranks do not make this pass


class _Batch(NamedTuple):
    indices: list[Any]  # None for each sample of a stream
    dataset: int | None  # its length
    batches: int | None  # in the pass


class Loaders:
    def __init__(self, following: Following) -> None:
        self.following = following
        self.latest: _Pass | None = None  # the pass that gave the last batch
        self._passes: Counter[tuple[str, int]] = Counter()
        self._datasets: dict[int, Any] = {}  # by id, in the order of their first passes

    def watch(self) -> None:
        around(DataLoader, "__iter__")(torch_internals.uncompiled(self._iterate))
        if self.following.is_alone and self.following.ranks_tapes:
            around(DataLoader, "__len__")(self._length_on_a_rank)

    def _length_on_a_rank(self, original: Any, loader: "DataLoader[Any]") -> int:
        """With a batch size for each rank, a pass has fewer batches. Scripts use that count to find the last one."""
        own: int = original(loader)
        if isinstance(loader.dataset, IterableDataset):
            return own
        key = "batches", _length(loader.dataset), getattr(loader.batch_sampler, "batch_size", None)
        theirs = self.following.ranks_tapes[0].read(key)
        return min(own, pickle.loads(theirs)) if theirs else own

    def _iterate(self, original: Any, loader: "DataLoader[Any]") -> Any:
        self.following.begin()
        if self.following.is_paused:  # a dataset or a sampler has a loader of its own
            return original(loader)
        # Samples are loaded in the rank itself, where their random numbers can be seen.
        inner = copy.copy(loader)
        torch_internals.reconfigure_loader(inner, num_workers=0, timeout=0, pin_memory=False)
        if loader.batch_sampler is None:
            with self.following.paused():
                return original(inner)
        self._datasets[id(loader.dataset)] = loader.dataset
        # Under a framework, one line of the script starts the passes over all datasets.
        series = script_line(), list(self._datasets).index(id(loader.dataset))
        self._passes[series] += 1
        return _Pass(self, (*series, self._passes[series]), inner, original)

    def before_backward(self) -> None:
        """Only a pass that is trained on counts. An evaluation may be divided in any way."""
        if self.latest is not None and self.following.is_alone:
            self.latest.report()


class _Pass:
    def __init__(
        self, loaders: Loaders, key: tuple[str, int, int], loader: "DataLoader[Any]", iterate: Any
    ) -> None:
        self._loaders, self._following, self._key = loaders, loaders.following, key
        self._collate, self._sampler = loader.collate_fn, loader.batch_sampler
        self._dataset = None if isinstance(loader.dataset, IterableDataset) else _length(loader.dataset)
        self._number = 0
        self._indices: list[Any] = []
        self._division: _Division | None = None
        self._has_drawn = self._is_lost = False
        self._generators = 0  # their checksum, between the sampler and the dataset
        self._samples: Any = None
        self._loader = copy.copy(loader)
        torch_internals.reconfigure_loader(
            loader, collate_fn=self._take, batch_sampler=self._noting_indices()
        )
        with self._following.paused():
            self._batches = iterate(loader)

    def __iter__(self) -> "_Pass":
        return self

    def __bool__(self) -> bool:
        return True  # even where the pass has no length

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def _noting_indices(self) -> Iterator[Any]:
        """A generator, like torch's own BatchSampler: it draws nothing before the first batch."""
        assert self._sampler is not None
        for indices in self._sampler:
            self._indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            self._generators = generators_checksum()
            yield indices

    def _take(self, samples: Any) -> Any:
        """It stands for collate_fn, which must not run while draws are not followed."""
        self._has_drawn |= generators_checksum() != self._generators
        self._samples = samples

    @torch_internals.uncompiled
    def __next__(self) -> Any:
        following = self._following
        with following.paused():
            next(self._batches)
            samples, self._samples = self._samples, None
            own = _Batch(self._indices[: _length(samples)], self._dataset, _length(self._sampler))
            if not following.ranks_tapes:
                self._write(own, samples)
            elif following.is_alone:
                samples = self._for_one_process(own, samples)
        self._number += 1
        self._loaders.latest, following.has_loader = self, True
        return self._collate(samples)

    def _write(self, own: _Batch, samples: Any) -> None:
        tape, key_of_length = self._following.tape, ("batches", own.dataset, len(own.indices))
        if own.batches and not self._number and key_of_length not in tape:
            tape.write(key_of_length, own.batches, "indices")
        tape.write((*self._key, self._number), own, "indices")
        if tape.has_room(self._key):
            tape.write((*self._key, "samples", self._number), samples, self._key)

    def _for_one_process(self, own: _Batch, samples: Any) -> Any:
        tapes = self._following.ranks_tapes
        places = [(tape, self._number) for tape in tapes]
        if self._key[0] in self._following.orders.in_turn and (*self._key, 0) not in tapes[-1]:
            self._division = _Division.IN_TURN
            places = [(tapes[0], self._number * len(tapes) + rank) for rank in range(len(tapes))]
        found = [(tape, number, data) for tape, number in places if (data := tape.read((*self._key, number)))]
        theirs: list[_Batch] = [pickle.loads(data) for _, _, data in found]
        pickles = [tape.read((*self._key, "samples", number)) for tape, number, _ in found]
        if self._division is None:
            self._division = (
                _division(own, theirs, pickles) if len(found) == len(tapes) else _Division.UNKNOWN
            )
        if self._division in (_Division.WHOLE_PASSES, _Division.OTHER, _Division.UNKNOWN):
            return samples
        if not theirs:
            if self._division is _Division.PER_RANK or self._division is _Division.IN_TURN:
                raise StopIteration  # the ranks' pass is shorter, or they were ended before this batch
            return samples
        return self._as_on_the_ranks(own, samples, theirs, pickles)

    def _as_on_the_ranks(
        self, own: _Batch, samples: Any, theirs: list[_Batch], pickles: list[bytes | None]
    ) -> Any:
        if self._division is _Division.ALIKE:
            theirs, pickles = theirs[:1], pickles[:1]
        indices = [index for batch in theirs for index in batch.indices]
        kept = _without_stand_ins(indices, own) if self._division is _Division.SHARES else range(len(indices))
        names, own_names = [repr(indices[n]) for n in kept], list(map(repr, own.indices))
        is_own = own.dataset == theirs[0].dataset and sorted(names) == sorted(own_names)
        if (
            is_own
            and (own.dataset or self._division is _Division.ALIKE)
            and not self._is_random(own, samples)
        ):
            is_in_order = names == own_names or not isinstance(samples, list)
            return samples if is_in_order else [samples[own_names.index(name)] for name in names]
        parts = [pickle.loads(data) if data else None for data in pickles]
        if not all(isinstance(part, list) for part in parts):
            self._is_lost = True
            return samples
        together = [sample for part in parts for sample in part or ()]
        return [together[n] for n in kept]

    def _is_random(self, own: _Batch, samples: Any) -> bool:
        """A dataset with a generator of its own shows it by giving other samples when it is asked again."""
        if not self._has_drawn and own.dataset and isinstance(samples, list):
            dataset: Any = self._loader.dataset
            in_bulk = getattr(dataset, "__getitems__", None)
            again = in_bulk(own.indices) if in_bulk else [dataset[index] for index in own.indices]
            self._has_drawn = any(map(ne, map(pickled, samples), map(pickled, again)))
        return self._has_drawn

    def report(self) -> None:
        following, line = self._following, self._key[0]
        if self._division in (_Division.PER_RANK, _Division.IN_TURN):
            following.note(is_per_rank=True)
        elif self._division is _Division.WHOLE_PASSES:
            following.note(has_whole_passes=True)
        elif self._division is _Division.OTHER:
            following.note(has_other_batches=True)
        elif self._division is _Division.UNKNOWN:
            following.doubt(f"not every rank loads the batches of {line}")
            if following.ranks_tapes[0].length(*self._key) > self._number:
                following.suggest("in_turn", line)
        if self._is_lost:
            following.doubt(f"the ranks' samples of {line} are too large to keep, or cannot be pickled")


def _division(own: _Batch, theirs: list[_Batch], pickles: list[bytes | None]) -> _Division:
    first = theirs[0]
    same_indices = all(batch == first for batch in theirs)
    same_samples = same_indices and len(set(pickles)) == 1
    if same_samples and len(first.indices) == len(own.indices):
        return _Division.ALIKE
    # The lengths count batches, of which the last may be short or dropped. So they are compared roughly.
    their_pass, own_pass = ((batch.batches or 0) * len(batch.indices) for batch in (first, own))
    if their_pass > 0.75 * own_pass and own_pass > len(own.indices):
        return _Division.WHOLE_PASSES
    if same_samples or (same_indices and own.dataset and own.dataset == first.dataset):
        return _Division.ALIKE if len(first.indices) == len(own.indices) else _Division.OTHER
    indices = [index for batch in theirs for index in batch.indices]
    if len(_without_stand_ins(indices, own)) == len(own.indices):
        return _Division.SHARES
    return _Division.PER_RANK if len(indices) > len(own.indices) else _Division.OTHER


def _without_stand_ins(indices: list[Any], own: _Batch) -> list[int]:
    """The positions of the real samples. A rank that has no share of a short batch repeats another rank's sample."""
    first = {repr(index): position for position, index in reversed(list(enumerate(indices)))}
    has_stand_ins = own.dataset and len(indices) > len(first) == len(own.indices)
    return sorted(first.values()) if has_stand_ins else list(range(len(indices)))


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
