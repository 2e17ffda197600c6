"""Every name of torch that is private or differs between releases, outside the simulator. A test keeps it so.

Call these only after torch has been imported: this module never imports it, because the launcher must not. Each
name is looked up when it is used, so one that a future release drops breaks only the hook that needs it.
A function that returns `(owner, name)` tells `patching` what to patch.
"""

from __future__ import annotations

import gc
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import wraps
from importlib import import_module
from itertools import chain
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from gpupin import variables
from gpupin.boot.imports import when_imported
from gpupin.boot.patching import around
from gpupin.mask import names_uuids
from gpupin.versions import parse_release

_Function = TypeVar("_Function", bound="Callable[..., Any]")


def _torch() -> Any:
    return sys.modules["torch"]


def release() -> tuple[int, int]:
    return parse_release(str(getattr(_torch(), "__version__", "")))


# CUDA


def when_cuda_starts(callback: Callable[[], object]) -> None:
    """The callback runs in the thread that first uses CUDA, before that use goes ahead."""
    _torch().cuda._lazy_call(callback)


def is_in_bad_fork() -> bool:
    """Whether this process was forked after CUDA had started, so that it can never use CUDA."""
    return bool(_torch().cuda._is_in_bad_fork())


def has_context(ordinal: int) -> bool:
    return bool(_torch()._C._cuda_hasPrimaryContext(ordinal))


def visible_uuids() -> list[str]:
    """The UUIDs of cuda:0, cuda:1 and so on, as the driver has fixed them. This starts CUDA."""
    torch = _torch()
    torch.cuda.init()
    # The public calls may read the mask again, and then disagree with the driver.
    cards = [torch.cuda._get_device_properties(n) for n in range(torch._C._cuda_getDeviceCount())]
    if all(hasattr(card, "uuid") for card in cards):
        return [f"GPU-{card.uuid}" for card in cards]
    from gpupin.boot import libcuda  # before torch 2.5

    return [f"GPU-{uuid}" for uuid in libcuda.visible_uuids()]


def switch_device(ordinal: int) -> int:
    """Make that GPU current, and return the one that was."""
    cuda = _torch().cuda
    if hasattr(cuda, "_maybe_exchange_device"):
        previous: int = cuda._exchange_device(ordinal)
    else:  # before torch 2.1
        previous = cuda.current_device()
        cuda.set_device(ordinal)
    return previous


def restore_device(ordinal: int) -> None:
    """From CUDA 12 on, set_device would open a context on that GPU. Releases that lack this call use older CUDA."""
    cuda = _torch().cuda
    getattr(cuda, "_maybe_exchange_device", cuda.set_device)(ordinal)


def forget_device_count() -> None:
    """From 1.13 to 2.3, torch remembers the count even before CUDA has started, and misses a change of the mask."""
    device_count = _torch().cuda.device_count
    if hasattr(device_count, "cache_clear"):
        device_count.cache_clear()


def count_devices_of_uuid_masks(job: object = None) -> None:
    """torch 1.13 reads the mask itself, and finds no GPU in one that has UUIDs."""
    if release() != (1, 13):
        return

    @around(_torch().cuda, "_device_count_nvml")
    def count(original: Any) -> Any:
        mask = os.environ.get(variables.MASK, "")
        return mask.count(",") + 1 if names_uuids(mask) else original()

    forget_device_count()


def current_stream_id(ordinal: int) -> tuple[int, int, int]:
    """A key for the GPU's current stream, at a tenth of the cost of making a Stream."""
    key: tuple[int, int, int] = _torch()._C._cuda_getCurrentStream(ordinal)
    return key


def stream_from_id(key: tuple[int, int, int]) -> Any:
    return _torch().cuda.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])


def stream_setters() -> list[tuple[Any, str]]:
    """The functions beneath `with torch.cuda.stream(stream)` and its like, and those of `with stream`."""
    torch = _torch()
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


def cuda_error(message: str) -> Exception:
    error: Exception = getattr(_torch(), "AcceleratorError", RuntimeError)(f"CUDA error: {message}\n")
    return error


def is_cuda_error(error: BaseException) -> bool:
    """Old releases raise a plain RuntimeError, so the text must tell."""
    return isinstance(error, _torch().cuda.OutOfMemoryError) or "CUDA error" in str(error)


def multiplies_in_tf32() -> bool:
    """From torch 2.9 on there are two settings, and reading the old one raises once the new one has been used."""
    matmul = _torch().backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if release() >= (2, 9) else matmul.allow_tf32)


def map_location_reader() -> tuple[Any, str]:
    return _torch().serialization, "_get_restore_location"


