"""N ranks give the weights that one process would."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gpupin

HERE = Path(__file__).parent
SOURCE = (HERE / "cases.py").read_text() + (HERE / "model_cases.py").read_text()
NAMES = re.findall(r"^@case\ndef (\w+)", SOURCE, re.MULTILINE)  # without importing torch
TOLERANCE = 1e-6

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.slow
@pytest.mark.gpus(3, ranks=3, strict=True)
@pytest.mark.parametrize("name", NAMES)
def test_on_three_gpus(cases, name):
    assert list(cases.CASES) == NAMES
    assert cases.gap(cases.CASES[name], gpupin.init()) < TOLERANCE


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("place", ["simulated-2", "cpu-2"])
def test_in_a_launched_job(host, place):
    kind, ranks = place.split("-")
    options = (
        ["--cpu", "--nproc", ranks] if kind == "cpu" else ["--simulate", "8", "--gpus", ranks, "--strict"]
    )
    output = host.gpupin("launch", *options, HERE / "on_ranks.py").stdout
    # Some releases of gloo print too.
    first, *others = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert others == [first] * (int(ranks) - 1)
    assert set(NAMES) - set(first) <= {"overflow_on_one_rank"}  # old releases have no GradScaler for the CPU
    assert {name: gap for name, gap in first.items() if not gap < TOLERANCE} == {}
