"""BatchNorm over the samples of all ranks.

`F.batch_norm` is replaced, and not the layers, so their classes stay, and subclasses such as timm's are covered too. A
call is collective if its input holds samples. Any other, such as one on fixed noise, is the same on each rank alone.
"""

import threading
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpupin.base.errors import GpupinError
from gpupin.in_job.hooking.patching import around, replace
from gpupin.in_job.runtime.lockstep import SyncPoint
from gpupin.in_job.training import all_reduce, engine, torch_internals
from gpupin.in_job.training.collectives.totals import SumOverRanks
from gpupin.in_job.training.gradients.teamwork import Team
from gpupin.in_job.training.loss import following, internals, modules, propagation, rows, tags
from gpupin.in_job.training.loss.kinds import Kind, Meant, Own, Rows, newest
from gpupin.in_job.training.loss.step import step, thread
from gpupin.in_job.training.state import training_state


class _Layers:
    def __init__(self) -> None:
        # The layers of parallel models, each with whether it shares its statistics.
        self.known: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self.are_any_shared = False
        self.first = -1, 0  # a count of backward passes, and the first layer that ran after that many
        # For each layer's last call, whether this rank's rows counted. A checkpoint repeats that call in backward.
        self.last_calls: dict[int, bool | None] = {}

    def setting(self, tensor: Tensor | None) -> bool | None:
        """None for a layer of no parallel model."""
        for layer, is_shared in self.known.items():
            if tensor is (layer.weight if layer.running_mean is None else layer.running_mean):
                return is_shared
        return None


_layers = _Layers()
_settings: dict[int, tuple["weakref.ref[Tensor]", bool | None]] = {}  # by the id of a layer's tensor


def note_layers(model: nn.Module, *, shared: bool) -> None:
    for layer in filter(torch_internals.is_batch_norm, model.modules()):
        _layers.known[layer] = shared or isinstance(layer, nn.SyncBatchNorm)
    _layers.are_any_shared |= shared or any(_layers.known.values())
    step.allows_own_statistics |= not shared
    _settings.clear()
    _intercept()


def are_statistics_shared() -> bool:
    return engine.team() is not None and any(
        layer.training and shared for layer, shared in _layers.known.items()
    )


@cache
def _intercept() -> None:
    original = functional.batch_norm

    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        arguments = running_mean, running_var, weight, bias, training, momentum, eps
        if not training or not _layers.are_any_shared or thread.in_plain_batch_norm:
            return original(input, *arguments)
        return _in_training(original, input, arguments)

    internals.script_as(batch_norm, original)
    replace(functional, "batch_norm", batch_norm)

    @around(nn.SyncBatchNorm, "forward")
    def forward(original: Any, layer: nn.SyncBatchNorm, input: Tensor) -> Any:
        if layer.process_group is None and training_state().team:
            return torch_internals.plain_batch_norm(layer, input)
        return original(layer, input)


