"""When each stream will be idle.

An operator's results are ready when it returns, so it keeps no stream busy. Only `torch.cuda._sleep` does. That
is how tests hold a stream up, to see what `query()` says and which calls wait.
"""

import time

from gpupin.in_job.simulator import driver
from gpupin.in_job.simulator.driver import process, thread

_CYCLES_PER_SECOND = 1.41e9
now = time.perf_counter


def idle_at(ordinal: int, stream_id: int) -> float:
    return max(now(), process.busy_until.get((ordinal, stream_id), 0))


def hold(ordinal: int, stream_id: int, until: float) -> None:
    if until > idle_at(ordinal, stream_id):
        process.busy_until[ordinal, stream_id] = until


def sleep(cycles: int) -> None:
    driver.use(ordinal := driver.current())
    stream = ordinal, thread.streams.get(ordinal, 0)
    hold(*stream, idle_at(*stream) + cycles / _CYCLES_PER_SECOND)
    process.watches_syncs = True


def wait_until(moment: float) -> None:
    while (remaining := moment - now()) > 0:
        time.sleep(remaining)


def synchronize(ordinal: int) -> None:
    """Wait for all of a GPU's streams."""
    driver.use(ordinal)
    for (its_ordinal, _), moment in list(process.busy_until.items()):
        if its_ordinal == ordinal:
            wait_until(moment)
