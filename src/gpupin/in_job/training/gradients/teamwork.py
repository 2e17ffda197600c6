"""One backward on all ranks: they check that they are in step, work out one process's loss, and average its gradients.

The ranks' hosts meet before each backward (runtime/lockstep.py), with the accounts of their losses. That is what lets a
wrong step be stopped before it is taken. Only the careful steps also read from the GPU.
"""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpupin.base.errors import GpupinError
from gpupin.in_job.runtime.lockstep import MAX_COUNTS, Lockstep, Message, SyncPoint
from gpupin.in_job.runtime.process import group_options
from gpupin.in_job.training import comparing
from gpupin.in_job.training.data.batch_shares import TILTED_STEPS, BatchHistory, check_positions
from gpupin.in_job.training.gradients.averaging import Averager
from gpupin.in_job.training.gradients.inventory import Inventory
from gpupin.in_job.training.gradients.joining import Joining
from gpupin.in_job.training.gradients.models import Models
from gpupin.in_job.training.loss import accounts as accounting
from gpupin.in_job.training.loss import compiled, entering, numbers, replay, sites, sizes, tags
from gpupin.in_job.training.loss.accounts import Account, Fact, Role
from gpupin.in_job.training.loss.kinds import GATHER, PER_RANK, Node, Own, Same, is_from_shard
from gpupin.in_job.training.loss.notes import NoteChecker
from gpupin.in_job.training.loss.reading import Loss
from gpupin.in_job.training.loss.step import step, thread

CHECK_EVERY = 16  # steps. The first so many are all careful
_MODELS, _DIGEST, _FACTS = range(3)  # the keys of a message
_WATCHING_SIZES = 4  # for so many steps after parallel()


