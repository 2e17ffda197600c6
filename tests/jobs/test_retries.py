"""`--time`, `--retries` and `--stall`, on one node and on two."""

import os
import signal
import time

import pytest
from support import eventually, idle_gpus

from gpupin.command.launcher.owner.host import reserve_port

COUNT = "$TORCHELASTIC_RESTART_COUNT"


def test_at_the_time_limit_a_job_gets_term_then_kill_and_has_failed(host):
    script = "[ $RANK = 0 ] && trap 'echo saved; exit 0' TERM || trap '' TERM; while :; do sleep 0.05; done"
    options = ["--gpus=2", "--time=1s", "--grace=0.5s", "--retries=2"]
    result = host.gpupin("launch", *options, "sh", "-c", script, status=124)
    assert result.stdout == "saved\n" and result.stderr.endswith("reached its time limit of 1s\n")
    (job,) = host.jobs()
    assert (job["state"], job["cause"], job["attempts"]) == ("failed", "time-limit", 1)


def test_time_in_the_queue_does_not_count(host):
    holder = host.has("gpu\n").hold().expect("holding")
    job = host.start("run", "--wait", "--time=2s", "sleep", "0.6").expect("place 1")
    time.sleep(2)
    holder.terminate()
    assert job.finish() == 0


@pytest.mark.parametrize(("verb", "retries", "status"), [("run", 5, 0), ("launch", 1, 3)])
def test_retries_keep_the_run_id_and_the_claim(host, verb, retries, status):
    script = f"echo {COUNT} $GPUPIN_RUN_ID $GPUPIN_CLAIMS $(ls claims); [ {COUNT} = 2 ] || exit 3"
    lines = host.gpupin(verb, f"--retries={retries}", "sh", "-c", script, status=status).stdout.splitlines()
    assert [line[0] for line in lines] == list("012"[: retries + 1])
    assert len({line[1:] for line in lines}) == 1 and lines[0].endswith(".claim")
    assert host.jobs()[0]["attempts"] == len(lines)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_no_retry_follows_a_signal(host, number):
    script = "trap 'exit 1' INT TERM HUP; echo ready; while :; do sleep 0.05; done"
    job = host.start("run", "--retries=3", "sh", "-c", script).expect("ready")
    job.send_signal(number)
    assert (job.finish(), job.out, host.states()) == (1, "ready\n", ["stopped"])


LOSES_GPU_0 = f"""
echo $CUDA_VISIBLE_DEVICES; [ {COUNT} = 1 ] && exit
printf 'gpu\\nerror * gpu_lost\\ngpu\\n' > next; mv next machine.txt; exit 1
"""


def test_after_a_gpu_is_lost_the_retry_takes_another(host):
    other = host.has(idle_gpus(2)).gpus()[1]["uuid"]
    assert host.gpupin("run", "--retries=1", "sh", "-c", LOSES_GPU_0).stdout.split() == ["0", other]
    assert host.jobs()[0]["gpus"] == [1]


def test_a_named_gpu_is_never_exchanged(host):
    result = host.has(idle_gpus(2)).gpupin("run", "--on=0", "--retries=1", "sh", "-c", LOSES_GPU_0, status=1)
    assert result.stdout == "0\n" and "no retry" in result.stderr


def test_after_a_hardware_fault_the_job_waits_for_another_card(host):
    holder = host.has(idle_gpus(3)).hold("--on=2").expect("holding")
    script = host.script("""
        import os
        mask = os.environ["CUDA_VISIBLE_DEVICES"]
        print(mask)
        if mask.split(",")[int(os.environ["LOCAL_RANK"])] == "1":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    """)
    job = host.start("launch", "--gpus=2", "--retries=1", script).expect("place 1")
    holder.terminate()
    assert job.finish() == 0 and job.out.split()[-1] == "0,2"


@pytest.mark.slow
def test_a_stall_shows_each_ranks_stack_and_fails_the_attempt(host):
    script = host.script("""
        import os, time
        def collective(): time.sleep(600)
        def load(): time.sleep(600)
        print("started")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            load() if os.environ["RANK"] == "1" else collective()
    """)
    said = host.gpupin("launch", "--gpus=2", "--stall=3s", "--retries=1", script).stderr
    assert (
        said.index("rank 0:\n")
        < said.index("in collective")
        < said.index("rank 1:\n")
        < said.index("in load")
    )
    assert "retry 1 of 1" in said
    host.gpupin("run", "--stall=1s", "sleep", "600", status=124)
    assert host.jobs()[1]["cause"] == "stall"


