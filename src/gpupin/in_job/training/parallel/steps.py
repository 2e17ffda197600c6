"""Checks around each optimizer step, for the ways in which a step can make the ranks' weights differ."""

import gc
import math
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpupin.base.errors import GpupinError
from gpupin.base.text import listed
from gpupin.in_job.hooking import torch_compat
from gpupin.in_job.runtime.lockstep import Lockstep, SyncPoint, current_lockstep
from gpupin.in_job.training import comparing, engine, torch_internals
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.gradients.teamwork import CHECK_EVERY, Team
from gpupin.in_job.training.loss import following, sites, tags
from gpupin.in_job.training.loss.kinds import Node, Own, is_from_shard
from gpupin.in_job.training.loss.step import step
from gpupin.in_job.training.state import training_state

# Under these classes, the ranks step different parts of one model.
_PARTITIONERS = {"FullyShardedDataParallel", "ZeroRedundancyOptimizer", "DeepSpeedEngine"}
_PARALLEL_FIX = "gpupin.parallel() on the module that holds them, or on an nn.ParameterList of them"
_LOCAL_FIX = "`with gpupin.local():` around the step, if they are meant to differ"
_FIRST_STEPS, _GRADIENTS_COMPARED = 3, 8
_paused: set[int] = set()  # the optimizers in whose step following is off, by id


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch_internals.uncompiled(_before_step))
    register_optimizer_step_post_hook(torch_internals.uncompiled(_after_step))


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def check_at_exit() -> None:
    state = training_state()
    outside = list(state.stepped_outside.values())
    if state.team:
        accounts = state.team.lockstep.exchange((len(outside), comparing.joint_checksum(outside)))
        if len({count for count, _ in accounts}) == 1 and len(set(accounts)) > 1:
            warn_once(f"{_outside_differ(outside)}. Use {_PARALLEL_FIX}")


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    was_followed = following.switch(False)
    try:
        if team := engine.team():
            _check_gradients(optimizer, team)
    finally:
        following.switch(was_followed)
    # The step itself touches no sample, unless it has a closure.
    if was_followed and not any((*args[1:], *kwargs.values())):
        following.switch(False)
        _paused.add(id(optimizer))


def _check_gradients(optimizer: Any, team: Team) -> None:
    team.joining.optimizers[optimizer] = None
    parameters, indices, averager = _parameters(optimizer), team.inventory.indices, team.averager
    if not all(map(indices.__contains__, map(id, parameters))):
        outside = [p for p in parameters if id(p) not in indices and p.grad is not None]
        training_state().outside_parameters[optimizer] = outside
    in_a_hook = averager.listening and torch_internals.in_backward()
    for parameter in parameters if in_a_hook or averager.unsent else ():
        index = indices.get(id(parameter))
        if index is not None and parameter.grad is not None and (in_a_hook or index in averager.unsent):
            fix = "make the last backward before a step outside gpupin.no_sync()"
            if in_a_hook:
                fix = "step once backward has ended, not in one of its hooks"
            raise GpupinError(
                f"the gradient of {team.inventory.name(parameter)} was never averaged", fixes=[fix]
            )
    if not (step.wrote_in_place or step.is_careful) or torch_compat.is_capturing():
        return
    gradients = [p.grad for p in parameters if p.grad is not None and id(p) in indices]
    for kind in filter(None, map(tags.kind_of, gradients)):
        if is_from_shard(kind):
            why = (
                kind.why if isinstance(kind, Own) else "the gradients are changed by this rank's own samples"
            )
            cure = "gpupin.total() of each count or sum that goes into the gradients"
            raise Own(kind.site if isinstance(kind, (Own, Node)) else sites.here(), why, [cure]).error()
    if gradients and team.check_is_due and not team.lockstep.idle:
        _compare_steps(optimizer, gradients, team)


