"""PBS Professional, OpenPBS and Torque. The first two grant GPUs by a mask, and Torque lists them in a file."""

import os
import re

from gpupin.base import variables
from gpupin.gpus.cluster.scheduler import Scheduler, first_words


class Pbs(Scheduler):
    name = "PBS"
    job_variables = ("PBS_JOBID",)
    gpu_option = "qsub -l select=1:ngpus=1"
    cpu_option = "qsub -l select=1:ncpus={cores}"

    def job_name(self) -> str:
        """An id has the form `71.server`, or `71[2].server` in an array."""
        numbers = re.findall(r"\d+", self.env["PBS_JOBID"].partition(".")[0])
        return f"pbs-{'.'.join(numbers)}"

    def hosts(self) -> list[str]:
        return first_words(self.env.get("PBS_NODEFILE"))

    def listed_gpus(self) -> list[str]:
        here = os.uname().nodename.partition(".")[0]
        return [number for host, number in self._gpus_of_all_hosts() if host == here]

    def mask_is_faulty(self) -> bool:
        """Torque's mask has the GPUs of each host whose name starts with this one's, so node1 gets node10's too."""
        here = os.uname().nodename.partition(".")[0]
        of_torque = [number for host, number in self._gpus_of_all_hosts() if host.startswith(here)]
        return bool(self.listed_gpus()) and self.env.get(variables.MASK) == ",".join(of_torque)

    def _gpus_of_all_hosts(self) -> list[tuple[str, str]]:
        """Each line of Torque's file has the form `host-gpu3`."""
        entries = (line.rpartition("-gpu") for line in first_words(self.env.get("PBS_GPUFILE")))
        return [(host.partition(".")[0], number) for host, _, number in entries]
