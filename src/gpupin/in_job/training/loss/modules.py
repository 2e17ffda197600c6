"""A module that has always kept the samples apart is trusted: it runs at full speed, and its summary is applied.

So a steady step follows only the loss's own code. A trusted module is followed again now and then. If it makes a number
of autograd nodes that it has not made before, it has taken another path, and is followed until it takes a new one.
"""

import weakref
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gpupin.in_job.hooking import torch_compat
from gpupin.in_job.hooking.patching import around, replace
from gpupin.in_job.rowwise.layouts import Layout, MixedError, common
from gpupin.in_job.training import torch_internals
from gpupin.in_job.training.loss import (
    entering,
    following,
    internals,
    propagation,
    rows,
    sites,
    sizes,
    summaries,
    tags,
)
from gpupin.in_job.training.loss.following import kinds_in
from gpupin.in_job.training.loss.internals import set_compiler_callback
from gpupin.in_job.training.loss.kinds import Kind, Meant, ModuleCall, Own, Rows
from gpupin.in_job.training.loss.step import thread

FIRST_CALLS, _AGAIN_EVERY, _AFTER_A_NEW_PATH, _AWAITING_A_PATH = 16, 256, 2, 1024


class _Record:
    """What one module has done with one signature of inputs."""

    def __init__(self) -> None:
        self.summary: summaries.Summary | None = None
        self.is_of_one_sample = False  # the summary is, and so may not hold for several
        self.is_distrusted = False
        self.calls, self.calls_to_follow = 0, FIRST_CALLS
        # Some operators make other nodes while they are followed, so only the numbers of paths can be compared.
        self.followed_paths: set[int] = set()
        self.trusted_paths: set[int] = set()
        self.awaits_a_path = False

    def distrust(self) -> None:
        self.is_distrusted = True

    def note_trusted_call(self, path: int) -> None:
        if path not in self.trusted_paths:
            self.trusted_paths.add(path)
            self.awaits_a_path = len(self.trusted_paths) > len(self.followed_paths)
            self.calls_to_follow = _AWAITING_A_PATH if self.awaits_a_path else _AFTER_A_NEW_PATH

    def note_followed_call(self, path: int) -> None:
        self.calls_to_follow = max(self.calls_to_follow - 1, 0)
        if self.awaits_a_path and path not in self.followed_paths:
            self.awaits_a_path, self.calls_to_follow = False, 0
        self.followed_paths.add(path)


_records: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, _Record]] = weakref.WeakKeyDictionary()


def distrust_open_calls() -> None:
    call = thread.module_call
    while call is not None:
        call.distrust()
        call = call.outer


@cache
def intercept() -> None:
    original, is_compiling = nn.Module.__call__, torch_compat.compiling_test()

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not thread.is_followed or thread.in_compiler:
            return original(module, *args, **kwargs)
        if callback := set_compiler_callback(None):  # a compiled function calls it between two graphs
            set_compiler_callback(callback)
            return original(module, *args, **kwargs)
        set_compiler_callback(callback)
        return _call(original, module, args, kwargs)

    internals.never_compile(call_module)
    replace(nn.Module, "__call__", call_module)
    for recurrent in (nn.RNN, nn.LSTM, nn.GRU):
        around(recurrent, "forward")(_run_recurrent)
    around(*internals.packed_sequence_padder())(_pad_packed)


