"""Average the gradients of one backward over the ranks, while it runs.

All ranks must post the same all-reduces in the same order, although each may use different parameters. So:

1. Before the backward, each rank predicts from earlier ones which buckets it uses. All predict the same.
2. During it, a hook on each bucket's last parameter sends the predicted buckets that are ready, strictly in order.
3. After it, each rank sends the predicted buckets that are left. The ranks then agree on which parameters any of them
   used, and send what the prediction missed. Only now does `.grad` change.

Once every rank has used every parameter for some passes, the averager is steady: no prediction can miss a bucket. A
quick backward then leaves out the agreement of step 3. A rank that lacks a gradient after all learns from the bucket's
flags whether another rank had one.

On CUDA the hooks run on autograd's own threads, so no state here belongs to a thread.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from gpupin.base.errors import PeerFailedError
from gpupin.in_job.runtime import dist_compat
from gpupin.in_job.runtime.lockstep import SyncPoint, digest
from gpupin.in_job.training import comparing
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.gradients.broadcasting import BufferBroadcast, broadcast
from gpupin.in_job.training.gradients.bucket import Bucket, pack
from gpupin.in_job.training.gradients.inventory import Inventory
from gpupin.in_job.training.gradients.streams import gradient_streams

_SAME_GRADIENT_CHECKS = 3
_HISTORY = 3  # passes from which the next is predicted
_MAX_PREDICTIONS = 256
_STEADY_AFTER = 8


class Averager:
    def __init__(self, inventory: Inventory, group: Any, device: torch.device) -> None:
        self._inventory, self._lockstep = inventory, inventory.lockstep
        self._group, self._device = group, device
        self._broadcast_buffers = BufferBroadcast(group, device)
        self._streams = gradient_streams(device.index or 0) if device.type == "cuda" else None

        # What earlier passes have shown about the parameters of this edition of the inventory.
        self._edition = 0
        self._parameters: list[Tensor] = []
        self._buckets: list[Bucket] = []
        self._unpacked: set[int] = set()  # the indices that are in no bucket yet
        # By index. They are on each bucket's last parameter, on the late ones, and on those in no bucket.
        self._hooks: dict[int, Any] = {}
        self._late: set[int] = set()  # their gradients have come after that of their bucket's last parameter
        self._history: tuple[tuple[int, ...], ...] = ()  # the buckets that each of the last passes used
        self._predictions: dict[Any, tuple[int, ...]] = {}  # what followed each such history
        self._full_passes = 0  # how many in a row have used every parameter on every rank
        self._same_gradients = 0  # for how many passes all ranks' gradients were equal
        # The most collectives, such as SyncBatchNorm's, that a backward has run on the default group. NCCL needs one
        # order across its communicators, so no bucket leaves before that many have.
        self._other_collectives = 0

        # The backward that is running.
        self.listening = False  # whether it is one that the hooks must heed
        # Whether it has run another backward, which alone can add to a gradient twice.
        self.has_nested = False
        # The indices that have had a gradient since the last average. Those in no bucket are in order of arrival.
        self.unsent: dict[int, None] = {}
        self._plan: list[Bucket] = []  # the predicted buckets
        self._sent = 0  # how many of those have left
        self._collectives_before = 0
        self._lock = threading.Lock()

    @property
    def is_steady(self) -> bool:
        return self._full_passes >= _STEADY_AFTER and not self._lockstep.idle

    @property
    def key(self) -> int:
        """It is equal on ranks that would send the same buckets."""
        return hash((self._inventory.layout, len(self._inventory.new), len(self._buckets))) % (1 << 32)

    def refresh(self, *, afresh: bool = False) -> None:
        """Follow changes to the models."""
        inventory = self._inventory
        inventory.refresh(afresh=afresh)
        if self._edition == inventory.edition:
            return
        waiting = [id(self._parameters[index]) for index in self.unsent]
        self.unsent = {inventory.indices[key]: None for key in waiting if key in inventory.indices}
        self._edition, self._parameters = inventory.edition, inventory.parameters
        for hook in self._hooks.values():
            hook.remove()
        self._hooks, self._buckets, self._unpacked = {}, [], set(range(len(self._parameters)))
        self._history, self._predictions, self._full_passes, self._late = (), {}, 0, set()

    def accumulate(self, backward: Callable[[], Any]) -> Any:
        """Run a backward, and leave its gradients for the next `run`."""
        with self._watching([]):
            try:
                return backward()
            finally:
                self._note_arrivals()

    def run(self, backward: Callable[[], Any]) -> Any:
        """Run a backward, and average its gradients with those that earlier ones left unsent."""
        predicted = self._predictions.get(self._history, self._history[-1]) if self._history else ()
        finish = self._finish_quickly if self.is_steady else self._finish
        with self._watching([self._buckets[number] for number in predicted]):
            try:
                result = backward()
            except Exception:
                # After a CUDA error every later CUDA call fails too. The first error is the one to report.
                with suppress(RuntimeError):
                    finish(failed=True)
                raise
            with self._lockstep.explaining(SyncPoint.BACKWARD.value):
                finish(failed=False)
        return result

    @contextmanager
    def _watching(self, plan: list[Bucket]) -> Iterator[None]:
        self._plan, self._sent, self._collectives_before = plan, 0, dist_compat.collectives_so_far()
        if not self._late <= self._hooks.keys():
            self._place_hooks()
        for bucket in self._buckets:
            bucket.begin()
        if self._streams:
            self._streams.note_current()
        self.listening, self.has_nested = True, False
        try:
            with nullcontext() if self._hooks else self._hooks_for_one_backward():
                yield
        finally:
            self.listening, self._plan = False, []
            for bucket in self._buckets:
                bucket.end()
            self._other_collectives = max(self._other_collectives, self._collectives_in_backward())

    @contextmanager
    def _hooks_for_one_backward(self) -> Iterator[None]:
        """Until there are buckets, every parameter is watched, through the node that accumulates its gradient.

        A hook on the parameter itself would cost time in every later backward, even once it has been removed.
        """
        with ExitStack() as hooks:
            nodes = []  # a node lives only while something holds it, and a checkpoint may need it later
            with torch.inference_mode(False):  # this also turns gradients on
                for parameter in self._parameters:
                    if type(parameter) is nn.Parameter and parameter.layout == torch.strided:
                        view: Any = parameter.view_as(parameter)
                        nodes.append(view.grad_fn.next_functions[0][0])
                        hook = nodes[-1].register_hook(partial(self._on_gradient, parameter))
                    else:
                        hook = parameter.register_post_accumulate_grad_hook(self._on_gradient)
                    hooks.callback(hook.remove)
            yield

    def _collectives_in_backward(self) -> int:
        return dist_compat.collectives_so_far() - self._collectives_before

    def _on_gradient(self, parameter: Tensor, *_: Any) -> None:
        if not self.listening:
            return
        with self._lock:
            if (index := self._inventory.indices[id(parameter)]) in self._unpacked:
                self.unsent[index] = None
            if self._streams:
                self._streams.note_current()
            if self._other_collectives and self._collectives_in_backward() < self._other_collectives:
                return
            while self._sent < len(self._plan):
                if self._streams:
                    self._streams.wait()
                bucket = self._plan[self._sent]
                if not bucket.send_if_ready(self._group, self._lockstep.working):
                    if index == bucket.indices[-1]:  # the order has changed, as it does once code is compiled
                        self._late.update(
                            i for i, has in zip(bucket.indices, bucket.arrived(), strict=True) if not has
                        )
                    return
                self._sent += 1

    def _note_arrivals(self) -> None:
        for bucket in self._buckets:
            self.unsent.update(dict.fromkeys(compress(bucket.indices, bucket.arrived())))

    def _finish_quickly(self, *, failed: bool) -> None:
        lockstep, lacking = self._lockstep, []
        for bucket in self._plan[self._sent :]:
            earlier = (i in self.unsent and self._parameters[i].grad is not None for i in bucket.indices)
            used = [now or before for now, before in zip(bucket.arrived(), earlier, strict=True)]
            bucket.send(self._group, lockstep.working, used)
            self._sent += 1
            if not all(used):
                lacking.append(bucket)
        if failed:
            lockstep.backwards += 1
            lockstep.has_failed = True  # the others hear of it at their next point
            self._full_passes = 0
            for bucket in self._plan:
                bucket.work.wait()
            return
        if any(bucket.has_sparse or (self.has_nested and bucket.is_stale()) for bucket in self._plan):
            lockstep.sync(SyncPoint.LATE_GRADIENT)
            self._finish(failed=False)
            return
        for bucket in self._plan:
            wanted = bucket.used_by_any_rank() if bucket in lacking else None
            if wanted and not all(wanted):
                self._full_passes = 0  # no rank used some parameter, so every rank has looked and knows
            bucket.receive(wanted)
        self._broadcast_buffers(self._inventory.dense_buffers)
        lockstep.backwards += 1
        self.unsent = {}

    def _finish(self, *, failed: bool) -> None:
        lockstep, total = self._lockstep, len(self._parameters)
        for bucket in self._plan[self._sent :]:
            bucket.send(self._group, lockstep.working)
        self._note_arrivals()
        order, sparse = [0] * total, [0] * total
        for position, index in enumerate(self.unsent, 1):
            if (gradient := self._parameters[index].grad) is not None:
                order[index], sparse[index] = position, gradient.is_sparse
        stale = [bucket.is_stale() for bucket in self._buckets]
        mine = [lockstep.rank + 1 if failed else 0, 0 in order, *order, *sparse, *stale]
        failure, lacking, *agreed = lockstep.maximum(mine, SyncPoint.BACKWARD)
        for bucket in self._plan:
            bucket.work.wait()
        lockstep.backwards += 1
        is_full = total > 0 and not (failure or lacking or any(agreed[total:]))
        self._full_passes = self._full_passes + 1 if is_full else 0
        if failure and not failed:
            raise PeerFailedError(f"another rank failed first: rank {failure - 1}, in its backward")
        if not failure:
            self._average(agreed[:total], agreed[total : 2 * total], agreed[2 * total :])

    def _average(self, order: list[int], sparse: list[int], stale: list[int]) -> None:
        """The arguments are agreed between the ranks. `order` is 0 for a parameter that no rank used."""
        dense = [bool(used) and not is_sparse for used, is_sparse in zip(order, sparse, strict=True)]
        if self._same_gradients < _SAME_GRADIENT_CHECKS and any(dense):
            self._look_for_same_gradients(dense)
        self._pack(sorted((index for index in sorted(self._unpacked) if dense[index]), key=order.__getitem__))

        wanted = [[dense[index] for index in bucket.indices] for bucket in self._buckets]
        used = tuple(number for number, flags in enumerate(wanted) if any(flags))
        for number in used:
            if self._buckets[number].work is None or stale[number]:
                self._buckets[number].send(self._group, self._lockstep.working)
        for number in used:
            self._buckets[number].receive(wanted[number])
        for parameter in compress(self._parameters, sparse):
            self._average_sparse(parameter)
        if not self._lockstep.idle:  # rank 0 may be one of those
            broadcast(self._inventory.new, self._group, self._device)
            self._broadcast_buffers(self._inventory.dense_buffers)
            self._inventory.note_aligned(self._inventory.new)

        if len(self._predictions) > _MAX_PREDICTIONS:
            self._predictions.clear()
        self._predictions[self._history] = used
        self._history = (*self._history, used)[-_HISTORY:]
        self.unsent = {}

    def _pack(self, indices: list[int]) -> None:
        if not indices:
            return
        self._buckets += pack(indices, self._parameters, self._inventory.owners)
        self._unpacked.difference_update(indices)
        self._place_hooks()

    def _place_hooks(self) -> None:
        watched = self._unpacked | self._late | {bucket.indices[-1] for bucket in self._buckets}
        for index in self._hooks.keys() - watched:
            self._hooks.pop(index).remove()
        for index in watched - self._hooks.keys():
            self._hooks[index] = self._parameters[index].register_post_accumulate_grad_hook(self._on_gradient)

    def _average_sparse(self, parameter: Tensor) -> None:
        mine = None if parameter.grad is None else parameter.grad.detach().cpu() / self._lockstep.working
        parts = sorted((g for g in self._lockstep.exchange(mine) if g is not None), key=lambda g: g.is_sparse)
        total = sum(parts[1:], parts[0])
        parameter.grad = (total.coalesce() if total.is_sparse else total).to(parameter.device)

    def _look_for_same_gradients(self, dense: list[bool]) -> None:
        gradients = [p.grad for p in compress(self._parameters, dense) if p.grad is not None]
        sums = comparing.checksums(gradients)
        same = self._lockstep.all_equal(digest(sums), SyncPoint.BACKWARD) and any(sums)
        self._same_gradients = self._same_gradients + 1 if same else _SAME_GRADIENT_CHECKS
        if same and self._same_gradients == _SAME_GRADIENT_CHECKS:
            warn_once(
                "all ranks compute the same gradient, so the extra GPUs gain nothing. Give each rank its own data, "
                "with gpupin.shard(loader) or job.seed_per_rank()"
            )
