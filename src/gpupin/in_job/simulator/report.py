"""The report at a process's exit: the GPUs that it touched, the line that first did, and its peak memory."""

import multiprocessing
import os

from gpupin.base.text import printable, say
from gpupin.base.units import format_size
from gpupin.in_job.hooking.patching import at_exit
from gpupin.in_job.simulator import driver
from gpupin.in_job.simulator.memory import pools


def report() -> None:
    who = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {os.getpid()}"
    lines = []
    for ordinal, line in sorted(driver.process.touched.items()):
        peak = max(pools[ordinal].peak, pools[ordinal].earlier_peak) if ordinal in pools else 0
        gpu = f"cuda:{ordinal} = GPU {driver.gpu_at(ordinal).number}"
        lines.append(printable(f"simulated: {who} touched {gpu}, peak {format_size(peak)}, first at {line}"))
    # Child processes stay quiet, because DataLoader workers usually touch no GPU.
    if not lines and multiprocessing.parent_process() is None:
        lines.append(f"simulated: {who} touched no GPU")
    if lines:
        say("\ngpupin: ".join(lines))


def install() -> None:
    at_exit(report)
