"""Tensors that leave torch or the process: DLPack, the CUDA array interface, and multiprocessing."""

import ctypes
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from gpupin.in_job.hooking.patching import around, replace
from gpupin.in_job.simulator import compat, driver
from gpupin.in_job.simulator.base import C, cannot_simulate
from gpupin.in_job.simulator.driver import CPU
from gpupin.in_job.simulator.tags import place, storage_of, unobserved

_DL_CPU, _DL_CUDA = 1, 2
# The byte offset of the DLTensor in each kind of capsule.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_FOREIGN = "an array in a real GPU's memory"

# The storages that were exported, by the address of their memory.
_exported: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_GetPointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_capsule_pointer = _GetPointer(("PyCapsule_GetPointer", ctypes.pythonapi))


class _DLTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


def _contents(capsule: Any) -> _DLTensor | None:
    if type(capsule).__name__ != "PyCapsule" or (name := _capsule_name(capsule)) not in _OFFSETS:
        return None
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + _OFFSETS[name])


def _export(tensor: Tensor) -> None:
    with unobserved():
        storage = storage_of(tensor)
    _exported[storage.data_ptr()] = storage


def _exporter_of(address: int) -> Any:
    for start, storage in list(_exported.items()):
        if start <= address < start + storage.nbytes():
            return storage
    raise cannot_simulate(_FOREIGN)


def _borrow(tensor: Tensor, ordinal: int) -> Tensor:
    """Tag the tensor without charging the GPU, because the owner of its memory was already charged."""
    with unobserved():
        storage_of(tensor)._place = ordinal
    return tensor


def _to_dlpack(original: Any, tensor: Tensor, **options: Any) -> Any:
    dl_device, copy = options.get("dl_device"), options.get("copy")
    if dl_device is not None and dl_device[0] in (_DL_CPU, _DL_CUDA):
        wanted = CPU if dl_device[0] == _DL_CPU else dl_device[1]
        if wanted != max(place(tensor), CPU):
            if copy is False:
                raise ValueError("cannot move (i.e. copy=False) tensor to another device without copying")
            tensor, copy = tensor.to("cpu" if wanted == CPU else wanted), None
        options |= {"dl_device": None, "copy": copy}
    if (ordinal := place(tensor)) < 0:
        return original(tensor, **options)
    tensor = tensor.clone() if copy else tensor
    _export(tensor)
    contents = _contents(capsule := original(tensor))
    assert contents is not None
    contents.device_type, contents.device_id = _DL_CUDA, ordinal
    return capsule


def _from_dlpack(original: Any, capsule: Any) -> Any:
    contents = _contents(capsule)
    if contents is None or contents.device_type != _DL_CUDA:
        return original(capsule)
    if contents.data:
        _exporter_of(contents.data)
    ordinal = driver.checked(contents.device_id)
    contents.device_type, contents.device_id = _DL_CPU, 0
    return _borrow(original(capsule), ordinal)


def imported(data: Any) -> Any:
    """Return a tensor on the memory of an object with the CUDA array interface, and any other data as is."""
    if isinstance(data, Tensor) or not hasattr(data, "__cuda_array_interface__"):
        return data
    import numpy

    interface = data.__cuda_array_interface__
    address = interface["data"][0]
    storage = _exporter_of(address) if address else None
    holder = type("Memory", (), {"__array_interface__": {**interface, "version": 3}, "owner": data})()
    array = numpy.asarray(holder) if address else numpy.empty(interface["shape"], interface["typestr"])
    return _borrow(torch.from_numpy(array), driver.current() if storage is None else storage._place)


def _rebuild_shared(ordinal: int, rebuild: Any, args: Any) -> Tensor:
    driver.touch(driver.checked(ordinal))
    return _borrow(rebuild(*args), ordinal)


def _reduce(tensor: Tensor) -> Any:
    """Pickle a GPU tensor for another process as shared memory plus an ordinal, instead of by CUDA IPC."""
    if (ordinal := place(tensor)) < 0 or (tensor.requires_grad and not tensor.is_leaf):
        return reductions.reduce_tensor(tensor)
    with unobserved(), C._DisableTorchDispatch():
        storage = storage_of(tensor)
        # The storage is pickled after this function returns, and must report the CPU then. So an untagged
        # twin on the same memory is pickled instead.
        if not hasattr(storage, "_twin"):
            storage._twin = storage._new_shared_fd_cpu(*C.StorageBase._share_fd_cpu_(storage))
        twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
        twin.set_(storage._twin, tensor.storage_offset(), tensor.shape, tensor.stride())
        twin = Tensor._make_subclass(type(tensor), twin, tensor.requires_grad)
        return _rebuild_shared, (ordinal, *reductions.reduce_tensor(twin))


def install() -> None:
    for name in compat.DLPACK_EXPORTERS:
        around(C, name)(_to_dlpack)
    for owner in compat.DLPACK_IMPORTER_OWNERS:
        around(owner, "_from_dlpack")(_from_dlpack)
    for owner in (torch, torch.utils.dlpack):
        replace(owner, "to_dlpack", C._to_dlpack)

    describe = vars(Tensor)["__cuda_array_interface__"].fget

    def cuda_array_interface(tensor: Tensor) -> Any:
        with unobserved():
            interface = describe(tensor)
        _export(tensor)
        return interface

    replace(Tensor, "__cuda_array_interface__", property(cuda_array_interface))
    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce)
