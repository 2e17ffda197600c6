"""`--each`"""

import json
import re
import shutil
import signal

import pytest
from support import UNTIL_GO, eventually, idle_gpus


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--each lr echo", "NAME=VALUES"),
        ("--each lr=0.1, 0.2 echo {lr}", "--each lr=0.1,0.2"),
        ("--each lr=9-0 echo {lr}", "lr=0-9"),
        ("--each rank=1,2 echo {rank}", "another name"),
        ("--each lr=1,2 echo {rl}", "has {rl} and no {lr}"),
        ("--each a=0-999999999999 echo {a}", "at most 10,000"),
        ("--each a=x,y/z --run-id {a} echo {a}", "cannot name a folder"),
        ("--each a=1,11 --each b=2,12 --run-id L{a}{b} echo {a} {b}", "the same id, L112"),
        ("--each a=1,2 --nodes 2 --node-rank 0 --master a:1 echo {a}", "one machine"),
    ],
)
def test_mistakes_start_nothing(host, words, advice):
    assert advice in host.refusal("launch", *words.split(), status=2)
    assert not host.records.exists()


def test_runs_start_in_order_a_failure_fails_the_sweep_and_only_it_is_run_again(host):
    script = "echo {lr} {seed} >> runs; [ {lr}{seed} != 0.10 ] || [ -e mended ]"
    each = ["--each", "lr=0.1,0.03", "--each", "seed=0-1", "--run-id", "search"]
    progress = host.has("gpu\n").gpupin("run", *each, "sh", "-c", script, status=1).stderr
    # The next run may end first, while the failed one is still looking for the cause.
    assert re.search(r"\[\d/4\] job 1 \(lr=0.1 seed=0\) failed", progress), progress
    assert "gpupin rerun --failed 1-4" in progress
    assert "sweep 1-4: 3 done, 1 failed" in host.gpupin("jobs").stdout
    (host.folder / "mended").touch()
    assert host.gpupin("rerun", "--failed", "search").stdout == "5\n"
    host.gpupin("wait", "search")
    assert (host.folder / "runs").read_text() == "0.1 0\n0.1 1\n0.03 0\n0.03 1\n0.1 0\n"
    assert [job["run_id"] for job in host.jobs()] == [f"search-{n}" for n in (0, 1, 2, 3, 0)]


def test_a_long_sweep_is_few_processes_and_any_run_can_be_stopped(host):
    command = ["sh", "-c", f"touch ran{{n}}; {UNTIL_GO[2]}"]
    numbers = host.has(idle_gpus(4)).detach("--gpus=2", "--each=n=1-300", *command, verb="launch")
    assert numbers == [str(n) for n in range(1, 301)]
    eventually(lambda: "waiting for" in host.log(3))
    assert host.states() == ["running"] * 2 + ["waiting"] * 298
    assert json.loads(host.gpupin("list", "--json").stdout)["queue"][0]["runs"] == 298
    assert len(host.processes()) < 25
    assert len(host.gpupin("jobs").stdout.splitlines()) < 30
    host.gpupin("stop", "4-299")
    shutil.rmtree(host.records / "7")
    host.gpupin("stop", "1", "3")
    eventually(lambda: "\non " in host.log(300))
    (host.folder / "go").touch()
    host.gpupin("wait", "2", "300")
    assert [job["id"] for job in host.jobs() if job["started"]] == [1, 2, 300]
    assert sorted(file.name for file in host.folder.glob("ran*")) == ["ran1", "ran2", "ran300"]
    eventually(lambda: not host.processes())
    assert list(host.claims.iterdir()) == []


@pytest.mark.parametrize(("number", "state"), [(signal.SIGINT, "stopped"), (signal.SIGKILL, "lost")])
def test_the_runs_end_with_a_sweep_in_the_foreground(host, number, state):
    sweep = host.has("gpu\n").start("run", "--each", "n=1-3", *UNTIL_GO, "{n}")
    eventually(lambda: "\non " in host.log(1))
    sweep.send_signal(number)
    assert sweep.finish() != 0
    eventually(lambda: not host.processes())
    assert host.states() == [state] * 3


@pytest.mark.parametrize("where", ["--cpu", "--simulate=8"])
def test_runs_that_claim_nothing_go_one_at_a_time(host, where):
    host.gpupin("run", where, "--each", "n=1-3", "sh", "-c", "mkdir alone && sleep 0.1 && rmdir alone", "{n}")
    assert host.states() == ["done"] * 3


@pytest.mark.slow
def test_a_faulty_card_does_not_use_up_the_sweep(host):
    script = host.script("""
        import os, time
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        time.sleep(0.5)
    """)
    host.has(idle_gpus(2)).gpupin("run", "--each", "n=1-8", script, "{n}", status=1)
    assert 1 <= host.states().count("failed") <= 3  # the next in line may have taken the card already


def test_a_dry_run_names_every_run(host):
    result = host.gpupin("run", "--dry-run", "--json", "--each", "n=1,2", "echo", "{n}")
    assert json.loads(result.stdout)["ranks"][0]["command"] == ["echo", "1"]
    assert "echo 2" in result.stderr and host.jobs() == []
