"""What the script has done in the current step, beyond what its tensors' kinds say."""

import copy
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpupin.in_job.training.data.batch_shares import Share
from gpupin.in_job.training.loss.kinds import Kind, ModuleCall, Own, clock
from gpupin.in_job.training.loss.sites import Site

_KEPT_EVENTS, _KEPT_COUNTS = 1024, 8


class Step:
    def __init__(self) -> None:
        self.number = 0
        self.is_careful = True  # whether values may be read from the GPU
        # The counts that a number may have come from: sums that were read, and the lengths of selections. Each site
        # keeps its newest, each with whether it is of a real sample.
        self.counts: dict[int, deque[tuple[float, bool]]] = {}
        self.carries_state = False  # rows of one batch have met those of the next
        self.wrote_in_place = False  # a tensor that had no kind has got one
        self.has_had_several_rows = False  # some rank has, in a step that was taken
        self.allows_own_statistics = False  # BatchNorm may normalise by this rank's samples
        self.on_read: Callable[[Site, bool], None] = lambda _site, _is_sum: None
        self.begin()
        self.mark_generators()

    def begin(self) -> None:
        # The times and sites of the reductions and selections. They tell the turns of a loop apart.
        self.events: deque[tuple[int, int]] = deque(maxlen=_KEPT_EVENTS)
        self.found_nothing = False  # a selection or a count was empty, for which a script may skip a term
        self.has_read = False
        self.totals: set[float] = set()  # the numbers that total() has returned
        self.own_values: dict[float, Own] = {}  # what was read from tensors of that kind
        self.drew_a_number = self.drew_noise = False

    def mark_generators(self) -> None:
        """What has been drawn so far, as by the loader, is no part of the step."""
        self._generators = _mark_of_generators()

    def was_random(self) -> bool:
        """Whether the script has drawn a number on the host since the last mark, which this call renews.

        The ranks then differ as another seed would.
        """
        before = self._generators
        self.mark_generators()
        return self.drew_a_number or self._generators != before

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Nothing that happens in this block is remembered."""
        before = dict(vars(self))
        self.counts = copy.deepcopy(self.counts)
        self.begin()
        try:
            yield
        finally:
            vars(self).update(before)

    def note_event(self, site: Site) -> None:
        self.events.append((next(clock), site.key))

    def note_count(self, site: Site, value: float, share: Share) -> None:
        self.counts.setdefault(site.key, deque(maxlen=_KEPT_COUNTS)).appendleft(
            (value, not share.is_stand_in)
        )


def _mark_of_generators() -> tuple[object, ...]:
    numpy = sys.modules.get("numpy")
    state = numpy.random.get_state(legacy=False)["state"] if numpy else {}
    return random.getstate()[1][-2:], state.get("pos"), state["key"][0] if "key" in state else None


class _Thread(threading.local):
    is_followed = False
    in_per_rank = False
    module_call: ModuleCall | None = None  # the innermost one that is being followed
    began_with_gradients = False  # whether the outermost one did
    trusted_input: Kind | None = None  # while a trusted module runs, the kind of its first input
    in_plain_batch_norm = False
    in_compiler = False  # old releases of it run modules and Functions on fake tensors, and do not say so
    is_rehearsing = False  # a graph runs only to be looked at, so nothing collective may happen
    needs_other_ranks = False  # the node of a graph that is being rehearsed would have done so


step, thread = Step(), _Thread()
