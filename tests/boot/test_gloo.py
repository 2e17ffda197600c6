"""Python neither ends nor forks while one of gloo's threads is still freeing a collective."""

import pytest
from support import ROOT

SCRIPT = ROOT / "tests" / "scripts" / "slow_free.py"
CPU = ["--cpu", "--nproc", "2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "start"),
    [
        (CPU, "own group"),
        (["--simulate", "2", "--gpus", "2", "--no-hooks", "--isolate"], "nccl"),
        ([*CPU, "--no-hooks"], "init"),
        ([*CPU, "--no-hooks"], "adopted"),
    ],
    ids=["hooks", "simulator", "a group that init() formed", "a group that init() adopted"],
)
def test_the_exit_waits(host, options, start):
    assert "freed by a worker: True" in host.gpupin("launch", *options, SCRIPT, start, "exit").stdout


@pytest.mark.slow
def test_a_fork_waits(host):
    stdout = host.gpupin("launch", *CPU, SCRIPT, "own group", "fork").stdout
    assert "freed by a worker: True" in stdout
    assert "the child saw: 1" in stdout
