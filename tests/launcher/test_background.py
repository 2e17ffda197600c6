"""Work that a command leaves in the background is part of the job. A Python's helpers are not."""

import os
import signal

import pytest
from support import UNTIL_GO, alive

WAITS = "the job lasts until"
WORK = """
    import os, signal, sys, time
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
    print("working")
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("finished")
    sys.exit(int(sys.argv[1]))
"""
HELPERS = """
    import os, subprocess, sys, time
    if not (fork := os.fork()):
        time.sleep(600)
    print(fork, subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True).pid)
    print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    os.system("sleep 600 & echo $!")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("python script.py 0 &", 0),
        ("setsid nohup python script.py 0 & echo started", 0),
        ("./conda run sh -c 'python script.py 0 &'", 0),
        ("(python script.py 7; exit $?) & python -c pass", 7),
    ],
)
def test_the_job_and_its_claim_last_until_the_work_ends(host, script, status):
    host.script(WORK)
    os.chmod(
        host.script("#!/usr/bin/env python\nimport subprocess, sys; subprocess.run(sys.argv[2:])", "conda"),
        0o755,
    )
    job = host.has("gpu\n").start("run", "sh", "-c", script).expect(WAITS)
    assert host.states() == ["running"] and host.gpus()[0]["claims"]
    (host.folder / "go").touch()
    assert job.finish() == status and job.out.endswith("finished\n")
    assert host.states() == ["failed" if status else "done"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [["sh", "-c", "python script.py; true"], ["sh", "-c", "python script.py &"], ["--no-hooks", "script.py"]],
)
def test_a_pythons_helpers_are_cleared_up(host, command):
    host.script(HELPERS)
    helpers = host.gpupin("run", *command).stdout.split()
    assert len(helpers) == 4 and not any(alive(int(pid)) for pid in helpers)


def test_a_script_may_kill_its_monitor_as_it_ends(host):
    host.gpupin("run", "bash", "-c", "trap 'kill $(jobs -p)' EXIT; sleep 600 & python -c pass")


@pytest.mark.slow
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_signals_reach_the_work_once(host, kill):
    job = host.start("run", "--grace=600s", "sh", "-c", f"python {host.script(WORK)} 0 &")
    job.expect(WAITS).expect("working")
    for number in (signal.SIGUSR1, signal.SIGTERM):
        kill(job.pid, number)
        job.expect(f"got {number:d}")
    (host.folder / "go").touch()
    assert (job.finish(), job.out.count("got"), host.states()) == (143, 2, ["stopped"])


@pytest.mark.slow
def test_ctrl_c_and_the_time_limit_end_the_work(host):
    job = host.start("run", "sh", "-c", "sleep 600 &").expect(WAITS)
    os.killpg(job.pid, signal.SIGINT)
    assert job.finish() == 130
    host.gpupin("run", "--time=2s", "sh", "-c", "sleep 600 &", status=124)


def test_a_job_waits_for_one_that_it_has_detached(host):
    job = host.start("run", "gpupin", "run", "-d", *UNTIL_GO).expect(WAITS)
    (host.folder / "go").touch()
    assert job.finish() == 0 and host.states() == ["done", "done"]
