"""The order of a pass. Only rank 0 runs the sampler, so the ranks agree whatever it draws from."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from gpupin.in_job.runtime.lockstep import Lockstep

# The order travels in chunks of at least so many batches and samples, so an endless sampler works too.
_CHUNK_BATCHES, _CHUNK_SAMPLES = 128, 1 << 16


def agreed_order(batch_sampler: Any, lockstep: Lockstep, name: str) -> Iterator[list[Any]]:
    """The indices of each whole batch."""
    if lockstep.rank:
        for number in itertools.count():
            if not (chunk := lockstep.mailbox.fetch(f"{name}/{number}")):
                lockstep.mailbox.end_series(name)
                return
            yield from chunk
    # Rank 0 stays a chunk ahead of any rank, however far that one's workers prefetch.
    current: list[list[Any]] = []
    for number, chunk in enumerate(_chunks(batch_sampler)):
        lockstep.mailbox.publish(f"{name}/{number}", chunk)
        yield from current
        current = chunk


def _chunks(batch_sampler: Iterable[Any]) -> Iterator[list[list[Any]]]:
    """Group the batches. The last chunk is empty, which tells the other ranks that the pass has ended."""
    chunk: list[list[Any]] = []
    samples = 0
    for indices in batch_sampler:
        chunk.append(indices.tolist() if hasattr(indices, "tolist") else list(indices))
        samples += len(chunk[-1])
        if len(chunk) >= _CHUNK_BATCHES and samples >= _CHUNK_SAMPLES:
            yield chunk
            chunk, samples = [], 0
    if chunk:
        yield chunk
    yield []