class Team:
    """Making one is collective."""

    def __init__(
        self, lockstep: Lockstep, device: torch.device, models: Models, batches: BatchHistory
    ) -> None:
        self.lockstep, self.device, self._batches = lockstep, device, batches
        # The buckets have their own group, so that the script's collectives, and BatchNorm's, cannot come between.
        self.group = dist.new_group(**group_options())
        self.inventory = Inventory(lockstep, models)
        self.averager = Averager(self.inventory, self.group, device)
        self.joining = lockstep.joining = Joining(self.averager, self.inventory, self.group, device)
        self.meanings = numbers.Meanings()
        self.in_pieces = False  # gpupin.backward() is weighting the pieces of a batch itself
        self._notes = NoteChecker(self.meanings)
        self._steps_to_watch_sizes = 0

    @property
    def check_is_due(self) -> bool:
        return self.lockstep.backwards < CHECK_EVERY or self.lockstep.backwards % CHECK_EVERY == 0

    def measure_anew(self) -> None:
        """A new model may bring a new loss."""
        self._batches.tilts_left, self._batches.keeps_tilting = TILTED_STEPS, False
        self.lockstep.accumulate_alike, step.has_had_several_rows = True, False
        self._steps_to_watch_sizes = _WATCHING_SIZES
        sizes.watch(True)

    def backward(
        self,
        run: Callable[[Any, Any], Any],
        outputs: Sequence[Any],
        gradients: Sequence[Any],
        scaling_inputs: Callable[..., AbstractContextManager[None]],
        *,
        accumulate: bool,
        has_totals: bool = False,
    ) -> Any:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise GpupinError(
                "a CUDA graph cannot capture a backward that averages gradients, because each step is checked",
                fixes=["torch.cuda.make_graphed_callables", 'torch.compile(model, mode="reduce-overhead")'],
            )
        self.averager.refresh()
        if self.in_pieces:
            return self.averager.accumulate(lambda: run(outputs, gradients))
        try:
            with torch.enable_grad():
                loss = Loss(outputs, gradients)
                loss.objection = loss.objection or self._objection_to_models()
                starts = self._starts(
                    loss, SyncPoint.ACCUMULATE if accumulate else SyncPoint.BACKWARD, has_totals
                )
            has_sums = any(root and root.is_sum for root in loss.roots)
            with scaling_inputs(len(self.joining.active), has_sums=has_sums):
                if accumulate:
                    return self.averager.accumulate(lambda: run(*starts))
                return self.averager.run(lambda: run(*starts))
        finally:
            self._end_step(has_loss=bool(outputs))

    def _end_step(self, *, has_loss: bool) -> None:
        entering.begin_step()
        step.number, step.is_careful = step.number + 1, self.check_is_due
        step.wrote_in_place = step.carries_state = False
        if not self._batches.tilts_left:
            compiled.compiler.is_waiting = False
        self._steps_to_watch_sizes -= has_loss
        if self._steps_to_watch_sizes == 0:
            sizes.watch(False)

    def _objection_to_models(self) -> Own | None:
        """All ranks' buffers take rank 0's values, so its samples alone would count."""
        inventory = self.inventory
        is_due = step.wrote_in_place or step.is_careful
        tensors = (
            (*inventory.buffers, *inventory.parameters, *inventory.frozen)
            if is_due
            else inventory.replaced_buffers()
        )
        for tensor in tensors:
            kind = tags.kind_of(tensor)
            if not is_from_shard(kind):
                continue
            site = kind.site if isinstance(kind, (Own, Node)) else tags.site_of_write(tensor) or sites.here()
            cure = "update it from gpupin.gather(x) or gpupin.total(x), which have all ranks' samples"
            return Own(
                site, f"this rank's own samples are written to {inventory.name(tensor)}", [cure, PER_RANK]
            )
        return None

    def _starts(self, loss: Loss, point: SyncPoint, has_totals: bool) -> replay.Starts:
        lockstep, current = self.lockstep, self._batches.current()
        has_own_pieces = not lockstep.accumulate_alike and (
            point is SyncPoint.ACCUMULATE or bool(self.averager.unsent)
        )
        mine = loss.account(self.meanings, Fact.HAS_OWN_PIECES * has_own_pieces)
        for share in loss.shares or current[:1]:
            share.is_trained = True
            step.has_had_several_rows |= share.cut.total > share.size
        if loss.outputs:
            lockstep.has_own_data = not (loss.is_certain or current)
        accounts = self._meet(point, mine) if point is SyncPoint.BACKWARD or lockstep.accumulate_alike else []
        for account in accounts or [mine]:
            if account.objection:
                raise account.objection.error()
        if not accounts or any(account.facts & Fact.HAS_OWN_PIECES for account in accounts):
            return self._unmatched(loss)
        if point is SyncPoint.BACKWARD and self.check_is_due and not lockstep.idle:
            self.inventory.check_weights()
        self._batches.note_backward(carries_state=any(each.facts & Fact.CARRIES_STATE for each in accounts))
        if any(account.notes for account in accounts):
            self._notes.check(accounts)
        if loss.outputs and not has_totals:
            self._check_unfollowed(loss, accounts)
        return replay.Replay(loss, accounts, self.meanings, self.joining.ranks()).starts()

    def _unmatched(self, loss: Loss) -> replay.Starts:
        """The ranks make different numbers of backward passes under no_sync(), so they cannot compare their losses."""
        if strict := next((part for part in loss.parts if not (part.is_assumed or part.is_meant)), None):
            why = "the ranks make different numbers of backward passes under no_sync()"
            raise Own(
                strict.site, why, ["the same number on every rank", "gpupin.backward(), to split a batch"]
            ).error()
        return replay.own_starts(loss)

    def _check_unfollowed(self, loss: Loss, accounts: list[Account]) -> None:
        """What has no kind should be the same on all ranks. If it is not, the share has got into it unseen."""
        is_due = self.check_is_due or self._steps_to_watch_sizes > 0
        if not is_due or self.lockstep.idle or all(share.is_even for share in self._batches.current()):
            return
        has_entries = any(account.entries for account in accounts)
        if has_entries and not any(
            entry.role is Role.SAME for account in accounts for entry in account.entries
        ):
            return
        terms = [(node.site, node.value) for node in loss.leaves if isinstance(node, Same)]
        terms += (
            [] if has_entries else [(sites.here(), each) for each in loss.outputs if isinstance(each, Tensor)]
        )
        names = accounting.numbered(site for site, _ in terms)
        values = {name: float(value.detach().sum()) for name, (_, value) in zip(names, terms, strict=True)}
        all_values, excuses = zip(
            *self.lockstep.exchange((values, step.drew_noise or thread.in_per_rank)), strict=True
        )
        for name, value in () if any(excuses) else all_values[0].items():
            if any(abs(theirs.get(name, value) - value) > 1e-3 * abs(value) for theirs in all_values):
                why = (
                    "a term of the loss differs between the ranks, but their shares got into it outside torch"
                )
                raise Own(name[0], why, [GATHER, PER_RANK]).error()

    def _meet(self, point: SyncPoint, mine: Account) -> list[Account]:
        """The accounts of the ranks that take this step. It is empty if the others make no backward under no_sync()."""
        told = mine.numbers()
        facts = mine.facts | (Fact.MUST_TELL if len(told) > MAX_COUNTS else 0)
        messages = self._meet_with_same_models(point, [mine.digest(), facts], told[:MAX_COUNTS])
        if len({message.keys[_DIGEST] for message in messages}) > 1 or any(
            message.keys[_FACTS] & Fact.MUST_TELL for message in messages
        ):
            return self.joining.ranks().exchange(mine)
        return [mine.with_numbers(message.counts, message.keys[_FACTS]) for message in messages]

    def check_weights(self) -> None:
        self.averager.refresh()
        self._meet_with_same_models(SyncPoint.STEP, [])
        self.inventory.check_weights()

    def _models_key(self) -> int:
        return self._batches.position << 32 | self.averager.key

    def _meet_with_same_models(
        self, point: SyncPoint, keys: list[int], counts: Sequence[float] = ()
    ) -> list[Message]:
        messages = self.lockstep.meet(point, [self._models_key(), *keys], counts)
        if not messages or _have_same_models(messages):
            return messages
        # A model that the script has dropped may be in a cycle, which each rank collects at its own time.
        gc.collect()
        self.averager.refresh(afresh=True)
        messages = self.lockstep.meet(point, [self._models_key(), *keys], counts)
        if not _have_same_models(messages):
            inventory = self.inventory
            tensors = [*inventory.parameters, *inventory.buffers]
            raise comparing.difference(self.lockstep, tensors, inventory.models.all())
        return messages


def _have_same_models(messages: list[Message]) -> bool:
    """It raises if the ranks are at different batches."""
    check_positions([message.keys[_MODELS] >> 32 for message in messages])
    return len({message.keys[_MODELS] % (1 << 32) for message in messages}) == 1
