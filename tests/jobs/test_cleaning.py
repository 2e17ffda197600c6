"""Nothing of the user's is deleted unasked, no secret stays for good, and root leaves nothing in the way."""

import fcntl
import json
import os
import time

from services import needs
from support import UNTIL_GO


def plant(host, number, days, machine=None, **changes):
    """A job that ended so many days ago."""
    when = time.time() - days * 86400
    record = {
        "version": 1,
        "state": "done",
        "command": ["true"],
        "queued": when,
        "ended": when,
        "logged": True,
    }
    folder = host.plant(number, record | changes, machine)
    (folder / "log").write_text("output\n")
    environment = {**host.env, "TOKEN": "s3cret"}
    start = {"version": 1, "arguments": ["run", "-d", "true"], "folder": "/", "environment": environment}
    (folder / "start.json").write_text(json.dumps(start))


def having(host, name, machine=None):
    return sorted(
        int(file.parent.name)
        for file in (host.records.parent / (machine or host.records.name)).glob(f"*/{name}")
    )


def test_a_start_removes_old_environments_on_every_machine_and_no_log(host):
    for machine in (None, "retired"):
        for number, days in enumerate((400, 31, 29), 1):
            plant(host, number, days, machine)
    host.gpupin("run", "true")
    assert having(host, "log") == having(host, "log", "retired") == [1, 2, 3]
    assert (having(host, "start.json"), having(host, "start.json", "retired")) == ([3, 4], [3])
    assert "removed 30 days after it ended" in host.refusal("rerun", "2")
    assert host.gpupin("logs", "1").stdout.startswith("output\n")
    host.gpupin("wait", host.gpupin("rerun", "3").stdout)


def test_no_log_gives_way_to_many_newer_jobs(host):
    plant(host, 1, 1)
    for number in range(2, 20_002):
        (host.records / str(number)).mkdir()
    host.gpupin("run", "true")
    assert host.log(1) == "output\n"


def test_a_very_long_job_keeps_its_environment_until_30_days_after_its_end(host):
    plant(host, 1, 90, state="running", ended=None)
    plant(host, 2, 80)
    with open(host.records / "lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, 1)  # as its gpupin does
        host.gpupin("jobs")
        assert having(host, "start.json") == [1]
    host.gpupin("jobs")
    assert having(host, "start.json") == []


def test_prune_removes_what_ended_long_enough_ago_and_no_number_comes_twice(host):
    host.detach(*UNTIL_GO)
    plant(host, 2, 9, sweep=2, position=0, state="failed")
    plant(host, 3, 6, sweep=2, position=1)
    plant(host, 4, 8, rerun_of=2)
    plant(host, 5, 8)
    plant(host, 6, 8, state="running", ended=None)
    plant(host, 1, 8, "other")
    plant(host, 2, 8, "other", state="running", ended=None)
    assert "has no unit" in host.refusal("jobs", "--prune", "7", status=2)
    assert "of 2 jobs" in host.gpupin("jobs", "--prune", "7d").stderr
    assert (having(host, "log"), having(host, "log", "other")) == ([1, 2, 3, 4], [1, 2])
    host.gpupin("jobs", "--prune", "0", "--all")
    assert (having(host, "log"), having(host, "log", "other")) == ([1], [2])
    assert host.detach("--cpu", "true") == ["7"]


def test_jobs_says_how_much_disk_they_take_once_that_is_large(host):
    plant(host, 1, 40)
    assert host.gpupin("jobs").stderr == ""
    os.truncate(host.records / "1" / "log", 3 << 30)
    said = host.gpupin("jobs").stderr
    assert "take 3.0 GiB" in said and "--prune 30d" in said
    assert "1 job, which took 3.0 GiB" in host.gpupin("jobs", "--prune", "30d").stderr


def test_root_keeps_its_records_out_of_a_users_home(host):
    needs("unshare", "mount", root=True)
    for name in ("user", "root"):
        (host.folder / name).mkdir()
    os.chown(host.folder / "user", 60001, 60001)
    host.script(f"root:x:0:0::{host.folder}/root:/bin/sh\n", "passwd")
    script = "mount --bind passwd /etc/passwd; gpupin wait $(gpupin run -d true)"
    host.call("unshare", "--mount", "sh", "-ec", script, HOME=str(host.folder / "user"), XDG_STATE_HOME="")
    assert list((host.folder / "user").iterdir()) == []
    assert len(list(host.folder.glob("root/.local/state/gpupin/*/1/log"))) == 1
