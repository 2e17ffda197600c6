"""The CPU in the GPU's place, and masks that come too late."""

import sys

import pytest
from support import ROOT

NO_USE = "the job was given GPUs, but torch cannot use them"
TOO_LATE = "CUDA_VISIBLE_DEVICES was changed after CUDA had read it"
START_CUDA = "import ctypes, os, subprocess, sys, time; ctypes.CDLL('libcuda.so.1').cuInit(0)"
COUNT_GPUS = f"{START_CUDA}; sys.path.append('{ROOT}/tests/stacks/jobs'); import pretend_cuda, torch"


@pytest.fixture
def cpu_build():
    import torch

    if torch.version.cuda:
        pytest.skip("it needs torch's CPU build")


def test_each_way_of_asking_for_a_gpu_is_refused_at_once(host, cpu_build):
    """Each question is asked in a fork, which ends without exit handlers. In a REPL, the refusal is raised."""
    script = host.script("""
        import os, sys, torch
        from torch.cuda import is_available
        def tries():
            try:
                torch.ones(1).cuda()
            except AssertionError:
                pass
        def hides_them():
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            is_available()
        sys.ps1, sys.stderr = ">>>", sys.stdout
        for ask in (int, hides_them, is_available, torch.cuda.device_count, torch.accelerator.is_available, tries):
            if not os.fork():
                for _ in range(2):
                    try:
                        ask()
                    except RuntimeError as error:
                        print(error)
                os._exit(0)
            os.wait()
            print("next")
        os._exit(0)
    """)
    assert [part.count(NO_USE) for part in host.gpupin("run", script).stdout.split("next")] == [
        0,
        0,
        1,
        1,
        1,
        1,
        0,
    ]


def test_a_script_that_would_fall_back_is_stopped_with_the_cause(host, cpu_build):
    script = host.script("""
        import torch
        try:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        finally:
            print("training")
    """)
    stderr = host.refusal("run", "--retries=1", script, status=1)
    assert stderr.count(NO_USE) == 1
    assert all(text in stderr for text in ("is built without CUDA", "at script.py:4", "try: --cpu"))
    assert host.states() == ["failed"]


@pytest.mark.slow
def test_a_torch_that_only_helps_another_library_goes_on(host, cpu_build):
    script = host.script(f"""
        import torch
        torch.manual_seed(0)
        weight = torch.ones(1, requires_grad=True)
        for batch in torch.utils.data.DataLoader([1.0], pin_memory=True):
            (weight * batch).backward()
            torch.optim.Adam([weight]).step()
        compiled = torch.compile(lambda x: x + torch.cuda.is_available(), backend="eager", fullgraph=True)
        {START_CUDA}
        print(torch.cuda.is_available(), compiled(torch.ones(1)).item())
    """)
    assert host.with_cuda_driver().gpupin("run", script).stdout == "False 1.0\n"


def test_a_shell_to_type_in_outlives_the_python_that_is_stopped(host, cpu_build):
    typed = "python -c 'import torch; torch.cuda.is_available()'; echo status $?"
    result = host.gpupin("run", "bash", "--norc", stdin=typed)
    assert result.stdout == "status 1\n" and NO_USE in result.stderr


@pytest.mark.slow
def test_a_script_that_never_asks_is_told_at_its_end_and_one_that_pins_raises(host, cpu_build):
    assert NO_USE in host.gpupin("run", host.script("import torch")).stderr
    pins = "import gpupin; gpupin.pin(); import torch; torch.cuda.is_available()"
    assert NO_USE in host.python(pins, status=1).stderr


# Enough of a CUDA build for this hook. Its runtime finds as many GPUs as FOUND says.
CUDA_BUILD = """
import os, types
__version__, version = "2.9.0", types.SimpleNamespace(cuda=os.environ["BUILT_FOR"])
_C = types.SimpleNamespace(_cuda_getDeviceCount=lambda: int(os.environ["FOUND"]), _cuda_init=lambda: None)
_utils, distributed = None, types.SimpleNamespace(is_available=bool)
"""