def _call(original: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = list(kinds_in((args, kwargs)))
    if (
        thread.module_call is None
        and not any(kind for _, kind in given)
        and entering.assume_rows(t for t, _ in given)
    ):
        given = list(kinds_in((args, kwargs)))
    kinds = [kind for _, kind in given]
    signature = summaries.signature(kinds) if any(kinds) and isinstance(module, Hashable) else None
    if signature is None:
        return _follow(original, module, args, kwargs, _Record(), kinds)
    key = signature, module.training, torch.is_grad_enabled(), *kwargs
    record = _records.setdefault(module, {}).get(key) or _records[module].setdefault(key, _Record())
    record.calls += 1
    is_due = record.calls_to_follow or record.calls % _AGAIN_EVERY == 0
    if (
        is_due
        or record.is_distrusted
        or record.summary is None
        or (record.is_of_one_sample and not _is_single(kinds))
    ):
        return _follow(original, module, args, kwargs, record, kinds)

    for kind in filter(None, kinds):
        propagation.note_use(kind)
    if thread.module_call is None:
        thread.began_with_gradients = torch.is_grad_enabled()
    nodes, thread.trusted_input = torch_internals.next_node_number(), next(filter(None, kinds))
    following.switch(False)
    try:
        result = original(module, *args, **kwargs)
    finally:
        thread.trusted_input = None
        following.switch(True)
    record.note_trusted_call(torch_internals.next_node_number() - nodes)
    results = [tensor for tensor, _ in kinds_in(result)]
    if len(results) == len(record.summary):
        summaries.apply(record.summary, kinds, results)
    else:
        record.distrust()
        entering.assume_rows(results)
    return result


def _is_single(kinds: list[Kind | None]) -> bool:
    return all(kind.layout.owners.is_single for kind in kinds if isinstance(kind, Rows))


def _follow(
    original: Any, module: nn.Module, args: Any, kwargs: Any, record: _Record, kinds: list[Kind | None]
) -> Any:
    outer = thread.module_call
    if outer is None:
        thread.began_with_gradients = torch.is_grad_enabled()
    call = thread.module_call = ModuleCall(outer, record.distrust)
    nodes, askers = torch_internals.next_node_number(), set(sizes.askers)
    try:
        result = original(module, *args, **kwargs)
        results = list(kinds_in(result))
    finally:
        thread.module_call, call.is_over = outer, True
    for _, kind in results:
        if kind is not None and kind.made_in is call:
            kind.made_in = outer
        elif kind is not None:
            propagation.note_use(kind)
    summary = summaries.summarize(kinds, results)
    is_single = _is_single(kinds)
    if summary is None:
        record.distrust()
    elif record.summary is None or record.is_of_one_sample or not is_single:
        is_comparable = record.summary is not None and record.is_of_one_sample == is_single
        if is_comparable and list(map(type, summary)) != list(map(type, record.summary or ())):
            record.distrust()
        record.summary, record.is_of_one_sample = summary, is_single
    if summary is not None and not any(isinstance(value, (int, float)) for value in _members(result)):
        sizes.askers.intersection_update(askers)  # no size has left the module
    record.note_followed_call(torch_internals.next_node_number() - nodes)
    return result


def _members(result: Any) -> Any:
    if isinstance(result, dict):
        return result.values()
    return result if isinstance(result, (list, tuple)) else [result]


def _run_recurrent(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """A packed sequence is cut by position at each time step, so torch's recurrent layers are not followed."""
    if torch_compat.is_compiling() or not thread.is_followed:
        return original(module, *args, **kwargs)
    return _run_recurrent_unfollowed(original, module, args, kwargs)


@torch_internals.uncompiled
def _run_recurrent_unfollowed(original: Any, module: Any, args: Any, kwargs: Any) -> Any:
    sequence = args[0] if args else kwargs["input"]
    is_packed = isinstance(sequence, PackedSequence)
    data = sequence.data if is_packed else sequence
    given = [(tensor, kind) for tensor, kind in kinds_in((data, args[1:], kwargs.get("hx"))) if kind]
    batch_dim = 0 if is_packed or module.batch_first else 1
    sources = [kind for _, kind in given if isinstance(kind, Rows) and kind.layout.is_spread]
    is_batched = is_packed or data.ndim == 3
    in_place = all(
        kind.layout.dim == (batch_dim if tensor is data else 1) for tensor, kind in given if kind in sources
    )
    if not (given and len(sources) == len(given) and is_batched and in_place):
        return original(module, *args, **kwargs)
    with following.switched(False):
        output, state = original(module, *args, **kwargs)
    for source in sources:
        propagation.note_use(source)
    try:
        layout = common([source.layout.along(0) for source in sources])
    except MixedError as why:
        kind = (
            Meant(sources[0].shares)
            if thread.in_per_rank
            else Own(sites.here(), f"the recurrent layer {why}")
        )
        for tensor, _ in kinds_in((output.data if is_packed else output, state)):
            tags.give(tensor, kind)
        return output, state
    steps = Layout(batch_dim, layout.owners.unordered() if is_packed else layout.owners)
    tags.give(output.data if is_packed else output, rows.derived(steps, sources))
    for tensor, _ in kinds_in(state):
        tags.give(tensor, rows.derived(layout.along(1), sources))
    return output, state


def _pad_packed(original: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, *rest: Any) -> Any:
    if (
        not thread.is_followed
        or not isinstance(kind := tags.kind_of(data), Rows)
        or not kind.layout.is_spread
    ):
        return original(data, batch_sizes, batch_first, *rest)
    with following.switched(False):
        padded, lengths = original(data, batch_sizes, batch_first, *rest)
    tags.give(padded, rows.derived(kind.layout.along(0 if batch_first else 1), [kind]))
    tags.give(lengths, rows.derived(kind.layout.along(0), [kind]))
    return padded, lengths
