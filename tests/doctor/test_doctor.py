"""`gpupin doctor` on stand-in machines. A torch.py in the working folder plays builds that are not installed."""

import json
import os
import sys

import pytest

from gpupin.command.doctor.machine import check_shared_memory
from gpupin.command.doctor.report import Report

BUILD = """
import types, warnings
__version__, version = "2.9.0", types.SimpleNamespace(cuda={cuda!r})
cuda = types.SimpleNamespace(is_available=lambda: {available}, get_arch_list=lambda: {architectures!r})
"""


@pytest.fixture
def doctor(host):
    def causes(*words, **env):
        result = host.gpupin("doctor", "--json", *words, status=None, **env)
        # pytest's folders are private, and a container's /dev/shm can be small.
        found = [finding["cause"] for finding in json.loads(result.stdout)["findings"]]
        assert result.returncode == bool(found)
        return [cause for cause in found if cause not in ("private-claims", "shared-memory")]

    build(host)
    return causes


def build(host, cuda="12.4", available=True, architectures=("sm_70", "sm_80")):
    host.script(BUILD.format(cuda=cuda, available=available, architectures=list(architectures)), "torch.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ("eight-v100", []),
        ("a100-mig", []),
        ("lost-gpu", ["gpu-unavailable"]),
        ("no-driver", ["no-driver"]),
        ("no-permission", ["no-permission"]),
        ("version-mismatch", ["driver-mismatch"]),
    ],
)
def test_machines(host, doctor, machine, expected):
    host.has(machine)
    assert doctor() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"CUDA_VISIBLE_DEVICES": "9"}, "no-gpu-visible"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "no-gpu-visible"),
        ({"CUDA_VISIBLE_DEVICES": "0,9"}, "invalid-device"),
        ({"SLURM_JOB_ID": "7"}, "no-gpu-visible"),
    ],
)
def test_masks_and_allocations(doctor, env, cause):
    assert doctor(**env) == [cause]


def test_a_slurm_job_without_gpus_is_told_how_to_ask(host, doctor):
    assert "--gres" in host.gpupin("doctor", status=1, SLURM_JOB_ID="7").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("torch", "causes"),
    [
        ({"cuda": None, "available": False}, ["cpu-only-build"]),
        ({"cuda": "13.0", "available": False}, ["driver-mismatch"]),
        ({"available": False}, ["no-gpu-visible"]),
        ({"architectures": ["sm_70", "sm_90a"]}, ["unsupported-architecture"] * 2),
        ({"architectures": ["compute_70"]}, []),
    ],
)
def test_builds(host, doctor, torch, causes):
    build(host.has("two-a4000"), **torch)
    assert doctor() == causes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "no-torch"),
        ("raise ImportError('libcudnn.so.9: cannot open shared object file')", "broken-torch"),
        ("import os; os.abort()", "broken-torch"),
        ("import time; time.sleep(600)", "broken-torch"),
    ],
)
def test_a_torch_that_does_not_start(host, doctor, text, cause):
    host.script(text, "torch.py")
    assert doctor("--timeout", "2s" if "sleep" in text else "60s") == [cause]


READS_SLOWLY = """
import time
for _ in range({}):
    open(__file__).read()
    time.sleep(0.1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("reads", "causes"), [(20, []), (6000, ["slow-torch"])])
def test_a_slow_disk_is_not_a_broken_torch(host, doctor, reads, causes):
    host.script(READS_SLOWLY.format(reads) + (host.folder / "torch.py").read_text(), "torch.py")
    assert doctor("--timeout", "1s") == causes


@pytest.mark.slow
def test_the_installed_cpu_build_beside_a_healthy_gpu(host, doctor):
    if pytest.importorskip("torch").version.cuda:
        pytest.skip("needs torch's CPU build")
    os.remove(host.folder / "torch.py")
    assert doctor() == ["cpu-only-build"]


def test_it_asks_the_active_environment(host, doctor):
    os.remove(host.folder / "torch.py")
    host.call(sys.executable, "-m", "venv", "--without-pip", "bare")
    assert doctor(VIRTUAL_ENV=str(host.folder / "bare")) == ["no-torch"]


def test_a_private_claims_folder_is_found_and_no_secret_is_shown(host, doctor):
    host.folder.chmod(0o700)
    output = host.gpupin("doctor", status=1, HF_TOKEN="hunter2", NCCL_KEY="hunter2").stdout
    assert "private-claims" in output and "hunter2" not in output


def test_absent_shared_memory(tmp_path):
    check_shared_memory(report := Report(), str(tmp_path / "absent"))
    assert [finding.cause for finding in report.findings] == ["shared-memory"]


# Enough of torch for the probe. Its all-reduce hangs where HANGS says so.
HANGING = """
import os, time
from unittest.mock import MagicMock
arange = lambda *_, **__: MagicMock(**{"sum.return_value.item.return_value": 499500})
full = lambda *_, **__: type("Values", (), {"__eq__": lambda *_: MagicMock()})()
cuda.set_device = id
distributed = MagicMock()
distributed.all_reduce = lambda _: time.sleep(600 * eval(os.environ["HANGS"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hangs", "cause"),
    [("'NCCL_P2P_DISABLE' not in os.environ", "peer-to-peer"), ("True", "collective-timeout")],
)
def test_a_hang_is_tried_again_without_peer_to_peer(host, doctor, hangs, cause):
    host.script((host.folder / "torch.py").read_text() + HANGING, "torch.py")
    assert doctor("--test", "--timeout", "6s", HANGS=hangs, CUDA_VISIBLE_DEVICES="0,1") == [cause]


def test_a_claimed_gpu_is_left_alone(host, doctor):
    host.hold("--on", "0").expect("holding")
    result = host.gpupin("doctor", "--test", status=None, CUDA_VISIBLE_DEVICES="0")
    assert "was not tried" in result.stdout and "no GPU could be tested" in result.stderr


@pytest.mark.slow
def test_simulated_gpus_pass(host):
    report = host.gpupin("doctor", "--simulate", "2", "--test", status=None).stdout
    assert "right across GPU 0,1" in report and "cpu-only-build" not in report


@pytest.mark.hardware
@pytest.mark.gpus(1, mode="real")
def test_real_gpus_pass(host):
    report = host.gpupin(
        "doctor", "--test", status=None, LD_LIBRARY_PATH=os.environ.get("LD_LIBRARY_PATH", "")
    )
    assert "right on GPU" in report.stdout
