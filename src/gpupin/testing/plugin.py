"""The pytest plugin. Every pytest run loads this file, so the work is in others that only marked tests load."""

import os
from typing import Any

import pytest

from gpupin.base import variables

_RUNNER = pytest.StashKey[Any]()
_MARKER = (
    "gpus(count, ranks=None, memory=None, mode='auto', strict=False, independent=False, timeout=None): "
    "run the test in processes of its own, on real GPUs if there are enough, else on simulated ones"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gpupin")
    group.addoption(
        "--gpupin",
        choices=("auto", "real", "simulated"),
        default="auto",
        help="which GPUs tests marked `gpus` get (default: real ones if enough are idle, else simulated)",
    )
    group.addoption(
        "--gpupin-timeout",
        type=float,
        default=300.0,
        metavar="SECONDS",
        help="fail a test marked `gpus` after this long, with the stack of each rank (default: 300)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if role := os.environ.pop(variables.TEST_WORKER, None):
        from gpupin.testing.worker import Worker

        config.pluginmanager.register(Worker(role), "gpupin-worker")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if item.get_closest_marker("gpus") is None or item.config.pluginmanager.has_plugin("gpupin-worker"):
        return None
    if _RUNNER not in item.config.stash:
        from gpupin.testing.runner import Runner

        item.config.stash[_RUNNER] = runner = Runner(item.session)
        item.config.add_cleanup(runner.close)
    item.config.stash[_RUNNER].run(item, nextitem)
    return True


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    calls = [report for report in reports if getattr(report, "when", None) == "call"]
    if kinds := [
        value for call in calls for name, value in getattr(call, "user_properties", ()) if name == "gpus"
    ]:
        real, simulated = kinds.count("real"), kinds.count("simulated")
        terminalreporter.line(f"gpupin: tests on real GPUs: {real}; on simulated GPUs: {simulated}")
