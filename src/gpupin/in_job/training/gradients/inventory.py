"""The tensors that the parallel models have now, and whether the ranks' are equal.

Scripts freeze, thaw, replace and drop parameters, so the models are looked at before every backward. That look is
cheap, and the lists are made again only when it shows a change.
"""

import weakref
from collections.abc import Sequence
from operator import attrgetter, eq
from typing import Any

import torch
from torch import Tensor, nn

from gpupin.base.errors import GpupinError
from gpupin.in_job.runtime.lockstep import Lockstep, digest
from gpupin.in_job.training import comparing, torch_internals
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.gradients.models import Models

DRIFT_FIXES = (
    "change weights and gradients alike on every rank, or call gpupin.sync(model) afterwards",
    "get gradients from backward(): those of torch.autograd.grad are not averaged",
    "average any loss that steers the update, such as the one that LBFGS's closure returns",
)
_FORM, _TRAINED = attrgetter("shape", "dtype", "requires_grad"), attrgetter("requires_grad")


class Inventory:
    def __init__(self, lockstep: Lockstep, models: Models) -> None:
        self.lockstep, self.models = lockstep, models
        self.parameters: list[Tensor] = []  # the trainable ones. A parameter's index is its position here
        self.owners: list[int] = []  # for each of those, the number of its model
        self.indices: dict[int, int] = {}  # by the parameter's id
        self.buffers: list[Tensor] = []  # only the persistent ones. The others are caches, which may differ
        self.dense_buffers: list[Tensor] = []  # it is a new list whenever one is replaced, or moves in memory
        self.new: list[Tensor] = []  # the parameters that still need rank 0's values
        self.layout = 0  # a checksum of the shapes and types, to compare with other ranks
        self.edition = 0  # it grows whenever `parameters` changes
        self.frozen: list[Tensor] = []
        self._seen_buffers: list[Tensor] = []
        self._signature: list[Any] | None = None  # the id, shape and type of each parameter
        self._roots: list[int] = []  # the models' numbers
        self._modules: list[weakref.ref[nn.Module]] = []
        # What the last look has shown of the parameters, the modules' members and the buffers.
        self._forms: list[Any] = []
        self._members: list[int] = []
        self._addresses: list[int] = []
        self._aligned = weakref.WeakValueDictionary[
            int, Tensor
        ]()  # the tensors that have had rank 0's values, by id
        self._names: dict[int, str] = {}  # by id, since a model may be gone when its parameters are compared
        # For each name in the models that the script has dropped: how many had it, and the sum of their checksums.
        self._dropped: dict[str, tuple[int, int]] = {}

    def refresh(self, *, afresh: bool = False) -> None:
        by_number = self.models.by_number()
        roots, models = list(by_number), list(by_number.values())
        if not afresh and roots == self._roots and self._looks_the_same():
            return
        trainable: dict[int, Tensor] = {}
        buffers: dict[int, Tensor] = {}
        self.owners, frozen = [], []
        for number, model in enumerate(models):
            its_parameters, its_buffers = torch_internals.own_tensors(model)
            trainable.update((id(p), p) for p in its_parameters if p.requires_grad)
            frozen += [p for p in its_parameters if not p.requires_grad]
            buffers.update(zip(map(id, its_buffers), its_buffers, strict=True))
            self.owners += [number] * (len(trainable) - len(self.owners))
        if not set(self._roots) <= set(roots):
            self._remember_dropped({*trainable, *map(id, frozen)})
        self._roots, self.frozen, self.buffers = roots, frozen, list(buffers.values())
        self.dense_buffers = [buffer for buffer in self.buffers if buffer.layout == torch.strided]
        signature = [(key, parameter.shape, parameter.dtype) for key, parameter in trainable.items()]
        if afresh or signature != self._signature:
            waiting = set(map(id, self.new))
            self.new = [p for key, p in trainable.items() if key in waiting or key not in self.indices]
            self._signature, self.parameters = signature, list(trainable.values())
            self.indices = {key: index for index, key in enumerate(trainable)}
            self.edition += 1
        if any(id(p) not in self._aligned for p in self.new) or not self._names.keys() >= self.indices.keys():
            self._names = comparing.names(models)
        self.layout = digest([(t.shape, t.dtype) for t in (*self.parameters, *self.buffers)])
        self._modules = [weakref.ref(module) for module in self.models.modules()]
        self._forms = list(map(_FORM, self.parameters))
        self._members = torch_internals.member_ids(self.models.modules())
        self._addresses = self._buffer_addresses()

    def _looks_the_same(self) -> bool:
        modules = list(map(weakref.ref.__call__, self._modules))
        return (
            self._signature is not None
            and None not in modules
            and torch_internals.member_ids(modules) == self._members
            # A list of the new forms would be long enough to start Python's garbage collector at each step.
            and all(map(eq, map(_FORM, self.parameters), self._forms))
            and not any(map(_TRAINED, self.frozen))
            and self._buffer_addresses() == self._addresses
        )

    def _buffer_addresses(self) -> list[int]:
        """A buffer that gets another type or shape gets other memory too, and its address is the quickest to read."""
        return list(map(Tensor.data_ptr, self.dense_buffers))

    def replaced_buffers(self) -> list[Tensor]:
        """All buffers if any has been replaced or has moved since the last call, and else none."""
        seen, self._seen_buffers = self._seen_buffers, self.dense_buffers
        return [] if seen is self.dense_buffers else self.buffers

    def note_aligned(self, tensors: Sequence[Tensor]) -> None:
        """These now have rank 0's values."""
        done = {id(tensor): tensor for tensor in tensors}
        self._aligned.update(done)
        self.new = [parameter for parameter in self.new if id(parameter) not in done]

    def name(self, tensor: Tensor) -> str:
        return comparing.names(self.models.all()).get(id(tensor)) or self._names.get(id(tensor), "a tensor")

    def check_weights(self) -> None:
        """It is collective, and the ranks must have agreed on the layout."""
        if drift := comparing.find_drift(self.lockstep, self._comparable(), self.name):
            raise GpupinError(f"the ranks have drifted apart: {drift}", fixes=DRIFT_FIXES)

    def check_at_exit(self) -> None:
        """There is no `refresh` first: of a model that was a local variable, only this list is left."""
        parameters = self._comparable()
        (count, dropped), *others = self.lockstep.exchange((len(parameters), self._dropped))
        drift = None
        if all(count == theirs for theirs, _ in others):
            drift = comparing.find_drift(self.lockstep, parameters, self.name)
        for rank, (_, theirs) in enumerate(others, 1):
            for name in (name for name in dropped if name in theirs):
                if dropped[name][0] == theirs[name][0] and dropped[name] != theirs[name]:
                    drift = drift or f"rank {rank}'s {name} differed from rank 0's, in a model that is gone"
        if drift:
            warn_once(f"the ranks ended with different weights: {drift}")

    def _comparable(self) -> list[Tensor]:
        new = set(map(id, self.new))
        trained = [p for p in self.parameters if id(p) not in new and not p.is_meta]
        return trained + [p for p in self.frozen if id(p) in self._aligned and comparing.has_plain_values(p)]

    def _remember_dropped(self, kept: set[int]) -> None:
        gone = [parameter for parameter in self._comparable() if id(parameter) not in kept]
        for parameter, checksum in zip(gone, comparing.checksums(gone), strict=True):
            name = self._names.get(id(parameter), "a tensor")
            count, total = self._dropped.get(name, (0, 0))
            self._dropped[name] = count + 1, total + checksum
