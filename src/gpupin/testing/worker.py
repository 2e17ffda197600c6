"""The pytest process in which marked tests really run.

For simulated GPUs one such process serves the whole run: it imports torch and collects the files once, and
forks for each test. CUDA does not survive a fork, so on real GPUs each rank is a new one.
"""

import faulthandler
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Generator
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import pytest
from _pytest.runner import runtestprotocol

from gpupin.in_job.boot.startup import activate
from gpupin.in_job.hooking import channel
from gpupin.in_job.hooking.torch_compat import DYNAMO
from gpupin.testing.ranks import DUMP_STACKS, FAILED, Order, await_ranks


class Worker:
    def __init__(self, role: str) -> None:
        """`role` is `serve:IN:OUT`, two file descriptors, or `rank:N:FILE`, an order to carry out."""
        self._role = role.split(":", 2)
        self._items: dict[str, pytest.Item] | None = None
        self._errors: list[str] = []
        self._reports: list[pytest.TestReport] = []
        self._failed_subtests: list[pytest.TestReport] = []
        self._warnings: list[tuple[str, str, str, int]] = []
        self._order: Order | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> NoReturn:
        """Take the session over. It never finishes, so no plugin writes its reports a second time."""
        status = 0
        try:
            _die_with_parent()
            kind, first, second = self._role
            if kind == "rank":
                order = pickle.loads(Path(second).read_bytes())
                self._be_rank(self._find(session, order), order, int(first))
            self._serve(session, int(first), int(second))
        except BaseException:
            traceback.print_exc()
            status = 1
        _exit(status)

    def _serve(self, session: pytest.Session, orders: int, answers: int) -> None:
        import torch

        from gpupin.in_job.simulator.install import start_afresh

        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        with open(orders, "rb") as incoming, open(answers, "wb", buffering=0) as outgoing:
            while incoming.peek(1):
                order = pickle.load(incoming)
                item = self._find(session, order)
                pids = []
                for rank in range(len(order.envs)):
                    sys.stdout.flush()
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # of forking beside threads
                        pids.append(pid := os.fork())
                    if pid == 0:
                        os.setpgrp()
                        os.close(orders)
                        os.close(answers)
                        signal.signal(signal.SIGTERM, signal.SIG_DFL)
                        os.environ.clear()
                        os.environ.update(order.envs[rank])
                        start_afresh()
                        activate()
                        self._be_rank(item, order, rank)
                pickle.dump(await_ranks(pids, order.timeout), outgoing)
                if order.file(0, "dynamo").exists():
                    import_module(DYNAMO)  # any optimizer imports it, which takes as long as torch did

    def _find(self, session: pytest.Session, order: Order) -> pytest.Item | None:
        if self._items is None:  # once only: a second collection would miss the fixtures of conftest files
            sys.path[:0] = [entry for entry in order.sys_path if entry not in sys.path]
            self._items = {item.nodeid: item for item in session.perform_collect(order.paths)}
        return self._items.get(order.nodeid)

    def _be_rank(self, item: pytest.Item | None, order: Order, rank: int) -> NoReturn:
        status = FAILED
        try:
            for fd, kind in ((1, "stdout"), (2, "stderr")):
                os.dup2(os.open(order.file(rank, kind), os.O_WRONLY | os.O_CREAT | os.O_APPEND), fd)
            stacks = order.file(rank, "stacks").open("w")
            faulthandler.enable(stacks)
            faulthandler.register(DUMP_STACKS, stacks)
            _die_with_parent()
            if item is None:
                reason = "its id depends on the process, or on whether there are GPUs"
                print(
                    "\n".join(self._errors) or f"the test was not collected again: {reason}", file=sys.stderr
                )
            else:
                status = self._run(item, order, rank)
        except BaseException:
            traceback.print_exc()
        _exit(status)

    def _run(self, item: pytest.Item, order: Order, rank: int) -> int:
        self._order = order
        self._warnings.clear()
        if factory := getattr(item.config, "_tmp_path_factory", None):
            # Forked ranks inherit one base folder, which each of them would delete and make again.
            factory._given_basetemp = order.file(rank, "basetemp")
        measure = _start_coverage(order, rank)
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if measure:
            measure.stop()
            measure.save()
        for report in self._reports:
            report.user_properties = [(str(name), _plain(value)) for name, value in report.user_properties]
            if report.when == "call":
                _fail_with_subtests(report, self._failed_subtests)
        serialize = item.config.hook.pytest_report_to_serializable
        reports = [serialize(config=item.config, report=report) for report in self._reports]
        order.file(rank, "reports").write_bytes(pickle.dumps((reports, self._warnings)))
        if DYNAMO in sys.modules:
            order.file(0, "dynamo").touch()
        # A skip must not cut the other ranks short: they may yet fail, or hang.
        failed = any(r.failed or (r.skipped and hasattr(r, "wasxfail")) for r in self._reports)
        # This process will skip atexit, where rank 0 would wait for ranks that still read from its store.
        runtime = sys.modules.get("gpupin.in_job.runtime.process")
        if not failed and runtime and runtime.this_rank.lockstep:
            runtime.this_rank.lockstep.mailbox.close()
        return FAILED if failed else 0

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        self._reports = runtestprotocol(item, log=False, nextitem=None)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        if channel.refused:  # swallowed by the test, or raised in one of its threads
            raise channel.refused[0]

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Path | None:
        """The ranks of a test share its tmp_path, as the ranks of a job share a disk."""
        if self._order is None or fixturedef.argname != "tmp_path" or fixturedef.baseid:
            return None
        (path := Path(self._order.folder) / "tmp").mkdir(exist_ok=True)
        fixturedef.cached_result = (path, fixturedef.cache_key(request), None)
        return path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests are logged here."""
        if report.failed:
            self._failed_subtests.append(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._errors.append(report.longreprtext)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        seen = warning_message
        self._warnings.append((str(seen.message), seen.category.__name__, seen.filename, seen.lineno))


def _fail_with_subtests(call: pytest.TestReport, failed: list[pytest.TestReport]) -> None:
    """A test has one result for all of its ranks, so its subtests' failures become its own."""
    for subtest in failed:
        title = f"failed subtest: {subtest.head_line}"
        if call.failed:
            call.sections.append((title, subtest.longreprtext))
        else:
            call.outcome, call.longrepr = "failed", subtest.longrepr
            vars(call).pop("wasxfail", None)
            call.sections.append((title, "its error is shown above"))
        call.sections += [section for section in subtest.sections if section not in call.sections]


def _plain(value: Any) -> Any:
    """Reduce a value to what the main pytest can unpickle, though that has no GPU and perhaps no torch."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value if type(value) in (str, bytes, int, float, bool, type(None)) else str(value)


def _start_coverage(order: Order, rank: int) -> Any:
    if order.coverage is None:
        return None
    import coverage

    measure = coverage.Coverage(data_file=str(order.file(rank, "coverage")), config_file=False)
    for option, value in order.coverage.items():
        measure.set_option(option, value)
    measure.start()
    return measure


def _die_with_parent() -> None:
    if sys.platform == "linux":
        from gpupin.command.launcher.process_tree import die_with_parent

        die_with_parent()


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(status)
