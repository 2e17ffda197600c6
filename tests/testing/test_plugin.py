"""The pytest plugin, driven as a user's project would drive it."""

import json
import sys
import xml.etree.ElementTree as ElementTree

import pytest
from support import Host, alive, eventually

SUITE = """
import logging, os, signal, sys, time, warnings
import pytest
import library

gpus = pytest.mark.gpus

@pytest.fixture(scope="module")
def shared():
    yield
    open("torn down", "a").write("x")

@pytest.fixture
def tensor():
    import torch
    return torch.ones(2, device="cuda:1")

@pytest.fixture
def broken():
    raise OSError("no data")

def test_unmarked_before(shared):
    pass

@gpus(2)
@pytest.mark.parametrize("n", [1, 2])
def test_passes(tensor, n, capsys):
    import torch
    print("seen")
    assert capsys.readouterr().out == "seen\\n"
    assert (library.double(tensor).device.index, torch.cuda.device_count()) == (1, 2)
    assert "RANK" not in os.environ

@gpus(1, memory="1MiB")
def test_has_a_machine_of_its_own():
    import torch
    assert not torch.cuda.is_initialized()
    assert torch.cuda.mem_get_info() == (1 << 20, 1 << 20)
    assert torch.cuda.device_count() == 1
    warnings.warn("heed this", DeprecationWarning)

@gpus(2, ranks=2)
def test_ranks_share_tmp_path(tmp_path):
    import torch.distributed as dist
    dist.init_process_group("gloo")
    (tmp_path / os.environ["RANK"]).touch()
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]

@gpus(2, ranks=2)
def test_one_rank_fails():
    import torch.distributed as dist
    dist.init_process_group("gloo")
    print("hello from", dist.get_rank())
    logging.warning("logged")
    assert [dist.get_rank()] == [0]
    dist.barrier()

@gpus(2, ranks=2, timeout=2)
def test_one_rank_hangs():
    if os.environ["RANK"] == "1":
        time.sleep(600)

@gpus(2, ranks=2)
def test_one_rank_crashes():
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGSEGV)

@gpus(2, ranks=2, strict=True)
def test_a_swallowed_stray():
    import torch
    try:
        torch.ones(1, device="cuda:0")
    except RuntimeError:
        pass

@gpus(1)
def test_fixture_breaks(broken):
    pass

@gpus(2, ranks=2)
def test_one_rank_skips():
    if os.environ["RANK"] == "1":
        pytest.skip("not today")

@gpus(1)
@pytest.mark.skipif(True, reason="never")
def test_marked_skip():
    pass

@gpus(2, ranks=2)
@pytest.mark.xfail(strict=True, raises=KeyError)
def test_expected_failure():
    if os.environ["RANK"] == "1":
        raise KeyError

@gpus(2, ranks=3)
def test_bad_marker():
    pass

@gpus(1, mode="real")
def test_hardware_only():
    pass

def test_unmarked_after():
    assert "torch" not in sys.modules
    assert "GPUPIN_SIMULATE" not in os.environ
"""
LIBRARY = "def double(x):\n    return x * 2\n\ndef unused():\n    return 0\n"
OUTCOMES = {
    "test_one_rank_fails": "failure",
    "test_one_rank_hangs": "failure",
    "test_one_rank_crashes": "failure",
    "test_a_swallowed_stray": "failure",
    "test_fixture_breaks": "error",
    "test_bad_marker": "error",
    "test_one_rank_skips": "skipped",
    "test_marked_skip": "skipped",
    "test_expected_failure": "skipped",
    "test_hardware_only": "skipped",
}


def run_pytest(host, suite, *options, status, **env):
    host.script(suite, "test_it.py")
    host.script(LIBRARY, "library.py")
    host.script("[pytest]", "pytest.ini")
    return host.call(sys.executable, "-m", "pytest", *options, status=status, COLUMNS="200", **env).stdout


