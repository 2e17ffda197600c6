"""`gpupin.launch()` reads a job's outcome as data."""

import re
import sys

import psutil
import pytest
from services import run_cell
from support import PATIENCE, ROOT, alive, eventually

CATCH = """
import os, signal, gpupin
def die_of_sigpipe():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGPIPE)
def leave_the_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"
try:
    gpupin.launch({call})
except gpupin.GpupinError as error:
    print(error.status, error.summary, *error.fixes, sep="\\n")
"""


@pytest.mark.parametrize(
    ("call", "status", "summary", "fix"),
    [
        ("die_of_sigpipe, quiet=True", 141, "killed by SIGPIPE", None),
        ("int, gpus=9", 125, "asked for 9 GPUs", "--gpus 8"),
        ("int, gpus=0", 2, "--gpus is a count", "--on 0, for GPU 0"),
        (
            "leave_the_gpus, on=6",
            1,
            "reaches outside the job's GPUs",
            "--on 3, to give the job what it asks for",
        ),
    ],
    ids=["SIGPIPE", "a refusal", "bad usage", "a hook's stop"],
)
def test_an_error_keeps_its_parts(host, call, status, summary, fix):
    lines = host.python(CATCH.format(call=call)).stdout.splitlines()
    assert int(lines[0]) == status
    assert summary in lines[1]
    assert lines[2:3] == ([fix] if fix else [])


def test_it_takes_every_option_of_the_command_that_starts_a_job(host):
    result = host.python(
        "import gpupin; print(gpupin.launch(int, peer_timeout=5, nodes=1, guard=['a', 'b']))"
    )
    assert result.stdout == "[0]\n"
    assert "no option dry_run=" in host.python(CATCH.format(call="int, dry_run=True")).stdout


@pytest.mark.slow
def test_the_notebook_in_a_real_kernel(host, kernel):
    import nbformat

    manager, client = kernel
    cells = [cell.source for cell in nbformat.read(ROOT / "examples" / "notebook.ipynb", 4).cells[1:]]
    errors, outputs = zip(*(run_cell(client, cell) for cell in cells), strict=True)
    assert errors == (None,) * 3, outputs
    assert "rank 1 trained on cuda:1" in outputs[-1]
    assert "[(3.0, 'cpu'), (3.0, 'cpu')]" in outputs[-1]

    run_cell(client, "def fail():\n    job = gpupin.init()\n    {0: 'a'}[job.rank]\n    job.barrier()")
    error, output = run_cell(client, "gpupin.launch(fail, gpus=2)")
    assert error == "KeyError"
    assert re.search(r"GpupinError: rank 1 failed first(.|\n)*\{0: 'a'\}\[job.rank\]", output), output
    assert "only 2 GPUs" in run_cell(client, "gpupin.launch(fail, gpus=3)")[1].rpartition("GpupinError")[2]

    wait = "def wait():\n    import os, time\n    open(f'pid{os.getpid()}', 'w'); time.sleep(600)\n"
    client.execute(f"{wait}gpupin.launch(wait, gpus=2)")
    eventually(lambda: len(list(host.folder.glob("pid*"))) == 2)
    family = psutil.Process(manager.provisioner.pid).children(recursive=True)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=PATIENCE)["content"]["ename"] == "KeyboardInterrupt"
    assert not any(alive(int(file.name[3:])) for file in host.folder.glob("pid*"))
    eventually(lambda: not any(alive(process.pid) for process in family))


@pytest.mark.slow
def test_inside_a_rank_launch_is_that_rank(host):
    script = host.script("import gpupin; print(gpupin.launch(lambda: gpupin.init().rank, gpus=8))")
    assert host.gpupin("launch", "--cpu", "--nproc", "2", script).stdout == "[0, 1]\n" * 2


@pytest.mark.parametrize("simulate", [None, 3], ids=["claimed", "simulated"])
def test_optunas_trials_get_a_gpu_each(host, simulate):
    """The first three trials wait for each other, so they must run at once. The fourth has to queue."""
    result = host.python(f"""
        import glob, os, time, gpupin, optuna
        def train(number):
            gpu = os.environ["CUDA_VISIBLE_DEVICES"]
            open(f"{{gpu}}.busy", "x"), open(f"{{number}}.started", "x")
            while len(glob.glob("*.started")) < 3: time.sleep(0.05)
            os.remove(f"{{gpu}}.busy")
            return int(gpu)
        study = optuna.create_study()
        study.optimize(lambda trial: gpupin.launch(train, trial.number, wait=True, simulate={simulate})[0], 6, n_jobs=4)
        print(sorted({{int(trial.value) for trial in study.trials}}), len(study.trials))
    """)
    assert result.stdout == f"{[0, 1, 2] if simulate else [2, 5, 6]} 6\n"


def test_the_job_of_a_thread_dies_with_its_process(host):
    script = host.script("""
        import gpupin, os, threading, time
        def wait():
            print("pid", os.getpid())
            time.sleep(600)
        threading.Thread(target=gpupin.launch, args=[wait]).start()
    """)
    job = host.spawn(sys.executable, script).expect("pid").expect("\n", 3)
    job.kill()
    eventually(lambda: not alive(int(job.out.split()[1])))
