"""The rules for which operators refuse tensors on different devices, and torch's wording for each refusal."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupin.in_job.simulator import compat
from gpupin.in_job.simulator.base import C
from gpupin.in_job.simulator.driver import CPU, UNKNOWN, device_name
from gpupin.in_job.simulator.tags import place, storage_of, type_name

# Arguments that an operator takes from any device, because it copies them or reads only a number or a shape.
_FROM_ANYWHERE = {
    "copy": {"src"},
    "_foreach_copy": {"src"},
    "set": {"source"},
    "fill": {"value"},
    "index_fill": {"value"},
    "index_put": {"indices"},
    "_index_put_impl": {"indices"},
    "bernoulli": {"p"},
    "resize_as": {"the_template"},
    "is_same_size": {"other"},
    "is_set_to": {"tensor"},
    "_has_same_storage_numel": {"other"},
    "_new_zeros_with_same_feature_meta": {"self"},
    "linspace": {"start", "end"},
    "logspace": {"start", "end"},
    "_ctc_loss": {"targets", "input_lengths", "target_lengths"},
    "_pack_padded_sequence": {"lengths"},
    "_foreach_addcdiv": {"scalars"},
    "_foreach_addcmul": {"scalars"},
    "_nested_view_from_buffer": {"nested_size", "nested_strides", "offsets"},
}
# Results that stay on the CPU, by position.
_HOST_RESULTS = {"_pack_padded_sequence": {1}, "_nested_tensor_size": {0}, "_nested_tensor_strides": {0}}
_INDEXING = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}
# Operators that take a CPU scalar beside GPU tensors, but that torch does not tag as pointwise.
_ELEMENTWISE = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "pow", "lerp", "where", "masked_fill", "normal"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isin"),
    *("complex", "polar", "mse_loss", "smooth_l1_loss", "huber_loss"),
}
_SIZED_FACTORIES = {"empty", "empty_strided", "zeros", "ones", "full", "rand", "randn"}
_SPARSE_INDICES = {"indices", "_indices", "crow_indices", "col_indices", "ccol_indices", "row_indices"}
# These operators reach a mode only for a subclass that implements them itself. Their composite kernels would
# call them again, so they must not be decomposed.
_LAYOUT_QUESTIONS = {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset"}
_SENDING = {"isend", "irecv", "batch_p2p_ops"}
_MIXED = "Expected all tensors to be on the same device, but "


class Argument(NamedTuple):
    name: str
    tensor: Tensor
    place: int


class Operator:
    """What the simulator needs to know of one operator, worked out once."""

    def __init__(self, op: Any) -> None:
        schema = op._schema
        self.op = op
        # `_efficientzerotensor` crashes the process under a dispatch mode, so `zeros` runs instead.
        self.call = (torch.ops.aten.zeros.default if schema.name == "aten::_efficientzerotensor" else op)._op
        self.name: str = schema.name.partition("::")[2]
        family = self.family = self.name.rstrip("_")
        self.arguments: list[str] = [argument.name for argument in schema.arguments]
        self.is_aten: bool = op.namespace == "aten"
        self.is_collective: bool = op.namespace == "c10d"
        self.is_view: bool = op.is_view and self.name != "lift_fresh"
        self.mutates: bool = schema.is_mutable
        self.is_random: bool = torch.Tag.nondeterministic_seeded in op.tags
        self.is_foreach = self.name.startswith(("_foreach_", "_fused_"))
        self.is_sized_factory = self.name in _SIZED_FACTORIES
        self.is_indexing = family in _INDEXING
        self.is_elementwise = torch.Tag.pointwise in op.tags or family in _ELEMENTWISE or self.is_foreach
        self.from_anywhere = _FROM_ANYWHERE.get(family, set())
        self.host_results = _HOST_RESULTS.get(self.name, set())
        # Under inference_mode, the mode receives composite operators that autograd would have decomposed.
        self.is_composite = (
            self._has_kernel("CompositeImplicitAutograd")
            and not self._has_kernel("CPU")
            and self.name not in _LAYOUT_QUESTIONS
        )
        self.gives_indices = self.is_aten and self.name in _SPARSE_INDICES
        # torch's own factories take their device by keyword only, but a custom operator need not.
        self.takes_device_by_position = not self.is_aten and any(
            argument.name == "device" and str(argument.type) == "Device" and not argument.kwarg_only
            for argument in schema.arguments
        )
        self.is_functional_collective = (
            op.namespace in ("_c10d_functional", "_dtensor")
            and "group_name" in self.arguments
            and self.name not in _SENDING
        )
        self.faulty_reductions = compat.FAULTY_REDUCTIONS.get(schema.name, ())
        self.is_special = (
            self.is_composite
            or self.is_collective
            or self.gives_indices
            or self.is_functional_collective
            or self.takes_device_by_position
            or self.name == "lift_fresh"
        )

    def _has_kernel(self, key: str) -> bool:
        return bool(
            C._dispatch_has_kernel(self.op.name())
            and self.op.has_kernel_for_dispatch_key(getattr(C.DispatchKey, key))
        )

    def tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Argument]:
        """Yield the tensor arguments whose place is known, except those that may come from any device."""
        for name, value in (*zip(self.arguments, args, strict=False), *kwargs.items()):
            if name not in self.from_anywhere:
                items = value if isinstance(value, (list, tuple)) else (value,)
                for item in items:
                    if isinstance(item, Tensor) and (found := storage_of(item)._place) != UNKNOWN:
                        yield Argument(name, item, found)

    def check(self, arguments: list[Argument]) -> None:
        """Raise CUDA's error if the operator does not accept arguments on these devices."""
        if self.is_indexing:
            for argument in arguments[1:]:
                if argument.name == "indices" and argument.place not in (CPU, arguments[0].place):
                    raise RuntimeError(
                        "indices should be either on cpu or on the same device as the indexed tensor "
                        f"({device_name(arguments[0].place)})"
                    )
            arguments = [a for a in arguments if a.name == "self" or (a.name == "values" and a.tensor.dim())]
        if self.is_elementwise:
            written = ("self", "out") if self.name.endswith("_") else ("out",)
            arguments = [a for a in arguments if a.place != CPU or a.tensor.dim() or a.name in written]
        for argument in arguments[1:]:
            if argument.place != arguments[0].place:
                raise RuntimeError(self._mismatch(arguments[0], argument))

    def _mismatch(self, first: Argument, odd: Argument) -> str:
        here, there = device_name(first.place), device_name(odd.place)
        if self.is_elementwise or self.is_indexing:
            # The GPU comes first, whichever argument it was.
            here, there = (there, here) if first.place == CPU else (here, there)
            return f"{_MIXED}found at least two devices, {here} and {there}!"
        if self.name == "convolution" and CPU in (first.place, odd.place):
            types = f"Input type ({type_name(first.tensor)}) and {odd.name} type ({type_name(odd.tensor)})"
            message = f"{types} should be the same"
            if first.place == CPU:
                message += " or input should be a MKLDNN tensor and weight is a dense tensor"
            return message
        name, method = odd.name, f"{self.op._schema.overload_name}_{self.name}"
        if self.name == "embedding":
            name, method = "index", "_index_select"
        elif self.name == "convolution":
            method = "_cudnn_convolution"
        elif self._has_kernel("CompositeExplicitAutogradNonFunctional"):  # This marks a structured operator.
            method = self.name
        return _MIXED + compat.odd_argument(name, there, here, f"wrapper_CUDA_{method}")


