"""The part of `gpupin verify` inside the script's Python: record the first steps' gradients, and end the script."""

import gc
import math
import os
import time
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpupin.base import variables
from gpupin.in_job.hooking import torch_compat
from gpupin.in_job.hooking.patching import around
from gpupin.in_job.recording import steps
from gpupin.in_job.recording.draws import Draws
from gpupin.in_job.recording.following import Following, generators_checksum
from gpupin.in_job.recording.loaders import Loaders
from gpupin.in_job.recording.sketching import folded, sketches
from gpupin.in_job.recording.steadying import steady
from gpupin.in_job.recording.steps import Sketch, Step
from gpupin.in_job.training import engine, torch_internals
from gpupin.in_job.training.gradients.graph import nodes_below, roots

_PATIENCE = 30  # seconds for which a rank that is done waits for the others


def install() -> None:
    wanted, _, folder = os.environ[variables.VERIFY].partition(":")
    rank = int(os.environ.get("RANK", "0"))
    steady(rank)
    Recorder(Path(folder), rank, int(os.environ.get("WORLD_SIZE", "1")), int(wanted)).watch()


class Recorder:
    def __init__(self, folder: Path, rank: int, size: int, wanted: int) -> None:
        self._folder, self._file, self._size, self._wanted = folder, steps.file_of(folder, rank), size, wanted
        self._following = Following(folder, rank, size)
        self._draws, self._loaders = Draws(self._following), Loaders(self._following)
        followed = self._following.orders.follows
        self._steps_of_ranks = steps.read_run(Path(followed))[:1] if followed and size == 1 else []
        self._stepped = weakref.WeakSet[Any]()
        self._optimizers = weakref.WeakSet[Any]()
        self._has_optimizer = False  # a script with none changes its weights by hand, after each backward
        self._awaits_closure = False
        self._autocasts = False
        # This rank's own work since the last step.
        self._own_gradients: list[Tensor] = []
        self._own_losses: list[float] = []
        self._statistics = 0.0

    def watch(self) -> None:
        if steps.count(self._file) >= self._wanted:
            os._exit(0)  # a shell script has gone on to its next command
        register_optimizer_step_pre_hook(torch_internals.uncompiled(self._before_step))
        register_optimizer_step_post_hook(torch_internals.uncompiled(self._after_step))
        around(torch.optim.Optimizer, "__init__")(self._make_optimizer)
        engine.intercept_backward()  # first, so that the gradients have been averaged when the recorder sees them
        around(*torch_compat.autograd_entry())(torch_internals.uncompiled(self._backward))
        around(torch, "compile")(self._compile)
        self._draws.watch()
        self._loaders.watch()

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._following.note(compiles=True)
        return original(*args, **({**kwargs, "disable": True} if self._following.orders.eager else kwargs))

    def _make_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._has_optimizer = True
        self._optimizers.add(optimizer)
        self._following.begin()

    def _backward(self, original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad") or torch_internals.in_backward():
            return original(outputs, *args, **kwargs)
        following = self._following
        following.begin()
        self._loaders.before_backward()
        if not self._stepped:
            nodes = nodes_below(roots(outputs))
            types = {dtype for node in nodes for dtype in torch_internals.node_types(node)}
            self._autocasts |= not types.isdisjoint((torch.float16, torch.bfloat16))
        with ExitStack() as hooks:
            if not following.is_alone:
                self._own_losses += [
                    loss.detach().sum().abs().item() for loss in outputs if isinstance(loss, Tensor)
                ]
                means = (
                    m.running_mean
                    for m in _instances(nn.Module)
                    if torch_internals.is_batch_norm(m) and m.training
                )
                self._statistics = math.fsum(mean.abs().sum().item() for mean in means if _has_values(mean))
                # A tensor's hook sees the gradient before anything has averaged it.
                for parameter in self._trained():
                    hooks.callback(parameter.register_hook(self._note_gradient).remove)
            result = original(outputs, *args, **kwargs)
        self._draws.after_backward()
        following.backwards += 1
        if not self._has_optimizer and not engine.is_accumulating():
            self._record(self._trained(), self, [])
        return result

    def _trained(self) -> list[Tensor]:
        tensors = [p for module in _instances(nn.Module) for p in module.parameters(recurse=False)]
        tensors += [p for each in self._optimizers for group in each.param_groups for p in group["params"]]
        trained = (p for p in tensors if p.requires_grad and _has_values(p))
        return list({id(p): p for p in trained}.values())

    def _note_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._own_gradients.append(folded(gradient))

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._take_the_ranks_rates(optimizer)
        # With a closure, the gradients are made inside the step.
        self._awaits_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        if not self._awaits_closure:
            self._record_step(optimizer)

    def _take_the_ranks_rates(self, optimizer: Any) -> None:
        """With a batch for each rank, an epoch has fewer steps, and the rates are meant for that larger batch."""
        if not self._steps_of_ranks or not self._following.findings.is_per_rank:
            return
        number, groups = steps.count(self._file), _groups_with_rates(optimizer)
        for step in self._steps_of_ranks[0][number : number + 1]:
            for group, rate in zip(groups, step.rates, strict=False):
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._awaits_closure:
            self._awaits_closure = False
            self._stepped.add(optimizer)  # its weights have changed already
            self._record_step(optimizer)

    def _record_step(self, optimizer: Any) -> None:
        rates = [float(group["lr"]) for group in _groups_with_rates(optimizer)]
        self._record([p for group in optimizer.param_groups for p in group["params"]], optimizer, rates)

    def _record(self, parameters: list[Tensor], stepper: Any, rates: list[float]) -> None:
        modules, following = _instances(nn.Module), self._following
        names = _names(modules)
        unique = {id(p): (names.get(id(p), f"a parameter of shape {list(p.shape)}"), p) for p in parameters}
        used = [(name, parameter) for name, parameter in unique.values() if parameter.grad is not None]
        bits = [torch.finfo(parameter.dtype).bits for _, parameter in used]
        is_rounded = self._autocasts or (torch.cuda.is_initialized() and torch_internals.multiplies_in_tf32())
        own = (
            torch.stack([part.cpu() for part in self._own_gradients]).sum(0) if self._own_gradients else None
        )
        with following.paused():
            step = Step(
                gradients=sketches((name, parameter.grad) for name, parameter in used),
                weights={} if stepper in self._stepped else sketches(used),
                own_gradient=Sketch(len(self._own_gradients), [] if own is None else own.tolist()),
                own_losses=self._own_losses,
                rates=rates,
                precision=16 if is_rounded else min(bits, default=32),
                generators=generators_checksum(),
                has_drawn=following.has_drawn,
                statistics=self._statistics,
                in_group=dist.is_available() and dist.is_initialized(),
                world_size=self._size,
                findings=following.findings,
            )
        steps.append(self._file, step)
        self._stepped.add(stepper)
        self._own_gradients, self._own_losses = [], []
        if steps.count(self._file) >= self._wanted:
            self._end()

    def _end(self) -> None:
        """No more of the script runs. Other ranks may still need this one."""
        files = [steps.file_of(self._folder, rank) for rank in range(self._size)]
        deadline = time.monotonic() + _PATIENCE
        while min(map(steps.count, files)) < self._wanted and time.monotonic() < deadline:
            time.sleep(0.05)
        os._exit(0)


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _groups_with_rates(optimizer: Any) -> list[dict[str, Any]]:
    return [group for group in optimizer.param_groups if group.get("lr") is not None]


def _instances(kind: type) -> list[Any]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def _names(modules: list[nn.Module]) -> dict[int, str]:
    """Each parameter is named within the outermost module that has it, wrappers aside."""
    wrappers = ("DistributedDataParallel", "OptimizedModule")
    modules = [module for module in modules if type(module).__name__ not in wrappers]
    inner = {id(child) for module in modules for child in module.children()}
    outermost = sorted((m for m in modules if id(m) not in inner), key=lambda module: type(module).__name__)
    return {
        id(p): f"{type(model).__name__}.{name}" for model in outermost for name, p in model.named_parameters()
    }
