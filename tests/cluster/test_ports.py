"""Who can reach a job's ports, and who may join it there."""

import psutil
import pytest
from support import eventually

from gpupin.command.launcher.owner.host import reserve_port

# It prints the addresses on which it and its parent listen.
LISTENERS = """
import os, psutil, torch.distributed as dist
dist.init_process_group("gloo")
family = psutil.Process(), psutil.Process().parent()
print(*{c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"})
dist.barrier()
"""


@pytest.fixture
def port():
    with reserve_port() as reserved:
        yield reserved.getsockname()[1]


def node(host, rank, master, *words):
    options = ["--cpu", "--nodes=2", f"--node-rank={rank}", f"--master={master}"]
    return host.start("launch", *options, *words, env={"GLOO_SOCKET_IFNAME": "lo"})


def listening(job):
    return {c.laddr.ip for c in psutil.Process(job.pid).net_connections() if c.status == "LISTEN"}


@pytest.mark.parametrize("options", [[], ["--retries=1"]])
def test_nodes_of_two_runs_do_not_join(host, port, options):
    jobs = [node(host, n, f"127.0.0.1:{port}", f"--run-id=r{n}", *options, "touch", "ran") for n in (0, 1)]
    assert [job.finish() for job in jobs] == [125, 125]
    assert "this node's run is r0, but a node of the run r1" in jobs[0].err
    assert "this node's run is r1, but a node of the run r0" in jobs[1].err
    assert not (host.folder / "ran").exists()


def test_a_stranger_does_not_end_a_job_that_is_restarting(host, port):
    master, words = f"127.0.0.1:{port}", ["--retries=1", "sh", "-c", "echo started; test -e go || sleep 600"]
    first, lost = (node(host, n, master, "--run-id=ours", *words) for n in (0, 1))
    lost.expect("started").kill()
    first.expect("starting again")
    assert node(host, 1, master, "--run-id=theirs", *words).finish() == 125
    (host.folder / "go").touch()
    assert [node(host, 1, master, "--run-id=ours", *words).finish(), first.finish()] == [0, 0]


@pytest.mark.slow
def test_across_nodes_only_the_masters_address_is_open(host, port):
    script, master = host.script(LISTENERS), f"127.0.0.2:{port}"
    first = node(host, 0, master, script)
    assert eventually(lambda: listening(first)) == {"127.0.0.2"}
    assert [node(host, 1, master, script).finish(), first.finish()] == [0, 0]
    assert set(first.out.split()) == {"127.0.0.2", "127.0.0.1"}  # the store's, and gloo's


def test_a_name_that_means_loopback_on_the_master_gives_way_to_the_address_that_was_reached(host, port):
    """Only on node 0 does the name stand for 127.0.0.1, as a host's own name does in Debian's /etc/hosts."""
    words = ["--run-id=r", "printenv", "MASTER_ADDR"]
    jobs = [node(host, n, f"{name}:{port}", *words) for n, name in enumerate(("127.1", "127.0.0.2"))]
    assert [(job.finish(), job.out) for job in jobs] == [(0, "127.0.0.2\n")] * 2


def test_a_detached_node_returns_before_the_others_have_come(host, port):
    for rank in (0, 1):
        options = ["--cpu", "--nodes=2", f"--node-rank={rank}", f"--master=127.0.0.1:{port}"]
        host.detach(*options, "true", verb="launch")
    host.gpupin("wait", "1-2")


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "torchrun --nproc-per-node={nproc} --master-port={port}",
        "torchrun --standalone",
        "env RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT={port} GLOO_SOCKET_IFNAME=lo python",
    ],
)
def test_on_one_machine_only_loopback_is_open_under_run(host, start):
    result = host.gpupin("run", "--cpu", *start.split(), host.script(LISTENERS))
    assert set(result.stdout.split()) == {"127.0.0.1"}
    assert "hook is off" not in result.stderr