# torch makes the following checks before any operator runs, so the function mode applies them.


def check_rnn(args: Sequence[Any]) -> None:
    """Check a call of torch.lstm or its like, whose `args` are (input, [batch_sizes,] hidden, parameters, ...)."""
    packed = not isinstance(args[3], bool)
    hidden, parameters = args[2:4] if packed else args[1:3]
    here = max(place(args[0]), CPU)
    for role, given in (("hidden", hidden), ("parameter", parameters)):
        tensors = [given] if isinstance(given, Tensor) else given
        for tensor in tensors:
            if (there := max(place(tensor), CPU)) != here:
                raise RuntimeError(
                    f"Input and {role} tensors are not at the same device, found input tensor at "
                    f"{device_name(here)} and {role} tensor at {device_name(there)}"
                )


def check_lengths(args: Sequence[Any]) -> None:
    if (found := place(args[1])) >= 0:
        raise RuntimeError(
            "'lengths' argument should be a 1D CPU int64 tensor, "
            f"but got {args[1].dim()}D {device_name(found)} Long tensor"
        )


def check_split_points(args: Sequence[Any]) -> None:
    if len(args) > 1 and isinstance(args[1], Tensor) and (found := place(args[1])) >= 0:
        raise RuntimeError(
            f"tensor_split expected tensor_indices_or_sections to be on cpu, but it's on {device_name(found)}"
        )
