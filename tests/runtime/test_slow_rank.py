"""A rank that is done at once strands no slower one, though its connections, and rank 0's store, end with it."""

import pytest
from support import TESTBED, build_library

SIMULATED = ["--simulate", "2", "--gpus", "2"]
SCRIPT = """
import os, torch, torch.distributed as dist, gpupin
{start}
print("through", flush=True)
os._exit(0)
"""
# Whether a gloo rank can get ahead depends on the ports that it draws, so there are several tries.
GROUPS = """
dist.init_process_group({backend!r})
for _ in range(8):
    dist.destroy_process_group(dist.new_group())
"""
ONE_GPU = """
import pytest
dist.init_process_group("nccl")
with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
    dist.all_reduce(torch.ones(1, device="cuda:0"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "start"),
    [
        (["--cpu", "--nproc", "4"], "gpupin.init()"),
        (SIMULATED, GROUPS.format(backend="nccl")),
        (SIMULATED, GROUPS.format(backend="gloo")),
        (SIMULATED, "gpupin.init()"),
        (SIMULATED, ONE_GPU),
    ],
    ids=["init() on the CPU", "NCCL groups", "gloo groups", "a group with a device", "two ranks on one GPU"],
)
def test_a_slow_rank_is_not_left_behind(host, options, start):
    library = build_library(TESTBED / "slow_rank.c", host.folder / "slow_rank.so", "-ldl")
    script = host.script(SCRIPT.format(start=start))
    result = host.gpupin("launch", *options, script, LD_PRELOAD=str(library), SLOW_RANK="1")
    assert result.stdout.count("through") == int(options[-1])


@pytest.mark.slow
def test_a_rank_that_is_slow_to_reach_the_store_still_finds_it(host):
    script = host.script("""
        import os, time, torch.distributed as dist
        from gpupin.in_job.simulator import launch_order
        connect = launch_order.own_client
        launch_order.own_client = lambda store: time.sleep(int(os.environ["RANK"])) or connect(store)
        dist.init_process_group("nccl")
        print("through", flush=True)
        os._exit(0)
    """)
    assert host.gpupin("launch", *SIMULATED, script).stdout.count("through") == 2
