"""Crashes that really happen, on simulated GPUs, and what gpupin says unasked."""

import json
import sys

import pexpect
import pytest
from support import GPUPIN, PATIENCE

FILL = "blocks = [torch.empty(2**24, device='cuda') for _ in range(99)]"
LARGE_MODEL = "import torch; torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(3))).cuda()"
CRASHES = {
    "out-of-memory": FILL,
    "device-mismatch": "torch.ones(2).cuda() + torch.ones(2)",
    "invalid-device": "torch.ones(2, device='cuda:5')",
    "wrapper-attribute": "torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda()).get_params()",
    "illegal-memory-access": "import gpupin.testing as t; t.kernel(torch.neg)(torch.ones(2, device='cuda:1'))",
    "fork-after-cuda": "x = torch.ones(2).cuda(); L = torch.utils.data.DataLoader; "
    "list(L([1], num_workers=1, collate_fn=lambda _: torch.ones(1).cuda(), multiprocessing_context='fork'))",
    "missing-rank-environment": "torch.distributed.init_process_group('nccl')",
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", CRASHES)
def test_the_explanation_follows_the_traceback_and_the_saved_log_agrees(host, cause):
    script = host.script(f"import torch\n{CRASHES[cause]}")
    log = host.gpupin("run", "--simulate", "4x128MiB", "--on", "2,3", script, status=1).stderr
    assert log.index("Traceback") < log.index(f"gpupin: {cause}: ")
    saved = json.loads(host.gpupin("explain", "--json", stdin=log).stdout)["findings"]
    assert [finding["cause"] for finding in saved] == [cause]


@pytest.mark.slow
def test_a_rank_s_gpu_0_is_its_own_card(host):
    script = host.script(f"import os, torch\nif os.environ['RANK'] == '1': {FILL}")
    log = host.gpupin("launch", "--simulate", "4x128MiB", "--on", "2,3", "--isolate", script, status=1).stderr
    assert '"GPU 0" here is cuda:0 = GPU 3' in log
    assert "/simulator/" not in log
    assert log.splitlines()[-1].startswith("gpupin: rank 1 failed first")


@pytest.mark.slow
def test_on_a_terminal_too_it_says_that_the_batch_is_not_the_cause(host):
    words = ["run", "--quiet", "--simulate", "4x128MiB", "--on", "2", host.script(LARGE_MODEL)]
    with pexpect.spawn(GPUPIN, words, env=host.env, timeout=PATIENCE, encoding="utf-8") as job:
        output = job.read()
    assert '"GPU 0" here is cuda:0 = GPU 2' in output
    assert "while moving the model to the GPU, so a smaller batch cannot help" in output
    assert job.exitstatus == 1


def test_it_names_who_else_holds_the_card(host):
    host.has("gpu\n used 11GiB\n total 16GiB\n process 5000123 11GiB\n")
    script = host.script("raise RuntimeError('CUDA error: out of memory')")
    log = host.gpupin("run", "--on", "0", script, status=1).stderr
    assert "5000123" in log.partition("also on GPU 0: ")[2]


def test_an_error_that_the_job_survived_explains_nothing(host):
    code = "import sys; print('CUDA out of memory, retrying', file=sys.stderr)\nraise KeyError('label')"
    assert "out-of-memory" not in host.gpupin("run", sys.executable, "-c", code, status=1).stderr


@pytest.mark.parametrize("raised", [True, False], ids=["after Python's traceback", "before it"])
def test_an_abort_in_nccls_watchdog_does_not_hide_the_cuda_error(host, raised):
    """The watchdog thread meets the same CUDA error, prints long C++ stacks, and aborts the process."""
    script = host.script(f"""
        import os, sys, traceback
        error = "CUDA error: device-side assert triggered"
        try:
            raise RuntimeError(error)
        except RuntimeError:
            if {raised}:
                traceback.print_exc()
        print("terminate called after throwing an instance of 'c10::DistBackendError'", file=sys.stderr)
        print("  what():  Process group watchdog thread terminated with exception:", error, file=sys.stderr)
        for number in range(45):
            print(f"frame #{{number}}: <unknown function> + 0x7a1 (0x7f00 in libtorch_cuda.so)", file=sys.stderr)
        os.abort()
    """)
    stderr = host.gpupin("launch", script, status=134).stderr
    assert "gpupin: device-assert:" in stderr
    assert stderr.endswith("RuntimeError: CUDA error: device-side assert triggered\n") == raised


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "ending"),
    [
        ("raise KeyError('label')", "KeyError: 'label'"),
        ("os.kill(os.getpid(), 9)", "torchrun's rank 1 ended with signal 9"),
    ],
)
def test_a_nested_torchrun_ends_with_its_worker_s_error(host, failure, ending):
    script = host.script(f"import os, time\nif os.environ['RANK'] == '1': {failure}\ntime.sleep(600)")
    stderr = host.gpupin("run", "--on", "2,3", *TORCHRUN, script, status=1).stderr
    assert "ChildFailedError" in stderr
    assert stderr.splitlines()[-1].endswith(ending)


@pytest.mark.slow
def test_on_a_terminal_too_a_nested_torchrun_ends_with_its_worker_s_error(host):
    words = ["run", "--on", "2,3", *TORCHRUN, host.script("raise KeyError('label')")]
    with pexpect.spawn(GPUPIN, words, env=host.env, timeout=PATIENCE, encoding="utf-8") as job:
        assert job.read().splitlines()[-1].endswith("KeyError: 'label'")


@pytest.mark.slow
def test_the_installed_torch_s_own_words_for_misused_wrappers(host):
    code = """
        import json, torch, traceback
        from torch.nn.parallel import DataParallel, DistributedDataParallel as DDP
        from torch.utils.checkpoint import checkpoint
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        layer, x = torch.nn.Linear(2, 2), torch.ones(2, 2, requires_grad=True)
        class Twice(torch.nn.Sequential):
            def forward(self, x):
                return checkpoint(self[0], checkpoint(self[0], x, use_reentrant=True), use_reentrant=True)
        twice = DDP(Twice(layer), find_unused_parameters=True)
        for step in (
            lambda: layer.load_state_dict(DataParallel(layer).state_dict()),
            lambda: DataParallel(layer).load_state_dict(layer.state_dict()),
            lambda: DataParallel(layer).load_state_dict(DataParallel(Twice(layer)).state_dict()),
            lambda: twice(x).sum().backward(),
        ):
            try:
                step()
            except RuntimeError:
                print(json.dumps(traceback.format_exc()))
    """
    logs = map(json.loads, host.python(code).stdout.splitlines())
    named = [host.gpupin("explain", stdin=log).stdout.partition(":")[0].strip() for log in logs]
    assert named == [
        "wrapper-prefix",
        "wrapper-prefix",
        "no known GPU problem shows in this log",
        "ddp-misuse",
    ]
