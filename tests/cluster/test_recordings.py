"""Every task of 98 launches that were recorded on Slurm 22.05 plans alone, and the plans must fit together."""

import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest

from gpupin.command.cli.main import main
from gpupin.gpus.cluster.hostlist import expand_hosts
from gpupin.gpus.devices.model import Gpu, Machine

LAUNCHES = [
    json.loads(line) for line in Path(__file__).with_name("slurm-environments.jsonl").read_text().splitlines()
]
REFUSED = {
    *(
        "srun-uneven-tasks",
        "srun-2nodes-n4-no-per-node",
        "srun-more-tasks-than-gpus",
        "srun-ntasks-per-gpu-2",
    ),
    *("srun-no-gpu", "srun-no-gpu-inherited-mask", "sbatch-no-gpu", "sbatch-srun-gres-none"),
}
REFUSED_WITHOUT_CGROUPS = {"srun-bind-none", "srun-gpus-per-task-1-bind-none"}
START_A_STEP = {"sbatch-no-srun-2nodes", "salloc-bare", "sbatch-heterogeneous-no-srun"}
# Each task is right by itself, and only the claims show the second to be on the first one's GPUs.
LEFT_TO_CLAIMS = {"srun-bind-map-others-hold-0-5", "srun-pty-bash-n2", "srun-pty-bash-n2+cgroup"}
SEPARATE_JOBS = {"sbatch-array", "sbatch-requeue"}


def plan_of(task, launch, tmp_path, capsys):
    """The task's plan, or its refusal. All its GPUs look busy."""
    machine = Machine(
        tuple(
            Gpu(n, f"GPU-{task['host']}-{real}", "V100", total=9, used=9, free=0)
            for n, real in enumerate(task["openable_gpus"])
        )
    )
    nodes = {other["host"]: other["env"].get("SLURM_GPUS_ON_NODE") for other in launch["tasks"]}
    details = "".join(
        f"     Nodes={host} CPU_IDs=0 Mem=0 GRES=gpu:fake:{n}(IDX:0)\n" for host, n in nodes.items()
    )
    with (
        mock.patch.dict(
            os.environ, {**task["env"], "PATH": os.defpath, "GPUPIN_CLAIMS_DIR": str(tmp_path)}, clear=True
        ),
        mock.patch("gpupin.gpus.devices.nvml.read_machine", return_value=machine),
        mock.patch(
            "subprocess.run", return_value=subprocess.CompletedProcess([], 0, details.encode())
        ) as scontrol,
    ):
        status = main(["launch", "--dry-run", "--json", "true"])
    assert scontrol.call_count <= 1
    out, err = capsys.readouterr()
    return err if status else json.loads(out)


@pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: launch["name"])
def test_a_right_plan_or_the_corrected_options(launch, tmp_path, capsys):
    form = launch["name"].removesuffix("+cgroup")
    plans = [plan_of(task, launch, tmp_path, capsys) for task in launch["tasks"]]
    refusals = [plan for plan in plans if isinstance(plan, str)]
    assert bool(refusals) == (form in REFUSED or launch["name"] in REFUSED_WITHOUT_CGROUPS), refusals
    assert all("try: srun --" in refusal for refusal in refusals)
    if refusals:
        return
    assert all("step" in plan for plan in plans) == (form in START_A_STEP)
    if form in START_A_STEP or launch["name"] in LEFT_TO_CLAIMS:
        return
    pairs = list(zip(launch["tasks"], plans, strict=True))
    for job in [[pair] for pair in pairs] if form in SEPARATE_JOBS else [pairs]:
        ranks = [rank for _, plan in job for rank in plan["ranks"]]
        assert sorted(rank["rank"] for rank in ranks) == list(range(len(ranks)))
        assert {plan["world_size"] for _, plan in job} == {len(ranks)}
        shared = ("MASTER_ADDR", "MASTER_PORT", "GPUPIN_RUN_ID")
        assert len({tuple(rank["env"][name] for name in shared) for rank in ranks}) == 1
        used = defaultdict(set)
        for task, plan in job:
            for rank in plan["ranks"]:
                (gpu,) = rank["gpus"]
                assert rank["env"]["CUDA_VISIBLE_DEVICES"].split(",")[int(rank["env"]["LOCAL_RANK"])] == str(
                    gpu["index"]
                )
                used[task["host"]].add(int(gpu["uuid"][-1]))
        assert sum(map(len, used.values())) == len(ranks)
        for task, _ in job:
            assert len(used[task["host"]]) == int(task["env"]["SLURM_GPUS_ON_NODE"])
            assert used[task["host"]].isdisjoint(launch["gpus_held_by_others"] or ())
        assert (ranks[0]["env"]["MASTER_ADDR"] == "127.0.0.1") == (len(used) == 1)
    if form in SEPARATE_JOBS:
        assert len({plan["run_id"] for plan in plans}) == (1 if form == "sbatch-requeue" else len(plans))


def test_host_lists():
    assert expand_hosts("a,gpu[08-10,12],r[1-2]n[7]") == [
        "a",
        "gpu08",
        "gpu09",
        "gpu10",
        "gpu12",
        "r1n7",
        "r2n7",
    ]
