"""Each way in which work leaks back to GPU 0 fails without the hooks, and passes with them."""

import pytest

STRICT = ["launch", "--simulate", "8", "--on", "6,7", "--strict"]
PRELUDE = """
import os, threading, torch, gpupin.testing
from concurrent.futures import ThreadPoolExecutor
OWN = int(os.environ["LOCAL_RANK"])
def bare(): return torch.ones(1, device="cuda").device.index
"""
LEAKS = {
    "bare cuda": "assert bare() == torch.ones(1).cuda().device.index == OWN",
    "an unguarded kernel": "gpupin.testing.kernel(torch.neg)(torch.ones(1, device=OWN))",
    "a new thread": "torch.cuda.set_device(OWN); assert ThreadPoolExecutor().submit(bare).result() == OWN",
    "threads that are older than CUDA": """
pools = [ThreadPoolExecutor(1) for _ in range(4)]
gate = threading.Barrier(4)
racers = [pool.submit(lambda: (gate.wait(), bare())[1]) for pool in pools]
assert [racer.result() for racer in racers] + [bare()] == [OWN] * 5
""",
    "a checkpoint": """
torch.cuda.set_device(OWN)
torch.distributed.init_process_group("gloo")
if OWN == 0:
    torch.save([torch.ones(1, device="cuda:0"), torch.ones(1)], "saved.pt")
torch.distributed.barrier()
assert [str(x.device) for x in torch.load("saved.pt")] == [f"cuda:{OWN}", "cpu"]
""",
    "a rewritten mask": "os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'; torch.ones(1, device=OWN)",
}


@pytest.mark.slow
@pytest.mark.parametrize("leak", LEAKS)
def test_leak(host, leak):
    script = host.script(PRELUDE + LEAKS[leak])
    assert "which is not its own" in host.gpupin(*STRICT, "--no-hooks", script, status=1).stderr
    assert "rank 1 touched cuda:1 = GPU 7" in host.gpupin(*STRICT, script).stderr


@pytest.mark.slow
def test_what_the_script_says_itself_wins(host):
    script = """
torch.cuda.set_device(1 - OWN)
assert bare() == ThreadPoolExecutor().submit(bare).result() == 1 - OWN
torch.save(torch.ones(1, device="cuda:0"), f"{OWN}.pt")
assert [str(torch.load(f"{OWN}.pt", map_location=to).device) for to in ("cpu", "cuda:0")] == ["cpu", "cuda:0"]
"""
    host.gpupin(*STRICT[:-1], host.script(PRELUDE + script))


def test_profilers_keep_working_and_a_thread_that_cannot_be_bound_is_reported(host):
    script = """
import cProfile, sys
events = []
plain, profiled = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
plain.submit(int).result()
profiled.submit(sys.setprofile, lambda frame, *_: events.append(frame.f_code.co_name)).result()
def marker(): pass
with cProfile.Profile() as profile:
    assert bare() == OWN
    marker()
profiled.submit(marker).result()
assert any(getattr(entry.code, "co_name", "") == "marker" for entry in profile.getstats())
assert "marker" in events
assert plain.submit(bare).result() == OWN
"""
    assert (
        "is being profiled could not be bound" in host.gpupin(*STRICT, host.script(PRELUDE + script)).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "gpus"),
    [(["run", "--simulate", "8", "--on", "2"], [2]), ([*STRICT, "--isolate"], [6, 7])],
    ids=["run", "isolate"],
)
def test_hard_coded_cuda_0_and_an_unguarded_kernel_run_unedited(host, options, gpus):
    script = host.script("""
        import os, torch, gpupin.testing
        if "RANK" in os.environ:
            torch.distributed.init_process_group("nccl")
        x = gpupin.testing.kernel(torch.neg)(torch.ones(1, device="cuda:0"))
        if "RANK" in os.environ:
            torch.distributed.all_reduce(x)
    """)
    stderr = host.gpupin(*options, script).stderr
    assert stderr.count("touched") == len(gpus)
    assert all(f"touched cuda:0 = GPU {gpu}" in stderr for gpu in gpus)


@pytest.mark.slow
def test_the_store_listens_on_loopback_only(host):
    script = host.script("""
        import os, time, psutil, torch.distributed as dist
        time.sleep(3 * (os.environ["RANK"] == "0"))  # the other rank watches the port, and then leaves it to torch
        dist.init_process_group("gloo")
        print(*{c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"})
        dist.barrier()
    """)
    words = ["launch", "--cpu", "--nproc", "2"]
    assert {"::", "0.0.0.0"} & set(host.gpupin(*words, "--no-hooks", script).stdout.split())
    assert set(host.gpupin(*words, script).stdout.split()) == {"127.0.0.1"}
