import os
import sys

import pytest

START_CUDA = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"


def test_pin_chooses_and_claims_until_the_process_ends(host):
    script = host.script("""
        import os, sys, gpupin
        (gpu,) = gpupin.pin()
        print(gpu.device, gpu.index, os.environ["CUDA_VISIBLE_DEVICES"], "pinned", flush=True)
        sys.stdin.read()
    """)
    job = host.spawn(sys.executable, script, stdin=-1).expect("pinned")
    assert job.out == "cuda:0 2 2 pinned\n"
    assert host.mask() == "5"
    job.stdin.close()
    assert job.finish() == 0
    assert os.listdir(host.claims) == []


def test_another_request_chooses_anew_within_the_first_grant(host):
    result = host.python(
        """
        import os, gpupin
        def show(gpus): print([gpu.index for gpu in gpus], len(os.listdir("claims")))
        show(gpupin.pin(on=6))
        show(gpupin.pin(gpus=2))
        try:
            gpupin.pin(on=2)
        except gpupin.GpupinError as error:
            print(error.summary, os.environ["CUDA_VISIBLE_DEVICES"])
        """,
        CUDA_VISIBLE_DEVICES="5,6",
    )
    assert result.stdout.splitlines() == [
        "[6] 1",
        "[5, 6] 1",
        "GPU 2 (Tesla V100-SXM2-32GB) is outside the grant 5,6",
    ]


def test_after_cuda_has_started_only_the_same_request_passes(host):
    result = host.with_cuda_driver().python(
        f"""
        import gpupin
        first = gpupin.pin()
        {START_CUDA}
        print(gpupin.pin(wait=True) == first)
        gpupin.pin(on=6)
        """,
        status=1,
    )
    assert result.stdout == "True\n"
    assert "pin() came too late" in result.stderr


@pytest.mark.slow
def test_a_driver_that_is_loaded_but_not_started_is_not_too_late(host):
    host.with_cuda_driver()
    assert "GPU 2" in host.python("import ctypes, gpupin; ctypes.CDLL('libcuda.so.1'); gpupin.pin()").stderr
    assert "too late" in host.python(f"{START_CUDA}; import gpupin; gpupin.pin()", status=1).stderr


@pytest.mark.slow
def test_workers_that_run_the_script_again_inherit_the_pin(host):
    result = host.python("""
        import multiprocessing, gpupin
        gpus = gpupin.pin(gpus=2)
        def indices(_): return [gpu.index for gpu in gpus]
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(3) as pool:
                print(pool.map(indices, range(3)))
    """)
    assert result.stdout == "[[5, 6], [5, 6], [5, 6]]\n"


def test_a_pinned_notebook_does_not_block_its_own_jobs(host):
    result = host.has("gpu\n").python("import os, gpupin; gpupin.pin(); os.system('gpupin run echo ran')")
    assert result.stdout == "ran\n"


def test_in_a_job_pin_keeps_to_what_the_job_was_given(host):
    script = host.script("import gpupin; print([(gpu.device, gpu.index) for gpu in gpupin.pin()])")
    lines = host.gpupin("launch", "--gpus", "2", script).stdout.splitlines()
    assert sorted(lines) == ["[('cuda:0', 5)]", "[('cuda:1', 6)]"]
    assert host.gpupin("run", "--on", "3", script).stdout == "[('cuda:0', 3)]\n"
    assert host.gpupin("run", "--cpu", script).stdout == "[]\n"


def test_pin_inside_a_share_leaves_it_a_share(host):
    script = host.script("import gpupin, time; gpupin.pin(); print('pinned', flush=True); time.sleep(600)")
    host.start("run", "--on", "2", "--memory", "4G", script).expect("pinned")
    assert host.mask("--on", "2", "--memory", "4G") == "2"


def test_processes_that_wait_for_more_do_not_keep_what_the_other_needs(host):
    script = host.script("""
        import gpupin, sys
        gpupin.pin()
        print("pinned", flush=True)
        sys.stdin.read()
        gpupin.pin(gpus=3, wait=20)
    """)
    jobs = [host.spawn(sys.executable, script, stdin=-1).expect("pinned") for _ in range(2)]
    for job in jobs:
        job.stdin.close()
    assert [job.finish() for job in jobs] == [0, 0]


def test_a_later_mask_stays_inside_the_pinned_gpus(host):
    script = """
        import os, gpupin
        for number in (5, 6):
            gpupin.pin(on=number, memory=1 << 30)
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            print(os.environ["CUDA_VISIBLE_DEVICES"])
        os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    """
    result = host.python(script, status=1)
    assert result.stdout == "5\n6\n"
    assert "reaches outside the job's GPUs" in result.stderr


def test_the_mask_from_before_may_be_put_back(host):
    script = """
        import os, gpupin, unittest.mock
        with unittest.mock.patch.dict(os.environ):
            gpupin.pin()
        print(os.environ["CUDA_VISIBLE_DEVICES"])
    """
    assert host.python(script, CUDA_VISIBLE_DEVICES="5,6").stdout == "5\n"
