"""Pythons below every floor get one clear message, and keep what can work without the hooks."""

import os
import subprocess

import pytest
from support import ROOT

from gpupin.base import versions


@pytest.fixture(scope="session", params=["2.7", "3.6"])
def python(request, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("python") / request.param
    command = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={request.param}"]
    subprocess.run(command, check=True)
    return prefix


@pytest.fixture
def shortfall(host, python):
    host.command = os.environ["STACK_GPUPIN"]
    host.env["CONDA_PREFIX"] = str(python)
    return versions.HOOKS.shortfall(versions.parse_release(python.name))


def test_a_job_runs_on_its_gpus_with_one_message(host, shortfall):
    script = host.script("import os, time; print(os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(1)")
    result = host.gpupin("launch", "--on", "5,6", script)
    assert result.stdout == "5,6\n5,6\n"
    (warning,) = (line for line in result.stderr.splitlines() if "warning" in line)
    assert shortfall in warning and versions.WITHOUT_HOOKS in warning


def test_import_gpupin_says_what_is_needed(host, shortfall, python):
    script = host.script("import gpupin")
    assert f"ImportError: {shortfall}" in host.gpupin("run", script, status=1).stderr
    outside = host.call(python / "bin" / "python", "-B", script, status=1, PYTHONPATH=str(ROOT / "src"))
    assert f"ImportError: {shortfall}" in outside.stderr


def test_a_simulated_job_stops_when_it_imports_torch(host, shortfall):
    host.script("", "torch.py")
    script = host.script("try:\n    import torch\nexcept BaseException:\n    pass\nprint('went on')")
    result = host.gpupin("run", "--simulate", "1", script, status=1)
    assert "needed for the simulator" in result.stderr and "try: --cpu" in result.stderr
    assert result.stdout == ""


def test_doctor_does_not_blame_torch(host, shortfall):
    report = host.gpupin("doctor", status=1).stdout
    assert f"too-old: {shortfall}" in report and "broken-torch" not in report