@pytest.mark.slow
def test_stall_sees_the_lines_of_a_c_program_which_still_sees_no_terminal(host):
    source = r"""
        #include <stdio.h>
        #include <unistd.h>
        int main() { while (access("go", F_OK)) { printf("tty %d\n", isatty(1)); usleep(500000); } }
    """
    host.call("cc", "-o", "steps", host.script(source, "steps.c"))
    job = host.start("run", "--stall=3s", "sh", "-c", "./steps; true").expect("tty 0\n", 9)
    (host.folder / "go").touch()
    assert job.finish() == 0


@pytest.mark.slow
def test_neither_a_progress_bar_nor_ctrl_z_is_a_stall(host):
    script = "for i in $(seq 16); do printf .; sleep 0.25; done"
    job = host.start("run", "--stall=3s", "sh", "-c", script).expect("..")
    os.killpg(job.pid, signal.SIGSTOP)
    time.sleep(3.5)
    os.killpg(job.pid, signal.SIGCONT)
    assert (job.finish(), job.out) == (0, "." * 16)


@pytest.fixture
def node(host):
    with reserve_port() as port:
        master = f"--master=127.0.0.1:{port.getsockname()[1]}"
        yield lambda rank, *words, **env: host.start(
            "launch", "--cpu", "--nodes=2", f"--node-rank={rank}", master, *words, env=env
        )


@pytest.mark.slow
def test_two_nodes_restart_together_and_torch_gets_its_port(host, node):
    script = host.script("""
        import os, sys, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            sys.exit(3) if os.environ["RANK"] == "1" else time.sleep(600)
        import torch
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.ones(1))
        print(os.environ["TORCHELASTIC_RESTART_COUNT"], total.item())
        torch.distributed.destroy_process_group()
    """)
    nodes = [node(rank, "--retries=1", script) for rank in (1, 0)]
    assert [(job.finish(), job.out) for job in nodes] == [(0, "1 2.0\n")] * 2


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 1])
def test_a_node_that_has_finished_restarts_too_and_all_fail_in_the_end(node, failing):
    script = f"echo {COUNT}; [ $RANK != {failing} ] || {{ sleep 0.5; exit 3; }}"
    nodes = [node(rank, "--retries=1", "sh", "-c", script) for rank in (0, 1)]
    assert [job.finish() for job in nodes] == [3 if rank == failing else 1 for rank in (0, 1)]
    assert [job.out for job in nodes] == ["0\n1\n"] * 2


def test_a_stop_on_one_node_ends_the_other_without_a_retry(node):
    nodes = [node(rank, "--retries=3", "sh", "-c", "echo ready; exec sleep 600") for rank in (0, 1)]
    nodes[1].expect("ready").terminate()
    assert nodes[0].finish() == 1 and "retry" not in nodes[0].err


@pytest.mark.parametrize("evicted", [0, 1])
def test_a_replaced_pod_joins_the_others_at_their_count(host, node, evicted):
    def pod(rank):
        script = f"echo try {COUNT}; [ {COUNT} = 1 ] || exec sleep 600"
        return node(rank, "--retries=1", "sh", "-c", script, JOB_COMPLETION_INDEX=str(rank))

    pods = [pod(0), pod(1)]
    eventually(lambda: all(job.out for job in pods))
    pods[evicted].terminate()
    pods[evicted].finish()
    pods[evicted] = pod(evicted)
    assert [(job.finish(), job.out[-6:]) for job in pods] == [(0, "try 1\n")] * 2


@pytest.mark.slow
def test_a_silent_node_has_not_stalled_while_another_writes(node):
    script = "for i in $(seq 18); do [ $RANK = 0 ] || echo step; sleep 0.25; done"
    nodes = [node(rank, "--stall=3s", "sh", "-c", script) for rank in (0, 1)]
    assert [job.finish() for job in nodes] == [0, 0]


def test_a_node_that_never_comes_is_named(node):
    job = node(0, "--retries=1", "--peer-timeout=0.5s", "true")
    assert job.finish() == 125 and "task 1 did not connect" in job.err
