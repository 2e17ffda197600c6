"""Failures, signals and kills: how a job ends, and that nothing outlives it."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest
from support import alive, eventually

from gpupin.command.explain.crash import last_crash, lost_its_peer

TWO_RANKS = ["launch", "--on", "5,6"]
# A Python that survives USR1, and runs a shell's script.
UNDER_PYTHON = [
    sys.executable,
    "-c",
    "import signal as s, subprocess, sys; s.signal(s.SIGUSR1, lambda *_: 0); subprocess.run(sys.argv[1:])",
    *("sh", "-c"),
]

COUNT_SIGNALS = """
    import os, signal, sys, time
    def note(number, frame):
        os.write(1, f"got {number} on {os.environ.get('RANK')}\\n".encode())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, note)
    print("ready", flush=True)
    while not os.path.exists("stop"):
        time.sleep(0.005)
"""
# A child, a grandchild in a session of its own, and one that ignores TERM.
FAMILY = """
    sleep 600 & echo pid $!
    setsid sh -c 'sleep 600 & echo pid $!' &
    (trap '' TERM; exec sleep 600) & echo pid $!
    echo pid $$
    wait
    """


def pids(job):
    return [int(line.split()[1]) for line in job.out.splitlines() if line.startswith("pid")]


@pytest.mark.parametrize("verb", ["run", "launch"])
@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -SEGV $$", 139)])
def test_the_exit_status_is_the_jobs(host, verb, script, status):
    assert host.gpupin(verb, "sh", "-c", script, status=None).returncode == status


def test_a_failure_stops_the_others_and_is_the_last_thing_on_screen(host):
    script = host.script("""
        import os, signal, sys, time
        if os.environ["RANK"] == "1":
            while not os.path.exists("ready"):
                time.sleep(0.01)
            raise ValueError("bad batch")
        signal.signal(signal.SIGTERM, lambda *_: print("noise\\n" * 100, file=sys.stderr))
        open("ready", "w").close()
        time.sleep(600)
    """)
    *_, frame, last = host.gpupin(*TWO_RANKS, "--grace", "0.5s", script, status=1).stderr.splitlines()
    assert 'raise ValueError("bad batch")' in frame
    assert (
        last == "gpupin: rank 1 failed first, on cuda:1 = GPU 6 (Tesla V100-SXM2-32GB): ValueError: bad batch"
    )


def test_a_signal_is_named(host):
    result = host.gpupin(*TWO_RANKS, "sh", "-c", "[ $RANK = 0 ] && kill -KILL $$; sleep 600", status=137)
    assert "rank 0 failed first, on cuda:0 = GPU 5" in result.stderr.splitlines()[-1]
    assert "killed by SIGKILL" in result.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "last"),
    [
        ("time.sleep(1); sys.exit(9)", 9, "exit status 9"),
        ("threading.Thread(target=time.sleep, args=[600]).start(); raise KeyError('x')", 1, "KeyError: 'x'"),
    ],
    ids=["exits late", "hangs on the way out"],
)
def test_a_peers_connection_error_is_not_the_failure(host, ending, status, last):
    script = host.script(f"""
        import sys, threading, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 1:
            dist.destroy_process_group()
            {ending}
        dist.all_reduce(torch.ones(1))
    """)
    stderr = host.gpupin("launch", "--cpu", "--nproc", "2", script, status=status).stderr
    assert "by peer" in stderr
    assert stderr.splitlines()[-1] == f"gpupin: rank 1 failed first, on the CPU: {last}"


def test_only_a_traceback_that_ended_the_process_counts():
    traceback = ["Traceback (most recent call last):", '  File "a.py", line 1, in <module>', "    f()"]
    at_exit = ["Exception ignored in: <function f>", *traceback, "OSError: late"]
    assert last_crash([*traceback, "KeyError: 1", "more of it", *at_exit]).exception == "KeyError: 1"
    assert last_crash(['  File "a.py", line 1', "    )", "SyntaxError: no"]).exception == "SyntaxError: no"
    assert last_crash([*traceback, "KeyError: caught", *["step"] * 100]) is None
    assert not lost_its_peer([*traceback, "ConnectionResetError: [Errno 104] Connection reset by peer"])


@pytest.mark.parametrize("to_group", [False, True], ids=["to gpupin", "to the group"])
def test_signals_reach_each_rank_once(host, to_group):
    job = host.start(*TWO_RANKS, host.script(COUNT_SIGNALS)).expect("ready", 2)
    numbers = [signal.SIGUSR1, signal.SIGTERM, signal.SIGUSR2, signal.SIGINT]
    for number in numbers:
        (os.killpg if to_group else os.kill)(job.pid, number)
        job.expect(f"got {number:d}", 2)
        psutil.wait_procs([psutil.Process(job.pid)], timeout=0.3)  # time for a second one to arrive
    (host.folder / "stop").touch()
    assert job.finish() == 143
    got = [line for line in job.out.splitlines() if line.startswith("got")]
    assert sorted(got) == sorted(f"got {number:d} on {rank}" for number in numbers for rank in (0, 1))


@pytest.mark.slow
def test_after_a_signal_a_rank_may_finish_its_checkpoint(host):
    script = "[ $RANK = 0 ] && trap 'sleep 4; echo saved; exit' TERM; echo ready; while :; do sleep 0.1; done"
    job = host.start(*TWO_RANKS, "sh", "-c", script).expect("ready", 2)
    job.terminate()
    assert job.finish() == 143
    assert "saved" in job.out


@pytest.mark.parametrize("victim", ["gpupin", "keeper", "group"])
def test_nothing_outlives_a_kill(host, victim):
    job = host.start(*TWO_RANKS, "sh", "-c", FAMILY).expect("pid", 8)
    helpers = psutil.Process(job.pid).children()  # a recursive search can miss a daemon as it is adopted
    keeper = next(process for process in helpers if process.name() == "job-keeper")
    eventually(lambda: os.getsid(keeper.pid) == keeper.pid)
    family = [*pids(job), *(process.pid for process in helpers)]
    assert all(map(alive, family))
    if victim == "keeper":
        keeper.kill()
    else:
        (os.killpg if victim == "group" else os.kill)(job.pid, signal.SIGKILL)
    job.finish()
    eventually(lambda: not any(map(alive, family)))
    assert os.listdir(host.claims) == []


@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["group", "gpupin"])
def test_nothing_outlives_a_kill_while_ranks_still_start(host, kill):
    script = """
        if [ $RANK = 0 ]; then
            kill -STOP $PPID
            setsid sh -c "sleep 600 & echo $PPID \\$! > part; mv part family"
        fi
        exec sleep 600
    """
    job = host.start("launch", "--cpu", "--nproc", "64", "sh", "-c", script)
    eventually((host.folder / "family").exists)
    keeper, daemon = (psutil.Process(int(pid)) for pid in (host.folder / "family").read_text().split())
    kill(job.pid, signal.SIGKILL)
    with suppress(psutil.NoSuchProcess):
        keeper.resume()
    assert job.finish() == -signal.SIGKILL
    eventually(lambda: not alive(keeper.pid))
    assert not alive(daemon.pid)
    assert "Traceback" not in job.err


def test_what_a_python_leaves_running_is_stopped(host):
    job = host.start("run", "--grace", "0.2s", *UNDER_PYTHON, FAMILY.replace("wait", "sleep 0.3"))
    assert job.finish() == 0
    assert len(pids(job)) == 4
    assert not any(map(alive, pids(job)))
    assert "left running were stopped" in job.err


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["run", "launch"])
@pytest.mark.parametrize("name", ["TERM", "HUP", "INT"])
def test_a_job_that_saves_and_exits_with_0_when_told_to_end_has_not_completed(host, verb, name):
    script = f"trap 'echo saved; exit 0' {name}; echo ready; while :; do sleep 0.05; done"
    job = host.start(verb, "sh", "-c", script).expect("ready")
    job.send_signal(number := signal.Signals[f"SIG{name}"])
    assert (job.finish(), job.out, host.states()) == (128 + number, "ready\nsaved\n", ["stopped"])


def test_usr1_reaches_the_script_behind_a_wrapper_that_would_die_of_it(host):
    job = host.start("run", "sh", "-c", 'python "$0"; echo went on', host.script(COUNT_SIGNALS)).expect(
        "ready"
    )
    job.send_signal(signal.SIGUSR1)
    job.expect(f"got {signal.SIGUSR1:d}")
    (host.folder / "stop").touch()
    assert job.finish() == 0 and job.out.endswith("went on\n")


def test_nohup_survives_a_hangup(host):
    job = host.spawn("nohup", "gpupin", *TWO_RANKS, host.script(COUNT_SIGNALS)).expect("ready", 2)
    os.killpg(job.pid, signal.SIGHUP)
    psutil.wait_procs([psutil.Process(job.pid)], timeout=0.3)
    (host.folder / "stop").touch()
    assert job.finish() == 0


def test_a_signal_to_the_group_is_not_followed_by_another_when_one_rank_dies_of_it(host):
    script = (
        "[ $RANK = 1 ] && trap 'trap - TERM; sleep 1; echo saved; exit' TERM; echo ready; sleep 600 & wait"
    )
    job = host.start(*TWO_RANKS, "sh", "-c", script).expect("ready", 2)
    os.killpg(job.pid, signal.SIGTERM)
    assert job.finish() == 143
    assert "saved" in job.out
    assert "failed" not in job.err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TERM", "INT", "QUIT"])
def test_a_signal_to_the_group_while_ranks_still_start_reaches_each_once(host, name):
    script = f"""
        ulimit -c 0
        if [ $RANK = 0 ]; then trap 'trap - {name}; sleep 1; echo saved; exit' {name}; kill -{name} 0; fi
        exec sleep 600
    """
    job = host.start("launch", "--cpu", "--nproc", "32", "--grace", "600s", "sh", "-c", script)
    assert job.finish() == 128 + signal.Signals[f"SIG{name}"]
    assert "saved" in job.out


def test_a_signal_to_the_group_reaches_a_command_that_has_left_it(host):
    job = host.start("run", "timeout", "600", "sh", "-c", "echo ready; exec sleep 600").expect("ready")
    os.killpg(job.pid, signal.SIGTERM)
    assert job.finish() == 143


def test_a_hangup_that_nohup_ignores_does_not_delay_the_stop(host):
    script = "trap 'echo stopped; exit' TERM; echo ready; until [ -e fail$RANK ]; do sleep 0.05; done; exit 3"
    job = host.spawn("nohup", "gpupin", *TWO_RANKS, "sh", "-c", script).expect("ready", 2)
    job.send_signal(signal.SIGHUP)
    psutil.wait_procs([psutil.Process(job.pid)], timeout=0.3)
    (host.folder / "fail0").touch()
    assert job.finish() == 3
    assert "stopped" in job.out


def test_errors_that_ranks_handled_are_not_blamed(host):
    script = host.script("""
        import os, sys, time, traceback
        if os.environ["RANK"] == "0":
            try:
                open("absent")
            except OSError:
                traceback.print_exc()
            open("ready", "w").close()
            time.sleep(600)
        print("download failed, trying again: Connection reset by peer", file=sys.stderr)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """)
    assert "rank 1 failed first" in host.gpupin(*TWO_RANKS, script, status=137).stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_a_script_whose_wrapper_died_of_the_groups_signal_may_finish_its_checkpoint(host, name):
    inner = f"trap 'trap - {name}; sleep 2; echo saved; exit' {name}; echo ready; while :; do sleep 0.1; done"
    job = host.start("run", "sh", "-c", 'sh -c "$0"; true', inner).expect("ready")
    os.killpg(job.pid, number := signal.Signals[f"SIG{name}"])
    assert job.finish() == 128 + number
    assert "saved" in job.out


@pytest.mark.slow
def test_a_rank_that_has_raised_is_not_kept_alive_by_its_threads(host):
    script = host.script("""
        import concurrent.futures, os, time
        if os.environ["RANK"] == "1":
            concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 600)
            raise KeyError("label")
        time.sleep(600)
    """)
    job = host.start(*TWO_RANKS, script)
    assert job.finish() == 1
    assert job.err.endswith("KeyError: 'label'\n")


def test_after_a_signal_that_the_job_survived_leftovers_are_still_asked_to_end(host):
    helper = "trap 'echo cleaned; exit' TERM; touch up; while :; do sleep 0.1; done"
    script = 'trap : USR1; kill -USR1 0; sh -c "$0" & until [ -e up ]; do sleep 0.1; done'
    job = host.start("run", *UNDER_PYTHON, script, helper)
    assert job.finish() == 0
    assert "cleaned" in job.out
