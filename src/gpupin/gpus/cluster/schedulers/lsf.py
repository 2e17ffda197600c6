"""IBM Spectrum LSF, which grants GPUs by a mask."""

from gpupin.gpus.cluster.scheduler import Scheduler


class Lsf(Scheduler):
    name = "LSF"
    job_variables = ("LSB_JOBID",)
    gpu_option = "bsub -gpu num=1"
    cpu_option = "bsub -n {cores}"

    def job_name(self) -> str:
        job, index = self.env["LSB_JOBID"], self.env.get("LSB_JOBINDEX", "0")
        return f"lsf-{job}" if index == "0" else f"lsf-{job}.{index}"

    def hosts(self) -> list[str]:
        """The variable has each host's name followed by its number of slots."""
        return list(dict.fromkeys(self.env.get("LSB_MCPU_HOSTS", "").split()[::2]))

    def listed_gpus(self) -> list[str]:
        """Where LSF starts MPS for a job, it sets no mask, and only this variable names the GPUs."""
        has_mps = "CUDA_MPS_PIPE_DIRECTORY" in self.env
        return self.env.get("CUDA_VISIBLE_DEVICES_ORIG", "").replace(",", " ").split() if has_mps else []
