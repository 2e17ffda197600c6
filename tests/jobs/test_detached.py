"""`--detach`, and the commands that follow a job: jobs, logs, wait, stop, rerun, stacks and explain."""

import os
import signal
import sys

import pexpect
import psutil
import pytest
from support import GPUPIN, PATIENCE, UNTIL_GO, alive, eventually

KEYS = "id run_id state command gpus status attempts queued started ended peak_gpu_mib peak_ram_mib cause"


def running(host, *words, text="on ", **options):
    (number,) = host.detach(*words, **options)
    eventually(lambda: f"\n{text}" in host.log(number), f"{text!r} in the log")
    return number


def owner(host):
    return psutil.Process(next(claim["pid"] for gpu in host.gpus() for claim in gpu["claims"]))


def test_a_job_outlives_its_terminal_and_tells_how_it_ended(host):
    terminal = pexpect.spawn("bash", ["--norc"], cwd=host.folder, env=host.env, timeout=PATIENCE)
    host.script(f"{UNTIL_GO[2]}; echo late; printf half", "job.sh")
    terminal.sendline("echo number=$(gpupin run -d bash job.sh --lr 0.1 3>&1)")
    terminal.expect(r"number=1\r")
    terminal.close(force=True)
    eventually(lambda: host.jobs()[0]["last_line"] == "on 2")
    follower = host.start("logs", "-f").expect("on 2")
    (host.folder / "go").touch()
    host.gpupin("wait", "1")

    (job,) = host.jobs()
    assert set(KEYS.split()) <= set(job)
    assert (job["state"], job["status"], job["gpus"], job["attempts"]) == ("done", 0, [2], 1)
    assert job["queued"] <= job["started"] <= job["ended"]
    assert follower.finish() == 0
    lines = follower.out.splitlines()
    assert lines[0] == "gpupin: job 1: bash job.sh --lr 0.1" and "cuda:0 = GPU 2" in lines[2]
    assert lines[3:-1] == ["on 2", "late", "half"] and lines[-1].startswith("gpupin: job 1 is done")
    assert host.gpupin("logs", job["run_id"]).stdout == follower.out
    assert host.gpupin("jobs").stdout.splitlines()[1].endswith("bash job.sh --lr 0.1  half")


def test_detached_jobs_queue_in_order_and_a_waiting_one_can_be_stopped(host):
    running(host.has("gpu\n"), *UNTIL_GO)
    for name in "abc":
        host.detach("sh", "-c", f"echo {name} >> order")
    assert host.states() == ["running", "waiting", "waiting", "waiting"]
    assert "job 3 was stopped" in host.gpupin("stop", "3").stderr
    (host.folder / "go").touch()
    assert "3 done, 1 stopped" in host.gpupin("wait", "1-4", status=1).stderr
    host.gpupin("wait", "1,2", "4")
    assert (host.folder / "order").read_text() == "a\nc\n"


@pytest.mark.parametrize(
    ("words", "status"),
    [("--on 99 true", 125), ("--gpus 9 true", 125), ("absent.py", 127), ("--time 8 true", 2)],
)
def test_a_bad_request_is_refused_at_once_and_leaves_no_record(host, words, status):
    host.refusal("run", "-d", *words.split(), status=status)
    assert host.jobs() == []


def test_stop_kills_after_the_grace_and_never_retries(host):
    script = "trap 'echo TERM' TERM; echo on $$; while :; do sleep 0.05; done"
    running(host, "--grace", "0.5s", "--retries", "3", "sh", "-c", script)
    host.gpupin("stop", "1")
    (job,) = host.jobs()
    assert (job["state"], job["attempts"]) == ("stopped", 1)
    assert host.log(1).splitlines().count("TERM") == 1
    assert host.gpus()[2]["state"] == "free"
    assert "nothing to stop" in host.gpupin("stop", "1").stderr


def test_a_job_that_answers_stop_with_status_0_is_not_done_even_after_ctrl_z(host):
    job = host.start("run", "sh", "-c", "trap 'exit 0' TERM; echo ready; while :; do sleep 0.05; done")
    os.killpg(job.expect("ready").pid, signal.SIGSTOP)
    host.gpupin("stop", "1")
    assert (job.finish(), host.states()) == (143, ["stopped"])
    host.gpupin("wait", "1", status=1)


