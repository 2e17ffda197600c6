"""What the keeper measures about a job, in memory that it shares with the job's owner."""

import mmap
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from gpupin.boot import procfs
from gpupin.devices.inventory import look_again
from gpupin.devices.model import Gpu
from gpupin.errors import GpupinError
from gpupin.placement.plan import Plan
from gpupin.units import MIB

# OUTPUT grows whenever the ranks write. ENDING is 1 once the keeper has begun to end the attempt.
OUTPUT, ENDING, _PEAK_RAM, _PEAK_GPU = range(4)
_UNKNOWN = -1
_FIRST_PAUSE, _USUAL_PAUSE = 0.5, 5.0  # seconds between samples; each pause is half as long again
_PAUSE_PER_COST = 100  # so that sampling takes a hundredth of a core at most


class Gauges:
    def __init__(self) -> None:
        self.values = memoryview(mmap.mmap(-1, 4 * 8)).cast("q")
        self.values[_PEAK_RAM] = self.values[_PEAK_GPU] = _UNKNOWN

    def peaks_mib(self) -> tuple[int | None, int | None]:
        """The most host memory so far, and the most on any one GPU."""
        ram, gpu = (None if size == _UNKNOWN else size // MIB for size in self.values[_PEAK_RAM:].tolist())
        return ram, gpu

    def note_ram(self, size: int) -> None:
        self.values[_PEAK_RAM] = max(self.values[_PEAK_RAM], size)

    def start_sampling(self, plan: Plan, env: Mapping[str, str]) -> None:
        """In the keeper. A sick driver can block any call, so the samples are taken on a thread."""
        threading.Thread(target=self._keep_sampling, args=(plan, env), daemon=True).start()

    def _keep_sampling(self, plan: Plan, env: Mapping[str, str]) -> None:
        time.sleep(pause := _FIRST_PAUSE)
        import psutil

        at_start = {gpu.uuid: gpu for gpu in plan.gpus}
        while not self.values[ENDING]:
            began, ram = time.thread_time(), 0
            family = psutil.Process().children(recursive=True)
            for process in family:
                with suppress(psutil.Error):
                    ram += process.memory_full_info().pss  # a page that loader workers share counts once
            self.note_ram(ram)
            if at_start and not plan.simulated:
                with suppress(GpupinError):
                    for gpu in look_again(env, plan.gpus):
                        used = _used_by_job(gpu, at_start[gpu.uuid], {process.pid for process in family})
                        self.values[_PEAK_GPU] = max(self.values[_PEAK_GPU], used)
            pause = min(pause * 1.5, _USUAL_PAUSE)
            time.sleep(max(pause, _PAUSE_PER_COST * (time.thread_time() - began)))


def _used_by_job(gpu: Gpu, at_start: Gpu, pids: set[int]) -> int:
    if own := [process.memory for process in gpu.processes or () if process.pid in pids and process.memory]:
        return sum(own)
    # In a container the driver's pids are the host's. The growth is then the job's, unless others compute there.
    jobs = [process for process in gpu.processes or () if process.is_job]
    shared = any(process.is_job for process in at_start.processes or ()) or len(jobs) > 1
    shared = shared or any(process.pid not in pids and procfs.status(process.pid) for process in jobs)
    if shared or gpu.used is None or at_start.used is None:
        return _UNKNOWN
    return max(0, gpu.used - at_start.used)
