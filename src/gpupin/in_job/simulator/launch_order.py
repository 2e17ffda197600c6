"""Check that ranks launch their collectives onto the same communicators in the same order.

NCCL requires that, and otherwise may deadlock, or not, depending on what the GPU runs at once. gloo does not
mind. So each pair of processes counts the collectives that they share. For each one, the first process to get
there writes the communicator into the job's store, and the second compares it with its own. Neither waits.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gpupin.base.errors import GpupinError
from gpupin.in_job.simulator.base import C

_launches: Counter[str] = Counter()  # The number of collectives so far, for each pair of processes.
_lock = threading.Lock()
_clients: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Checker:
    """Checks the collectives of one group, whose ranks are the named `processes`."""

    def __init__(self, client: Any, processes: Sequence[str], rank: int, group_id: int) -> None:
        self._own, self._group_id = processes[rank], str(group_id)
        self._pairs = ["+".join(sorted((self._own, other))) for other in processes if other != self._own]
        self._client = client

    def check(self, communicator: int, what: str) -> None:
        """Raise if a peer has launched this collective onto another group, or another of its communicators."""
        rank = dist.get_rank() if dist.is_initialized() else self._own
        mine = [self._own, self._group_id, str(communicator), f"rank {rank} launched {what}"]
        with _lock:
            _launches.update(self._pairs)
            keys = [f"gpupin/launch/{pair}/{_launches[pair]}" for pair in self._pairs]
        for key in keys:
            first = self._offer(key, mine)
            evidence = sorted((first[3], mine[3]))
            if first[1] != mine[1]:
                raise GpupinError(
                    "the ranks launch collectives onto two NCCL communicators in different orders, "
                    "which can deadlock on real GPUs",
                    evidence,
                    ["issue the collectives of all groups in one order on every rank, or use one group"],
                )
            if first[2] != mine[2]:
                raise GpupinError(
                    "one rank runs a collective on another GPU than before, and its peer does not. "
                    "NCCL makes a communicator for each GPU, so on real GPUs this hangs",
                    evidence,
                    ["keep the tensors of collectives on the rank's own GPU"],
                )

    def _offer(self, key: str, mine: list[str]) -> list[str]:
        """Return the record of the process that got here first."""
        if self._client is None:
            return mine
        try:
            first: list[str] = self._client.compare_set(key, "", "\n".join(mine)).decode().split("\n", 3)
            if first[0] != self._own:
                self._client.delete_key(key)
        except RuntimeError:
            # The store has ended with the rank that hosted it. NCCL would go on without it.
            self._client = None
            return mine
        return first


def shared_store(store: Any) -> Any:
    """Groups differ in their prefixes, and share the store beneath."""
    while isinstance(store, C._distributed_c10d.PrefixStore):
        store = store.underlying_store
    return store


def own_client(store: Any) -> Any:
    """Connect again, because a TCPStore serves one call at a time, and another thread may be waiting in it."""
    if not isinstance(store, C._distributed_c10d.TCPStore):
        return store
    if store not in _clients:
        _clients[store] = C._distributed_c10d.TCPStore(store.host, store.port, timeout=timedelta(minutes=1))
    return _clients[store]
