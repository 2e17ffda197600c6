"""A job that meets a limit of the machine says so, and loses nothing in silence."""

import sys

import pytest
from support import GPUPIN

TWO_RANKS = ["launch", "--on", "5,6"]


@pytest.mark.parametrize("verb", ["run", "launch"])
def test_output_that_cannot_be_written_is_a_failure(host, verb):
    assert host.call("sh", "-c", f"gpupin {verb} echo result >/dev/full 2>&1", status=None).returncode != 0


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["-n 12", "-n 16", "-n 20", "-v 100000 -s 60000"])
def test_too_few_descriptors_or_too_little_memory_give_a_message(host, limit):
    result = host.call("bash", "-c", f"ulimit {limit}; exec gpupin launch --gpus all true", status=None)
    assert result.returncode in (125, 126)
    assert "Traceback" not in result.stderr
    assert "ulimit" in result.stderr


def test_more_than_1024_open_descriptors_are_no_trouble(host):
    host.python(f"""
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        for _ in range(1100):
            os.dup2(0, os.dup(0))
        os.execv({GPUPIN!r}, ["gpupin", "launch", "sleep", "0.1"])
    """)


@pytest.mark.parametrize(
    "command",
    [
        ["python"],
        ["python", "-u", "-", "x"],
        ["python", "-W", "ignore"],
        ["bash", "-s", "x"],
        ["sh", "/dev/stdin"],
    ],
    ids=" ".join,
)
def test_a_program_on_stdin_would_reach_only_one_rank(host, command):
    assert "reads its program from stdin" in host.refusal(*TWO_RANKS, *command, status=2, stdin="1")


def test_one_rank_may_read_its_program_from_stdin_and_all_may_read_data(host):
    assert host.gpupin("launch", sys.executable, "-", stdin="print(1)").stdout == "1\n"
    assert host.gpupin(*TWO_RANKS, "bash", "-ec", "cat", "-", stdin="data\n").stdout == "data\n"
    assert host.gpupin(*TWO_RANKS, sys.executable, "--version").stdout.count("Python") == 2


def test_the_summary_shows_what_a_placeholder_became(host):
    stderr = host.gpupin(*TWO_RANKS, "true", "--out=r{rank}", "plain").stderr
    assert "  rank 1: --out=r{rank} becomes --out=r1\n" in stderr
    assert "plain" not in stderr


def test_a_name_that_the_locale_cannot_show_is_escaped(host):
    host.has("gpu\n name Über GPU\n")
    assert "ber GPU" in host.gpupin("list", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0").stdout
