"""PBS, LSF, Grid Engine, Kubeflow and newer Slurm, as variables that follow their sources and manuals."""

import pytest
from services import needs
from support import TRAIN_SHARDED, idle_gpus, trained_together

TWO = {"CUDA_VISIBLE_DEVICES": "3,4"}  # these two look busy
PBS = {"PBS_JOBID": "71[2].head.example.org"}
LSF = {"LSB_JOBID": "72", "LSB_JOBINDEX": "0", "LSB_MCPU_HOSTS": "node1 4"}
GRID_ENGINE = {"SGE_JOB_SPOOL_DIR": "/spool/73.1", "JOB_ID": "73", "SGE_TASK_ID": "undefined"}
SLURM = {
    "SLURM_JOB_ID": "9",
    "SLURM_PROCID": "0",
    "SLURM_JOB_NUM_NODES": "1",
    "SLURM_GPUS_ON_NODE": "2",
    **TWO,
}


def gpus_of(plan):
    return [gpu["index"] for rank in plan["ranks"] for gpu in rank["gpus"]]


@pytest.mark.parametrize(
    ("env", "run_id"),
    [
        ({**PBS, **TWO}, "pbs-71.2-"),
        ({**LSF, **TWO, "CUDA_VISIBLE_DEVICES1": "3,4"}, "lsf-72-"),
        ({**GRID_ENGINE, **TWO}, "sge-73-"),
        ({**GRID_ENGINE, "SGE_HGR_gpu": "3 4", "SGE_TASK_ID": "5"}, "sge-73.5-"),
        ({**GRID_ENGINE, "SGE_GPU": "3,4"}, "sge-73-"),
    ],
    ids=["PBS", "LSF", "Grid Engine with a mask", "Grid Engine's resource map", "a Grid Engine prolog"],
)
def test_launch_takes_the_whole_allocation_and_nothing_else(host, env, run_id):
    result = host.gpupin("launch", "--dry-run", "true", **env)
    assert result.stderr == ""
    plan = host.plan("launch", "true", **env)
    assert (gpus_of(plan), plan["run_id"][: len(run_id)]) == ([3, 4], run_id)
    assert host.plan("launch", "true", **env)["run_id"] == plan["run_id"]


def test_torque_lists_the_gpus_of_all_hosts_in_a_file(host):
    name = host.call("hostname").stdout.strip()
    listing = host.script(f"{name}-gpu4\n{name}-gpu3\nelsewhere-gpu0\n", "gpus")
    assert gpus_of(host.plan("launch", "true", **PBS, PBS_GPUFILE=listing)) == [3, 4]


def test_torques_mask_has_the_gpus_of_a_host_with_a_longer_name_too(host):
    name = host.call("hostname").stdout.strip().partition(".")[0]
    env = {**PBS, "PBS_GPUFILE": host.script(f"{name}-gpu4\n{name}-gpu3\n{name}0-gpu6\n", "gpus")}
    assert gpus_of(host.plan("launch", "true", **env, CUDA_VISIBLE_DEVICES="4,3,6")) == [3, 4]
    assert gpus_of(host.plan("launch", "true", **env, CUDA_VISIBLE_DEVICES="4")) == [4]  # the user's own


def test_an_lsf_job_with_mps_has_no_mask(host):
    host.script("", "control")
    env = {**LSF, "CUDA_MPS_PIPE_DIRECTORY": str(host.folder), "CUDA_VISIBLE_DEVICES_ORIG": "3,4"}
    assert host.mask(**env) == ",".join(gpu["uuid"] for gpu in host.gpus()[3:5])


def test_where_a_cgroup_hides_the_other_gpus_the_schedulers_numbers_do_not_apply(host):
    assert gpus_of(host.has(idle_gpus(2)).plan("launch", "true", **GRID_ENGINE, SGE_HGR_gpu="gpu5 gpu6")) == [
        0,
        1,
    ]


@pytest.mark.parametrize("env", [PBS, LSF, GRID_ENGINE, {**GRID_ENGINE, "SGE_HGR_gpu": "GPU1"}], ids=range(4))
def test_an_idle_gpu_that_was_not_granted_is_never_taken(host, env):
    assert "export CUDA_VISIBLE_DEVICES" in host.refusal("run", "true", **env)
    assert host.gpupin("run", "--cpu", "true", **env).returncode == 0
    named = host.gpupin("run", "--on", "6", "printenv", "CUDA_VISIBLE_DEVICES", **env)
    assert named.stdout == "6\n" and "--on may name another job's GPU" in named.stderr


def test_doctor_leaves_a_schedulers_mask_alone(host):
    host.script("", "torch.py")
    report = host.gpupin(
        "doctor", status=1, **LSF, CUDA_VISIBLE_DEVICES="3,9", CUDA_VISIBLE_DEVICES1="3,9"
    ).stdout
    assert "there is no GPU 9" in report
    assert "unset" not in report and "CUDA ignores it" not in report


