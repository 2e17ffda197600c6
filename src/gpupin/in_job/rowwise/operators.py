"""An ATen operator, and one call of it, in the form that the rules read."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupin.in_job.rowwise import internals
from gpupin.in_job.rowwise.layouts import Layout

# These take only their argument's shape.
LIKE = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like"}
# These work element by element, although not every release of torch tags them so.
_POINTWISE = LIKE | {
    *("_to_copy", "copy", "clone", "detach", "alias", "lift_fresh", "_conj", "_neg_view", "_pin_memory"),
    *("fill", "zero", "masked_fill", "floor_divide", "and", "or", "xor", "iand", "ior", "ixor", "rsub"),
    *("bernoulli", "normal", "uniform", "exponential", "random", "poisson", "native_dropout"),
    *(
        "gelu",
        "silu",
        "mish",
        "elu",
        "celu",
        "leaky_relu",
        "hardtanh",
        "hardswish",
        "hardsigmoid",
        "softplus",
    ),
    *("threshold", "_prelu_kernel", "complex", "polar", "_standard_gamma"),
}


class Operator:
    """`name` is the same for an operator's overloads, and for its form that works in place."""

    def __init__(self, overload: Any) -> None:
        schema = internals.schema_of(overload)
        self.overload = overload
        self.namespace, name = schema.name.split("::")
        self.name: str = name.strip("_") if name.startswith("__") else name.rstrip("_")
        self.arguments: list[str] = [argument.name for argument in schema.arguments]
        self.defaults = {argument.name: argument.default_value for argument in schema.arguments}
        self.written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self.is_view = not self.written and any(a.alias_info for a in schema.arguments)
        self.changes_shape_in_place = torch.Tag.inplace_view in overload.tags
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        self.is_pointwise = torch.Tag.pointwise in overload.tags or self.name in _POINTWISE

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """All arguments by name, in the order of the schema."""
        return {**self.defaults, **dict(zip(self.arguments, args, strict=False)), **kwargs}


# The key is the id, because operators hash slowly. Each entry keeps its operator alive, so no id is reused.
_operators: dict[int, Operator] = {}


def describe(overload: Any) -> Operator:
    found = _operators.get(id(overload))
    if found is None:
        found = _operators[id(overload)] = Operator(overload)
    return found


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """An operator's tensors are its arguments themselves, or lie in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


class Call(NamedTuple):
    """A call that has run."""

    operator: Operator
    arguments: dict[str, Any]
    # The arguments that hold samples, in order. Any other is taken to be the same for every sample.
    batched: list[tuple[Tensor, Layout]]
    outputs: list[Tensor]

    def layout_of(self, value: Any) -> Layout | None:
        return next((layout for tensor, layout in self.batched if tensor is value), None)

    def dims(self, tensor: Tensor) -> list[int]:
        """The dimensions along which the operator works. Without a `dim` that is all of them."""
        dims = self.arguments.get("dim", self.arguments.get("dims"))
        listed = [dims] if isinstance(dims, int) else dims or range(tensor.ndim)
        return [dim % max(tensor.ndim, 1) for dim in listed]