@pytest.mark.parametrize(
    ("built_for", "found", "driver", "cause"),
    [
        ("13.0", "0", True, "torch 2.9.0 needs CUDA 13.0, and the driver offers 12.4"),
        ("12.8", "0", False, "the driver's library does not load"),
        ("12.8", "0", True, "the CUDA runtime of torch 2.9.0 finds no GPU"),
        ("12.8", "1", True, None),
    ],
)
def test_a_cuda_build_that_finds_no_gpu_is_told_why(host, built_for, found, driver, cause):
    host.has("cuda 12040\ngpu\n").script(CUDA_BUILD, "torch.py")
    if driver:
        host.with_cuda_driver()
    script = host.script("import torch; torch._C._cuda_getDeviceCount(); torch._C._cuda_init()")
    stderr = host.gpupin("run", script, BUILT_FOR=built_for, FOUND=found, status=1 if cause else 0).stderr
    assert cause in stderr if cause else NO_USE not in stderr


def test_a_late_mask_is_told_with_its_line_while_the_job_runs(host):
    script = host.script(f"{START_CUDA}\nos.environ['CUDA_VISIBLE_DEVICES'] = '7'\ntime.sleep(600)")
    job = host.with_cuda_driver().start("run", "--on", "6,7", script).expect(TOO_LATE)
    assert "at script.py:2: os.environ" in job.expect("keeps the GPUs of '6,7'").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "told"),
    [
        (f"{START_CUDA}; mask('7')", True),
        (f"{START_CUDA}; os.putenv('CUDA_VISIBLE_DEVICES', '1')", True),
        (f"{START_CUDA}; mask('')", True),
        (f"mask('7'); {START_CUDA}", False),
        (f"{START_CUDA}; mask('0,1')", False),
        (f"{COUNT_GPUS}; mask('7'); torch.cuda.init()", True),
        (f"{COUNT_GPUS}; mask('7'); mask('6,7'); torch.cuda.init()", False),
        (f"{COUNT_GPUS}; mask('7'); subprocess.run([sys.executable, '-c', ''])", False),
        (
            f"mask('7'); {START_CUDA}; old = dict(os.environ); os.environ.clear(); os.environ.update(old)",
            False,
        ),
    ],
    ids=[
        "late",
        "putenv",
        "hiding",
        "in time",
        "the same GPUs",
        "used",
        "put back",
        "for a worker",
        "patch.dict",
    ],
)
def test_only_a_mask_that_misses_its_aim_is_told(host, code, told):
    script = host.script(f"import os\ndef mask(text): os.environ['CUDA_VISIBLE_DEVICES'] = text\n{code}")
    assert host.with_cuda_driver().gpupin("run", "--on", "6,7", script).stderr.count(TOO_LATE) == told


def test_a_late_mask_after_pin_is_told_too(host):
    code = f"import gpupin; gpupin.pin(on='6,7'); {START_CUDA}; os.environ['CUDA_VISIBLE_DEVICES'] = '7'"
    assert TOO_LATE in host.with_cuda_driver().python(code).stderr


def test_a_program_that_the_fence_cannot_reach_is_named(host):
    host.script(
        "int cuInit(unsigned); unsigned sleep(unsigned); int main() { cuInit(0); sleep(600); }", "main.c"
    )
    nvml, cuda = host.with_cuda_driver().env["LD_LIBRARY_PATH"].split(":")
    host.call("cc", "-o", "render", "main.c", f"{cuda}/libcuda.so.1", f"{nvml}/libnvidia-ml.so.1")
    job = host.start("run", "--remap", "sh", "-c", f"{sys.executable} -V; CUDA_VISIBLE_DEVICES=0 ./render")
    job.expect("render runs with CUDA_VISIBLE_DEVICES=0, which takes it off the job's GPUs")
