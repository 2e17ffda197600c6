import subprocess

import psutil
import pytest
from support import PATIENCE


def test_stdout_is_the_jobs_alone(host):
    result = host.gpupin("launch", "sh", "-c", r"printf 'a\rb'; echo oops >&2")
    assert result.stdout == "a\nb"  # text mode translates the \r
    assert result.stderr.endswith("oops\n")


def test_ranks_do_not_cut_into_each_others_lines(host):
    script = host.script("import os\nfor _ in range(3000): print(os.environ['RANK'] * 50)")
    lines = host.gpupin("launch", "--gpus", "3", script).stdout.splitlines()
    assert len(lines) == 9000
    # A rank that is descheduled in mid-line for longer than the relay waits may still be cut.
    assert sum(len(set(line)) != 1 or len(line) != 50 for line in lines) < 90


@pytest.mark.parametrize("verb", ["run", "launch"])
def test_merged_streams_keep_their_order(host, verb):
    loop = "for i in $(seq 200); do echo $i; echo $i >&2; done"
    output = host.call("sh", "-c", f"gpupin {verb} --quiet sh -c '{loop}' 2>&1").stdout
    assert output.split() == [str(n // 2 + 1) for n in range(400)]


@pytest.mark.parametrize("verb", ["run", "launch --gpus 2"])
def test_head_ends_the_job_quietly(host, verb):
    result = host.call("bash", "-c", f"gpupin {verb} --quiet yes | head -1; echo ${{PIPESTATUS[0]}}")
    assert (result.stdout, result.stderr) == ("y\n141\n", "")


@pytest.mark.slow
def test_an_endless_line_is_passed_on_as_it_comes(host):
    job = host.start(
        "launch", "--log-dir", "logs", "sh", "-c", "head -c 30000000 /dev/zero; read x", stdin=-1
    )
    job.expect("\0" * 1000, 30_000)
    job.stdin.close()
    assert job.finish() == 1
    assert len(job.err) < 5000


def test_a_reader_that_stalls_does_not_keep_the_job_from_being_killed(host):
    job = host.start("launch", "sh", "-c", "echo up >&2; exec yes", stdout=subprocess.PIPE).expect("up")
    family = psutil.Process(job.pid).children(recursive=True)
    job.kill()
    _, left = psutil.wait_procs(family, timeout=PATIENCE)
    job.stdout.close()
    assert not left


def test_log_dir_keeps_each_ranks_output_and_loses_no_earlier_run(host):
    words = [
        "launch",
        "--on",
        "5,6",
        "--log-dir",
        "a/b",
        "--run-id",
        "x",
        "sh",
        "-c",
        "echo o$RANK; echo e$RANK >&2",
    ]
    assert sorted(host.gpupin(*words).stdout.split()) == ["o0", "o1"]
    host.gpupin(*words)
    log = (host.folder / "a/b/x.rank1.log").read_text()
    assert [log.count(text) for text in ("o1\n", "e1\n", "cuda:1 = GPU 6", "o0")] == [2, 2, 2, 0]


def test_log_dir_is_private(host):
    host.call("sh", "-c", "umask 022; gpupin run --log-dir logs --run-id x echo secret")
    assert [(host.folder / name).stat().st_mode & 0o777 for name in ("logs", "logs/x.log")] == [0o700, 0o600]


def test_a_log_that_cannot_be_written_fails_the_job_only_at_its_end(host):
    (host.folder / "x.log").symlink_to("/dev/full")
    result = host.gpupin("run", "--log-dir", ".", "--run-id", "x", "echo", "ran", status=1)
    assert result.stdout == "ran\n"
    assert "No space left" in result.stderr
    assert "cannot make the log folder" in host.refusal("run", "--log-dir", "machine.txt/x", "true")


@pytest.mark.parametrize("words", ["launch echo hi", "list"])
def test_output_that_cannot_be_written_is_not_lost_silently(host, words):
    said = host.call("sh", "-c", f"gpupin {words} >/dev/full", status=None).stderr
    assert "No space left on device" in said
    assert "Traceback" not in said


def test_lines_stay_whole_in_a_file_though_a_rank_stalls_in_them(host):
    result = host.gpupin("launch", "--gpus", "2", "sh", "-c", "printf rank; sleep 0.1; echo $RANK")
    assert sorted(result.stdout.split()) == ["rank0", "rank1"]
