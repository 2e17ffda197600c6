"""Which streams were current when an autograd node was made. On CUDA, backward runs the node on those.

Nodes are numbered in the order of their making, so it is enough to note the next number at each change of stream.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from gpupin.in_job.simulator.base import C
from gpupin.in_job.simulator.driver import thread

Streams = dict[int, int]  # The current stream's id, by ordinal.

_MAX_CHANGES = 100_000


class Backward:
    """One backward pass, from these tensors or edges."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots

    @cached_property
    def first_uses(self) -> dict[Any, int]:
        """The lowest number among the nodes that lead to each node."""
        numbers: dict[Any, int] = {}
        pending = [root.grad_fn if isinstance(root, Tensor) else root.node for root in self._roots]
        while pending:
            if (node := pending.pop()) is None:
                continue
            for following, _ in node.next_functions:
                if following not in numbers:
                    pending.append(following)
                numbers[following] = min(node._sequence_nr(), numbers.get(following, 2**64))
        return numbers


class _Thread(threading.local):
    def __init__(self) -> None:
        self.changes: list[tuple[int, Streams]] = []


_thread = _Thread()


def note_change() -> None:
    changes = _thread.changes
    changes.append((C._autograd._get_sequence_nr(), dict(thread.streams)))
    if len(changes) > _MAX_CHANGES:
        del changes[: _MAX_CHANGES // 2]


def of_running_node() -> Streams:
    node = C._current_autograd_node()
    if not _thread.changes or node is None or thread.backward is None:
        return thread.streams
    number = node._sequence_nr()
    if isinstance(node, C._functions.AccumulateGrad):
        # A leaf's node has no number of its own. It is made at the leaf's first use.
        number = thread.backward.first_uses.get(node, number)
    position = bisect_right(_thread.changes, number, key=lambda change: change[0])
    return _thread.changes[position - 1][1] if position else {}


@contextmanager
def making_current(streams: Streams) -> Iterator[None]:
    outer, thread.streams = thread.streams, dict(streams)
    if streams != outer:
        note_change()
    try:
        yield
    finally:
        inner, thread.streams = thread.streams, outer
        if inner != outer:
            note_change()
