"""A pod of an Indexed Job or of Kubeflow. The device plugin shows it only its own GPUs, and `nodes` numbers it."""

from gpupin.gpus.cluster.scheduler import Scheduler
from gpupin.gpus.cluster.task_group import TaskGroup


class Kubernetes(Scheduler):
    name = "Kubernetes"
    job_variables = ("PET_NNODES", "JOB_COMPLETION_INDEX")
    precedence = -1  # the other schedulers can run in pods, and their users may set PET_NNODES for torchrun
    hides_other_gpus = True
    replaces_tasks = True
    cpu_option = "a request for {cores} CPUs in the pod"

    def job_name(self) -> str | None:
        """Kubeflow names the first pod after the job."""
        return self.env.get("PET_MASTER_ADDR") if self.env.get("PET_NNODES") == "1" else None

    def gpus_on_node(self) -> int | None:
        count = self.env.get("PET_NPROC_PER_NODE", "")
        return int(count) if count.isdecimal() else None

    def default_gpus(self, group: TaskGroup | None) -> str | None:
        """The pods of an Indexed Job may be a sweep, so they take all their GPUs only as the nodes of one job."""
        if group or (self.is_outermost and "PET_NNODES" in self.env):
            return str(self.gpus_on_node() or "all")
        return None