@torch_internals.uncompiled
def _in_training(original: Any, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    running_mean, running_var, weight, bias, _, momentum, eps = arguments
    team, own_tensor = engine.team(), weight if running_mean is None else running_mean
    if team is None or internals.is_fake(x):
        return _plain(original, x, arguments)
    kind = tags.kind_of(x) if thread.is_followed else thread.trusted_input
    if not torch_internals.in_backward():
        _layers.last_calls[id(own_tensor)] = _do_rows_count(kind, own_tensor)
    counts = _layers.last_calls.get(id(own_tensor))
    if counts is None:
        return _plain(original, x, arguments)
    is_followed = following.switch(False)
    try:
        if thread.is_rehearsing:
            thread.needs_other_ranks, result = True, x.clone()
        else:
            _meet(team, id(own_tensor))
            with torch.autocast(x.device.type, enabled=False):
                settings, group = (running_mean, running_var, momentum, eps), team.joining.device_group
                result = _Normalize.apply(x, weight, bias, settings, counts, group)  # type: ignore[no-untyped-call]
    finally:
        following.switch(is_followed)
    if is_followed and kind is not None:
        propagation.note_use(kind)
        tags.give(result, rows.derived(kind.layout, [kind]) if isinstance(kind, Rows) else kind)
    return result


def _plain(original: Any, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    """Under a torch function mode the original hands itself over by its name, and so comes back to the replacement."""
    thread.in_plain_batch_norm = True
    try:
        return original(x, *arguments)  # type: ignore[no-any-return]
    finally:
        thread.in_plain_batch_norm = False


def _do_rows_count(kind: Kind | None, own_tensor: Tensor | None) -> bool | None:
    """False for a stand-in. None if the statistics are not to be shared."""
    if id(own_tensor) not in _settings or _settings[id(own_tensor)][0]() is not own_tensor:
        reference: Any = weakref.ref(own_tensor) if own_tensor is not None else lambda: None
        _settings[id(own_tensor)] = reference, _layers.setting(own_tensor)
    setting = _settings[id(own_tensor)][1]
    if setting is False or (setting is None and step.allows_own_statistics):
        return None
    is_batch = isinstance(kind, (Meant, Own)) or (
        isinstance(kind, Rows) and kind.layout.dim not in (None, 1 if thread.is_followed else None)
    )
    if not is_batch:
        modules.distrust_open_calls()  # only following can tell this call from one on the batch
        return None
    if not isinstance(kind, (Rows, Meant)):
        return True
    share = newest(kind.shares)
    is_assumed = share.is_own or kind.is_assumed
    if is_assumed and not (setting and (thread.began_with_gradients or torch.is_grad_enabled())):
        return None  # one rank may well draw samples alone
    return not share.is_stand_in


def _meet(team: Team, layer: int) -> None:
    """Between the careful steps, one meeting for each forward of the model is enough."""
    lockstep = team.lockstep
    if threading.current_thread() is not threading.main_thread() or torch_internals.in_backward():
        return
    if _layers.first[0] != lockstep.backwards:
        _layers.first = lockstep.backwards, layer
    if _layers.first[1] != layer and not team.check_is_due:
        return
    if len(set(lockstep.sync(SyncPoint.BATCH_NORM, torch.is_grad_enabled()))) > 1:
        raise GpupinError(
            "the ranks took different paths: a forward through BatchNorm is under no_grad() on only some",
            fixes=[
                "`with gpupin.local():` around a forward that is meant for one rank",
                "model.eval() before it",
            ],
        )


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


class _Normalize(torch.autograd.Function):
    """One all-reduce in each direction, and no wait for the GPU. The statistics are added in double precision."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, settings: Any, counts: bool, group: Any
    ) -> Tensor:
        running_mean, running_var, momentum, eps = settings
        channels = x.shape[1]
        count = x.numel() // channels * counts
        if count:
            mean, variance = internals.batch_statistics(x)
            moments = torch.stack([torch.ones_like(mean), mean, variance]).double()
        else:
            moments = x.new_zeros(3, channels, dtype=torch.float64)
        total, mean, square = moments.unbind()
        square.addcmul_(mean, mean)
        all_reduce.add_over_ranks(moments.mul_(count), group)
        if not count:
            total.clamp_(min=1)
        square.div_(total).addcmul_(mean.div_(total), mean, value=-1).clamp_(min=0)
        like = next((each for each in (weight, running_mean) if each is not None), None)
        dtype = torch.promote_types(x.dtype, torch.float32) if like is None else like.dtype
        total, mean, variance = moments.to(torch.promote_types(dtype, torch.float32)).unbind()
        if running_mean is not None:
            unbiased = variance.addcdiv(variance, total - 1 if count > 1 else (total - 1).clamp_(min=1))
            running_mean.lerp_(_as(mean, running_mean.dtype), momentum)
            running_var.lerp_(_as(unbiased, running_var.dtype), momentum)
        mean, variance = _as(mean, dtype), _as(variance, dtype)
        ctx.save_for_backward(x, weight, mean, variance, total)
        ctx.eps, ctx.counts, ctx.group, ctx.has_bias = eps, counts, group, bias is not None
        return torch.batch_norm(
            x, weight, bias, mean, variance, False, 0.0, eps, torch.backends.cudnn.enabled
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, mean, variance, total = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, gradient, x, weight, total)
        scale = torch.ones_like(mean) if weight is None else weight
        if x.numel():
            of_x, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, x, scale, mean, variance, None, None, False, ctx.eps, [True, True, True]
            )
        else:
            of_x, of_weight, of_bias = gradient, torch.zeros_like(mean), torch.zeros_like(mean)
        sums = _as(torch.stack([of_weight, of_bias]), total.dtype)
        all_reduce.add_over_ranks(sums, ctx.group)
        if ctx.counts and ctx.needs_input_grad[0]:
            # So far the statistics were taken for constants. Their own gradient is linear in the normalised input.
            slope, shift = _as(
                sums.mul_(scale).div_((variance + ctx.eps).sqrt_() * total), mean.dtype
            ).unbind()
            of_x = of_x - torch.batch_norm(x, slope, shift, mean, variance, False, 0.0, ctx.eps, False)
        return _gradients(ctx, of_x, None if weight is None else of_weight, of_bias)


def _gradients(ctx: Any, of_x: Tensor, of_weight: Tensor | None, of_bias: Tensor) -> Any:
    return of_x, of_weight, of_bias if ctx.has_bias else None, None, None, None


def _differentiable_backward(ctx: Any, gradient: Tensor, x: Tensor, weight: Any, total: Tensor) -> Any:
    """For a gradient penalty, which takes the gradient of this."""

    def mean_of(values: Tensor) -> Tensor:
        return _per_channel(SumOverRanks.apply(values.sum(_other_dims(x)) * ctx.counts, ctx.group) / total, x)  # type: ignore[no-untyped-call]

    centred = x - mean_of(x)
    inverse = (mean_of(centred.square()) + ctx.eps).rsqrt()
    normalised = centred * inverse
    of_x = inverse * (gradient - mean_of(gradient) - normalised * mean_of(gradient * normalised))
    of_weight = None if weight is None else (gradient * normalised).sum(_other_dims(x))
    of_x = (of_x if weight is None else of_x * _per_channel(weight, x)) * ctx.counts
    return _gradients(ctx, of_x, of_weight, gradient.sum(_other_dims(x)))
