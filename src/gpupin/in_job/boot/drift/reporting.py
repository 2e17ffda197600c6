"""Send the keeper checksums of a rank's training, at growing intervals. launcher/keeper/drift.py compares the ranks'.

An ordinary step only counts. A check reads a few values of a few parameters, and so waits for the GPU; it
starts no collective, so ranks need not agree on anything. Steps are counted for each optimizer. In a script that
updates its weights by hand they are the calls of `backward`.
"""

from __future__ import annotations

import json
import os
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gpupin.base import variables
from gpupin.base.job_info import JobInfo
from gpupin.in_job.boot.drift import checksums
from gpupin.in_job.boot.drift.replicas import Owner, Replicas
from gpupin.in_job.boot.wrong_verb import cures_for_lone_ranks
from gpupin.in_job.hooking import channel, torch_compat
from gpupin.in_job.hooking.callsite import calling_line
from gpupin.in_job.hooking.failures import report_failure
from gpupin.in_job.hooking.patching import around

_LONGEST_INTERVAL = 1000  # steps
_MAX_OPTIMIZERS = 32  # some scripts make one for each sample
_MAX_NAME = 80


def watch(job: JobInfo) -> None:
    if sys.modules["torch"].distributed.is_available():
        _Rank(job).install()


def _next_check(step: int) -> int:
    """Checks come before steps 2, 3, 6, 12, 24 and so on."""
    return step + 1 if step < 3 else step + min(step, _LONGEST_INTERVAL)


class _Training:
    """The parameters of one optimizer, or those that the script updates by hand."""

    def __init__(self, key: str, parameters: Sequence[Any], replicas: Replicas, *, by_hand: bool) -> None:
        self.step = 0
        self.due = 1  # the next step at which there is anything to do
        self.key = key  # what the other ranks call the same parameters
        self._check_at = 2
        self._replicas = replicas
        self._traffic = replicas.traffic()
        self._parameters = [weakref.ref(parameter) for parameter in parameters]
        self._owners: list[Owner | None] | None = None
        self._landmarks = checksums.landmarks([parameter.numel() for parameter in parameters])
        self._own_gradients: dict[int, Any] = {}  # samples from before any averaging
        self._hooks: list[Any] = []
        self._first_weights = self._landmark_weights() if by_hand else []

    def advance(self, report: Callable[[_Training], None]) -> None:
        """Report if a check is due, and listen for gradients during the step before one."""
        while self._hooks:
            self._hooks.pop().remove()
        if self.step == self._check_at:
            self._check_at = _next_check(self.step)
            if not torch_compat.is_capturing():
                report(self)
            self._own_gradients.clear()
        if self.step == self._check_at - 1:
            for index in self._landmarks:
                self._listen(index)
        self.due = max(self._check_at - 1, self.step + 1)

    def _listen(self, index: int) -> None:
        is_being_compiled = torch_compat.compiling_test()

        def keep_sample(gradient: Any) -> None:
            try:
                if index not in self._own_gradients and not is_being_compiled():
                    values = None if torch_compat.is_capturing() else checksums.sample(gradient)
                    self._own_gradients[index] = None if values is None else values.clone()
            except Exception as error:
                report_failure("drift", error)

        parameter = self._parameters[index]()
        if parameter is not None and parameter.requires_grad:
            self._hooks.append(torch_compat.hook_on_gradient(parameter, keep_sample))

    def has_exchanged(self) -> bool:
        return self._replicas.has_exchanged(self._traffic)

    def has(self, parameters: Sequence[Any]) -> bool:
        return not {id(reference()) for reference in self._parameters}.isdisjoint(map(id, parameters))

    def has_changed(self) -> bool:
        pairs = zip(self._landmark_weights(), self._first_weights)
        return any(now and first and now != first for now, first in pairs)

    def _landmark_weights(self) -> list[Any]:
        return [checksums.checksum(checksums.sample(self._parameters[index]())) for index in self._landmarks]

    def rows(self) -> list[list[Any]]:
        """For each chosen parameter, the fields of `launcher.drift.Row`."""
        parameters = [reference() for reference in self._parameters]
        if any(parameter is None for parameter in parameters):
            return []
        if self._owners is None:
            self._owners = self._replicas.owners(parameters)
        rows = []
        for index in checksums.chosen(len(parameters), self._landmarks, self.step):
            parameter: Any = parameters[index]
            owner = self._owners[index]
            if owner and parameter.requires_grad:
                samples = (
                    checksums.sample(parameter),
                    checksums.sample(parameter.grad),
                    self._own_gradients.get(index),
                )
                rows.append([index, owner.name[-_MAX_NAME:], owner.group, *map(checksums.checksum, samples)])
        return rows


