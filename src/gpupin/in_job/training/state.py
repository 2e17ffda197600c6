"""The one owner of training's state."""

import itertools
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from gpupin.in_job.runtime.lockstep import Lockstep
from gpupin.in_job.training import torch_internals
from gpupin.in_job.training.data.batch_shares import BatchHistory, Pass
from gpupin.in_job.training.data.rng import RankSeeds
from gpupin.in_job.training.evaluations import Evaluations
from gpupin.in_job.training.gradients.inputs import Inputs
from gpupin.in_job.training.gradients.models import Models
from gpupin.in_job.training.gradients.teamwork import Team
from gpupin.in_job.training.loss import entering, following, sizes
from gpupin.in_job.training.loss.step import step

in_local_block = ContextVar("local", default=False)


class TrainingState:
    """It lives as long as the default process group. A process that works alone has one too."""

    def __init__(self, world: Any, earlier: "TrainingState | None") -> None:
        self.world = world
        # The script's models and loaders can outlive a process group.
        self.models: Models = earlier.models if earlier else Models()
        self.loader_numbers: itertools.count[int] = earlier.loader_numbers if earlier else itertools.count()
        self.team: Team | None = None  # from the first parallel() or sync() in the group
        self.batches = BatchHistory()
        self.own_batches = Pass("batches", is_endless=True)  # those that the script made itself
        self.compared_datasets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id
        self.evaluations = Evaluations()
        self.inputs = Inputs()
        self.has_totals = False  # total() or gather() has carried a gradient since the last backward
        self.in_local_backward = False
        self.seeds = RankSeeds()
        self.backward_lock = threading.Lock()
        # It is shown the outputs of every backward, nested ones too, on whichever thread runs that.
        self.backward_observer: Callable[[Any], None] | None = None
        # For each optimizer: the count of backward passes at its last step, and its parameters of no parallel model.
        self.last_step: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.outside_parameters: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self.outside_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # All such parameters that have been stepped, by id. They are compared once more at exit.
        self.stepped_outside: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.first_step_checked = False
        # The rows that fitted in memory, by the code of the loss function.
        self.piece_sizes: dict[Any, int] = {}
        entering.current.shares, entering.current.buffers = self.batches.current, self.models.buffer_ids
        step.on_read = self.evaluations.note_read
        if earlier and earlier.team:
            following.switch(False)
            sizes.watch(False)

    def is_local(self) -> bool:
        """Autograd's own threads do not see the block, although they run a checkpoint's forward again."""
        return in_local_block.get() or (self.in_local_backward and torch_internals.in_backward())

    def is_evaluating(self) -> bool:
        models = self.models.all()
        return not torch.is_grad_enabled() or (bool(models) and not any(model.training for model in models))

    def watch_evaluations(self, lockstep: Lockstep) -> Evaluations:
        if self.evaluations.check_at_exit not in lockstep.exit_checks:
            lockstep.exit_checks.append(self.evaluations.check_at_exit)
        return self.evaluations


_current = TrainingState(None, None)


def training_state() -> TrainingState:
    global _current
    world = dist.group.WORLD if dist.is_available() else None
    if _current.world is not world:
        _current = TrainingState(world, _current)
    return _current
