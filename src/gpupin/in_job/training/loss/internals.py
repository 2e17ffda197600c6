"""The private names of torch with which operators are followed, and those that differ between its releases."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode

from gpupin.in_job.hooking.imports import when_imported
from gpupin.in_job.hooking.patching import around
from gpupin.in_job.hooking.torch_compat import DYNAMO

_C: Any = torch._C
_AUTOGRAD_KEYS = _C.DispatchKey.AutogradFunctionality, _C.DispatchKey.ADInplaceOrView
# It gives the compiler another callback, or None, and returns the one that it had.
set_compiler_callback = _C._dynamo.eval_frame.set_eval_frame


class Mode(TorchDispatchMode):
    """A dispatch mode that leaves torch.compile on, and does not import the compiler."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def insert_mode(mode: Mode) -> None:
    """It goes beneath the script's own modes, which expect to find themselves on top, and above the simulator's."""
    above = []
    while (depth := _C._len_torch_dispatch_stack()) and not _is_gpupins(_C._get_dispatch_stack_at(depth - 1)):
        above.append(_pop_mode())
    for each in (mode, *reversed(above)):
        _C._push_on_torch_dispatch_stack(each)


def remove_mode(mode: Mode) -> None:
    above = []
    while _C._len_torch_dispatch_stack() and (top := _pop_mode()) is not mode:
        above.append(top)
    for each in reversed(above):
        _C._push_on_torch_dispatch_stack(each)


def _is_gpupins(mode: Any) -> bool:
    return type(mode).__module__.startswith("gpupin.")


def is_operator(function: Any) -> bool:
    """A higher-order operator, such as torch.cond, is none."""
    return isinstance(function, torch._ops.OpOverload)


def profiler_marks() -> set[Any]:
    operators = torch.ops.profiler
    return {operators._record_function_enter_new.default, operators._record_function_exit._RecordFunction}


def decomposition(operator: Any) -> Callable[..., Any] | None:
    """Under inference_mode a mode is shown operators such as `linear`, which otherwise call simpler ones first."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    if not _C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return None
    return lambda *args, **kwargs: operator._op_dk(key, *args, **kwargs)


@contextmanager
def recording_gradients() -> Iterator[None]:
    """A mode runs beneath autograd. In this block its own operators have gradients too."""
    excluded = [_C._dispatch_tls_is_dispatch_key_excluded(key) for key in _AUTOGRAD_KEYS]
    if not torch.is_inference_mode_enabled():
        for key in _AUTOGRAD_KEYS:
            _C._dispatch_tls_set_dispatch_key_excluded(key, False)
    try:
        yield
    finally:
        for key, was in zip(_AUTOGRAD_KEYS, excluded, strict=True):
            _C._dispatch_tls_set_dispatch_key_excluded(key, was)


def storage_key(tensor: Tensor) -> int:
    """It is 0 for a tensor without plain memory, such as a sparse one."""
    try:
        return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]
    except (RuntimeError, NotImplementedError):
        return 0


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def comes_from_custom_function(tensor: Tensor) -> bool:
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


def is_fake(tensor: Tensor) -> bool:
    """Whether the compiler or the exporter has put it in a tensor's place."""
    return type(tensor).__module__.startswith(("torch._subclasses", "torch.fx")) or bool(_C._is_tracing())


def script_as(replacement: Callable[..., Any], original: Callable[..., Any]) -> None:
    """TorchScript compiles the original wherever it meets the replacement."""
    vars(replacement)["__prepare_scriptable__"] = lambda: original


def tracers() -> list[tuple[Any, str]]:
    """The calls beneath torch.jit.trace and the old ONNX exporter, which crash if a mode intercepts a convolution."""
    return [
        (_C, "_create_function_from_trace"),
        (_C, "_create_graph_by_tracing"),
        (torch.jit._trace, "trace_module"),
    ]


def packed_sequence_padder() -> tuple[Any, str]:
    return torch._VF, "_pad_packed_sequence"


def loader_step() -> tuple[Any, str]:
    return torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"


def batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel, in at least single precision."""
    if x.is_cpu and x.element_size() < 4:
        x = x.float()
    return torch.batch_norm_update_stats(x, None, None, 0.0)


# torch.compile


def never_compile(function: Callable[..., Any]) -> None:
    """The compiler leaves this function's own frame alone, and still compiles what it calls."""
    when_imported(DYNAMO, lambda dynamo: dynamo.eval_frame.skip_code(function.__code__))


def is_rewritten(code: CodeType) -> bool:
    """Whether the compiler has made this code from the script's."""
    utils = sys.modules.get(f"{DYNAMO}.utils")
    return utils is not None and code in getattr(utils, "orig_code_map", ())


def forget_compiled_code() -> None:
    if DYNAMO in sys.modules and sys.modules[DYNAMO].utils.counters["stats"]["unique_graphs"]:
        sys.modules[DYNAMO].reset()


def around_backends(compile_graph: Callable[[Any, list[Any], Callable[[Any], Any]], Any]) -> None:
    """`compile_graph` gets each graph that is captured, its inputs, and a function that runs the script's backend."""

    def install(_: Any) -> None:
        @around(import_module(f"{DYNAMO}.output_graph").OutputGraph, "call_user_compiler")
        def call_backend(original: Any, capture: Any, graph: Any, *rest: Any) -> Any:
            if capture.export:
                return original(capture, graph, *rest)
            inputs = list(rest[0] if rest else capture.example_inputs())
            return compile_graph(graph, inputs, lambda part: original(capture, part, *rest))

    when_imported(DYNAMO, install)


def around_guards(context: Callable[[], Any]) -> None:
    """The compiler hides all modes from itself. Old releases guard on their dispatch keys all the same."""

    def install(_: Any) -> None:
        @around(import_module(f"{DYNAMO}.guards").CheckFunctionManager, "__init__")
        def make_guards(original: Any, *args: Any, **kwargs: Any) -> None:
            with context():
                original(*args, **kwargs)

    if not hasattr(TorchDispatchMode, "ignore_compile_internals"):
        when_imported(DYNAMO, install)


def around_tracing(context: Callable[[], Any]) -> None:
    def install(_: Any) -> None:
        @around(import_module(f"{DYNAMO}.convert_frame"), "_compile")
        def trace(original: Any, *args: Any, **kwargs: Any) -> Any:
            with context():
                return original(*args, **kwargs)

    when_imported(DYNAMO, install)


def sources_of(placeholder: Any) -> dict[str, Any]:
    """Where the compiler found an input of its graph, which a copy of the node lacks."""
    return {name: value for name, value in vars(placeholder).items() if name.startswith("_dynamo")}


def arguments_by_name(node: Any) -> dict[str, Any]:
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_context_node(node: Any) -> bool:
    """Whether a graph's node turns autocast, gradients or inference mode on or off."""
    name = getattr(node.target, "__name__", "")
    return node.op == "call_function" and name.startswith(("_enter_", "_exit_", "_set_grad_enabled"))