@pytest.mark.slow
@pytest.mark.parametrize("extra", [[], ["-n2"]], ids=["alone", "xdist"])
def test_a_whole_suite(tmp_path, libraries, extra):
    pytest.importorskip("pytest_cov")
    if extra:
        pytest.importorskip("xdist")
    host = Host(tmp_path, libraries).has("no-driver")
    options = ["--junitxml=out.xml", "--cov=library", "--cov-branch", "--cov-report=json", *extra]
    output = run_pytest(host, SUITE, *options, status=1, CUDA_VISIBLE_DEVICES="")

    cases = ElementTree.parse(tmp_path / "out.xml").iter("testcase")
    tags = {case.get("name"): [part.tag for part in case if part.tag != "properties"] for case in cases}
    assert len(tags) == 16
    assert {name: found[0] for name, found in tags.items() if found} == OUTCOMES
    for text in [
        "FAILED test_it.py::test_one_rank_fails - rank 1: assert [1] == [0]",
        "At index 0 diff: 1 != 0",
        "Captured stdout rank 0",
        "hello from 1",
        "logged",
        "rank 1 timed out after 2 s",
        "in test_one_rank_hangs",
        "rank 1 was killed by SIGSEGV",
        "rank 1 touched cuda:0",
        "ranks must be from 1 to 2",
        "DeprecationWarning: heed this",
        "1 xfailed",
        "tests on real GPUs: 0; on simulated GPUs: 10",
    ]:
        assert text in output
    assert "rank 0 failed too" not in output
    assert (tmp_path / "torn down").read_text() == "x"
    assert json.loads((tmp_path / "coverage.json").read_text())["files"]["library.py"]["missing_lines"] == [5]


SHOW_MASK = """
import os, pytest
@pytest.mark.gpus(2, ranks=2)
def test_it():
    print("mask", os.environ["CUDA_VISIBLE_DEVICES"], len(os.listdir("claims")) if os.path.isdir("claims") else 0)
"""


def test_real_gpus_are_chosen_and_claimed(host):
    output = run_pytest(host, SHOW_MASK, "-s", "--gpupin=real", status=0)
    assert output.count("mask 5,6 1") == 2
    assert "tests on real GPUs: 1" in output


@pytest.mark.slow
def test_forcing_real_gpus_where_there_are_none_fails(host):
    assert "driver is not loaded" in run_pytest(host.has("no-driver"), SHOW_MASK, "--gpupin=real", status=1)


@pytest.mark.slow
def test_forcing_simulation_ignores_real_gpus_and_the_mask(host):
    output = run_pytest(host, SHOW_MASK, "-s", "--gpupin=simulated", status=0, CUDA_VISIBLE_DEVICES="5")
    assert output.count("mask 0,1 0") == 2


@pytest.mark.slow
def test_no_rank_outlives_a_killed_pytest(host):
    host.script(
        "import os, time, pytest\n@pytest.mark.gpus(1)\ndef test():\n open(f'pid{os.getpid()}', 'w'); time.sleep(600)",
        "test_it.py",
    )
    job = host.spawn(sys.executable, "-m", "pytest", "--gpupin=simulated", "test_it.py")
    (file,) = eventually(lambda: list(host.folder.glob("pid*")))
    job.kill()
    eventually(lambda: not alive(int(file.name[3:])))


EASY_TO_MISS = """
import os, time, unittest
import gpupin, pytest

gpus = pytest.mark.gpus

@gpus(1)
class TestCase(unittest.TestCase):
    def test_subtest_fails(self):
        for n in range(3):
            with self.subTest(n=n):
                self.assertEqual(n, 0)

@gpus(2, ranks=2)
def test_subtests_fixture_fails(subtests):
    with subtests.test("which rank"):
        assert os.environ["RANK"] == "0"
    pytest.skip("too late")

@gpus(1)
def test_subtests_pass(subtests):
    with subtests.test():
        pytest.skip("only this one")

@gpus(2, ranks=2, timeout=4)
def test_one_skips_and_one_hangs():
    if os.environ["RANK"] == "0":
        pytest.skip("not today")
    time.sleep(600)

@gpus(2)
def test_properties(record_property):
    import torch
    record_property("loss", torch.ones(1, device="cuda:1"))
    record_property("nested", {"steps": [1, lambda: 2]})

@gpus(2, ranks=2, independent=True)
def test_independent():
    import torch
    gpupin.init()
    assert not torch.distributed.is_initialized()
"""


@pytest.mark.slow
def test_subtests_skips_properties_and_independent_ranks(host):
    output = run_pytest(host, EASY_TO_MISS, "--gpupin=simulated", "--junitxml=out.xml", status=1)
    for text in [
        "FAILED test_it.py::TestCase::test_subtest_fails - AssertionError: 1 != 0",
        "(n=1)",
        "AssertionError: 2 != 0",
        "FAILED test_it.py::test_subtests_fixture_fails - rank 1: ",
        "[which rank]",
        "rank 1 timed out after 4 s",
        "3 failed, 3 passed",
    ]:
        assert text in output
    properties = ElementTree.parse(host.folder / "out.xml").iter("property")
    assert {p.get("name"): p.get("value") for p in properties}["loss"] == "tensor([1.], device='cuda:1')"