# torch.distributed


def rendezvous_module() -> Any:
    """The module that makes the TCPStore of `init_process_group`, or None in a build without torch.distributed."""
    return import_module("torch.distributed.rendezvous") if _torch().distributed.is_available() else None


def rendezvous_call() -> tuple[Any, str]:
    return _c10d(), "rendezvous"


def default_group_setter() -> tuple[Any, str]:
    return _c10d(), "_update_default_pg"


def elastic_launcher() -> tuple[Any, str]:
    return sys.modules["torch.distributed.launcher.api"], "launch_agent"


def with_listener(store_options: dict[str, Any], descriptor: int) -> dict[str, Any]:
    """TCPStore's keyword arguments, changed so that it serves on a socket that is listening already."""
    options = {**store_options, "master_listen_fd": descriptor}
    if options.get("use_libuv", release() >= (2, 4)) and release() < (2, 8):
        # Only the older server can take a socket there. From 2.4 on, the newer one is the default.
        options["use_libuv"] = False
    return options


def store_times_out_silently() -> bool:
    """Whether rank 0's TCPStore just returns when the other ranks have not come in time."""
    return release() < (2, 2)


def set_old_nccl_variables(job: object = None) -> None:
    """torch 2.2 added TORCH_ to this name, and warns of the old one. So only older releases may be given it.

    The launcher of torch 1.8 never set it, and scripts of that time may rely on collectives that do not time out.
    """
    if (1, 9) <= release() < (2, 2) and variables.NCCL_ERRORS in os.environ:
        os.environ.setdefault(variables.OLD_NCCL_ERRORS, os.environ[variables.NCCL_ERRORS])


def gloo_class_with_unnamed_threads() -> Any:
    return getattr(_torch().distributed, "ProcessGroupGloo", None) if release() < (2, 11) else None


def group_options(timeout: Any, device: Any = None) -> dict[str, Any]:
    """Keyword arguments for `init_process_group` or `new_group`. Old releases take no device, nor None as a timeout."""
    options = {} if timeout is None else {"timeout": timeout}
    if device is not None and "device_id" in inspect.signature(_c10d().init_process_group).parameters:
        options["device_id"] = device
    return options


def all_to_all_options(timeout: Any) -> Any:
    options = _c10d().AllToAllOptions()
    if timeout:
        options.timeout = timeout
    return options


def is_timeout(error: Exception) -> bool:
    """Releases differ in the type of a store's or a collective's timeout, so the text must tell."""
    return "timed out" in str(error).lower() or "timeout" in str(error).lower()


def is_rendezvous_error(error: Exception) -> bool:
    dist = _torch().distributed
    if hasattr(dist, "DistStoreError"):
        return isinstance(error, (dist.DistStoreError, dist.DistNetworkError))
    return is_timeout(error) or "socket" in str(error)


def default_store() -> Any:
    return _c10d()._get_default_store()


def device_of_default_group() -> Any:
    """The `device_id` that the script gave to `init_process_group`, or None."""
    return getattr(_torch().distributed.group.WORLD, "bound_device_id", None)


def timeout_of_default_group() -> Any:
    """The timeout that the script gave to `init_process_group`. It is None if that is the backend's default."""
    world, c10d = _torch().distributed.group.WORLD, _c10d()
    default = c10d.default_pg_timeout
    if c10d.get_backend() == "nccl":
        default = getattr(c10d, "default_pg_nccl_timeout", default)
    for device in ("cuda", "cpu"):
        with suppress(AttributeError, RuntimeError):  # no backend serves that device, or it has no options
            timeout = world._get_backend(_torch().device(device)).options._timeout
            return None if timeout == default else timeout
    return None


