import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupin import GpupinError
from gpupin.base.job_info import JobInfo
from gpupin.in_job.boot.fence.rules import fenced

SHOW = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"


def job_info(numbers, rank=None, flags=""):
    uuids = ",".join(f"GPU-{number}a" for number in numbers.split(","))
    place = "" if rank is None else f"rank={rank} local_rank={rank}"
    return JobInfo.decode(f"numbers={numbers} uuids={uuids} flags={flags} {place}")


def result(mask, job):
    try:
        return fenced(mask, job, inherited=False)
    except GpupinError:
        return "stop"


@pytest.mark.parametrize(
    ("job", "outcomes"),
    [
        (
            job_info("6,7"),
            {"": "", "-1": "-1", None: "6,7", "7": "7", "7, 6": "7,6", "GPU-7": "7", "all": "all"},
        ),
        (
            job_info("6,7"),
            {"0": "6", "0,1": "6,7", "1,0": "7,6", "2": "stop", "0,1,2": "stop", "6,0": "stop"},
        ),
        (job_info("6,7"), {"GPU-9": "stop", "GPU-7a,GPU-9": "stop"}),
        (job_info("2,3,4,5"), {"2": "2", "0": "stop", "1": "stop", "0,1,2,3": "2,3,4,5"}),
        (job_info("0"), {"2": "stop", "0": "0"}),
        (job_info("2"), {"2": "2", "0": "2", "0,1": "stop"}),
        (job_info("6,7", flags="by_uuid"), {"7": "GPU-7a", "0": "GPU-6a"}),
        (job_info("1,2", rank=1), {"1": "2", "2": "2", "0,1": "1,2", "0": "stop"}),
        (job_info("6,7", rank=0), {"0": "6", "7": "stop", "7,6": "stop"}),
        (job_info("6,7", rank=1, flags="isolate"), {"0": "7", "1": "7", "0,1": "7", "6,7": "7", "6": "stop"}),
    ],
)
def test_what_a_mask_becomes(job, outcomes):
    assert {mask: result(mask, job) for mask in outcomes} == outcomes


jobs = st.sets(st.integers(0, 7), min_size=1).map(lambda gpus: ",".join(map(str, sorted(gpus))))
masks = st.lists(st.integers(0, 7), min_size=1, max_size=4, unique=True).map(lambda n: ",".join(map(str, n)))


@given(jobs, masks)
def test_a_result_is_inside_the_job_and_passes_unchanged_in_a_child(numbers, mask):
    assert result(numbers, job_info(numbers)) == numbers
    if (found := result(mask, job_info(numbers))) != "stop":
        assert set(found.split(",")) <= set(numbers.split(","))
        assert result(found, job_info(numbers)) == found


@given(jobs)
def test_two_requests_for_different_gpus_never_get_the_same(numbers):
    job = job_info(numbers)
    granted = [
        found for gpu in range(8) if str(gpu) in numbers and (found := result(str(gpu), job)) != "stop"
    ]
    by_place = [found for gpu in range(len(job.numbers)) if (found := result(str(gpu), job)) != "stop"]
    assert len(set(granted)) == len(granted) > 0
    assert len(set(by_place)) == len(by_place)


@given(jobs, masks, st.sampled_from(["", "isolate"]))
def test_no_mask_leaves_a_rank_with_anothers_gpu_alone(numbers, mask, flags):
    for rank, own in enumerate(numbers.split(",")):
        assert result(own, job_info(numbers, rank, flags)) == own
        found = result(mask, job_info(numbers, rank, flags))
        assert found == "stop" or own in found.split(",")


@pytest.mark.parametrize(
    "rewrite",
    [
        "os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'",
        "os.environ.update(CUDA_VISIBLE_DEVICES='0,1', CUDA_DEVICE_ORDER='FASTEST_FIRST')",
        "os.environb[b'CUDA_VISIBLE_DEVICES'] = b'0,1'",
        "os.putenv('CUDA_VISIBLE_DEVICES', '0,1')",
        "del os.environ['CUDA_VISIBLE_DEVICES']",
        "os.environ.clear()",
    ],
)
def test_every_way_of_writing_is_fenced(host, rewrite):
    script = host.script(f"import os; {rewrite}; os.system('echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER')")
    assert host.gpupin("run", "--on", "6,7", script).stdout == "6,7 PCI_BUS_ID\n"


def test_ranks_get_one_line_of_notice(host):
    result = host.gpupin(
        "launch", "--on", "6,7", "env", "CUDA_VISIBLE_DEVICES=0,1", sys.executable, "-c", SHOW
    )
    assert result.stdout == "6,7\n" * 2
    assert result.stderr.count("CUDA_VISIBLE_DEVICES=0,1 is read as GPU 6,7") == 1


def test_a_wrapper_that_asks_for_another_gpu_stops_the_job(host):
    wrapper = host.script(
        f'# CUDA_VISIBLE_DEVICES=1\nexport CUDA_VISIBLE_DEVICES=2\npython -c "{SHOW}"\nsleep 600', "go.sh"
    )
    result = host.gpupin("run", "--on", "6", "bash", wrapper, status=1)
    assert result.stdout == ""
    assert "go.sh:2: export CUDA_VISIBLE_DEVICES=2" in result.stderr
    assert "try: --on 2" in result.stderr


def test_ranks_that_all_ask_for_0_are_told_of_isolate(host):
    script = host.script(f"import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n{SHOW}")
    stderr = host.gpupin("launch", "--on", "6,7", script, status=1).stderr
    assert "script.py:2: os.environ" in stderr
    assert "try: gpupin launch --isolate" in stderr
    assert sorted(host.gpupin("launch", "--on", "6,7", "--isolate", script).stdout.split()) == ["6", "7"]


def test_a_cpu_job_stays_off_the_gpus(host):
    assert (
        host.gpupin("run", "--cpu", "env", "CUDA_VISIBLE_DEVICES=0", sys.executable, "-c", SHOW).stdout
        == "\n"
    )


def test_an_inner_job_or_slurm_step_is_not_held_to_the_outer_fence(host):
    assert (
        host.gpupin("run", "--on", "6,7", "gpupin", "run", "--on", "7", sys.executable, "-c", SHOW).stdout
        == "7\n"
    )
    step = ["env", "SLURM_STEP_ID=3", "CUDA_VISIBLE_DEVICES=4", sys.executable, "-c", SHOW]
    assert host.gpupin("run", "--on", "6", *step).stdout == "4\n"


def test_unsetenv_leaves_the_jobs_mask(host):
    script = host.script(
        "import os; os.unsetenv('CUDA_VISIBLE_DEVICES'); os.system('printenv CUDA_VISIBLE_DEVICES')"
    )
    assert host.gpupin("run", "--on", "6", script).stdout == "6\n"
