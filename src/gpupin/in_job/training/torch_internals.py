"""The private and changing names of torch that training and `verify` need. The loss has more, in its internals.py."""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from itertools import chain
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch as _torch

from gpupin.in_job.hooking.imports import when_imported
from gpupin.in_job.hooking.patching import around
from gpupin.in_job.hooking.torch_compat import DYNAMO, release

torch: Any = _torch  # its stubs lack most of these names


_Function = TypeVar("_Function", bound="Callable[..., Any]")


def current_stream_id(ordinal: int) -> tuple[int, int, int]:
    """A key for the GPU's current stream, at a tenth of the cost of making a Stream."""
    key: tuple[int, int, int] = torch._C._cuda_getCurrentStream(ordinal)
    return key


def stream_from_id(key: tuple[int, int, int]) -> Any:
    return torch.cuda.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])


def stream_setters() -> list[tuple[Any, str]]:
    """The functions beneath `with torch.cuda.stream(stream)` and its like, and those of `with stream`."""
    owners = torch.cuda, getattr(torch, "accelerator", None)
    setters = [(owner, "set_stream") for owner in owners if hasattr(owner, "set_stream")]
    if hasattr(torch.Stream, "__enter__"):  # torch.cuda.Stream inherits these
        setters += [(_WritableClass(torch.Stream), name) for name in ("__enter__", "__exit__")]
    return setters


class _WritableClass:
    """Sets methods of a class that is written in C, which `setattr` refuses to do."""

    def __init__(self, cls: type) -> None:
        vars(self)["cls"] = cls

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cls, name)

    def __setattr__(self, name: str, method: Any) -> None:
        import ctypes

        (members,) = gc.get_referents(vars(self.cls))  # the dict behind the read-only view
        members[name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self.cls))


def multiplies_in_tf32() -> bool:
    """From torch 2.9 on there are two settings, and reading the old one raises once the new one has been used."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if release() >= (2, 9) else matmul.allow_tf32)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def next_node_number() -> int:
    """Autograd numbers the nodes that each thread makes. This is the number that this thread's next one gets."""
    return int(torch._C._autograd._get_sequence_nr())


def node_saved(node: Any, name: str) -> Any:
    """What a node has kept for its backward. It is None if there is no such thing, or if a hook has packed it.

    Unpacking would run a checkpoint's forward again, and hooks that offload a tensor may give it back only once.
    """
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None):
        return None
    return getattr(node, f"_saved_{name}", None)


def node_types(node: Any) -> list[Any]:
    """The types of a node's outputs in the forward. Before torch 2.5, only its saved tensors can tell."""
    if hasattr(node, "_input_metadata"):
        return [output.dtype for output in node._input_metadata]
    return [getattr(node_saved(node, name), "dtype", None) for name in ("self", "input", "mat1")]


def copy_all(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    torch._foreach_copy_(targets, sources)


def versions(tensors: Iterable[Any]) -> list[int | None]:
    """For each tensor, a number that grows when it is changed in place. None stays None."""
    return [None if tensor is None else tensor._version for tensor in tensors]


def users_of_storage(tensor: Any) -> int | None:
    """It grows by one for each tensor that shares this one's memory. Old CPU builds cannot tell."""
    count, storage = getattr(torch._C, "_storage_Use_Count", None), tensor.untyped_storage()
    return int(count(storage._cdata)) if count else None


def flatten(tensors: Sequence[Any]) -> Any:
    return torch._C._nn.flatten_dense_tensors(tensors)


def own_tensors(model: Any) -> tuple[list[Any], list[Any]]:
    """A model's parameters and persistent buffers, with repeats. It is five times as fast as `parameters()`."""
    parameters, buffers = [], []
    stack, seen = [model], set()
    while stack:
        module = stack.pop()
        parameters += module._parameters.values()
        if module._buffers:
            caches = module._non_persistent_buffers_set
            buffers += [buffer for name, buffer in module._buffers.items() if name not in caches]
        if module._modules and module not in seen:
            seen.add(module)
            stack += [child for child in reversed(module._modules.values()) if child is not None]
    return [p for p in parameters if p is not None], [b for b in buffers if b is not None]


def member_ids(modules: Iterable[Any]) -> list[int]:
    """The ids of these modules' own parameters, buffers and children. It runs at each step, so its loops are in C."""
    tables = chain.from_iterable(map(attrgetter("_parameters", "_buffers", "_modules"), modules))
    return list(map(id, chain.from_iterable(map(methodcaller("values"), filter(None, tables)))))


def plain_batch_norm(layer: Any, x: Any) -> Any:
    """Run a SyncBatchNorm on this rank's rows alone."""
    return torch.nn.modules.batchnorm._BatchNorm.forward(layer, x)


def has_running_statistics(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def reconfigure_loader(loader: Any, **changes: Any) -> None:
    """Change a copy of a DataLoader, which torch refuses once it is built. It gets new workers, and keeps its order."""
    vars(loader).update(changes, _iterator=None, in_order=True)


def uncompiled(function: _Function) -> _Function:
    """A decorator like torch.compiler.disable, which does not import the compiler: that takes seconds."""
    current = [function]
    when_imported(DYNAMO, lambda dynamo: current.append(dynamo.disable(function)))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return current[-1](*args, **kwargs)

    return cast(_Function, call)


def split_compiled_graphs(wanted: Callable[[], bool], bucket_bytes: int) -> None:
    """Make torch.compile cut its graphs at bucket boundaries whenever `wanted()`, as it does inside a DDP module.

    A whole graph's backward gives all gradients at once, so that no all-reduce could overlap it.
    """
    stand_in = SimpleNamespace(bucket_bytes_cap=bucket_bytes)
    ddp = torch.nn.parallel.DistributedDataParallel
    if not hasattr(ddp, "_get_active_ddp_module"):
        return
    active = ddp._get_active_ddp_module
    ddp._get_active_ddp_module = staticmethod(lambda: active() or (stand_in if wanted() else None))

    def keep_whole_if_need_be(backends: Any) -> None:
        @around(backends.DDPOptimizer, "compile_fn")
        def compile_graph(original: Any, splitter: Any, graph: Any, inputs: Any, **options: Any) -> Any:
            if getattr(splitter.backend_compile_fn, "__name__", "") == "_convert_frame_assert":
                # With fullgraph=True, torch 2.1 takes one of its own wrappers for the backend.
                splitter.backend_compile_fn = splitter.backend_compile_fn._torchdynamo_orig_callable
            try:
                return original(splitter, graph, inputs, **options)
            except Exception as error:
                # torch cannot split every graph. Its own exceptions, which restart the tracing, must pass.
                if active() or type(error).__module__.startswith(DYNAMO):
                    raise
            return splitter.backend_compile_fn(graph, inputs, **options)

    when_imported("torch._dynamo.backends.distributed", keep_whole_if_need_be)
