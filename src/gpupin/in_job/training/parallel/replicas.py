"""`gpupin.parallel` and `gpupin.sync`."""

from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

from gpupin.base.errors import bad_usage
from gpupin.in_job.runtime.job import current_job
from gpupin.in_job.runtime.lockstep import SyncPoint, current_lockstep, digest
from gpupin.in_job.training import comparing, engine, torch_internals
from gpupin.in_job.training.gradients.broadcasting import broadcast
from gpupin.in_job.training.gradients.bucket import BUCKET_BYTES
from gpupin.in_job.training.gradients.teamwork import Team
from gpupin.in_job.training.loss import compiled, following, functions, modules, tags
from gpupin.in_job.training.parallel import batch_norm, steps
from gpupin.in_job.training.state import training_state

_Model = TypeVar("_Model", bound=nn.Module)


def parallel(model: _Model, *, sync_batch_norm: bool = True) -> _Model:
    """Return the same model, on this rank's device with rank 0's weights. Each backward now averages its gradients.

    From here on every outermost backward is collective, unless it is inside `gpupin.local()`.
    Without `sync_batch_norm`, BatchNorm normalises by each rank's own samples.
    """
    _check(model)
    job = current_job()
    model.to(job.device)
    team = _join_team(job.device)
    training_state().models.add(model)
    if team is None:
        return model
    batch_norm.note_layers(model, shared=sync_batch_norm)
    _align(model, team, SyncPoint.PARALLEL)
    team.measure_anew()
    following.switch(True)
    return model


def sync(model: _Model) -> _Model:
    """Give every rank rank 0's parameters and buffers, after a deliberate edit. All ranks must call it."""
    _check(model)
    if team := _join_team(current_job().device):
        _align(model, team, SyncPoint.SYNC)
    return model


def _join_team(device: torch.device) -> Team | None:
    """The first call in a process group is collective."""
    state, lockstep = training_state(), current_lockstep()
    if lockstep and state.team is None:
        engine.intercept_backward()
        steps.watch_optimizers()
        _overlap_compiled_backward()
        for part in (modules, functions, compiled):
            part.intercept()
        state.team = Team(lockstep, device, state.models, state.batches)
        lockstep.exit_checks += [state.team.inventory.check_at_exit, steps.check_at_exit]
    return engine.team()


@cache
def _overlap_compiled_backward() -> None:
    torch_internals.split_compiled_graphs(
        lambda: torch.is_grad_enabled() and bool(engine.team()), BUCKET_BYTES
    )


@following.unfollowed
def _align(model: nn.Module, team: Team, point: SyncPoint) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    if len(set(team.lockstep.sync(point, digest([(t.shape, t.dtype) for t in tensors])))) > 1:
        raise comparing.difference(team.lockstep, tensors, [model])
    broadcast(tensors, team.group, team.device)
    for tensor in tensors:
        tags.forget(tensor)
    team.averager.refresh()
    team.inventory.note_aligned(tensors)


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise bad_usage(f"a torch.nn.Module is needed, not {type(model).__name__}")
    if any(isinstance(m, (nn.DataParallel, nn.parallel.DistributedDataParallel)) for m in model.modules()):
        raise bad_usage(
            "the model is wrapped for parallel training already", "pass the module inside the wrapper"
        )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.parameter.UninitializedParameter) or parameter.is_meta:
            raise bad_usage(f"{name} has no values yet", "run a lazy model once, or load the weights, first")
        if hasattr(parameter, "device_mesh"):
            raise bad_usage(f"{name} is sharded already, as by FSDP, which averages its own gradients")
