"""The rules hold on torch's own operator samples."""

import json
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("operator_samples.py")
COMMON = [
    "add",
    "sum",
    "cat",
    "matmul",
    "softmax",
    "cumsum",
    "index_select",
    "reshape",
    "nn.functional.conv2d",
]


@pytest.mark.parametrize(
    ("names", "operators"),
    [pytest.param(COMMON, 9, id="common"), pytest.param([], 300, id="all", marks=pytest.mark.slow)],
)
def test_what_is_said_to_stay_apart_does(host, names, operators):
    job = host.spawn(sys.executable, SCRIPT, *names)
    assert job.wait() == 0, job.err
    found = json.loads(job.out)
    assert found["faults"] == {}
    assert found["operators"] >= operators
    assert min(found["counts"][outcome] for outcome in ("apart", "adds up", "mixed")) > 0
