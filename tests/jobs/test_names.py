"""A name means the jobs that its user meant, and `rerun` repeats each as it was, once."""

import shutil

import pytest
from support import UNTIL_GO, eventually


def test_a_name_that_the_user_gave_matches_only_whole(host):
    script = host.script("import time; print('up'); time.sleep(600)")
    host.detach("--run-id=v10", script)
    eventually(lambda: "\nup" in host.log(1))
    for command in ("stop", "wait", "logs", "rerun"):
        assert "no job v1 " in host.refusal(command, "v1")
    assert "is called v1" in host.refusal("stacks", "v1")
    assert host.states() == ["running"]


def test_a_sweep_is_found_beside_one_with_a_longer_name(host):
    host.gpupin("run", "--cpu", "--run-id=exp1", "--each=n=1,2", "true", "{n}")
    host.gpupin("run", "--cpu", "--run-id=exp10", "--each=n=1,2", "false", "{n}", status=1)
    assert "2 done" in host.gpupin("wait", "exp1").stderr


def test_a_generated_id_may_be_shortened(host):
    host.gpupin("run", "true")
    host.gpupin("run", "--cpu", "--each=n=1,2", "false", "{n}", status=1)
    single, run, _ = (job["run_id"] for job in host.jobs())
    host.gpupin("wait", single[:-2])
    assert "2 failed" in host.gpupin("wait", run[:-4], status=1).stderr
    assert "only the start" in host.refusal("wait", run[:-1])


def test_a_name_that_was_used_twice_stops_both_sweeps(host):
    host.has("gpu\n")
    for values in ("1-3", "1-2"):
        host.detach("--run-id=exp", f"--each=n={values}", *UNTIL_GO, "{n}")
    host.gpupin("stop", "exp")
    assert host.states() == ["stopped"] * 5
    host.gpupin("run", "--run-id=exp", "--each=n=1", "true", "{n}")
    host.gpupin("wait", "exp")


@pytest.mark.parametrize("gone", ["1", "2", "3"])
def test_wait_does_not_succeed_for_a_job_whose_record_is_gone(host, gone):
    host.gpupin("run", "--cpu", "--run-id=exp", "--each=n=1-3", "test", "{n}", "!=", gone, status=1)
    shutil.rmtree(host.records / gone)
    for name in ("1-3", "exp"):
        assert "no record of 1 job" in host.gpupin("wait", name, status=1).stderr


def test_rerun_failed_skips_what_is_being_rerun_or_has_been_mended(host):
    script = f"echo {{n}} >> runs; [ -e mended ] || exit 1; {UNTIL_GO[2]}"
    host.gpupin("run", "--each=n=1,2", "sh", "-c", script, status=1)
    assert host.gpupin("rerun", "--failed", "1-2").stdout.split() == ["3", "4"]
    host.gpupin("wait", "3-4", status=1)
    (host.folder / "mended").touch()
    together = [host.start("rerun", "--failed", jobs) for jobs in ("1-4", "1-2", "3-4")]
    assert [job.finish() for job in together] == [0, 0, 0]
    assert sorted("".join(job.out for job in together).split()) == ["5", "6"]
    (host.folder / "go").touch()
    host.gpupin("wait", "5-6")
    again = host.gpupin("rerun", "--failed", "1-6")
    assert again.stdout == "" and "job 1 has been run again, and job 5 is done" in again.stderr
    assert sorted((host.folder / "runs").read_text().split()) == list("111222")


def test_a_named_run_is_never_rerun_beside_itself(host):
    host.gpupin("run", "--run-id=exp", "sh", "-c", f"[ -e mended ] || exit 1; {UNTIL_GO[2]}", status=1)
    (host.folder / "mended").touch()
    host.gpupin("rerun", "1")
    assert "job 2 is still running" in host.refusal("rerun", "1")


@pytest.mark.slow
@pytest.mark.parametrize("option", ["-d", "--each=n=1"])
def test_rerun_has_the_first_environment_and_umask(host, option):
    host.call("sh", "-c", f"umask 077; gpupin run {option} sh -c 'echo $NOTE $(umask)' {{n}}", NOTE="first")
    host.gpupin("wait", "1")
    host.call("sh", "-c", "umask 022; gpupin wait $(gpupin rerun 1)", NOTE="second")
    assert host.jobs()[1]["last_line"] == "first 0077"


def test_rerun_never_imports_from_the_jobs_folder(host):
    for name in ("signal", "json", "gpupin"):
        host.script("open('imported', 'w')", f"{name}.py")
    host.gpupin("run", "true")
    host.gpupin("wait", host.gpupin("rerun", "1").stdout)
    assert not (host.folder / "imported").exists()


def test_verify_leaves_no_jobs(host):
    assert "failed" in host.gpupin("verify", "--cpu", "false", status=None).stdout
    assert host.jobs() == []
