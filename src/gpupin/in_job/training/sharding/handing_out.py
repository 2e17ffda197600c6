"""What happens to each share just before the script gets it, whether from a loader or from `shard(batch)`."""

import threading
from typing import Any

from gpupin.in_job.training.data.batch_shares import Pass, Share
from gpupin.in_job.training.data.sample_dims import Dims
from gpupin.in_job.training.loss import compiled, entering, following, sizes
from gpupin.in_job.training.loss.step import step
from gpupin.in_job.training.state import training_state


def hand_out(data: Any, share: Share, dims: Dims | None, within: Pass) -> None:
    state = training_state()
    if threading.current_thread() is threading.main_thread():
        state.evaluations.note_batch(within, asked_for_size=bool(sizes.askers))
        # Batches that are fetched ahead, or from zipped loaders, do not begin a step.
        if not within.recent or state.is_evaluating() or any(earlier.is_trained for earlier in within.recent):
            entering.begin_step()
            step.mark_generators()
        if state.batches.tilts_left and share.is_tilted:
            compiled.compiler.is_waiting = True
        elif not state.batches.tilts_left:
            compiled.drop_drafts()
    state.batches.hand_out(share, within)
    entering.label_batch(data, share, dims)


def resume_following(*, has_stand_ins: bool = False) -> None:
    """Without a parallel model there is no loss to know, and only total() and gather() ask about stand-ins."""
    state = training_state()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread and not state.is_local() and (state.team or has_stand_ins):
        following.switch(True)