def collectives_so_far() -> int:
    """How many collectives this rank has started on the default group."""
    try:
        return int(_torch().distributed.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # the group has ended, or its backend does not count
        return 0


def point_to_point_calls() -> list[tuple[Any, str]]:
    """The methods beneath `send` and `recv`. gloo counts them as collectives, and so does NCCL in older releases."""
    return [(_torch().distributed.ProcessGroup, name) for name in ("send", "recv", "recv_anysource")]


def collective_in(frame: Any) -> str | None:
    """The name of the collective on the default group in which this frame, a thread's innermost, is waiting."""
    c10d, name = _c10d(), frame.f_code.co_name
    if frame.f_globals is not vars(c10d) or "async_op" not in frame.f_locals:
        return None
    return name if frame.f_locals.get("group") in (None, c10d.group.WORLD) else None


def _c10d() -> Any:
    return _torch().distributed.distributed_c10d


# What the hooks watch of a script's training: whether it has a GPU, its steps, and its collectives


def has_cuda_build() -> bool:
    return hasattr(_torch()._C, "_cuda_getDeviceCount")


def counts_a_gpu() -> bool:
    """Ask again, past any patch. It starts the CUDA driver, unless the build has none."""
    return has_cuda_build() and inspect.unwrap(_torch()._C._cuda_getDeviceCount)() > 0


def questions_about_gpus() -> list[tuple[Any, str]]:
    """The calls that return nothing, or raise, when a script asks for a GPU that torch cannot use."""
    torch = _torch()
    if has_cuda_build():
        return [(torch._C, "_cuda_getDeviceCount"), (torch._C, "_cuda_init")]
    calls = [(torch.cuda, name) for name in ("is_available", "device_count", "_lazy_init")]
    if hasattr(torch._C, "_accelerator_getAccelerator"):
        calls.append((torch._C, "_accelerator_getAccelerator"))
    # A wrapper would hide the cache that `forget_device_count` clears.
    return [(owner, name) for owner, name in calls if not hasattr(getattr(owner, name), "cache_clear")]


# In the command lines of the helpers that torch.compile starts: workers, autotuners, and tests of the CPU's features.
COMPILE_HELPERS = ("torch/_inductor/", "torch._inductor.", "torchinductor_")


def compiling_test() -> Callable[[], bool]:
    """torch's own function that says whether it is tracing the caller, for hooks that run at every step."""
    for module in (getattr(_torch(), "compiler", None), _torch()._utils):
        if hasattr(module, "is_compiling"):
            return module.is_compiling  # type: ignore[no-any-return, union-attr]
    return bool  # which gives False


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, during which nothing may wait for the GPU."""
    cuda = _torch().cuda
    return bool(cuda.is_initialized() and getattr(cuda, "is_current_stream_capturing", bool)())


def watch_optimizer_steps(callback: Callable[[Any], None]) -> None:
    """Call back with the optimizer, before each of its steps."""
    optimizers = import_module("torch.optim.optimizer")
    if hasattr(optimizers, "register_optimizer_step_pre_hook"):
        optimizers.register_optimizer_step_pre_hook(lambda optimizer, *_: callback(optimizer))
        return
    watched = set()

    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        callback(args[0])
        return original(*args, **kwargs)

    # Before torch 2.0 there are no hooks, so each class is patched when its first optimizer is made.
    @around(optimizers.Optimizer, "__init__")
    def watch_class(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if type(args[0]) not in watched:
            watched.add(type(args[0]))
            around(type(args[0]), "step")(step)


def hook_on_gradient(parameter: Any, hook: Callable[[Any], None]) -> Any:
    """Return the hook's handle. Saving the parameter meanwhile gives no warning."""
    return parameter.register_hook(import_module("torch.utils.hooks").unserializable_hook(hook))


def holds_values(tensor: Any) -> bool:
    """FSDP and ZeRO free a parameter's memory between its uses, and leave its shape."""
    storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
    return bool(tensor.numel() and storage.size())


def is_built(module: Any) -> bool:
    """Whether Module.__init__ has run."""
    return "_modules" in vars(module)


def show_collectives(callback: Callable[[Sequence[Any]], None]) -> None:
    """Call back with the tensors that a script gives to torch.distributed, and with none for a barrier.

    The public functions cannot be wrapped, because torch.compile knows them by their ids. These helpers of theirs can.
    """
    is_being_compiled = compiling_test()

    def check(original: Any, given: Any, *args: Any, **kwargs: Any) -> None:
        original(given, *args, **kwargs)
        if not is_being_compiled():
            callback(given if isinstance(given, list) else [given])

    around(_c10d(), "_check_single_tensor")(check)
    around(_c10d(), "_check_tensor_list")(check)
    is_outside = _c10d()._rank_not_in_group

    def check_group(group: Any) -> Any:
        if not is_being_compiled() and sys._getframe(1).f_code.co_name == "barrier":
            callback([])
        return is_outside(group)

    _c10d()._rank_not_in_group = check_group


def count_collectives() -> int:
    """How many collectives this rank has started, in all its groups. Old releases and some backends do not count."""
    total = 0
    for group in list(_c10d()._pg_map):
        with suppress(RuntimeError, AttributeError):
            total += group._get_sequence_number_for_group()
    return total


def ranks_of_wrapper(wrapper: Any) -> str:
    """A short name for the ranks over which a DistributedDataParallel averages, which is the same on all of them."""
    ranks = sorted(_c10d()._pg_group_ranks.get(wrapper.process_group, ()))
    return str(hash(tuple(ranks)))


def always_averages(wrapper: Any, name: str) -> bool:
    """DDP can be told to leave a parameter alone, and under local SGD the ranks differ for most steps."""
    hooks = [getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ())]
    return name not in getattr(wrapper, "parameters_to_ignore", ()) and "post_localSGD_hook" not in hooks


