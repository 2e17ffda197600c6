"""Notice a loop over sharded data whose metrics are never reduced over the ranks, and so cover one rank's share.

Each loop is judged apart, when it starts again or the script ends. An evaluation needs as many values reduced as it
has read metrics, and at least one. A training loop needs them for the sums that it reads after every backward.
"""

from dataclasses import dataclass, field

from gpupin.in_job.training import all_reduce
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.data.batch_shares import Pass
from gpupin.in_job.training.loss.sites import Site

_OWN_BATCHES = -1  # in place of a loader's number


@dataclass
class _Loop:
    within: Pass
    is_evaluation: bool
    collectives: int  # how many the script itself had made when the loop began
    metrics: dict[Site, bool] = field(default_factory=dict)  # each that was read, and whether it is a sum
    sums: set[Site] | None = None  # those that were read as sums after each backward so far
    reductions: dict[Site, float] = field(default_factory=dict)  # how many values each call has reduced
    steps: int = 0

    @property
    def missing(self) -> float:
        is_evaluation = self.is_evaluation or (self.within.finished and not self.within.spent)
        if is_evaluation and not self.steps:
            needed = max(len(self.metrics), 1)
        else:
            needed = len(self.sums or ()) if self.steps > 1 else 0
        return needed - sum(self.reductions.values())


class Evaluations:
    def __init__(self) -> None:
        # Each loader's last, by its number. The one that ran last comes last.
        self._loops: dict[int, _Loop] = {}

    def note_pass(self, source: int, within: Pass, *, is_evaluation: bool) -> None:
        if source in self._loops:
            self._judge(source)
        self._loops[source] = _Loop(within, is_evaluation, all_reduce.of_the_script())

    def note_own_batch(self, within: Pass, *, is_evaluation: bool) -> None:
        """The script's own batches have no passes, so all its evaluations count as one loop."""
        if is_evaluation:
            new = _Loop(within, True, all_reduce.of_the_script())
            self._loops[_OWN_BATCHES] = self._loops.pop(_OWN_BATCHES, new)

    def note_batch(self, within: Pass, *, asked_for_size: bool) -> None:
        """Call this before each batch. A mean that is read beside the batch's size is being added up."""
        source = next((source for source, loop in self._loops.items() if loop.within is within), None)
        if source is None or source == _OWN_BATCHES:
            return
        loop = self._loops[source] = self._loops.pop(source)
        if within.recent and within.recent[-1].is_trained:
            sums = {site for site, is_sum in loop.metrics.items() if is_sum or asked_for_size}
            loop.sums = sums if loop.sums is None else loop.sums & set(loop.metrics)
            loop.steps += 1

    def note_backward(self) -> None:
        """What was read before a backward may have been a part of the loss."""
        for loop in self._loops.values():
            if not loop.is_evaluation:
                loop.metrics.clear()

    def note_read(self, metric: Site, is_sum: bool) -> None:
        if self._loops:
            next(reversed(self._loops.values())).metrics[metric] = is_sum

    def note_reduction(self, site: Site, values: float) -> None:
        if self._loops:
            next(reversed(self._loops.values())).reductions[site] = values

    def check_at_exit(self) -> None:
        for source in list(self._loops):
            self._judge(source)

    def _judge(self, source: int) -> None:
        """A script may reduce the metrics of several loops together, after the last of them."""
        sources = list(self._loops)
        later = [self._loops[each] for each in sources[sources.index(source) + 1 :]]
        loop = self._loops.pop(source)
        spare = sum(max(-other.missing, 0) for other in later)
        if loop.missing <= spare or all_reduce.of_the_script() != loop.collectives:
            return
        lines = [line for site in loop.sums or loop.metrics for line in site.lines()[-1:]]
        where = f" ({'; '.join(lines[:3])})" if lines else ""
        warn_once(
            f"a loop over sharded data has metrics that are never reduced over the ranks, so they cover one rank's "
            f"share{where}. Add them up, as in gpupin.total(correct) / len(dataset), or use the plain DataLoader"
        )
