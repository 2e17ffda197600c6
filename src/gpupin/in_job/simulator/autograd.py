"""Make backward treat devices as it does on CUDA.

On CUDA the autograd engine runs each node with the gradient's device current, and checks that each gradient
is on the device of its input. Here the engine sees only CPU tensors and does neither. So this module wraps
the points where backward meets Python code: the engine's entry, custom Functions and tensor hooks. The
built-in nodes are covered by dispatch.py, and the gradient of a move between devices by moves.py.

What must hold:

- A custom backward or a tensor hook runs with its gradient's GPU as the current device.
- Both run on the stream that the forward pass ran on.
- A gradient that user code supplies on the wrong device raises torch's error, unless it is a scalar.
- A gradient that C++ made is settled or moved, never refused, because C++ could not know the right device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpupin.in_job.hooking.patching import around, replace
from gpupin.in_job.simulator import compat, forward_streams, functions
from gpupin.in_job.simulator.base import C
from gpupin.in_job.simulator.driver import CPU, UNKNOWN, device_name, making_current, thread
from gpupin.in_job.simulator.moves import gradient_for, gradient_to
from gpupin.in_job.simulator.tags import certain_place, place, type_name, unobserved


def _first_gpu(values: Any) -> int:
    return next((found for v in values if isinstance(v, Tensor) and (found := place(v)) >= 0), CPU)


def _brought_to(gradient: Any, target: int) -> Any:
    """Return the gradient on `target`. A subclass that already has a place is left where it is."""
    if target == UNKNOWN or not isinstance(gradient, Tensor):
        return gradient
    found = certain_place(gradient)
    if found == target or (found == UNKNOWN and place(gradient) != UNKNOWN):
        return gradient
    return gradient_to(gradient, target)


def _validated(gradient: Any, expected: int, complaint: str) -> Any:
    """Do as the engine does with a gradient on the wrong device: move a scalar, and refuse any other."""
    found = certain_place(gradient)
    if found != expected and UNKNOWN not in (found, expected) and gradient.dim():
        wanted, got = device_name(expected), device_name(found)
        raise RuntimeError(f"{complaint} - expected device {wanted} but got {got}")
    return _brought_to(gradient, expected)


def _check_hook(name: str, given: Any, result: Any) -> None:
    """Refuse a hook that moves its tensor between the CPU and a GPU. torch does not compare ordinals."""
    before, after = certain_place(given), certain_place(result)
    if UNKNOWN not in (before, after) and (before == CPU) != (after == CPU):
        was, got = type_name(given), type_name(result)
        raise RuntimeError(f"hook '{name}' has changed the type of value (was {was} got {got})")


def _note_places(kind: Any, inputs: Sequence[Any], result: Any) -> None:
    """Record the places of a custom Function's inputs and outputs, since the engine records only CPU."""
    outputs = result if isinstance(result, tuple) else (result,)
    with unobserved():
        nodes = (output.grad_fn for output in outputs if isinstance(output, Tensor))
        node: Any = next((node for node in nodes if type(node) is kind._backward_cls), None)
        if node is not None and not hasattr(node, "_simulated_places"):
            tensors = [(n, value) for n, value in enumerate(inputs) if isinstance(value, Tensor)]
            wanted = [(n, certain_place(t) if t.requires_grad else UNKNOWN) for n, t in tensors]
            node._simulated_places = wanted, [certain_place(output) for output in outputs]
            node._simulated_streams = dict(thread.streams)


def _run_custom_backward(original: Any, node: Any, gradients: Sequence[Any]) -> Any:
    inputs, outputs = getattr(node, "_simulated_places", ((), ()))
    is_boxed = bool(gradients) and isinstance(gradients[0], list)
    given = gradients[0] if is_boxed else list(gradients)
    # C++ creates zero gradients and forwards those of CPU scalars without knowing the output's device.
    if len(given) == len(outputs):
        given[:] = map(_brought_to, given, outputs)
    streams = getattr(node, "_simulated_streams", thread.streams)
    with making_current(_first_gpu(given)), forward_streams.making_current(streams):
        result = original(node, given) if is_boxed else original(node, *given)
    results = list(result) if isinstance(result, tuple) else [result]
    for index, (position, expected) in enumerate(inputs):
        if position < len(results):
            complaint = f"Function {type(node).__name__} returned an invalid gradient at index {index}"
            results[position] = _validated(results[position], expected, complaint)
    return tuple(results) if isinstance(result, tuple) else results[0]


def _on_its_device(hook: Callable[..., Any]) -> Callable[..., Any]:
    def run(tensor: Any) -> Any:
        streams = forward_streams.of_running_node()
        with making_current(_first_gpu([tensor])), forward_streams.making_current(streams):
            result = hook(tensor)
        if result is not None:
            _check_hook(run.__name__, tensor, result)
        return result

    # torch's error messages name the hook.
    run.__name__ = getattr(hook, "__name__", "<unknown>")
    # Pickling a tensor warns about each hook that lacks the attribute set by `unserializable_hook`.
    run.__dict__.update(getattr(hook, "__dict__", {}))
    return run


def _with_mode(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Turn the function mode on for a saved-tensor hook, which C++ calls with that mode off."""

    def run(value: Any) -> Any:
        if functions.mode_is_on():
            return hook(value)
        with functions.MODE:
            return hook(value)

    return run


def install() -> None:
    @around(torch.autograd, "_engine_run_backward")
    def run_backward(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if args and len(args[0]) == len(outputs):
            given = (
                _validated(gradient, certain_place(output), f"invalid gradient at index {index}")
                for index, (gradient, output) in enumerate(zip(args[0], outputs, strict=True))
            )
            args = (tuple(given), *args[1:])
        outer = thread.call, thread.target, thread.in_backward, thread.backward, thread.device
        thread.call, thread.target, thread.in_backward = None, None, True
        thread.backward = forward_streams.Backward(outputs)
        if (ordinal := _first_gpu(outputs)) >= 0:
            thread.device = ordinal
        try:
            gradients = original(outputs, *args, **kwargs)
        finally:
            thread.call, thread.target, thread.in_backward, thread.backward, thread.device = outer
        if not gradients:
            return gradients
        inputs = args[3] if len(args) > 3 else kwargs["inputs"]
        return tuple(map(gradient_for, gradients, inputs))

    for name in compat.CUSTOM_BACKWARD_METHODS:

        @around(torch.autograd.function.BackwardCFunction, name)
        def custom_backward(original: Any, node: Any, *gradients: Any) -> Any:
            return _run_custom_backward(original, node, gradients)

    # `apply` is a class method, and since torch 2.16 it is written in C.
    forward = vars(torch.autograd.Function)["apply"]

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = forward.__get__(None, kind)(*args, **kwargs)
        _note_places(kind, args, result)
        return result

    replace(torch.autograd.Function, "apply", classmethod(apply))

    for name in ("register_hook", "register_post_accumulate_grad_hook"):

        @around(Tensor, name)
        def register(original: Any, tensor: Tensor, hook: Any) -> Any:
            # The function mode would call this wrapper again, and the hook would be wrapped twice.
            with C.DisableTorchFunction():
                return original(tensor, _on_its_device(hook))

    @around(C._autograd, "_push_saved_tensors_default_hooks")
    def push_hooks(original: Any, pack: Any, unpack: Any) -> None:
        original(_with_mode(pack), _with_mode(unpack))
