"""The private names of torch that describe an operator."""

from typing import Any

from torch.utils import _pytree


def schema_of(operator: Any) -> Any:
    return operator._schema


def map_leaves(change: Any, value: Any) -> Any:
    return _pytree.tree_map(change, value)


def leaves(value: Any) -> list[Any]:
    return list(_pytree.tree_flatten(value)[0])
