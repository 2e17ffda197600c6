"""Which kind each tensor has.

Nothing is put on a tensor, since it would be saved with it. A kind is kept by the tensor's id, and beside that by its
memory, for aliases that were made unseen or before the memory was written to.
"""

import weakref
from typing import Any, NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gpupin.in_job.rowwise.layouts import Layout
from gpupin.in_job.training.loss import internals, sites
from gpupin.in_job.training.loss.kinds import Kind, Node, Operation, Own, Rows, Scaled
from gpupin.in_job.training.loss.step import step, thread


class _Memory(NamedTuple):
    storage: StorageWeakRef  # it keeps the key from being used again
    kind: Any  # a weak reference if the kind holds tensors, which must be freed with the script's
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    site: sites.Site | None  # where it was written to in place


class _Tag(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("key", "kind", "memory")
    key: int
    kind: Kind
    memory: _Memory | None


_tags: dict[int, _Tag] = {}
_memories: dict[int, _Memory] = {}
_memories_after_purge = 0


def kind_of(tensor: Tensor) -> Kind | None:
    memory, tag = _memories.get(internals.storage_key(tensor)), _tags.get(id(tensor))
    if tag is not None and tag.memory is memory:
        return tag.kind
    if memory is None:
        return None
    kind = _kind_of_alias(tensor, memory)
    label(tensor, kind)
    return kind


def label(tensor: Tensor, kind: Kind) -> None:
    """Give a kind to this tensor alone. Others that share its memory keep theirs."""
    _tag(tensor, kind, _memories.get(internals.storage_key(tensor)))


def give(tensor: Tensor, kind: Kind, site: sites.Site | None = None) -> None:
    """Give a kind to a tensor and to its memory."""
    key, memory = internals.storage_key(tensor), None
    if key and not tensor.is_nested:
        if len(_memories) > 2 * _memories_after_purge + 256:
            _purge()
        kept = weakref.ref(kind) if isinstance(kind, (Node, Scaled)) else kind
        storage = _memories[key].storage if key in _memories else StorageWeakRef(tensor.untyped_storage())
        memory = _memories[key] = _Memory(storage, kept, tensor.shape, tensor.stride(), site)
    _tag(tensor, kind, memory)


def forget(tensor: Tensor) -> None:
    """The tensor has been overwritten with something that is the same on all ranks."""
    if is_whole(tensor):
        _memories.pop(internals.storage_key(tensor), None)
        _tags.pop(id(tensor), None)


def site_of_write(tensor: Tensor) -> sites.Site | None:
    memory = _memories.get(internals.storage_key(tensor))
    return memory.site if memory else None


def is_whole(tensor: Tensor) -> bool:
    return not internals.storage_key(tensor) or tensor.nbytes >= tensor.untyped_storage().nbytes()


def _tag(tensor: Tensor, kind: Kind, memory: _Memory | None) -> None:
    if kind.made_in is None and not isinstance(kind, Own):
        kind.made_in = thread.module_call
    tag = _Tag(tensor, _remove)
    tag.key, tag.kind, tag.memory = id(tensor), kind, memory
    _tags[tag.key] = tag


def _remove(tag: _Tag, tags: dict[int, _Tag] = _tags) -> None:
    if tags.get(tag.key) is tag:
        del tags[tag.key]


def _purge() -> None:
    global _memories_after_purge
    for key, memory in list(_memories.items()):
        if memory.storage.expired():
            del _memories[key]
    _memories_after_purge = len(_memories)


def _kind_of_alias(tensor: Tensor, memory: _Memory) -> Kind:
    kind: Kind | None = memory.kind() if isinstance(memory.kind, weakref.ref) else memory.kind
    is_alike = (tensor.shape, tensor.stride()) == (memory.shape, memory.strides)
    if isinstance(kind, Node) and not is_alike:
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        return Operation(sites.here(), "view", _view_of, (kind, *geometry), {})
    if isinstance(kind, Rows) and kind.layout.is_spread and not is_alike:
        dim = kind.layout.dim or 0
        layout = _layout_of_alias(tensor, kind.layout, memory.shape[dim], memory.strides[dim])
        if layout is not None:
            return Rows(layout, kind.shares, is_assumed=kind.is_assumed, step=step.number)
        kind = None
    if kind is None or (isinstance(kind, Scaled) and not is_alike):
        return Own(
            sites.here(), "it reads a tensor that was changed, through another, by this rank's samples"
        )
    return kind


def _view_of(whole: Tensor, *geometry: Any) -> Tensor:
    return whole.flatten().clone().as_strided(*geometry)


def _layout_of_alias(tensor: Tensor, layout: Layout, length: int, stride: int) -> Layout | None:
    geometry = list(zip(tensor.shape, tensor.stride(), strict=True))
    if (length, stride) in geometry:
        return layout.along(geometry.index((length, stride)))
    if any(step % (length * stride) and size * step > stride for size, step in geometry if size > 1):
        return None
    if not layout.owners.repeat:
        return layout.along(None)
    return Layout(None, layout.owners.at([tensor.storage_offset() // stride % length]))