# torch.ops

OWN_NAMESPACES = {"aten", "prim", "prims", "c10d", "_c10d_functional", "profiler", "quantized"}


def is_namespace(value: Any) -> bool:
    return "torch._ops" in sys.modules and isinstance(value, sys.modules["torch._ops"]._OpNamespace)


def is_operator(value: Any) -> bool:
    """Before torch 1.11 an operator is a plain function, and this returns False."""
    ops = sys.modules.get("torch._ops")
    return isinstance(value, (getattr(ops, "OpOverloadPacket", ()), getattr(ops, "OpOverload", ())))


def wrap_operator(operator: Any, wrap: Callable[[Any, str], Any]) -> Any:
    """Return the operator that replaces this one. Where it can, that is the same object, which torch compares by id."""
    function = operator._op if is_operator(operator) else operator
    wrapped = wrap(function, str(operator) if is_operator(operator) else operator.__name__)
    # TorchScript knows an operator by the id of this function, and would try to compile any other.
    builtins = import_module("torch.jit._builtins")
    if builtins._find_builtin(function):
        builtins._register_builtin(wrapped, builtins._find_builtin(function))
    if not is_operator(operator):
        return wrapped
    operator._op = wrapped
    if hasattr(type(operator), "overloads"):
        for overload in operator.overloads():
            wrap_operator(getattr(operator, overload), wrap)
    return operator


def operator_names() -> list[str]:
    """Those of all registered operators, such as `aten::add.Tensor`."""
    bindings = _torch()._C
    if hasattr(bindings, "_dispatch_get_all_op_names"):
        return list(bindings._dispatch_get_all_op_names())
    return [schema.name for schema in bindings._jit_get_all_schemas()]  # before torch 2.0


# Autograd and optimizers


def autograd_entry() -> tuple[Any, str]:
    """The call beneath `backward` and `grad`, which a script cannot have imported by name."""
    autograd = _torch().autograd
    if hasattr(autograd, "_engine_run_backward"):
        return autograd, "_engine_run_backward"
    # Before torch 2.3 it is a method of a C++ object, which cannot be patched. So a plain object stands in.
    engine = autograd.Variable._execution_engine
    methods = {name: getattr(engine, name) for name in dir(engine) if not name.startswith("_")}
    autograd.Variable._execution_engine = SimpleNamespace(**methods)
    return autograd.Variable._execution_engine, "run_backward"


def in_backward() -> bool:
    return bool(_torch()._C._current_graph_task_id() != -1)


def next_node_number() -> int:
    """Autograd numbers the nodes that each thread makes. This is the number that this thread's next one gets."""
    return int(_torch()._C._autograd._get_sequence_nr())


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


# Tensors, modules and loaders


def copy_all(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    _torch()._foreach_copy_(targets, sources)


def versions(tensors: Iterable[Any]) -> list[int | None]:
    """For each tensor, a number that grows when it is changed in place. None stays None."""
    return [None if tensor is None else tensor._version for tensor in tensors]


def users_of_storage(tensor: Any) -> int | None:
    """It grows by one for each tensor that shares this one's memory. Old CPU builds cannot tell."""
    count, storage = getattr(_torch()._C, "_storage_Use_Count", None), tensor.untyped_storage()
    return int(count(storage._cdata)) if count else None


def flatten(tensors: Sequence[Any]) -> Any:
    return _torch()._C._nn.flatten_dense_tensors(tensors)


def tree_leaves(value: Any) -> list[Any]:
    return list(import_module("torch.utils._pytree").tree_flatten(value)[0])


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
    return _torch().nn.modules.batchnorm._BatchNorm.forward(layer, x)


def has_running_statistics(module: Any) -> bool:
    return isinstance(module, _torch().nn.modules.batchnorm._NormBase)


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, _torch().nn.modules.batchnorm._BatchNorm)


def reconfigure_loader(loader: Any, **changes: Any) -> None:
    """Change a copy of a DataLoader, which torch refuses once it is built. It gets new workers, and keeps its order."""
    vars(loader).update(changes, _iterator=None, in_order=True)


# torch.compile

DYNAMO = "torch._dynamo"


def is_compiling() -> bool:
    torch = _torch()
    return bool((getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling)())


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
    ddp = _torch().nn.parallel.DistributedDataParallel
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
