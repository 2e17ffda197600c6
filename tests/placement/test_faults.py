"""Claims and the queue, while files are deleted, GPUs are lost and the driver fails."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from support import eventually, idle_gpus

THREE = "gpu\nuuid GPU-aa\ngpu\nuuid GPU-bb\ngpu\nuuid GPU-cc\n"
PIN = "import gpupin, time; gpupin.pin(); print('holding', flush=True); time.sleep(600)"
EXCLUSIVE_USE = 'mkdir "on$CUDA_VISIBLE_DEVICES" && sleep 0.3 && rmdir "on$CUDA_VISIBLE_DEVICES"'


def delete_files(host):
    for file in host.claims.iterdir():
        file.unlink()


def delete_folder(host):
    shutil.rmtree(host.claims, ignore_errors=True)


def claim_files(host):
    with suppress(FileNotFoundError):
        return sorted(os.listdir(host.claims))


def freeze(job):
    """Stop every process of a job, so that none of them can restore its file."""
    processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    for process in processes:
        process.suspend()
    return processes


def waiter(host, place, *words):
    return host.start("run", "--wait", *words).expect(f"place {place}")


@pytest.mark.slow
@pytest.mark.parametrize("delete", [delete_files, delete_folder])
def test_a_claim_holds_before_its_file_is_restored(host, delete):
    frozen = freeze(host.has("gpu\n").hold("--run-id", "first", "--memory", "10G").expect("holding"))
    try:
        delete(host)
        assert "run first, sharing 10.0 GiB" in host.refusal("run", "--wait-for", "1s", "true")
        assert host.gpus()[0]["state"] == "claimed"
        assert host.mask("--memory", "6G") == "0"
    finally:
        for process in frozen:
            process.resume()


@pytest.mark.slow
@pytest.mark.parametrize("delete", [delete_files, delete_folder])
def test_the_queue_keeps_its_order_and_gets_its_files_back(host, delete):
    holder = host.has("gpu\n").hold().expect("holding")
    waiters = [waiter(host, n, "sh", "-c", f"echo {n} >> order") for n in range(1, 5)]
    before = claim_files(host)
    delete(host)
    waiters.append(waiter(host, 5, "sh", "-c", "echo 5 >> order"))
    eventually(lambda: set(before) < set(claim_files(host)), "the files")
    assert not (host.folder / "order").exists()
    holder.terminate()
    assert [job.finish() for job in waiters] == [0] * 5
    assert (host.folder / "order").read_text().split() == list("12345")
    assert claim_files(host) == []


def test_a_pin_survives_and_restores_its_file(host):
    job = host.has("gpu\n").spawn(sys.executable, "-c", PIN).expect("holding")
    before = claim_files(host)
    delete_folder(host)
    assert "claimed" in host.refusal("run", "true")
    eventually(lambda: claim_files(host) == before, "the file")
    job.kill()
    assert host.mask("--wait") == "0"


def test_a_released_claim_is_gone_although_a_fork_has_its_descriptors(host):
    script = """
        import gpupin, os, subprocess, time
        gpupin.pin(on=0)
        if (child := os.fork()) == 0:
            time.sleep(600)
        gpupin.pin(on=1)
        subprocess.run(["gpupin", "list", "--json"])
        os.kill(child, 9)
    """
    gpus = json.loads(host.has(idle_gpus(2)).python(script).stdout)["gpus"]
    assert [gpu["state"] for gpu in gpus] == ["free", "claimed"]


def test_a_claim_that_a_fork_released_is_not_restored(host):
    host.python("""
        import os
        from gpupin.gpus.placement.acquire import acquire
        from gpupin.gpus.placement.request import Request
        hold = acquire(Request(), os.environ).hold
        if os.fork() == 0:
            hold.release()
            os._exit(0)
        os.wait()
        hold.keep()
        assert hold.released and not os.listdir("claims")
    """)


def test_a_job_inside_a_job_knows_its_own_claim_without_the_file(host):
    assert host.gpupin("run", "--on", "6", "sh", "-c", "rm -r claims; gpupin run echo in").stdout == "in\n"


def test_without_a_folder_waiters_still_take_turns(host):
    host.has(idle_gpus(2)).claims.write_text("a file")
    jobs = [host.start("run", "--wait", "sh", "-c", EXCLUSIVE_USE) for _ in range(8)]
    assert [job.finish() for job in jobs] == [0] * 8
    assert [job.err.count("cannot use the claims folder") for job in jobs] == [1] * 8


@pytest.mark.parametrize(
    ("later", "mask"),
    [
        (THREE.replace("GPU-aa", "GPU-aa\nerror * gpu_lost"), "GPU-cc"),
        ("gpu\nuuid GPU-bb\ngpu\nuuid GPU-cc\n", "1"),
    ],
    ids=["lost", "removed"],
)
def test_a_waiters_mask_comes_from_a_fresh_look(host, later, mask):
    holder = host.has(THREE).hold("--on", "2").expect("holding")
    job = waiter(host, 1, "--on", "2", "printenv", "CUDA_VISIBLE_DEVICES")
    host.has(later)
    holder.terminate()
    assert (job.finish(), job.out) == (0, f"{mask}\n")


@pytest.mark.parametrize("fault", ["init_error unknown\n", "gpu\nerror * timeout\n"])
def test_a_waiter_outlasts_a_passing_error_and_starts_nothing_during_it(host, fault):
    holder = host.has("gpu\n").hold().expect("holding")
    job = waiter(host, 1, "echo", "ran")
    host.has(fault)
    holder.terminate()
    assert job.expect("still waiting").out == ""
    host.has("gpu\n")
    assert (job.finish(), job.out) == (0, "ran\n")


def test_a_wait_that_ends_during_an_error_names_it(host):
    job = host.has("gpu\nprocess 5000001 1GiB\n").start("run", "--wait-for", "3s", "true").expect("place 1")
    host.has("init_error version_mismatch\n")
    assert job.finish() == 125
    assert "differ in version" in job.err.split("after waiting 3s")[1]


@pytest.mark.slow
def test_a_lost_gpu_fails_the_waiters_that_need_it_and_no_others(host):
    holder = host.has(THREE).hold("--gpus", "3").expect("holding")
    hopeless = [waiter(host, 1, "--gpus", "3", "true"), waiter(host, 2, "--on", "0", "true")]
    everything = waiter(host, 3, "--gpus", "all", "printenv", "CUDA_VISIBLE_DEVICES")
    host.has(THREE.replace("GPU-aa", "GPU-aa\nerror * gpu_lost"))
    for job in hopeless:
        assert job.finish() == 125
        assert "can no longer be met" in job.err
        assert "fallen off the bus" in job.err
    everything.expect("leaving out GPU 0")
    holder.terminate()
    assert (everything.finish(), everything.out) == (0, "GPU-bb,GPU-cc\n")


def test_waiters_print_a_line_for_each_place(host):
    host.has("gpu\nprocess 5000001 1GiB\n" * 8)
    first, second = waiter(host, 1, "true"), waiter(host, 2, "true")
    first.send_signal(signal.SIGTERM)
    assert len(second.expect("place 1").err.splitlines()) == 2


def test_a_slow_reader_of_the_output_does_not_keep_the_gpu(host):
    command = ["launch", "sh", "-c", "head -c 100000 /dev/zero; touch done"]
    with host.has("gpu\n").start(*command, stdout=subprocess.PIPE) as job:
        eventually((host.folder / "done").exists)
        assert host.mask("--wait-for", "60s") == "0"
        job.kill()
