"""Records and claims that the release 72716bc wrote open whole. `jobs.json` is what its `jobs --all --json` said."""

import fcntl
import json
import os
import re
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpupin.command.records import record
from gpupin.gpus.claims import claim

STORED = Path(__file__).parent / "written-by-72716bc"
JOBS = json.loads((STORED / "jobs.json").read_text())["jobs"]


@pytest.fixture
def records(host):
    shutil.copytree(STORED / "records", host.records)
    os.utime(host.records / "10" / "stop", (JOBS[-1]["ended"],) * 2)  # git keeps no times
    return host.records


@pytest.mark.parametrize("file", sorted(STORED.glob("records/*/job.json")), ids=lambda file: file.parent.name)
def test_no_key_of_a_record_is_lost(file):
    stored = json.loads(file.read_text())
    again = json.loads(record.encode(record.decode(file.read_bytes(), 1)))
    assert {key: again[key] for key in stored} == stored


def test_jobs_and_logs_show_what_that_release_showed(host, records):
    assert [{key: job[key] for key in JOBS[0]} for job in host.jobs()] == JOBS
    assert host.gpupin("logs", "search-1").stdout == (records / "4" / "log").read_text()
    assert "1 done, 1 failed" in host.gpupin("wait", "search", status=1).stderr
    assert host.detach("true") == ["11"]


def test_a_later_version_with_more_keys_is_read(host):
    host.plant(2, json.loads((STORED / "records" / "2" / "job.json").read_text()) | {"version": 9, "new": {}})
    assert {key: host.jobs()[0][key] for key in JOBS[1]} == JOBS[1]


def test_a_failed_run_is_run_again_with_its_values_and_environment(host, records):
    # Move the sweep to this test's folder, and to today.
    for file in records.glob("[34]/*.json"):
        text = re.sub(r"\b\d{10}\.\d+", str(time.time()), file.read_text())
        file.write_text(
            text.replace("/srv/project", "/srv")
            .replace("/srv/nvml", host.env["LD_LIBRARY_PATH"])
            .replace("/srv", str(host.folder))
        )
    (host.folder / "mended").touch()
    assert host.gpupin("rerun", "--failed", "search").stdout == "11\n"
    host.gpupin("wait", "search")
    assert [host.jobs()[-1][key] for key in ("run_id", "last_line")] == ["search-1", "first 0.03"]


def test_claims_and_a_sweeps_ticket_are_read_and_honoured(host):
    shutil.copytree(STORED / "claims", host.claims, copy_function=shutil.copy)
    with ExitStack() as held:
        for file in host.claims.iterdir():
            fcntl.flock(held.enter_context(file.open()), fcntl.LOCK_EX)  # as its job does
            stored, read = json.loads(file.read_text()), claim.decode(file.read_bytes(), "", 0, 0)._asdict()
            keys = stored.keys() - {"version", "fair"}
            assert json.loads(json.dumps({key: read[key] for key in keys})) == {
                key: stored[key] for key in keys
            }
        listed = json.loads(host.has("gpu\ngpu\n").gpupin("list", "--json").stdout)
        assert [[one["run_id"] for one in gpu["claims"]] for gpu in listed["gpus"]] == [
            ["whole"],
            ["sharing"],
        ]
        assert [ticket["runs"] for ticket in listed["queue"]] == [3]
        assert "run sharing, sharing 2.0 GiB" in host.refusal("run", "true")
