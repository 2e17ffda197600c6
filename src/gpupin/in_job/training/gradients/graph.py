"""Walking autograd's graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def roots(outputs: Iterable[Any]) -> list[Any]:
    nodes = (output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs)
    return [node for node in nodes if node is not None]


def nodes_below(starts: Iterable[Any]) -> Iterator[Any]:
    stack = list(starts)
    seen = set(stack)
    while stack:
        yield (node := stack.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
