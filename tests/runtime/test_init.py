import json
import os
import random
import sys
import time

import numpy
import pytest
from support import SCRIPTS

import gpupin
from gpupin.command.launcher.owner.host import reserve_port
from gpupin.gpus.cluster.hostlist import first_host
from gpupin.gpus.cluster.schedulers.slurm import Slurm

two_ranks = pytest.mark.gpus(2, ranks=2, strict=True)

DESCRIBE = """
    import json, torch, gpupin
    job = gpupin.init(timeout=60)
    total = torch.ones(1, device=job.device)
    if job.world_size > 1:
        torch.distributed.all_reduce(total)
    with job.main_first():
        pass
    job.barrier()
    facts = [job.rank, job.local_rank, job.is_main, str(job.device), total.item(), job.run_id]
    print(json.dumps(facts) + "\\n", end="")
"""


def gathered(value):
    import torch.distributed as dist

    dist.all_gather_object(values := [None, None], value)
    return values


def two_described(output):
    first, second = sorted(map(json.loads, output.splitlines()))
    assert first.pop() == second.pop()
    return first, second


@two_ranks
def test_it_binds_and_joins_and_may_be_called_twice():
    import torch

    job = gpupin.init()
    assert (job.rank, job.world_size, job.run_id) == (int(os.environ["RANK"]), 2, os.environ["GPUPIN_RUN_ID"])
    assert job.device == torch.device("cuda", job.local_rank) == torch.ones(1).cuda().device
    assert gpupin.init() is job
    job.barrier()
    assert gathered(job.is_main) == [True, False]


@two_ranks
def test_it_adopts_a_group_that_exists():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    job = gpupin.init()
    assert (job.rank, job.device.index, dist.get_backend()) == (dist.get_rank(), dist.get_rank(), "gloo")


@two_ranks
def test_seeds_agree_until_each_rank_takes_its_own():
    import torch

    def draws():
        return [
            random.random(),
            numpy.random.rand(),
            torch.rand(1).item(),
            torch.rand(1, device="cuda").item(),
        ]

    job = gpupin.init(seed=7)
    first, second = gathered(draws())
    assert first == second
    seed = job.seed_per_rank()
    first, second = gathered(draws())
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert job.seed_per_rank() == seed


@two_ranks
def test_main_goes_first_and_its_failure_reaches_the_others(tmp_path):
    job = gpupin.init()
    with job.main_first():
        if job.is_main:
            time.sleep(0.3)
            (tmp_path / "data").touch()
        assert (tmp_path / "data").exists()
    with pytest.raises(OSError if job.is_main else gpupin.GpupinError), job.main_first():
        raise OSError("no network")
    job.barrier()


@pytest.mark.parametrize(
    ("env", "device"), [({"CUDA_VISIBLE_DEVICES": ""}, "cpu"), ({"GPUPIN_SIMULATE": "1"}, "cuda:0")]
)
def test_alone(host, env, device):
    assert json.loads(host.python(DESCRIBE, **env).stdout)[:5] == [0, 0, True, device, 1]


@pytest.mark.slow
def test_under_torchrun(host):
    torchrun = [SCRIPTS / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = host.call(*torchrun, host.script(DESCRIBE), GPUPIN_SIMULATE="2").stdout
    assert two_described(output) == ([0, 0, True, "cuda:0", 2], [1, 1, False, "cuda:1", 2])


def srun_variables(task):
    return {
        "SLURM_JOB_ID": "81",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_NODEID": "0",
        "SLURM_PROCID": str(task),
        "SLURM_LOCALID": str(task),
        "SLURM_STEP_TASKS_PER_NODE": "2",
        "SLURM_STEP_NODELIST": "localhost",
    }


@pytest.mark.slow
@pytest.mark.parametrize(("masks", "device"), [(["6,7", "6,7"], "cuda:1"), (["6", "7"], "cuda:0")])
def test_with_sruns_variables(host, masks, device):
    script = host.script(DESCRIBE)
    with reserve_port() as port:
        common = {"GPUPIN_SIMULATE": "8", "MASTER_PORT": str(port.getsockname()[1])}
        envs = [{**common, **srun_variables(n), "CUDA_VISIBLE_DEVICES": mask} for n, mask in enumerate(masks)]
        tasks = [host.spawn(sys.executable, script, env=env) for env in envs]
        assert [task.finish() for task in tasks] == [0, 0], tasks[0].err
    assert two_described(tasks[0].out + tasks[1].out)[1] == [1, 1, False, device, 2]
    assert "= GPU 7" in tasks[1].err


def test_a_batch_script_is_no_rank_and_the_master_is_the_steps_first_host():
    assert Slurm({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}).task() is None
    assert Slurm({**srun_variables(0), "SLURM_STEP_ID": "4294967290"}).task() is None
    assert [first_host(hosts) for hosts in ("a,b", "gpu[03-05,09],big1", "r[1-2]n[7,9]")] == [
        "a",
        "gpu03",
        "r1n7",
    ]


@pytest.mark.slow
def test_a_peer_that_never_comes_times_out_with_the_address(host):
    script = host.script("import os, gpupin\nif os.environ['RANK'] == '0': gpupin.init(timeout='1s')")
    stderr = host.gpupin("launch", "--cpu", "--nproc", "2", script, status=1).stderr
    assert "rank 0 of 2 could not meet the others at 127.0.0.1:" in stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_job_that_was_given_gpus_does_not_fall_back_to_the_cpu(host):
    script = host.script("import gpupin, torch; torch.cuda.is_available = lambda: False; gpupin.init()")
    assert "torch cannot use them" in host.gpupin("run", script, status=1).stderr


@pytest.mark.gpus(2, ranks=2, timeout=30)
def test_main_first_may_be_nested():
    job = gpupin.init()
    with job.main_first(), job.main_first():
        pass
    assert gathered(job.rank) == [0, 1]


@pytest.mark.gpus(2, ranks=2)
def test_a_device_that_the_script_has_set_wins():
    import torch

    torch.cuda.set_device(swapped := 1 - int(os.environ["RANK"]))
    assert gpupin.init().device.index == gpupin.to_device(torch.ones(1)).device.index == swapped


@pytest.mark.slow
def test_a_spawned_worker_that_imports_the_script_is_told_so(host):
    script = host.script("""
        import multiprocessing, gpupin
        gpupin.init()
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process().start()
    """)
    assert "a worker process is importing" in host.gpupin("launch", "--cpu", "--nproc", "2", script).stderr


@pytest.mark.gpus(2, ranks=2)
def test_print_and_save_happen_once_and_a_failed_save_keeps_the_old_file(tmp_path, capsys):
    import torch

    job = gpupin.init()
    job.print("rank", job.rank, end="!")
    assert capsys.readouterr().out == ("rank 0!" if job.is_main else "")
    path = gpupin.gather(tmp_path)[0] / "new folder" / "state.pt"
    job.save({"rank": job.rank}, path)
    assert torch.load(path) == {"rank": 0}
    with pytest.raises(Exception, match="pickle" if job.is_main else "rank 0, which could not save"):
        job.save({"rank": 7, "function": lambda: None}, path)
    assert (torch.load(path), list(path.parent.iterdir())) == ({"rank": 0}, [path])