def _compare_steps(optimizer: Any, gradients: list[torch.Tensor], team: Team) -> None:
    """Both may have come from a number of the rank's own, such as the samples that it has seen."""
    rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
    is_first = team.lockstep.backwards <= _FIRST_STEPS and not step.drew_noise
    dense = [gradient for gradient in gradients if not gradient.is_sparse] if is_first else []
    size = sum(float(gradient.norm()) for gradient in dense[:_GRADIENTS_COMPARED])
    messages = team.lockstep.meet(SyncPoint.STEP, [is_first], [sum(rates), size])
    for number, what in enumerate(("learning rate", "gradient")):
        values = [message.counts[number] for message in messages]
        is_compared = number == 0 or all(message.keys[0] for message in messages)
        if (
            is_compared
            and all(map(math.isfinite, values))
            and not math.isclose(min(values), max(values), rel_tol=1e-4)
        ):
            why = f"the {what} differs between the ranks"
            cure = "gpupin.total() of each count that goes into it, such as the samples seen so far"
            raise Own(sites.here(), why, [cure, _LOCAL_FIX]).error()


def _after_step(optimizer: Any, *_: Any) -> None:
    if id(optimizer) in _paused:
        _paused.remove(id(optimizer))
        following.switch(True)
    if not torch_compat.is_capturing():  # nothing may wait for the GPU then
        _check_weights(optimizer)


@following.unfollowed
def _check_weights(optimizer: Any) -> None:
    state, team = training_state(), engine.team()
    if team is None:
        if not engine.is_local():
            _check_for_missing_parallel(optimizer)
        return
    if team.lockstep.idle:
        return
    # A step with no backward before it took its gradients from elsewhere, and nothing else would check it.
    if state.last_step.get(optimizer, 0) == team.lockstep.backwards:
        team.check_weights()
    state.last_step[optimizer] = team.lockstep.backwards
    # Parameters outside the models are fine if they stay equal, as master copies in full precision do.
    if not (outside := state.outside_parameters.pop(optimizer, None)):
        return
    steps = state.outside_steps[optimizer] = state.outside_steps.get(optimizer, 0) + 1
    if team.check_is_due or steps <= CHECK_EVERY or steps % CHECK_EVERY == 0:
        state.stepped_outside.update((id(parameter), parameter) for parameter in outside)
        if not _differ(team.lockstep, outside):
            return
        if team.check_is_due:
            raise GpupinError(_outside_differ(outside), fixes=[_PARALLEL_FIX, _LOCAL_FIX])
        # Scripts that step such parameters only between the checks of the weights have always run to their end.
        warn_once(f"{_outside_differ(outside)}. Use {_PARALLEL_FIX}")


def _outside_differ(outside: list[torch.Tensor]) -> str:
    shapes = listed(list(parameter.shape) for parameter in outside[:3])
    return f"the optimizer steps parameters of no parallel model (of shape {shapes}), and the ranks' differ"


def _check_for_missing_parallel(optimizer: Any) -> None:
    """Catch a script that shards its data and averages nothing, at its first step inside a pass.

    Between passes one rank may well train alone, for example on features that were gathered.
    """
    state = training_state()
    passes = state.batches.passes
    if state.first_step_checked or not passes or passes[-1].finished or not (lockstep := current_lockstep()):
        return
    state.first_step_checked = True
    differ = _differ(lockstep, list(filter(comparing.has_plain_values, _parameters(optimizer))))
    if differ and _PARTITIONERS.isdisjoint(type(found).__name__ for found in gc.get_objects()):
        raise GpupinError(
            "the ranks divide the data, but nothing averages their gradients, so each trains a model of its own",
            fixes=["model = gpupin.parallel(model), before the first step", _LOCAL_FIX],
        )


def _differ(lockstep: Lockstep, parameters: list[torch.Tensor]) -> bool:
    return len(set(lockstep.sync(SyncPoint.STEP, comparing.joint_checksum(parameters)))) > 1
