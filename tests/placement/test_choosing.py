import os
import re
import shlex

import pytest


@pytest.mark.parametrize(
    ("machine", "mask"),
    [
        ("eight-v100", "2"),
        ("two-a4000", "1"),
        ("mixed", "2"),
        ("unified-memory", "0"),
        ("lost-gpu", "GPU-c7a2ea20-b2f1-4c94-2e05-319acb5c7427"),
        ("a100-mig", "GPU-c6f87718-6d76-b07e-881e-d162ae2eb154"),
    ],
)
def test_the_default_is_the_best_idle_gpu(host, machine, mask):
    assert host.has(machine).mask() == mask


@pytest.mark.parametrize(
    ("gpu", "state"),
    [
        ("total 10000MiB\nused 1000MiB", "free"),
        ("total 10000MiB\nused 1001MiB", "busy"),
        ("used 10MiB\nprocess 5000001 10MiB", "busy"),
        ("used 10MiB\nprocess 5000001 10MiB mps", "busy"),
        ("used 4GiB\nprocess 5000001 4GiB graphics", "free"),
        ("used 8GiB\nprocess 5000001 1GiB graphics", "busy"),
        (f"used 8GiB\nprocess {os.getpid()} 8GiB", "free"),
        (f"used 8GiB\nprocess {os.getpid()} 8GiB\nmode exclusive", "busy"),
        ("error MemoryInfo unknown\nerror RunningProcesses unknown", "busy"),
        ("error MemoryInfo gpu_lost", "unavailable"),
        ("mode prohibited", "unavailable"),
    ],
    ids=range(11),
)
def test_what_idle_means(host, gpu, state):
    assert host.has(f"gpu\n{gpu}\n").gpus()[0]["state"] == state
    assert host.gpupin("run", "true", status=None).returncode == (0 if state == "free" else 125)


def test_several_gpus_have_the_best_links(host):
    assert host.mask("--gpus", "2") == "5,6"  # two NVLinks, where 2 and 6 have one


def test_many_gpus_are_kept_under_one_bridge(host):
    host.has("".join(f"gpu\ntopo {n % 2} {n % 2} {n}\n" for n in range(16)))
    assert host.mask("--gpus", "8") == "0,2,4,6,8,10,12,14"


def test_several_gpus_are_of_one_model_where_possible(host):
    host.has("gpu\nname Big\ntotal 80GiB\ngpu\nname Small\ngpu\nname Small\n")
    assert host.mask() == "0"
    assert host.mask("--gpus", "2") == "1,2"
    assert "different models" in host.gpupin("run", "--gpus", "3", "true").stderr


def test_on_takes_busy_gpus_and_names_the_holder(host):
    result = host.gpupin("run", "--on", "3,1", "printenv", "CUDA_VISIBLE_DEVICES")
    assert result.stdout == "3,1\n"
    assert re.search(r"taking GPU 3 .*busy.*pid 5000203, 20.0 GiB", result.stderr)


def test_on_with_gpus_is_a_pool(host):
    assert host.mask("--on", "3-7", "--gpus", "1") == "5"


@pytest.mark.parametrize("everything", ["all", "-1"])
def test_all_takes_busy_gpus_but_no_lost_one(host, everything):
    result = host.has("lost-gpu").gpupin("run", "--gpus", everything, "printenv", "CUDA_VISIBLE_DEVICES")
    assert [uuid[:8] for uuid in result.stdout.split(",")] == ["GPU-ec66", "GPU-c7a2"]
    assert "leaving out GPU 1: lost" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "options", "reason"),
    [
        ("lost-gpu", "--on 1", "fallen off the bus"),
        ("lost-gpu", "--on 1 --force", "fallen off the bus"),
        ("lost-gpu", "--gpus 3 --wait", "only 2 GPUs"),
        ("no-permission", "--on 0", "no permission"),
        ("no-permission", "", "its processes cannot be listed"),
        ("gpu\nmode prohibited\n", "--on 0", "prohibited"),
        ("gpu\nmode exclusive\nprocess 5000001 1GiB\n", "--on 0", "pid 5000001"),
        ("eight-v100", "--on 8", "there is no GPU 8"),
        ("eight-v100", "--on GPU-0", "fits 2 GPUs"),
        ("eight-v100", "--memory 40G --wait", "at most 32501 MiB"),
        ("eight-v100", "--memory 32G --wait", "--memory 31GiB"),
        ("eight-v100", "--on 3 --memory 20G", "11.7 GiB free"),
        ("unified-memory", "--memory 1G", "memory cannot be read"),
        ("a100-mig", "--on 0", "--on 0:0"),
        ("a100-mig", "--gpus 2", "--isolate"),
    ],
)
def test_refusals(host, machine, options, reason):
    assert reason in host.has(machine).refusal("run", *options.split(), "echo", "ran")


def test_a_refusal_shows_both_sides_and_its_advice_works(host):
    refusal = host.refusal("run", "--gpus", "4", "true")
    assert "asked for 4 GPUs, but only 3 are idle" in refusal
    assert "pid 5000204" in refusal
    advice = re.findall(r"try: (--\S+ \S*[^,\s](?: --force)?)", refusal.replace("--wait,", ""))
    assert [line.split()[0] for line in advice] == ["--gpus", "--memory", "--on"]
    for line in advice:
        assert (
            host.mask("--gpus", "4", *shlex.split(line)) if "--on" not in line else host.mask(*line.split())
        )


def test_mig_instances_are_taken_by_uuid(host):
    host.has("a100-mig")
    assert host.mask("--on", "0:1") == "MIG-18f135d2-5f55-7203-3018-50c5a38fd547"
    assert host.mask(CUDA_VISIBLE_DEVICES="MIG-907a") == "MIG-907a70c3-1012-f037-b64c-e4228c38fb29"
    ranks = host.plan("launch", "--gpus", "2", "--isolate", "true")["ranks"]
    assert [rank["env"]["CUDA_VISIBLE_DEVICES"][:8] for rank in ranks] == ["MIG-907a", "MIG-7f15"]


def test_memory_shares_a_busy_gpu(host):
    assert host.mask("--memory", "20G", CUDA_VISIBLE_DEVICES="0,3,7") == "7"


def test_a_refusal_names_the_mask_that_hides_idle_gpus(host):
    assert "CUDA_VISIBLE_DEVICES=3 grants GPU 3" in host.refusal("run", "true", CUDA_VISIBLE_DEVICES="3")
