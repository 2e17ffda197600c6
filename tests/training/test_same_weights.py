"""N ranks give the weights that one process would."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import Host

import gpupin

HERE = Path(__file__).parent
SOURCE = (HERE / "cases.py").read_text() + (HERE / "model_cases.py").read_text()
NAMES = re.findall(r"^@case\ndef (\w+)", SOURCE, re.MULTILINE)  # without importing torch
TOLERANCE = 1e-6

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    __import__("model_cases")
    return __import__("cases")


@pytest.mark.gpus(3, ranks=3, strict=True)
@pytest.mark.parametrize("name", NAMES)
def test_on_three_gpus(cases, name):
    assert list(cases.CASES) == NAMES
    assert cases.gap(cases.CASES[name], gpupin.init()) < TOLERANCE


@pytest.mark.gpus(3, ranks=3, strict=True)
def test_any_number_of_samples_in_batches_of_any_size(cases):
    import torch

    job = gpupin.init()

    @settings(max_examples=25, phases=[Phase.generate])
    @given(st.integers(1, 30), st.integers(job.world_size, 12), st.booleans())
    def check(count, batch_size, shuffle):
        assert cases.gap(lambda s: cases.simple(s, count, batch_size, shuffle=shuffle), job) < TOLERANCE
        batches = gpupin.shard(torch.utils.data.DataLoader(torch.arange(count), batch_size))
        inside = [gpupin.gather(x * 2) for x in batches]
        after = gpupin.gather(torch.cat([torch.tensor(x.tolist()) for x in batches]))
        assert torch.cat(inside).tolist() == list(range(0, 2 * count, 2))
        assert after.tolist() == list(range(count))

    check()


@pytest.fixture(scope="module", params=["simulated-2", "cpu-2", "cpu-3"])
def gaps_by_rank(request, tmp_path_factory, libraries):
    place, ranks = request.param.split("-")
    options = (
        ["--cpu", "--nproc", ranks] if place == "cpu" else ["--simulate", "8", "--gpus", ranks, "--strict"]
    )
    host = Host(tmp_path_factory.mktemp("job"), libraries)
    output = host.gpupin("launch", *options, HERE / "on_ranks.py").stdout
    lines = [line for line in output.splitlines() if line.startswith("{")]  # some releases of gloo print too
    assert len(lines) == int(ranks)
    return [json.loads(line) for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_in_a_launched_job(gaps_by_rank, name):
    if name == "overflow_on_one_rank" and name not in gaps_by_rank[0]:
        pytest.skip("this torch has no GradScaler for the CPU")
    (gap,) = {gaps[name] for gaps in gaps_by_rank}
    assert gap < TOLERANCE
