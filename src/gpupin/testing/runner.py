"""Run a marked test elsewhere, and report it to this pytest as if it had run here."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from gpupin.base import variables
from gpupin.base.errors import GpupinError
from gpupin.base.job_info import python_path
from gpupin.gpus.devices.simulated import MAX_GPUS
from gpupin.testing import environments
from gpupin.testing.marker import Needs, read_marker
from gpupin.testing.ranks import Exit, Order, await_ranks
from gpupin.testing.verdict import new_report, output_of, verdict

_COVERAGE_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit", "relative_files")


class Runner:
    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        marked = {item: marker for item in session.items if (marker := item.get_closest_marker("gpus"))}
        self._marked_files = list(dict.fromkeys(str(item.path) for item in marked))
        counts = [marker.args[0] for marker in marked.values() if marker.args and type(marker.args[0]) is int]
        self._most_gpus = min(max([1, *counts]), MAX_GPUS)  # what the files see while they are imported
        self._folder = tempfile.TemporaryDirectory(prefix="gpupin-tests-", ignore_cleanup_errors=True)
        self._server: _Server | None = None

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._folder.cleanup()

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        hook = item.ihook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        try:
            reports = self._reports(item)
        except GpupinError as error:
            reports = [new_report(item, "setup", f"gpupin: {error}")]
        except pytest.skip.Exception as skip:
            reports = [new_report(item, "setup")]
            reports[0].outcome = "skipped"
            reports[0].longrepr = (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {skip.msg}")
        # Fixtures that unmarked tests set up here may end with this test.
        ending = pytest.CallInfo.from_call(
            lambda: item.session._setupstate.teardown_exact(nextitem), "teardown"
        )
        if ending.excinfo or reports[-1].when != "teardown":
            reports = [report for report in reports if report.when != "teardown"]
            reports.append(pytest.TestReport.from_item_and_call(item, ending))
        for report in reports:
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _reports(self, item: pytest.Item) -> list[pytest.TestReport]:
        marker = item.get_closest_marker("gpus")
        assert marker is not None
        try:
            needs = read_marker(*marker.args, **marker.kwargs)
        except TypeError as error:
            raise GpupinError(str(error).replace("read_marker", "gpus")) from None
        timeout = needs.timeout or self._config.getoption("gpupin_timeout")
        with ExitStack() as held:
            real, envs = self._find_gpus(needs, timeout, held)
            folder = tempfile.mkdtemp(dir=self._folder.name)
            paths = [str(item.path)] if real else self._marked_files
            order = Order(item.nodeid, paths, folder, envs, sys.path, timeout, _coverage_options())
            exits = self._run_on_real_gpus(order) if real else self._run_simulated(order)
        _merge_coverage(order)
        reports = verdict(item, order, exits, as_ranks=needs.ranks is not None)
        for report in reports:
            report.user_properties.append(("gpus", "real" if real else "simulated"))
        if self._config.getoption("capture") == "no":
            for rank in range(len(envs)):
                sys.stdout.write(output_of(order, rank, "stdout"))
                sys.stderr.write(output_of(order, rank, "stderr"))
            for report in reports:
                report.sections = [s for s in report.sections if not s[0].startswith("Captured std")]
        return reports

    def _find_gpus(self, needs: Needs, timeout: float, held: ExitStack) -> tuple[bool, list[dict[str, str]]]:
        option = self._config.getoption("gpupin")
        if {needs.mode, option} == {"real", "simulated"}:
            pytest.skip(f"it is for {needs.mode} GPUs, and --gpupin={option} was given")
        mode = option if needs.mode == "auto" else needs.mode
        if option != "real" and mode != "simulated" and self._real_gpus < needs.gpus:
            if mode == "real":
                pytest.skip(f"it needs {needs.gpus} real GPUs, and torch has {self._real_gpus} here")
            mode = "simulated"
        # A limit on memory is part of what such a test checks.
        if mode == "real" or (mode == "auto" and not needs.memory):
            try:
                wait = timeout if mode == "real" else None
                return True, held.enter_context(environments.for_test(needs, real=True, wait=wait))
            except GpupinError:
                if mode == "real":
                    raise
        return False, held.enter_context(environments.for_test(needs, real=False))

    @cached_property
    def _real_gpus(self) -> int:
        return environments.usable_gpus() if environments.torch_has_cuda() else 0

    def _run_simulated(self, order: Order) -> list[Exit]:
        if self._server is None:
            env = environments.simulating(environments.outer_environment(), str(self._most_gpus))
            env[variables.PYTHON_PATH] = python_path(env.get(variables.PYTHON_PATH))
            self._server = _Server(self, env)
        try:
            return self._server.run(order)
        except BaseException:
            self._server.close()
            self._server = None
            raise

    def _run_on_real_gpus(self, order: Order) -> list[Exit]:
        (file := order.file(0, "order")).write_bytes(pickle.dumps(order))
        workers = [
            self.start_worker(f"rank:{rank}:{file}", env, order.file(rank, "stderr"))
            for rank, env in enumerate(order.envs)
        ]
        exits = await_ranks([worker.pid for worker in workers], order.timeout)
        for worker, exit in zip(workers, exits, strict=True):
            worker.returncode = exit.status
        return exits

    def start_worker(
        self, role: str, env: dict[str, str], log: Path, fds: tuple[int, ...] = ()
    ) -> "subprocess.Popen[bytes]":
        """Start pytest with this run's arguments, except those that would write to this run's files."""
        config, plugins = self._config, self._config.pluginmanager
        base = tempfile.mkdtemp(dir=self._folder.name)
        overrides = ["--capture=no", f"--basetemp={base}"]
        if plugins.has_plugin("logging"):
            overrides.append(f"--log-file={os.devnull}")
        if hasattr(config.option, "numprocesses"):
            overrides += ["--numprocesses=0", "--dist=no"]
        if hasattr(config.option, "no_cov"):
            overrides.append("--no-cov")
        given = [str(word) for word in config.invocation_params.args if word not in ("--pdb", "--trace")]
        split = given.index("--") if "--" in given else len(given)
        with log.open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-m", "pytest", *given[:split], *overrides, *given[split:]],
                cwd=config.invocation_params.dir,
                env={**env, variables.TEST_WORKER: role, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output if fds else subprocess.DEVNULL,
                stderr=output,
                pass_fds=fds,
                start_new_session=True,
            )

    def new_log(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder.name)) / "log"


class _Server:
    """The worker that forks for each simulated test."""

    def __init__(self, runner: Runner, env: dict[str, str]) -> None:
        theirs_in, ours_out = os.pipe()
        ours_in, theirs_out = os.pipe()
        self._log = runner.new_log()
        self._process = runner.start_worker(
            f"serve:{theirs_in}:{theirs_out}", env, self._log, (theirs_in, theirs_out)
        )
        os.close(theirs_in)
        os.close(theirs_out)
        self._orders, self._answers = open(ours_out, "wb"), open(ours_in, "rb")  # noqa: SIM115

    def run(self, order: Order) -> list[Exit]:
        try:
            pickle.dump(order, self._orders)
            self._orders.flush()
            exits: list[Exit] = pickle.load(self._answers)
        except (EOFError, BrokenPipeError):
            said = self._log.read_text(errors="replace").splitlines()[-15:]
            raise GpupinError("the process that runs simulated tests has ended", said) from None
        return exits

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._orders.close()
        self._answers.close()
        self._process.terminate()
        self._process.wait()


def _current_coverage() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage else None


def _coverage_options() -> dict[str, Any] | None:
    measure = _current_coverage()
    return measure and {f"run:{name}": measure.get_option(f"run:{name}") for name in _COVERAGE_OPTIONS}


def _merge_coverage(order: Order) -> None:
    for rank in range(len(order.envs)):
        if (file := order.file(rank, "coverage")).exists():
            data = sys.modules["coverage"].CoverageData(str(file))
            data.read()
            _current_coverage().get_data().update(data)
