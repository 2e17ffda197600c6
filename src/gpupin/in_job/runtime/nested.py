"""Walk the containers that batches come in, keeping their types."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch.nn.utils.rnn import PackedSequence


def map_leaves(
    change: Callable[[Any], Any], value: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """A copy with each leaf changed. A container in which nothing changes is returned as it is."""

    def walk(item: Any) -> Any:
        return map_leaves(change, item, is_leaf)

    if isinstance(value, PackedSequence) or is_leaf(value):
        return change(value)
    if isinstance(value, Mapping):
        changed = {key: new for key, old in value.items() if (new := walk(old)) is not old}
        return _with_items(value, changed) if changed else value
    if isinstance(value, (list, tuple, deque, UserList)):
        items = [walk(item) for item in value]
        differs = any(new is not old for new, old in zip(items, value, strict=True))
        return _rebuilt(value, items) if differs else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        changed = {name: new for name, old in fields.items() if (new := walk(old)) is not old}
        result = copy.copy(value) if changed else value
        for name, new in changed.items():
            object.__setattr__(result, name, new)  # it may be frozen, and __post_init__ must not run again
        return result
    return change(value)


def leaves(value: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    found: list[Any] = []

    def keep(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(keep, value, is_leaf)
    return found


def _with_items(mapping: Mapping[Any, Any], changed: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)({**mapping, **changed})  # type: ignore[call-arg]
    # A shallow copy of any other mapping would still share the dict inside it.
    shallow = isinstance(mapping, dict) or hasattr(mapping, "__copy__")
    result = copy.copy(mapping) if shallow else copy.deepcopy(mapping, {id(v): v for v in mapping.values()})
    for key, new in changed.items():
        result[key] = new
    return result


def _rebuilt(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, tuple):
        return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)
    result = copy.copy(sequence)
    result.clear()
    result.extend(items)
    return result
