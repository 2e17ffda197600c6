"""A claim of format version 1 is read whole, as the commit that defined the format wrote it."""

import shutil
import subprocess
import sys

import pytest
from support import GPUPIN, ROOT

RELEASED = "961a9fe"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The command of that commit, taken from this repository's history."""
    folder = tmp_path_factory.mktemp("released")
    archive = ["git", "-C", ROOT, "archive", "-o", folder / "src.tar", RELEASED, "src"]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True).returncode:
        pytest.skip("the repository's history is absent")
    subprocess.run(["tar", "-xf", "src.tar"], cwd=folder, check=True)
    python = ["env", f"PYTHONPATH={folder / 'src'}", sys.executable]
    where = subprocess.check_output([*python, "-c", "import gpupin; print(gpupin.__file__)"], text=True)
    assert where.startswith(str(folder))
    return [*python, "-m", "gpupin"]


def hold(host, command, *options):
    return host.spawn(*command, "run", *options, "sh", "-c", "echo holding; exec sleep 600").expect("holding")


def test_a_claim_is_read_whole(host, released):
    hold(host.has("gpu\n"), released, "--memory", "10G", "--run-id", "first")
    refusal = host.call(GPUPIN, "run", "--memory", "7G", "true", status=125).stderr
    assert "run first, sharing 10.0 GiB" in refusal
    host.call(GPUPIN, "run", "--memory", "6G", "true")