def test_kill_9_leaves_lost_and_a_whole_log(host):
    running(host, host.script("import time; print('on step 43'); time.sleep(600)"))
    (killed := owner(host)).kill()
    eventually(lambda: not alive(killed.pid))
    assert host.states() == ["lost"]
    assert "on step 43\ngpupin: job 1 was lost" in host.gpupin("logs").stdout
    host.gpupin("wait", "1", status=1)
    assert "nothing to stop" in host.gpupin("stop", "1").stderr


def test_a_foreground_job_has_a_private_record_but_no_log_or_environment(host):
    host.gpupin("run", "sh", "-c", "echo output; exit 3", status=3, TOKEN="s3cret")
    (job,) = host.jobs()
    assert (job["state"], job["status"]) == ("failed", 3) and "exit status 3" in job["cause"]
    assert "foreground" in host.refusal("logs", "1")
    files = list(host.records.glob("1/*"))
    assert sorted(file.name for file in files) == ["job.json", "start.json"]
    assert not any("s3cret" in file.read_text() for file in files)
    assert not any(path.stat().st_mode & 0o077 for path in (*files, host.records, host.records / "1"))


def test_rerun_has_the_first_folder_and_environment(host):
    (host.folder / "there").mkdir()
    host.call("sh", "-c", "cd there; gpupin run -d sh -c 'echo $PWD $NOTE'", NOTE="first")
    host.gpupin("run", "sh", "-c", "echo $NOTE", NOTE="first")
    host.gpupin("wait", "1")
    assert host.gpupin("rerun", "--failed", "1-2").stdout == ""
    again = host.gpupin("rerun", "1", "2", NOTE="second")
    assert again.stdout == "3\n4\n" and "job 2 ran in the foreground" in again.stderr
    host.gpupin("wait", "3-4")
    assert [job["last_line"] for job in host.jobs()[2:]] == [f"{host.folder}/there first", "second"]

    assert "not in the same job of a scheduler" in host.refusal("rerun", "1", SLURM_JOB_ID="7")
    assert "still running" in host.refusal("rerun", "2", running(host, *UNTIL_GO))
    (host.folder / "there").rmdir()
    assert "which is gone" in host.refusal("rerun", "2", "1")
    assert len(host.jobs()) == 5


def test_stacks_and_explain_take_a_number(host):
    script = host.script("""
        import os, time
        def train():
            print("on")
            while not os.path.exists("go"):
                time.sleep(0.05)
            raise RuntimeError("CUDA error: device-side assert triggered")
        train()
    """)
    running(host, script, text="on")
    assert "in train" in host.gpupin("stacks", "1").stdout
    (host.folder / "go").touch()
    assert "device-assert" in host.gpupin("wait", "1", status=1).stderr
    assert host.jobs()[0]["cause"] == "device-assert"
    assert "device-assert" in host.gpupin("explain", "1").stdout
    assert "not running" in host.refusal("stacks", "1")


def test_peaks_of_memory(host):
    code = "import os, time; held = b'x' * (200 << 20); print('on', os.getpid()); time.sleep(600)"
    running(host.has("gpu\n"), sys.executable, "-c", code)
    pid = host.log(1).split()[-1]
    host.has(f"gpu\nused 7GiB\nprocess {pid} 3GiB\nprocess 5000001 4GiB\n")
    eventually(lambda: host.jobs()[0]["peak_gpu_mib"])
    host.has("gpu\n").gpupin("stop", "1")
    (job,) = host.jobs()
    assert job["peak_gpu_mib"] == 3072 and 200 <= job["peak_ram_mib"] < 300
    assert "3.0 GiB" in host.gpupin("jobs").stdout


def test_a_name_that_fits_no_job_stops_nothing(host):
    running(host, *UNTIL_GO)
    for name, advice in {"7": "no job 7", "3-1": "1-3", "nightly": "no job nightly"}.items():
        assert advice in host.refusal("stop", "1", name)
    assert host.states() == ["running"]


def test_the_table_follows_a_job_and_its_text_stays_text(host):
    host.detach("sh", "-c", rf"printf '1%%\r\033]0;title\007 99%%'; {UNTIL_GO[2].partition(';')[2]}")
    eventually(lambda: "99%" in (host.jobs()[0]["last_line"] or ""))
    assert "\x1b" not in host.gpupin("jobs").stdout
    with pexpect.spawn(GPUPIN, ["jobs", "--watch"], env=host.env, timeout=PATIENCE) as terminal:
        terminal.expect("running")
        (host.folder / "go").touch()
        terminal.expect("1 +done")
