from pathlib import Path

import pytest

import gpupin


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    __import__("model_cases")  # it adds its cases
    return __import__("cases")


@pytest.fixture
def s(cases):
    return cases.Setting(gpupin.init(seed=0))
