"""Records on full and read-only disks, and damaged ones."""

import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from services import needs
from support import UNTIL_GO, eventually, fill

from gpupin.command.records.record import Record, decode, encode


@pytest.fixture
def small_disk(host):
    needs("mount", root=True)
    with host.small_disk("256k") as disk:
        yield disk


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["No space left", "Read-only"])
def test_without_room_a_foreground_job_runs_and_a_detached_one_is_refused(host, small_disk, trouble):
    if trouble == "Read-only":
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    fill(small_disk)
    result = host.gpupin("run", "echo", "ran")
    assert result.stdout == "ran\n" and trouble in result.stderr
    assert sorted(host.gpupin("run", "--each=n=1,2", "echo", "{n}").stdout.split()) == ["1", "2"]
    for words in ([], ["--each=n=1,2"]):
        assert trouble in host.refusal("run", "-d", *words, "touch", "ran{n}")
    assert host.jobs() == [] and not list(host.folder.glob("ran*")) and not list(host.claims.iterdir())


def test_a_disk_that_fills_up_costs_the_log_but_not_the_job_or_its_ending(host, small_disk):
    host.has("gpu\n").detach("sh", "-c", f"{UNTIL_GO[2]}; seq 100000; touch finished")
    host.detach("true")
    eventually(lambda: "\non 0" in host.log(1))
    fill(small_disk)
    host.gpupin("stop", "2")
    (host.folder / "go").touch()
    assert "No space left" in host.gpupin("wait", "1", status=1).stderr
    assert host.states() == ["failed", "stopped"] and (host.folder / "finished").exists()
    assert "gpupin: job 1 failed" in host.gpupin("logs", "1").stdout


def test_runs_that_can_have_no_log_fail_without_starting_and_can_be_run_again(host, small_disk):
    holder = host.has("gpu\n").hold().expect("holding")
    host.detach("--each=n=1-3", "sh", "-c", "echo {n} >> runs; echo output {n}")
    eventually(lambda: "waiting for" in host.log(2))
    fill(small_disk)
    holder.terminate()
    assert host.gpupin("wait", "2-4", status=1).stderr.count("No space left") == 2
    assert host.states()[1:] == ["done", "failed", "failed"] and "output 1" in host.log(2)
    (small_disk / "filler").unlink()
    assert host.gpupin("rerun", "--failed", "2-4").stdout.split() == ["5", "6"]
    host.gpupin("wait", "5-6")
    assert (host.folder / "runs").read_text().split() == ["1", "2", "3"]


def test_damaged_records_harm_no_other(host):
    junk = [b"", b'{"version": 1, "sta', b"\xff\0" * 99, b"[" * 100_000, [], {"version": 1, "state": "odd"}]
    for number, content in enumerate(junk, 1):
        host.plant(number, content)
    host.plant(
        7, {"version": 1, "state": "done", "command": 5, "gpus": [None], "started": "x", "ended": 1e99}
    )
    (host.records / "8").mkdir()
    os.mkfifo(host.records / "8" / "job.json")
    for name in ("9", "notes.txt"):
        (host.records / name).touch()
    assert host.states() == ["lost"] * 6 + ["done"] + ["lost"] * 2
    assert host.gpupin("jobs").stdout.count("its record is damaged") == 8
    for command in ("logs", "rerun", "stacks", "explain"):
        assert "damaged" in host.refusal(command, "2")
    host.gpupin("stop", "1-9")
    assert host.detach("true") == ["10"]
    host.gpupin("wait", "10")


def test_a_running_job_with_a_damaged_record_can_be_stopped(host):
    host.detach(*UNTIL_GO)
    (host.records / "1" / "job.json").write_text("{")
    assert host.states() == ["running"]
    host.gpupin("stop", "1")
    assert host.states() == ["stopped"]


@pytest.mark.slow
def test_after_a_reboot_a_job_is_lost_and_whoever_has_its_pid_is_left_alone(host):
    host.has("gpu\n").detach(*UNTIL_GO)
    before = json.loads((host.records / "1" / "job.json").read_text())
    host.plant(2, before)  # the same text, but no process has this number's lock
    assert host.states() == ["running", "lost"]
    host.gpupin("stop", "2")
    assert host.states() == ["running", "lost"]


def test_jobs_that_start_together_get_different_numbers(host):
    starts = [host.start("run", "--cpu", "-d", "--each=n=1-3", "true", "{n}") for _ in range(3)]
    starts += [host.start("run", "--cpu", "-d", "true") for _ in range(5)]
    assert [job.finish() for job in starts] == [0] * 8
    assert sorted(int(number) for job in starts for number in job.out.split()) == list(range(1, 15))
    host.gpupin("wait", "1-14")


@pytest.mark.slow
@given(st.lists(st.text(st.characters())), st.text())
def test_any_text_survives_in_a_record(command, error):
    record = Record(1, command=command, gpus=[], error=error)
    assert decode(encode(record), 1) == record


def test_every_field_of_a_record_is_stored():
    assert set(json.loads(encode(Record(1)))) == {"version", *Record._fields} - {"id"}
