"""The communicators of a simulated NCCL process group: how they are made, launched onto and destroyed.

torch makes one communicator for each GPU on which a group is used, and one for each pair of ranks that send
and receive. gloo moves all the data, so a communicator here is only a record that its ranks agreed to make it.
"""

import os
import platform
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gpupin.in_job.simulator import compat, driver, launch_order
from gpupin.in_job.simulator.base import C
from gpupin.in_job.simulator.driver import HOST
from gpupin.in_job.simulator.tags import unobserved

# gloo matches messages by tag. NCCL ignores tags, so a script's own messages all get the first one.
DATA_TAG, _CONNECT_TAG, _DESTROY_TAG = range(3)
_FOR_EVER = timedelta(days=365)


class Group:
    """One rank's side of a NCCL process group. Every rank of the group must construct it."""

    def __init__(self, pg: Any, store: Any, options: Any, *, takes_cpu: bool) -> None:
        backend = pg._get_backend(HOST)
        # Under TORCH_DISTRIBUTED_DEBUG=DETAIL, torch puts a wrapper around gloo.
        self.wrapper = None if isinstance(backend, dist.ProcessGroupGloo) else backend
        self.gloo = backend.wrapped_pg if self.wrapper else backend
        self.rank: int = pg.rank()
        self.options = options
        self.takes_cpu = takes_cpu  # Whether the group has a CPU backend beside NCCL.
        self.bound: int | None = None  # The ordinal of `device_id`.
        self.ordinals: list[int] = []  # The GPUs that have a communicator, in the order of their first use.
        self.batch: list[Any] | None = None  # The work launched since `_start_coalescing`.
        self.launches = self.splits = 0
        self._paired: set[int] = set()
        self._goodbyes: list[Any] | None = None  # Set once the communicators are destroyed.
        self._store = launch_order.shared_store(store)  # Later groups reuse the client while this is alive.
        # Rank 0 hosts the store, and may end as soon as every rank has joined the gather.
        client = launch_order.own_client(self._store) if self.gloo.size() > 1 else None
        members = self._gather([_node(), os.getpid(), int.from_bytes(os.urandom(4), "little")])
        self._nodes = [node for node, _, _ in members]
        processes = [f"{node}.{pid}" for node, pid, _ in members]
        self._order = launch_order.Checker(client, processes, self.rank, group_id=members[0][2])

    def bind(self, ordinal: int) -> None:
        self.bound = ordinal
        self.connect(ordinal)

    def launch(self, ordinal: int, what: str) -> None:
        """Check a collective that is about to run on this GPU, and make its communicator at the first use."""
        self._check_usable(ordinal)
        number = self.ordinals.index(ordinal) if ordinal in self.ordinals else len(self.ordinals)
        self._order.check(number, f"{what} on cuda:{ordinal}")
        self.launches += 1
        self.connect(ordinal)

    def connect(self, ordinal: int) -> None:
        self._check_usable(ordinal)
        if ordinal not in self.ordinals:
            for other, (gpu,) in enumerate(self._gather([driver.gpu_at(ordinal).index])):
                self._refuse_a_shared_gpu(ordinal, other, gpu)
            self.ordinals.append(ordinal)

    def connect_to(self, peer: int, ordinal: int) -> None:
        """Prepare a send or a receive. One in a batch, or in a bound group, uses the group's communicator."""
        if self.batch is not None or self.bound is not None:
            self.connect(ordinal)
            return
        self._check_usable(ordinal)
        if peer not in self._paired:
            own, theirs = _message(driver.gpu_at(ordinal).index), _message(0)
            sending = self.gloo.send([own], peer, _CONNECT_TAG)
            self.gloo.recv([theirs], peer, _CONNECT_TAG).wait()
            sending.wait()
            self._refuse_a_shared_gpu(ordinal, peer, int(theirs))
            self._paired.add(peer)

    def abort(self) -> None:
        """Leave without waiting, and release the ranks of this node that wait in `destroy`."""
        if self._goodbyes is None:
            self._goodbyes = []
            for peer in self._connected_on_this_node():
                with suppress(RuntimeError):  # The peer has exited.
                    self._goodbyes.append(self.gloo.send([_message(0)], peer, _DESTROY_TAG))

    def destroy(self) -> None:
        """Wait, as ncclCommDestroy does, until the node's other ranks have destroyed, aborted or exited."""
        if self._goodbyes is not None:
            return
        self.abort()
        if not compat.DESTROYING_WAITS:
            return
        if driver.process.error and (self.ordinals or self._paired):
            raise _nccl_error("unhandled cuda error", _UNHANDLED, f"Cuda failure '{driver.process.error}'")
        for peer in self._connected_on_this_node():
            with suppress(RuntimeError):
                self.gloo.recv([_message(0)], peer, _DESTROY_TAG).wait(_FOR_EVER)

    def _connected_on_this_node(self) -> list[int]:
        peers = range(len(self._nodes)) if self.ordinals else sorted(self._paired)
        return [peer for peer in peers if peer != self.rank and self._nodes[peer] == self._nodes[self.rank]]

    def _check_usable(self, ordinal: int) -> None:
        if self.bound not in (None, ordinal):
            raise dist.DistBackendError(
                "Attempt to perform collective on tensor not on device passed to init_process_group\n"
                f"Tensor found on device cuda:{ordinal} but backend constrained to cuda:{self.bound}"
            )
        driver.use(ordinal)
        if self._goodbyes is not None and ordinal in self.ordinals:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank}. ")

    def _refuse_a_shared_gpu(self, ordinal: int, other: int, its_gpu: int) -> None:
        gpu = driver.gpu_at(ordinal).index
        if other != self.rank and (self._nodes[other], its_gpu) == (self._nodes[self.rank], gpu):
            ranks = f"rank {self.rank} and rank {other}"
            reason = f"Duplicate GPU detected : {ranks} both on CUDA device {(gpu + 1) << 12:x}"
            raise _nccl_error("invalid usage", _INVALID, reason)

    def _gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Return every rank's numbers. This calls gloo directly, so that no simulated GPU is touched."""
        with unobserved(), C._DisableTorchDispatch():
            table = torch.zeros(self.gloo.size(), len(numbers), dtype=torch.int64)
            table[self.rank] = torch.tensor(numbers)
            self.gloo.allreduce([table]).wait()
            return table.tolist()


# The key is the ProcessGroup. Its name would not do, since torch reuses the names of destroyed groups.
groups: "weakref.WeakKeyDictionary[Any, Group]" = weakref.WeakKeyDictionary()

_INVALID = "ncclInvalidUsage: This usually reflects invalid usage of NCCL library."
_UNHANDLED = "ncclUnhandledCudaError: Call to CUDA function failed."


def _nccl_error(kind: str, meaning: str, reason: str) -> RuntimeError:
    return dist.DistBackendError(
        f"NCCL error: {kind} (run with NCCL_DEBUG=WARN for details)\n{meaning}\nLast error:\n{reason}"
    )


def _node() -> int:
    """Identify this node. Nodes that are simulated on one host differ in their GROUP_RANK."""
    name = os.environ.get("NCCL_HOSTID") or f"{platform.node()}/{os.environ.get('GROUP_RANK')}"
    return zlib.crc32(os.fsencode(name))


def _message(number: int) -> torch.Tensor:
    return torch.tensor([number], device=HOST)
