"""How the hooks get into a job's Python, and what is said when they do not."""

import sys

import pytest

FENCED = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; print(os.environ['CUDA_VISIBLE_DEVICES'])"
LOST = "runs Python without gpupin's hooks"


def test_they_reach_a_python_without_gpupin_behind_a_shell(host):
    host.call(sys.executable, "-m", "venv", "--without-pip", "bare")
    result = host.gpupin("run", "--on", "6", "sh", "-c", f'true; bare/bin/python -c "{FENCED}"; true')
    assert result.stdout == "6\n"
    assert "warning" not in result.stderr


@pytest.mark.parametrize("ending", ["", "raise ValueError('broken')", "import absent"])
def test_they_chain_to_another_sitecustomize(host, ending):
    host.script(f"print('theirs')\n{ending}", "sitecustomize.py")
    result = host.gpupin("run", "--on", "6", "env", sys.executable, "-c", FENCED, PYTHONPATH=str(host.folder))
    assert result.stdout.split() == ["theirs", "theirs", "6"]  # gpupin's own Python runs it too
    assert result.stderr.count("Error in sitecustomize") == (2 if ending else 0)


def test_they_import_next_to_nothing(host):
    show = [sys.executable, "-c", "import sys; print(*sys.modules)"]
    added = set(host.gpupin("launch", "--gpus", "2", *show).stdout.split()) - set(
        host.call(*show).stdout.split()
    )
    assert {name for name in added if not name.startswith("gpupin")} <= {
        "sitecustomize",
        "atexit",
        "resource",
        "faulthandler",
    }


@pytest.mark.slow
def test_they_do_not_start_cuda(host):
    script = host.script("""
        import threading, torch
        from gpupin.in_job.simulator import driver
        thread = threading.Thread(target=int); thread.start(); thread.join()
        torch.save(torch.ones(1), "x.pt"); torch.load("x.pt")
        assert driver.process.visible is None
    """)
    host.gpupin(
        "launch",
        "--simulate",
        "2",
        "--gpus",
        "2",
        "--independent",
        "sh",
        "-c",
        f"cd $(mktemp -dp .); python {script}",
    )


def test_no_hooks_puts_nothing_there(host):
    script = host.script("import sys; print('gpupin' in sys.modules)")
    result = host.gpupin("launch", "--no-hooks", script)
    assert result.stdout == "False\n"
    assert "warning" not in result.stderr


def test_a_brief_python_that_lost_them_is_reported(host):
    assert LOST in host.gpupin("launch", sys.executable, "-I", "-c", "pass").stderr


def test_a_wrapper_that_replaces_pythonpath_is_reported_and_the_job_goes_on(host):
    host.script("import os\nwhile not os.path.exists('stop'): pass")
    job = host.start("launch", "sh", "-c", "PYTHONPATH=. python script.py; true").expect(f"rank 0 {LOST}")
    (host.folder / "stop").touch()
    assert job.finish() == 0


def test_a_hook_that_cannot_be_installed_is_reported_and_the_job_goes_on(host):
    host.script("", "torch.py")
    result = host.gpupin("launch", "--gpus", "2", host.script("import torch; print('ran')"))
    assert result.stdout == "ran\n" * 2
    assert [result.stderr.count(f"the {name} hook is off") for name in ("bind", "load", "loopback")] == [
        1,
        1,
        1,
    ]


def test_a_handled_traceback_is_not_given_as_the_failure(host):
    script = host.script("""
        import sys, traceback
        try:
            import apex
        except ImportError:
            traceback.print_exc()
        sys.exit("the loss is NaN")
    """)
    assert host.gpupin("launch", script, status=1).stderr.splitlines()[-1].endswith("exit status 1")


@pytest.mark.parametrize(
    ("verb", "mask"), [("run", "0"), ("launch", "5")], ids=["outside", "two ranks on one"]
)
def test_a_python_without_them_is_stopped_if_its_mask_has_left_its_gpus(host, verb, mask):
    wrapper = f"PYTHONPATH=. CUDA_VISIBLE_DEVICES={mask} python -c 'import time, torch; time.sleep(60)'; true"
    stderr = host.gpupin(verb, "--on", "5,6", "sh", "-c", wrapper, status=1).stderr
    assert f"CUDA_VISIBLE_DEVICES={mask}" in stderr
    assert "PYTHONPATH=$PYTHONPATH:" in stderr


def test_strict_cannot_pass_without_the_simulator(host):
    words = ("launch", "--simulate", "1", "--strict", sys.executable, "-I", "-c", "pass")
    assert "--strict checks nothing" in host.gpupin(*words, status=1).stderr


def test_a_helper_without_them_that_uses_no_gpu_stops_nothing(host):
    host.script("import os, time\nwhile not os.path.exists('stop'): time.sleep(0.01)")
    wrapper = "PYTHONPATH=. CUDA_VISIBLE_DEVICES=3 python script.py; true"
    job = host.start("launch", "--simulate", "4", "--strict", "sh", "-c", wrapper).expect(LOST)
    (host.folder / "stop").touch()
    assert job.finish() == 0


def test_torch_compiles_workers_need_no_hooks(host):
    """torch gives them a PYTHONPATH of its own. They only compile kernels."""
    (folder := host.folder / "torch" / "_inductor" / "compile_worker").mkdir(parents=True)
    (folder / "__main__.py").write_text("import time; time.sleep(3)")
    wrapper = f"PYTHONPATH=. python {folder}/__main__.py; true"
    assert LOST not in host.gpupin("launch", "sh", "-c", wrapper).stderr


@pytest.mark.slow
def test_the_real_helpers_of_torch_compile_do_not_stop_a_strict_job(host):
    """The second helper is started as torch starts its autotuner, and its test of the CPU's features."""
    script = host.script("""
        import os, subprocess, sys, time
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
        from torch._inductor.async_compile import AsyncCompile
        from torch._inductor.utils import python_subprocess_env
        AsyncCompile.warm_pool()
        check = "import time, torch; library = '/tmp/torchinductor_me/isa.so'; time.sleep(6)"
        subprocess.run([sys.executable, "-c", check], env=python_subprocess_env(), check=True)
    """)
    assert LOST not in host.gpupin("launch", "--simulate", "1", "--strict", script).stderr
