"""Grid Engine and its descendants. Many sites set no mask, and only name the job's GPUs in a variable."""

from gpupin.gpus.cluster.scheduler import Scheduler, first_words


class GridEngine(Scheduler):
    name = "Grid Engine"
    job_variables = ("SGE_JOB_SPOOL_DIR",)  # SGE_ROOT is set outside jobs too
    gpu_option = "qsub -l gpu=1"
    cpu_option = "qsub -pe smp {cores}"

    def job_name(self) -> str:
        job, task = self.env.get("JOB_ID", ""), self.env.get("SGE_TASK_ID", "")
        return f"sge-{job}.{task}" if task.isdecimal() else f"sge-{job}"

    def hosts(self) -> list[str]:
        return first_words(self.env.get("PE_HOSTFILE"))

    def listed_gpus(self) -> list[str]:
        """A resource map's ids are in SGE_HGR_ and the resource's name. Some sites' prologs set SGE_GPU instead."""
        for name in ("SGE_HGR_gpu", "SGE_HGR_GPU", "SGE_HGR_gpus", "SGE_HGR_gpu_card", "SGE_GPU"):
            if name in self.env:
                return self.env[name].replace(",", " ").split()
        return []
