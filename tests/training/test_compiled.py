"""Compiled losses and steps give one process's weights, and stay compiled."""

import json
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("compiled.py")


@pytest.mark.parametrize(
    ("backend", "names"),
    [
        pytest.param("aot_eager", ["a loss of several terms"], id="some"),
        pytest.param("aot_eager", [], id="cpu-2-all", marks=pytest.mark.slow),
        pytest.param("inductor", ["a model that holds its loss"], id="inductor", marks=pytest.mark.slow),
    ],
)
def test_on_two_ranks(host, backend, names):
    job = host.start("launch", "--cpu", "--nproc", "2", SCRIPT, backend, *names)
    assert job.wait() == 0, job.err
    results = json.loads(job.out.splitlines()[-1])
    if "mixing" in results:
        assert "depend on a sum or mean" in results.pop("mixing")["stopped"]
    assert results
    for name, result in results.items():
        assert result["gap"] < 1e-9, name
        assert all(result["compiled"][3:7]), name
