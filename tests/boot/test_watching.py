"""Strays, as NVML shows them, and `gpupin stacks`."""

import pytest
from support import idle_gpus

WAIT = ["sh", "-c", "echo rank $RANK pid $$; exec sleep 600"]


def test_a_rank_that_holds_memory_on_anothers_gpu_is_named(host):
    job = host.has(idle_gpus(2)).start("launch", "--gpus", "2", *WAIT).expect("pid", 2)
    first, second = (line.split()[-1] for line in sorted(job.out.splitlines()))
    host.has(f"gpu\nprocess {first} 1GiB\nprocess {second} 300MiB\ngpu\nprocess {second} 1GiB\n")
    job.expect("rank 1 holds 300 MiB on GPU 0 (Fake GPU), which is rank 0's")
    assert job.err.count("holds") == 1
    assert job.poll() is None


@pytest.mark.slow
def test_where_pids_do_not_match_it_says_that_it_cannot_tell(host):
    job = host.has(idle_gpus(2)).start("launch", "--gpus", "2", *WAIT).expect("pid", 2)
    host.has("gpu\nprocess 5000001 1GiB\ngpu\nprocess 5000002 1GiB\n")
    assert "holds" not in job.expect("cannot tell whether ranks stray").err


HANG = """
    import ctypes, os, threading, time
    def in_a_collective():
        print("ready")
        while not os.path.exists("stop"): time.sleep(0.05)
    def in_c_with_the_gil():
        os.mkfifo("fifo")
        print("ready")
        ctypes.PyDLL(None).open(b"fifo", 0)
    def loader():
        time.sleep(600)
    threading.Thread(target=loader, daemon=True).start()
    if os.environ["RANK"] == "1":
        in_c_with_the_gil()
    else:
        in_a_collective()
"""


def test_stacks_shows_the_odd_rank_out_and_the_job_goes_on(host):
    name = f"hang-{host.folder.name}"
    job = host.start("launch", "--gpus", "3", "--run-id", name, host.script(HANG)).expect("ready", 3)
    for _ in range(2):
        _, many, odd = host.gpupin("stacks", name).stdout.split("\n\n")
        assert many.startswith("rank 0 and rank 2:")
        assert many.endswith("in in_a_collective")
        assert odd.startswith("rank 1:")
        assert odd.endswith("line 9 in in_c_with_the_gil\n")
    assert "in loader" in host.gpupin("stacks", name, "--all-threads").stdout
    (host.folder / "stop").touch()
    (host.folder / "fifo").write_text("")
    assert job.finish() == 0


@pytest.mark.parametrize("options", [["--no-hooks"], []], ids=["no hooks", "no Python"])
def test_stacks_signals_no_process_that_has_no_hooks(host, options):
    name = f"bare-{host.folder.name}"
    job = host.start("launch", "--run-id", name, *options, *WAIT).expect("pid")
    assert "no Python process of that job has gpupin's hooks" in host.refusal("stacks", name)
    assert f"gpupin stacks {name}" in host.refusal("stacks", "no-such-job")
    assert job.poll() is None


def test_stacks_does_not_take_another_thread_for_the_main_one(host):
    script = host.script("""
        import threading, time
        for _ in range(120): threading.Thread(target=time.sleep, args=[600]).start()
        print("ready")
    """)
    host.start("launch", "--run-id", name := f"many-{host.folder.name}", script).expect("ready")
    assert "more than 100 threads" in host.gpupin("stacks", name).stdout
