"""Desktops, MPS servers and drivers that cannot tell: idle GPUs are usable, and real jobs still count."""

import pytest
from support import TESTBED, eventually

SLURM_JOB = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "CUDA_VISIBLE_DEVICES": "0"}
GEFORCE = "gpu\nname NVIDIA GeForce RTX 3060\ntotal 12GiB\n"


def machine(name, more=""):
    return (TESTBED / "machines" / f"{name}.txt").read_text() + more


def named(host, name):
    """The pid of a real process with this program name."""
    return host.spawn("bash", "-c", f"exec -a {name} sh -c 'echo up; read line'", stdin=-1).expect("up").pid


def both(pid, size):
    return f"process {pid} {size}\nprocess {pid} {size} graphics\n"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (machine("remote-desktop"), "part of the desktop"),
        (machine("idle-mps"), "MPS server"),
        (machine("wsl"), "WSL"),
        (machine("jetson"), "system's memory"),
        (machine("unified-memory"), "system's memory"),
        (machine("grace-hopper"), "page cache"),
        (GEFORCE + "used 1350MiB\n", "desktop"),
    ],
    ids=["desktop", "mps", "wsl", "jetson", "unified", "gh200", "hidden-desktop"],
)
def test_an_idle_gpu_is_used_and_the_guess_is_told(host, text, reason):
    result = host.has(text).gpupin("run", "printenv", "CUDA_VISIBLE_DEVICES")
    assert (result.stdout, result.stderr.count(reason)) == ("0\n", 1)
    assert host.gpus()[0]["state"] == "free"
    assert reason in host.gpupin("list").stdout


def test_a_guess_about_several_gpus_is_told_once(host):
    said = host.has(machine("grace-hopper") * 2).gpupin("launch", "--gpus", "2", "true").stderr
    assert said.count("page cache") == 1


@pytest.mark.parametrize(
    "text",
    [
        machine("remote-desktop", both(5000009, "900MiB")),
        machine("remote-desktop", "util 60\n"),
        machine("remote-desktop", "used 20GiB\n"),
        machine("remote-desktop", "process 5000009 200MiB\n"),
        machine("remote-desktop", "mode exclusive\n"),
        "gpu\n" + both(5000009, "200MiB"),
        machine("idle-mps", "process 5000009 30MiB mps\n"),
        machine("idle-mps", "used 9GiB\n"),
        machine("idle-mps", "util 80\n"),
        machine("wsl", "process 5000009 ?\n"),
        machine("wsl", "util 95\nprocess 5000009 ? graphics\n"),
        machine("grace-hopper", "util 95\n"),
        machine("unified-memory", "util 95\n"),
        GEFORCE + "used 1350MiB\nutil 40\n",
        GEFORCE + "used 2GiB\n",
        "gpu\nname Tesla T4\ntotal 12GiB\nused 1350MiB\n",
        "gpu\nname NVIDIA H200\ntotal 140GiB\nused 20GiB\n",
    ],
    ids=range(17),
)
def test_a_job_that_renders_or_is_hidden_still_makes_a_gpu_busy(host, text):
    assert "busy" in host.has(text).refusal("run", "true")


@pytest.mark.parametrize(
    ("name", "size", "state"),
    [
        ("/usr/libexec/gnome-remote-desktop-daemon", "504MiB", "free"),
        ("/usr/bin/python3.12", "200MiB", "busy"),
        ("./simulate", "504MiB", "busy"),
    ],
)
def test_a_name_decides_about_a_process_that_computes_and_draws(host, name, size, state):
    host.has(f"gpu\ndisplay 1\nused {size}\n" + both(named(host, name), size))
    assert host.gpus()[0]["state"] == state


def test_a_name_decides_about_a_small_compute_process(host):
    host.has(f"gpu\nprocess {named(host, 'nvidia-cuda-mps-server')} 70MiB\n")
    assert "cannot be sure" not in host.gpupin("run", "true").stderr
    assert "busy" in host.has(f"gpu\nprocess {named(host, 'python')} 30MiB\n").refusal("run", "true")


def test_jobs_can_share_an_exclusive_gpu_through_its_mps_server(host):
    host.has("idle-mps").hold("--memory", "1G").expect("holding")
    assert host.mask("--memory", "1G") == "0"


def test_claims_keep_jobs_apart_where_the_driver_shows_nothing(host):
    host.has("jetson").hold().expect("holding")
    assert "claimed" in host.refusal("run", "true")


def test_force_and_an_allocation_get_past_a_process_that_may_be_an_mps_server(host):
    host.has("gpu\nmode exclusive\nprocess 5000001 300MiB\n")
    assert "--on 0 --force" in host.refusal("run", "--on", "0", "true")
    assert host.mask("--on", "0", "--force") == host.mask(**SLURM_JOB) == "0"


def test_force_and_an_allocation_get_past_the_page_cache(host):
    host.has("grace-hopper").refusal("run", "--memory", "120G", "true")
    assert host.mask("--on", "0", "--force", "--memory", "120G") == "0"
    assert host.mask("--memory", "120G", **SLURM_JOB) == "0"


@pytest.mark.parametrize("screen", ["display 1", "used 300MiB\nprocess 5000001 300MiB graphics"])
def test_among_equal_gpus_the_one_with_the_screen_comes_last(host, screen):
    host.has(f"gpu\n{screen}\ngpu\ngpu\n")
    assert (host.mask(), host.mask("--gpus", "2")) == ("1", "1,2")
    assert host.has(f"gpu\n{screen}\ntotal 48GiB\ngpu\n").mask() == "0"


def test_a_gpu_that_is_surely_idle_beats_a_guess(host):
    assert host.has(machine("grace-hopper", "gpu\n")).mask() == "1"


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--on=6,7", "--on=0 --wait"])
def test_a_job_that_runs_or_waits_leaves_the_other_gpus_asleep(host, options):
    log = host.folder / "opened"
    job = host.start("run", *options.split(), "sleep", "600", env={"FAKE_NVML_OPENED": str(log)})
    job.expect("waiting for" if "--wait" in options else "cuda:0")
    log.write_text("")
    eventually(lambda: len(log.read_text().split()) > (14 if "--wait" in options else 6))
    assert set(log.read_text().split()) == ({"0"} if "--wait" in options else {"6", "7"})


def test_a_mask_may_name_a_mig_instance_in_the_older_form(host):
    whole, _, second = host.has("gpu\nmig 1 0\nmig 5 0\n").gpus()
    assert host.mask(CUDA_VISIBLE_DEVICES=f"MIG-{whole['uuid']}/5/0") == second["uuid"]