@pytest.mark.parametrize("scheduler", ["PBS", "LSF", "Grid Engine"])
def test_on_several_nodes_it_prints_the_line_to_use(host, scheduler):
    env = {
        "PBS": {**PBS, "PBS_NODEFILE": host.script("node1\nnode1\nnode2\n", "nodes")},
        "LSF": {**LSF, "LSB_MCPU_HOSTS": "node1 4 node2 4"},
        "Grid Engine": {
            **GRID_ENGINE,
            "PE_HOSTFILE": host.script("node1 4 q@node1 x\nnode2 4 q@node2 x\n", "pe"),
        },
    }[scheduler]
    refusal = host.refusal("launch", "--isolate", "echo", "a b", **env, **TWO)
    assert "try: mpirun -n 2 --map-by ppr:1:node --bind-to none gpupin launch --master node1:" in refusal
    assert " --isolate echo 'a b'" in refusal
    assert gpus_of(host.plan("launch", "--nodes", "1", "true", **env, **TWO)) == [3, 4]


@pytest.mark.parametrize(
    "launcher",
    [
        {
            f"OMPI_COMM_WORLD_{k}": v
            for k, v in {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "1"}.items()
        },
        {
            "PALS_RANKID": "1",
            "PALS_NODEID": "1",
            "PALS_LOCAL_RANKID": "0",
            "PALS_LOCAL_SIZE": "1",
            "PALS_APID": "a",
        },
    ],
    ids=["Open MPI", "PALS"],
)
def test_the_second_node_under_the_schedulers_mpiexec(host, launcher):
    plan = host.plan(
        "launch", "true", **PBS, **TWO, **launcher, PBS_NODEFILE=host.script("localhost\nnode2\n", "n")
    )
    assert [(rank["rank"], rank["env"]["MASTER_ADDR"]) for rank in plan["ranks"]] == [
        (2, "localhost"),
        (3, "localhost"),
    ]
    assert (plan["world_size"], plan["run_id"][:9]) == (4, "pbs-71.2-")


def test_pals_without_a_size_is_never_taken_for_separate_jobs(host):
    pals = {"PALS_RANKID": "1", "PALS_NODEID": "1", "PALS_LOCAL_RANKID": "0", "PALS_LOCAL_SIZE": "1"}
    assert "--nodes" in host.refusal("launch", "true", **pals)


@pytest.mark.slow
def test_a_real_mpirun_inside_a_pbs_job(host):
    needs("mpirun.mpich")
    result = host.call(
        "mpirun.mpich", "-n", "2", "gpupin", "launch", TRAIN_SHARDED, GPUPIN_SIMULATE="8", **PBS, **TWO
    )
    assert trained_together(result.stdout, 2) == [("3,4", "cuda:0"), ("3,4", "cuda:1")]


@pytest.mark.parametrize(("per_node", "gpus"), [("auto", 8), ("2", 2)])
def test_a_kubeflow_job_of_one_node(host, per_node, gpus):
    env = {"PET_NNODES": "1", "PET_NPROC_PER_NODE": per_node, "PET_MASTER_ADDR": "tune-node-0-0.tune"}
    plan = host.plan("launch", "true", **env)
    assert (plan["world_size"], plan["run_id"][:19]) == (gpus, "tune-node-0-0.tune-")


@pytest.mark.parametrize("per_task", ["gres/gpu=1", "cpu=4,gres/gpu:a100=1", "gres:gpu:1"])
def test_from_slurm_23_11_gpus_per_task_is_among_the_tres(host, per_task):
    env = {**SLURM, "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS": "8", "SLURM_TRES_PER_TASK": per_task}
    assert [word for word in host.plan("launch", "true", **env)["step"] if "task" in word] == []


def test_slurm_26_05_gives_a_batch_script_a_step_id(host):
    run_ids = {
        host.plan("launch", "true", **SLURM, **step)["run_id"] for step in ({}, {"SLURM_STEP_ID": "-5"})
    }
    assert len(run_ids) == 1
    assert not host.plan("launch", "true", **SLURM, SLURM_STEP_ID="-6")["run_id"].startswith("slurm")


def test_a_step_that_gpupin_started_never_starts_another(host):
    env = {**SLURM, "SLURM_JOB_NUM_NODES": "2"}
    host.script('#!/bin/sh\necho srun; while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"', "srun")
    (host.folder / "srun").chmod(0o755)
    result = host.gpupin("launch", "true", status=125, **env, PATH=f"{host.folder}:{host.env['PATH']}")
    assert result.stdout == "srun\n"


@pytest.mark.parametrize(
    ("env", "option"), [(SLURM, "--cpus-per-task"), ({**PBS, **TWO}, "ncpus="), (TWO, "")]
)
def test_more_ranks_than_cores_get_a_warning(host, env, option):
    stderr = host.call("taskset", "-c", "0", "gpupin", "launch", "--gpus", "all", "true", **env).stderr
    (warning,) = (line for line in stderr.splitlines() if "2 ranks share 1 CPU core" in line)
    assert option in warning
