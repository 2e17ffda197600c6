"""Let ranks whose own loaders end at different steps finish together, as DDP's `join()` does.

A rank that has run out of data waits at its next call of gpupin, or at the script's end. It adds no gradient to the
others' steps, which are averaged over those that still work. When they arrive too, it takes their weights.
"""

import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from gpupin.base.text import listed, say
from gpupin.in_job.runtime.lockstep import SyncPoint
from gpupin.in_job.runtime.process import group_options
from gpupin.in_job.training import all_reduce
from gpupin.in_job.training.gradients.averaging import Averager
from gpupin.in_job.training.gradients.broadcasting import broadcast
from gpupin.in_job.training.gradients.inventory import Inventory
from gpupin.in_job.training.loss import following
from gpupin.in_job.training.loss.replay import Ranks


class Joining:
    def __init__(self, averager: Averager, inventory: Inventory, group: Any, device: torch.device) -> None:
        self._averager, self._inventory, self._group, self._device = averager, inventory, group, device
        self._lockstep = inventory.lockstep
        self.active = list(range(self._lockstep.size))
        # For each set of ranks that has worked on alone: a group for their tensors, and one for their hosts.
        self._groups: dict[tuple[int, ...], tuple[Any, Any]] = {}
        # They are in the order of their first steps.
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()

    @property
    def device_group(self) -> Any:
        """It is None while all ranks work."""
        return self._groups[tuple(self.active)][0] if self._lockstep.idle else None

    def ranks(self) -> Ranks:
        lockstep, group = self._lockstep, self.device_group or self._group
        exchange = self._exchange_among_active if lockstep.idle else lockstep.exchange
        return Ranks(
            self.active.index(lockstep.rank),
            lambda flat: all_reduce.add_over_ranks(flat, group),
            exchange,
            self._device,
        )

    def _exchange_among_active(self, value: Any) -> list[Any]:
        values = [None] * len(self.active)
        dist.all_gather_object(values, value, self._groups[tuple(self.active)][1])
        return values

    def go_on_without(self, idle: list[int], where: SyncPoint) -> None:
        """All ranks call this whenever more have run out of data."""
        self.active = [rank for rank in range(self._lockstep.size) if rank not in idle]
        if tuple(self.active) in self._groups:
            return
        options = group_options()
        self._groups[tuple(self.active)] = (
            dist.new_group(self.active, **options),
            dist.new_group(self.active, backend="gloo", **options),
        )
        if self._lockstep.rank == self.active[0]:
            steps = self._lockstep.backwards
            say(
                f"rank {listed(idle)} is at {where.value} after {steps} backward passes, so the others go on alone"
            )
            if 0 in idle and where is SyncPoint.EXIT:
                say(
                    "warning: whatever rank 0 has saved lacks the steps from here on. Call job.barrier() after the loop"
                )

    @following.unfollowed
    def stand_by(self, point: SyncPoint) -> None:
        """Take part in the step for which the others have met."""
        if point is SyncPoint.BACKWARD:
            for parameter in self._inventory.parameters:
                parameter.grad = None
            self._averager.run(lambda: None)

    @following.unfollowed
    def catch_up(self) -> None:
        """All ranks are together again, and take the state of one that has made every step."""
        source, self.active = self.active[0], list(range(self._lockstep.size))
        inventory, optimizers = self._inventory, list(self.optimizers)
        states = [state for optimizer in optimizers for state in optimizer.state.values()]
        moments = [value for state in states for value in state.values() if isinstance(value, Tensor)]
        gradients = [parameter.grad for parameter in inventory.parameters]
        schedulers = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
        schedulers = sorted(
            (each for each in schedulers if each.optimizer in optimizers),
            key=lambda each: (optimizers.index(each.optimizer), type(each).__name__),
        )
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        mine = {
            "moments": [value.shape for value in moments],
            "has_gradient": [gradient is not None for gradient in gradients],
            "rates": [group["lr"] for group in groups],
            "epochs": [scheduler.last_epoch for scheduler in schedulers],
        }
        accounts = self._lockstep.exchange(mine)
        theirs = accounts[source]
        for parameter, has_gradient in zip(inventory.parameters, theirs["has_gradient"], strict=True):
            if not has_gradient or parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter) if has_gradient else None
        tensors = [*inventory.parameters, *inventory.frozen, *inventory.buffers]
        tensors += [parameter.grad for parameter in inventory.parameters if parameter.grad is not None]
        if all(account["moments"] == theirs["moments"] for account in accounts):
            tensors += moments
        broadcast(tensors, self._group, self._device, source)
        for group, rate in zip(groups, theirs["rates"], strict=False):
            group["lr"] = rate
        for scheduler, epoch in zip(schedulers, theirs["epochs"], strict=False):
            scheduler.last_epoch = epoch
