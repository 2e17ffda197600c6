"""`gpupin.backward`: the same gradient in smaller pieces, when memory runs out."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gpupin.base.errors import GpupinError
from gpupin.base.text import say
from gpupin.base.units import format_size
from gpupin.in_job.hooking.callsite import raising_line
from gpupin.in_job.runtime.lockstep import SyncPoint
from gpupin.in_job.runtime.nested import leaves
from gpupin.in_job.training import engine, torch_internals
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.collectives import stand_ins
from gpupin.in_job.training.data import rows, sample_dims
from gpupin.in_job.training.data.batch_shares import Cut, Share
from gpupin.in_job.training.gradients.graph import nodes_below, roots
from gpupin.in_job.training.loss import entering, following, functions, modules, sizes
from gpupin.in_job.training.loss.numbers import Meanings
from gpupin.in_job.training.loss.step import step
from gpupin.in_job.training.parallel import batch_norm
from gpupin.in_job.training.splitting import pieces
from gpupin.in_job.training.state import training_state

# cuBLAS and cuDNN have their own words. If no workspace of cuDNN's fits, torch finds no engine for a convolution.
_OUT_OF_MEMORY = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "unable to find an engine")


class NoRoomError(GpupinError, torch.cuda.OutOfMemoryError):
    """Memory ran out, and splitting the batch cannot help."""


def backward(loss_fn: Callable[..., Tensor], *batch: Any, scaler: Any = None) -> Tensor:
    """`loss_fn(*batch).backward()`, in pieces if the whole does not fit. Returns the loss, detached.

    Whatever in `batch` has as many rows as its first tensor is split, and the rest is passed whole. With `scaler`, a
    GradScaler, the gradient is scaled and the returned loss is not.
    """
    engine.intercept_backward()
    total, team = rows.count_rows(batch) or 1, engine.team()
    key = getattr(getattr(loss_fn, "func", loss_fn), "__code__", type(loss_fn))
    fitted = training_state().piece_sizes
    while True:
        piece, trial = min(fitted.get(key, total), total), _Try(loss_fn, batch, scaler)
        # Once one rank splits its batches, all weight theirs as pieces.
        is_whole = key not in fitted if team else piece == total
        try:
            loss = trial.whole() if is_whole else trial.in_pieces(total, piece)
            break
        except _OthersSplitError:
            fitted[key] = sys.maxsize
            continue
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            # Only text leaves this block, since the traceback holds the activations.
            said, line = str(error), raising_line(error)
            traceback.clear_frames(error.__traceback__)
        gc.collect()
        if team and torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # NCCL allocates outside torch's cache, at the first use of each algorithm
        if piece == 1:
            raise _no_room(said, line, trial.earlier, batch)
        _check_layers()
        if team and is_whole:
            team.lockstep.sync(SyncPoint.SPLIT, True)
        fitted[key] = (piece + 1) // 2
        say(f"out of memory; splitting the {total} samples into pieces of {fitted[key]}")
    engine.flush()
    return loss


class _OthersSplitError(Exception):
    pass


class _Try:
    """One try at the whole batch, which leaves gradients and running statistics as they were if it fails."""

    def __init__(self, loss_fn: Callable[..., Tensor], batch: Any, scaler: Any) -> None:
        self._loss_fn, self._batch, self._scaler = loss_fn, batch, scaler
        self.earlier: dict[Tensor, Tensor | None] = {}  # the gradient that each leaf had before this try
        norms = filter(torch_internals.has_running_statistics, _training_modules())
        self._statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]

    def whole(self) -> Tensor:
        with self._undone_on_failure():
            loss = self._loss_of(self._batch)
            _go_on_if_all_can()
            self._backward(loss)
            _go_on_if_all_can()
        return loss.detach()

    def in_pieces(self, total: int, piece: int) -> Tensor:
        """Nothing is sent meanwhile, so ranks may split differently and fail at different points."""
        team = engine.team()
        meanings = team.meanings if team else Meanings()
        done, losses, unit = [], [], 0.0
        with self._undone_on_failure(), _following_pieces():
            for start in range(0, total, piece):
                count = min(piece, total - start)
                with following.switched(False):
                    data = rows.cut(self._batch, total, start, start + count)
                    entering.begin_step()
                    share = Share(Cut(count), 0, 1, "pieces", (total,))
                    entering.label_batch(data, share, sample_dims.by_length(self._batch, total))
                loss = self._loss_of(data)
                with following.switched(False):
                    done.append(pieces.read_piece(loss, meanings))
                    weight = done[-1].own_weight(done[-1].terms[0])
                    unit = unit or weight * total / count  # so that the gradients keep their usual size
                    if weight:  # the gradient of a piece without labels may be 0 / 0
                        self._backward(loss * (weight / unit))
                    losses.append(loss.detach() * weight)
                del loss
            with following.switched(False):
                is_stand_in = any(map(stand_ins.is_of_stand_in, leaves(self._batch)))
                mine = [] if is_stand_in else done
                by_rank = _exchange(mine) if team else [mine]
                factor = pieces.final_factor([each for theirs in by_rank for each in theirs], meanings)
                for leaf in self.earlier:
                    if leaf.grad is not None:
                        leaf.grad *= factor * unit * len(by_rank) * (not is_stand_in)
                return sum(losses[1:], losses[0]) * pieces.final_factor(done, Meanings())

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        state = training_state()
        outer, state.backward_observer = state.backward_observer, self._set_gradients_aside
        try:
            with engine.no_sync():
                yield
        except BaseException:
            for leaf, gradient in self.earlier.items():
                leaf.grad = gradient
            for buffer, value in self._statistics:
                buffer.data.copy_(value)
            raise
        finally:
            state.backward_observer = outer
        for leaf, gradient in self.earlier.items():
            if gradient is not None:
                leaf.grad = gradient if leaf.grad is None else gradient.add_(leaf.grad)

    def _set_gradients_aside(self, outputs: Any) -> None:
        for node in nodes_below(roots(outputs)):
            # A checkpoint's recomputed inputs are leaves too, but have no gradient to keep, and must be freed.
            leaf = getattr(node, "variable", None)
            wanted = isinstance(leaf, nn.Parameter) or not torch_internals.in_backward()
            if leaf is not None and wanted and leaf not in self.earlier:
                self.earlier[leaf], leaf.grad = leaf.grad, None

    def _loss_of(self, batch: Any) -> Tensor:
        loss = self._loss_fn(*batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise GpupinError("the loss function must return a tensor with one value")
        return loss

    def _backward(self, loss: Tensor) -> None:
        (loss if self._scaler is None else self._scaler.scale(loss)).backward()


def _go_on_if_all_can() -> None:
    """A rank that has run out of memory comes to this point too, from `backward`."""
    if (team := engine.team()) and any(team.lockstep.sync(SyncPoint.SPLIT, False)):
        raise _OthersSplitError


def _exchange(mine: list[pieces.Piece]) -> list[list[pieces.Piece]]:
    team = engine.team()
    assert team is not None
    team.lockstep.sync(SyncPoint.SPLIT)
    return team.joining.ranks().exchange(mine)


@contextmanager
def _following_pieces() -> Iterator[None]:
    """Even a process that works alone must know its loss to split it."""
    team, before = engine.team(), (step.is_careful, step.allows_own_statistics, sizes.watch(True))
    modules.intercept()
    functions.intercept()
    step.is_careful = step.allows_own_statistics = True
    if team:
        team.in_pieces = True
    try:
        with following.switched(True):
            yield
    finally:
        step.is_careful, step.allows_own_statistics, was_watched = before
        sizes.watch(was_watched)
        if team:
            team.in_pieces = False


def _is_out_of_memory(error: RuntimeError) -> bool:
    if isinstance(error, GpupinError):
        return False
    return isinstance(error, torch.cuda.OutOfMemoryError) or any(
        word in str(error) for word in _OUT_OF_MEMORY
    )


def _training_modules() -> list[nn.Module]:
    return [module for module in training_state().models.modules() if module.training]


def _check_layers() -> None:
    training = _training_modules()
    if batch_norm.are_statistics_shared():
        raise NoRoomError(
            "out of memory, and the batch cannot be split, because BatchNorm needs all its samples at once",
            fixes=[
                "a smaller batch_size",
                "activation checkpointing",
                "parallel(model, sync_batch_norm=False)",
            ],
        )
    if any(map(torch_internals.is_batch_norm, training)):
        warn_once(
            "BatchNorm sees each piece of a split batch alone, so the gradient differs from the whole batch's",
            on_any_rank=True,
        )


def _no_room(said: str, line: str, used: Iterable[Tensor], batch: Any) -> NoRoomError:
    optimizers = [found for found in gc.get_objects() if issubclass(type(found), torch.optim.Optimizer)]
    weights = {*used, *(p for model in training_state().models.all() for p in model.parameters())}
    weights |= {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    states = leaves([list(optimizer.state.values()) for optimizer in optimizers])
    sizes = {
        "weights": _bytes(weights),
        "gradients, when all are there": _bytes(weight for weight in weights if weight.requires_grad),
        "optimizer state": _bytes(states),
        "the batch": _bytes(leaves(batch)),
    }
    if torch.cuda.is_initialized():
        free, capacity = torch.cuda.mem_get_info()
        held = _bytes(weight.grad for weight in weights if weight.is_leaf)
        known = sizes["weights"] + sizes["optimizer state"] + sizes["the batch"] + held
        sizes["other tensors of this process"] = max(0, torch.cuda.memory_allocated() - known)
        sizes["other processes, and CUDA itself"] = capacity - free - torch.cuda.memory_reserved()
        sizes["the GPU's capacity"] = capacity
    evidence = [f"{name}: {format_size(size)}" for name, size in sizes.items()]
    evidence += [f"asked at {line}", said.partition(" GPU ")[0]]
    smaller = "a smaller model or sample, or activation checkpointing"
    summary = "out of memory with a single sample, so the batch size is not the cause"
    return NoRoomError(summary, evidence, ["a GPU with more free memory: see `gpupin list`", smaller])


def _bytes(values: Iterable[Any]) -> int:
    return sum(v.nbytes for v in values if isinstance(v, Tensor) and v.layout == torch.strided)
