"""MPI, Kubeflow, nodes numbered by hand, and what `submit` refuses."""

import json
import os

import pytest
from services import needs
from support import TRAIN_SHARDED, trained_together

from gpupin.command.launcher.owner.host import reserve_port


@pytest.mark.slow
@pytest.mark.parametrize("mpirun", ["mpirun.openmpi --allow-run-as-root --oversubscribe", "mpirun.mpich"])
def test_under_a_real_mpirun(host, mpirun):
    needs(mpirun.split()[0])
    result = host.call(
        *mpirun.split(), "-n", "2", "gpupin", "launch", "--simulate", "8", "--on", "6,7", TRAIN_SHARDED
    )
    assert trained_together(result.stdout, 2) == [("6,7", "cuda:0"), ("6,7", "cuda:1")]


# In place of ssh or the scheduler's remote start, which gives MPICH's proxy the variables of its own node.
REMOTE_START = """#!/bin/sh
while [ "$1" != second ]; do shift; done
shift
unset CUDA_VISIBLE_DEVICES
env $OF_SECOND_NODE sh -c "$*"
"""


@pytest.mark.parametrize(
    ("first", "second", "planned"),
    [("2,3", "6,7", "6,7"), ("2,3", None, None), ("0,1,2,3,4,5,6,7", None, "0,1,2,3,4,5,6,7")],
)
def test_mpich_does_not_carry_the_first_nodes_mask_to_the_others(host, first, second, planned):
    needs("mpirun.mpich")
    os.chmod(start := host.script(REMOTE_START, "remote-start"), 0o755)
    mpiexec = (
        f"mpirun.mpich -launcher rsh -launcher-exec {start} -localhost 127.0.0.1 -hosts 127.0.0.1,second"
    )
    env = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "127.0.0.1 1 second 1", "CUDA_VISIBLE_DEVICES": first}
    env["OF_SECOND_NODE"] = f"CUDA_VISIBLE_DEVICES={second}" if second else ""
    command = (
        "gpupin launch --dry-run --json --master 127.0.0.1:1 true > plan$PMI_RANK 2> errors$PMI_RANK; true"
    )
    host.call(*mpiexec.split(), "-n", "2", "-ppn", "1", "sh", "-c", command, **env)

    def mask(rank):
        text = (host.folder / f"plan{rank}").read_text()
        return json.loads(text)["ranks"][0]["env"]["CUDA_VISIBLE_DEVICES"] if text else None

    assert (mask(0), mask(1)) == (first, planned)
    assert planned or "does not say which" in (host.folder / "errors1").read_text()


def test_kubeflows_variables_need_no_options(host):
    env = {
        "PET_NNODES": "3",
        "PET_NODE_RANK": "2",
        "PET_MASTER_ADDR": "localhost",
        "PET_MASTER_PORT": "23456",
    }
    plan = host.has("two-a4000").plan(
        "launch", "true", PET_NPROC_PER_NODE="auto", RANK="2", WORLD_SIZE="3", **env
    )
    assert [(rank["env"]["RANK"], rank["env"]["WORLD_SIZE"]) for rank in plan["ranks"]] == [
        ("4", "6"),
        ("5", "6"),
    ]
    assert (plan["ranks"][0]["env"]["MASTER_PORT"], plan["run_id"]) == ("23456", "localhost-23456")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "words"), [("0", "not all 2 ranks came to"), ("1", "could not reach rank 0 at")]
)
def test_a_peer_that_never_arrives(host, node, words):
    script = host.script("import torch; torch.distributed.init_process_group('gloo')")
    with reserve_port() as port:
        master = f"127.0.0.1:{port.getsockname()[1]}"
        options = ["--cpu", "--nodes", "2", "--node-rank", node, "--master", master, "--peer-timeout", "1s"]
        stderr = host.gpupin("launch", *options, "--independent", script, status=1).stderr
        at_the_meeting = host.refusal("launch", *options, script)
    assert f"{words} {master} within 1s" in stderr and f"{master} within 1s" in at_the_meeting
    assert "most likely" in stderr and "most likely" in at_the_meeting


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["launch", "--nodes", "2"], "need --node-rank and --master"),
        (["launch", "--nodes", "2", "--node-rank", "2", "--master", "a:1"], "from 0 to one below"),
        (["launch", "--nodes", "2", "--node-rank", "0", "--master", "node0"], "node0:29500"),
        (["launch", "--master", "a:1"], "goes with --nodes"),
        (["submit", "slurm", "--name", "a\n#SBATCH --nodes=9"], "cannot name"),
        (["submit", "slurm", "--name", "%j"], "cannot name"),
        (["submit", "slurm", "--partition", "a --exclusive"], "cannot be a directive"),
        (["submit", "slurm", "--comment=$(id)"], "cannot be a directive"),
        (["submit", "slurm", "--ntasks=4"], "sets the tasks and GPUs itself"),
        (["submit", "slurm", "--qos", "long", "--"], "--option=value"),
        (["submit", "slurm", "--exclusive", "--constraint", "a100"], "write --constraint as --option=value"),
        (["submit", "slurm", "--wait"], "the scheduler chooses"),
        (["submit", "slurm", "--gpus", "all"], "how many GPUs"),
        (["submit", "slurm", "echo", ":"], "lone :"),
        (["submit", "slurm", "--once", "--nodes", "2"], "one node"),
        (["submit", "k8s"], "--image"),
        (["submit", "k8s", "--image", "a", "--name", "7b"], "a letter first"),
        (["submit", "k8s", "--image", "a", "--nodes", "11", "--name", "a" * 61], "at most 60"),
        (["submit", "k8s", "--image", "a", "--volume", "data"], "CLAIM:/path"),
        (["submit", "k8s", "--image", "a", "--env", "CUDA_VISIBLE_DEVICES=0"], "the cluster sets"),
        (["submit", "k8s", "--image", "a", "--mem", "1G", "--shm", "2G"], "less than --mem"),
    ],
    ids=range(21),
)
def test_bad_usage(host, words, complaint):
    printing = [*words[:2], "--print", *words[2:]] if words[0] == "submit" else words
    assert complaint in host.refusal(*printing, "true", status=2)
