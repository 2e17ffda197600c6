"""The random number generators of `random`, NumPy and torch's CPU, taken together.

Ranks that were seeded alike get seeds of their own for each pass over a sharded loader, so that their dropout and
augmentation differ. After the pass they take rank 0's state again, so that a split or a layer which is made between
passes is the same on all. Rank 0 always keeps its state, which is therefore the one that a single process would have.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gpupin.in_job.runtime.job import seed_for_rank
from gpupin.in_job.runtime.lockstep import Lockstep, SyncPoint


def get_state() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and numpy.random.get_state(), torch.get_rng_state()


def _set_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    if state[1]:
        sys.modules["numpy"].random.set_state(state[1])
    torch.set_rng_state(state[2])


class SharedGenerators:
    """A second state of the generators, from which all ranks draw the same numbers."""

    def __init__(self, state: tuple[Any, ...]) -> None:
        self._state = state

    @contextmanager
    def in_use(self) -> Iterator[None]:
        own = get_state()
        _set_state(self._state)
        try:
            yield
        finally:
            self._state = get_state()
            _set_state(own)


class RankSeeds:
    """It remembers the torch seeds that gpupin left on this rank. Any other seed is the script's, and is left alone."""

    def __init__(self) -> None:
        self._rank = 0
        self._own_seed: int | None = None
        self._shared_seed: int | None = None  # set only between passes

    def separate(self, lockstep: Lockstep, pass_name: str) -> None:
        """Call this at the start of a pass."""
        self._rank = lockstep.rank
        if lockstep.rank == 0:
            lockstep.mailbox.publish(f"{pass_name}/seed", torch.initial_seed())
        elif lockstep.mailbox.fetch(f"{pass_name}/seed") == torch.initial_seed():
            self._reseed()
        else:
            self.separate_again()

    def separate_again(self) -> None:
        """Give this rank its own seeds again if a backward runs after the loader has ended, as on cached batches.

        `torch.random.fork_rng` may have restored the rank's own seed to torch alone, so that seed counts too.
        """
        if self._shared_seed is not None and torch.initial_seed() in (self._shared_seed, self._own_seed):
            self._reseed()

    def rejoin(self, lockstep: Lockstep, *, last_pass: bool) -> None:
        """Call this at the end of a pass. It is collective."""
        lockstep.sync(SyncPoint.PASS_END)
        of_rank_0 = lockstep.exchange(None if lockstep.rank else get_state())[0]
        if last_pass and self._own_seed == torch.initial_seed():
            _set_state(of_rank_0)
            self._shared_seed = torch.initial_seed()

    def _reseed(self) -> None:
        """Each new seed is drawn from its own generator, so that a run which restores their states resumes exactly."""
        shared = torch.initial_seed()
        seed = seed_for_rank(int(torch.randint(1 << 62, (), device="cpu")), self._rank)
        # A GPU's generator never takes rank 0's state again, so it is reseeded only the first time.
        if torch.cuda.is_initialized() and torch.cuda.initial_seed() != shared:
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        random.seed(seed_for_rank(random.getrandbits(62), self._rank))
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed_for_rank(int(numpy.random.randint(1 << 31)), self._rank))
        self._own_seed, self._shared_seed = seed, None
