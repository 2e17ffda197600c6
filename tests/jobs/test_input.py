"""A job never runs on empty input in place of what it was given."""

import pytest

HERE_DOCUMENT = "<<END\nprint(1)\nEND"


@pytest.mark.parametrize("option", ["-d", "--each n=1,2"])
@pytest.mark.parametrize(
    "line",
    [
        "gpupin run {} python - < t.py",
        f"gpupin run {{}} python {HERE_DOCUMENT}",
        "gpupin launch {} env bash -eu",
        f"gpupin run {{}} perl {HERE_DOCUMENT}",
        "gpupin run {} xargs echo < t.py",
    ],
)
def test_stdin_is_refused_where_the_job_would_not_get_it(host, option, line):
    host.script("print(1)", "t.py")
    assert "stdin" in host.call("bash", "-c", line.format(option), status=2).stderr
    assert host.jobs() == []


def test_a_loop_that_reads_stdin_itself_may_detach_jobs(host):
    host.script("a\nb\n", "list")
    loop = "while read x; do gpupin run -d echo $x; done"
    host.call("bash", "-c", f"{loop} < list; cat list | {loop}")
    host.gpupin("wait", "1-4")
    assert [job["last_line"] for job in host.jobs()] == list("abab")


def test_the_runs_of_a_sweep_cannot_share_a_pipe(host):
    said = host.call("bash", "-c", "gpupin run --each n=1,2 grep -c {n} <(seq 2)", status=2).stderr
    assert "only the first run" in said


@pytest.mark.parametrize(
    ("line", "status", "output"),
    [("{} < job.sh", 0, "0\n1\n"), ("cat job.sh | {}", 3, "0\n"), ("{} <(cat job.sh)", 3, "0\n")],
)
def test_a_retry_gets_the_same_input_or_does_not_happen(host, line, status, output):
    host.script("echo $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || exit 3\n", "job.sh")
    assert host.call("bash", "-c", line.format("gpupin run --retries 1 sh"), status=status).stdout == output


def test_a_job_that_was_given_input_is_not_run_again_without_it(host):
    assert host.call("sh", "-c", "gpupin run wc -l < machine.txt").stdout.strip() != "0"
    assert "its input" in host.refusal("rerun", "1")