class _Rank:
    def __init__(self, job: JobInfo) -> None:
        self._job = job
        self._replicas = Replicas()
        self._is_being_compiled = torch_compat.compiling_test()
        self._by_optimizer: weakref.WeakKeyDictionary[Any, _Training | None] = weakref.WeakKeyDictionary()
        self._last_optimizer: Callable[[], Any] = lambda: None
        self._stepped: _Training | None = None  # the training of that optimizer
        self._optimizers = 0
        self._keys: Counter[int] = Counter()  # how many trainings have had parameters of the same shapes
        self._by_hand: _Training | None = None
        self._is_updated = False
        self._backwards, self._next_search = 0, 1
        self._in_backward = False
        self._on = True
        self._has_optimizer = False

    def install(self) -> None:
        torch_compat.watch_optimizer_steps(self._before_step)
        owner, name = torch_compat.autograd_entry()
        original = getattr(owner, name)
        around(owner, name)(self._run_backward)
        self._patch = owner, name, original, getattr(owner, name)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_on", False))

    def _before_step(self, optimizer: Any) -> None:
        if self._is_being_compiled() or not self._on:
            return
        try:
            # Nearly every script has one optimizer, and looking it up would double the cost of an ordinary step.
            if optimizer is not self._last_optimizer():
                self._turn_to(optimizer)
            if self._stepped:
                self._stepped.step += 1
                if self._stepped.step == self._stepped.due:
                    self._stepped.advance(self._report)
        except Exception as error:
            self._fail(error)

    def _turn_to(self, optimizer: Any) -> None:
        if optimizer not in self._by_optimizer:
            self._stop_counting_backwards()
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self._by_optimizer[optimizer] = self._new_training(parameters)
        self._last_optimizer, self._stepped = weakref.ref(optimizer), self._by_optimizer[optimizer]

    def _stop_counting_backwards(self) -> None:
        """The patch goes, where it can, because it would show in the traceback of every error in backward."""
        self._has_optimizer = True
        owner, name, original, patched = self._patch
        if getattr(owner, name) is patched:
            setattr(owner, name, original)

    def _run_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        # torch.autograd.grad does not accumulate, and reentrant checkpointing nests one backward in another.
        if self._has_optimizer or self._in_backward or not self._on or not kwargs.get("accumulate_grad"):
            return original(*args, **kwargs)
        try:
            self._count_backward(args[0])
        except Exception as error:
            self._fail(error)
        self._in_backward = True
        try:
            return original(*args, **kwargs)
        finally:
            self._in_backward = False

    def _count_backward(self, outputs: Sequence[Any]) -> None:
        self._backwards += 1
        # Until some weights are seen to change, the script may yet turn to another model.
        if self._backwards >= self._next_search and not self._is_updated and not torch_compat.is_capturing():
            self._next_search = _next_check(self._backwards)
            parameters = _parameters_behind(outputs)
            if not (self._by_hand and (self._by_hand.has(parameters) or self._by_hand.has_changed())):
                self._by_hand = self._new_training(parameters, by_hand=True)
        if self._by_hand:
            self._by_hand.step += 1
            if self._by_hand.step == self._by_hand.due:
                self._by_hand.advance(self._report_if_updated)

    def _fail(self, error: Exception) -> None:
        self._on = False
        report_failure("drift", error)

    def _new_training(self, parameters: Sequence[Any], *, by_hand: bool = False) -> _Training | None:
        """Return None for parameters that cannot be compared. A DTensor among them shows that the model is sharded."""
        trained = [p for p in parameters if p.requires_grad and not p.is_complex()]
        if not trained or not self._replicas.needs_watching() or not all(map(checksums.is_plain, trained)):
            return None
        self._optimizers += not by_hand
        if self._optimizers > _MAX_OPTIMIZERS:
            return None
        shapes = zlib.crc32(str([by_hand, *(parameter.shape for parameter in trained)]).encode())
        self._keys[shapes] += 1
        return _Training(f"{shapes}/{self._keys[shapes]}", trained, self._replicas, by_hand=by_hand)

    def _report_if_updated(self, training: _Training) -> None:
        """A backward need not mean training. It may be for a saliency map, or an optimizer may step later."""
        self._is_updated = self._is_updated or training.has_changed()
        if not self._is_updated:
            return
        if sys.modules["torch"].distributed.is_initialized():
            self._report(training)
        elif variables.JOINED not in os.environ:
            self._on = False
            channel.warn(
                f"the ranks train with no process group, so there are {self._job.world_size} separate copies",
                [f"at {calling_line()}"],
                cures_for_lone_ranks(self._job),
            )

    def _report(self, training: _Training) -> None:
        rows = training.rows() if sys.modules["torch"].distributed.is_initialized() else []
        if rows:
            report = [self._job.rank, training.key, training.step, training.has_exchanged(), rows]
            channel.tell(channel.CHECKSUMS, json.dumps(report, ensure_ascii=False))


def _parameters_behind(outputs: Sequence[Any]) -> list[Any]:
    """The parameters that a backward from these tensors reaches, in an order that is the same on all ranks."""
    parameter_class = sys.modules["torch"].nn.Parameter
    stack = [getattr(output, "grad_fn", None) for output in outputs]
    seen, found = set(), []
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [child for child, _ in node.next_functions]
            if isinstance(getattr(node, "variable", None), parameter_class):
                found.append(node.variable)
    return found
