"""`with pin()`, and pools with more workers than GPUs."""

import sys

import pytest

# Each trial proves that it has its GPU alone. With CONTEXT it starts CUDA, and from then on NVML lists the worker on
# that GPU, under its own pid or, as in a container, under another.
POOL = """
import ctypes, fcntl, multiprocessing, os, sys, time, types, gpupin
context = os.environ.get("CONTEXT")

def open_context(gpu):
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    pid = os.getpid() + 5000000 * (context == "hidden")
    with open("machine.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cards = open("machine.txt").read().split("gpu\\n")
        if f"process {pid} " not in cards[gpu.index + 1]:
            cards[gpu.index + 1] += f"process {pid} 300MiB\\n"
        with open("machine.new", "w") as file: file.write("gpu\\n".join(cards))
        os.replace("machine.new", "machine.txt")
    if context == "hidden":  # only torch can then confirm the context, so this stands in for it
        sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True, empty_cache=int)
        sys.modules["torch"] = types.SimpleNamespace(
            __version__="2.9", _C=types.SimpleNamespace(_cuda_hasPrimaryContext=lambda ordinal: True)
        )
        gpupin.in_job.pin.pinning.when_imported = lambda *_: None

def work(gpu):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == str(gpu.index)
    open(f"{gpu.index}.busy", "x")
    if context: open_context(gpu)
    time.sleep(0.3)
    os.remove(f"{gpu.index}.busy")
    return os.getpid(), gpu.index

def in_a_block(_):
    with gpupin.pin(wait=True, quiet=True) as (gpu,):
        return work(gpu)

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(3) as pool:
        done = list(pool.map(in_a_block, range(7), chunksize=1))
    print(len(done), sorted({gpu for _, gpu in done}), len(set(done)) == len(dict(done)))
"""


def run_pool(host, machine="gpu\ngpu\n", **options):
    return host.has(machine).with_cuda_driver().call(sys.executable, host.script(POOL), **options)


def test_a_block_ends_its_claim_and_puts_the_mask_back(host):
    result = host.python("""
        import os, pickle, gpupin
        def show(): print(os.environ.get("CUDA_VISIBLE_DEVICES"), len(os.listdir("claims")))
        try:
            with gpupin.pin() as gpus:
                with gpupin.pin():
                    assert pickle.loads(pickle.dumps(gpus)) == gpupin.pin() == [gpus[0]]
                show()
                raise KeyError
        except KeyError:
            show()
        gpupin.pin(on=6)
        with gpupin.pin(on=6):  # this block did not make the claim
            pass
        show()
    """)
    assert result.stdout == "2 1\nNone 0\n6 1\n"


def test_after_cuda_has_started_a_later_block_waits_for_the_same_gpu(host):
    script = host.script("""
        import ctypes, sys, gpupin
        with gpupin.pin():
            ctypes.CDLL("libcuda.so.1").cuInit(0)
        print("between", flush=True)
        sys.stdin.read()
        with gpupin.pin(wait=True) as (gpu,):
            print(gpu.index)
        gpupin.pin(gpus=2)
    """)
    job = host.with_cuda_driver().spawn(sys.executable, script, stdin=-1).expect("between")
    holder = host.hold("--on", "2").expect("holding")
    job.stdin.close()
    job.expect("waiting for")
    holder.terminate()
    assert job.finish() == 1
    assert job.out == "between\n2\n" and "pin() came too late" in job.err


@pytest.mark.slow
@pytest.mark.parametrize("context", ["listed", "hidden"])
def test_leftover_contexts_do_not_block_siblings(host, context):
    result = run_pool(host, CONTEXT=context)
    assert result.stdout == "7 [0, 1] True\n"  # and no worker has changed its GPU
    assert "warning" not in result.stderr


def test_a_leftover_context_keeps_a_stranger_off(host):
    script = host.script(
        "import gpupin, time\nwith gpupin.pin(): pass\nprint('ended', flush=True); time.sleep(600)"
    )
    worker = host.has("gpu\n").spawn(sys.executable, script).expect("ended")
    host.has(f"gpu\nprocess {worker.pid} 300MiB\n")
    ask = f"{sys.executable} -c 'import gpupin; gpupin.pin()'"
    host.call("sh", "-c", f"exec {ask}")
    assert "none is idle" in host.call("sh", "-c", f"{ask}; exit $?", status=1).stderr


FOR_LIFE = """
import gpupin, multiprocessing, os, time
from concurrent.futures import ProcessPoolExecutor
def trial(seconds=0):
    gpupin.pin(wait=True, quiet=True)
    time.sleep(seconds)
def once_both_have_begun(_):
    open(f"{{os.getpid()}}.began", "w")
    while sum(name.endswith(".began") for name in os.listdir()) < 2: time.sleep(0.05)
    trial()
fork = multiprocessing.get_context("fork")
{}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "fork.Pool(2, os.getpid).map(once_both_have_begun, range(2), 1)",
        "list(ProcessPoolExecutor(2, fork).map(once_both_have_begun, range(2)))",
    ],
    ids=["Pool", "ProcessPoolExecutor"],
)
def test_a_task_never_takes_a_gpu_that_another_worker_holds_for_life(host, code):
    stderr = host.has("gpu\n").python(FOR_LIFE.format(code), status=1).stderr
    assert "other workers have pinned GPU 0" in stderr and "`with gpupin.pin(wait=True):`" in stderr


@pytest.mark.slow
def test_a_worker_that_can_get_its_turn_or_holds_up_no_task_waits(host):
    """Each of the three pairs has a GPU of its own, which one of the pair holds for longer than a task would wait."""
    code = """
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
renewed = fork.Pool(2, maxtasksperchild=1).map_async(trial, [8, 0], 1)
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
initialized = fork.Pool(2, trial)
os.environ["CUDA_VISIBLE_DEVICES"] = "2"
[fork.Process(target=trial, args=[8 * (n == 0)]).start() for n in range(2)]
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
renewed.get(), initialized.map(trial, [0, 0])
"""
    assert "Error" not in host.has("gpu\n" * 3).python(FOR_LIFE.format(code)).stderr


@pytest.mark.slow
def test_a_pool_that_cannot_finish_says_why(host):
    stderr = run_pool(host, machine="gpu\nmode exclusive\n", CONTEXT="listed", status=1).stderr
    assert "this task can never get one" in stderr and "maxtasksperchild=1" in stderr


def test_threads_that_share_a_pin_are_told_and_keep_it_until_the_last_is_done(host):
    result = host.python("""
        import os, threading, gpupin
        both, first_done = threading.Barrier(2), threading.Event()
        def trial(is_first):
            with gpupin.pin():
                both.wait()
                is_first or first_done.wait() and print(len(os.listdir("claims")))
            first_done.set()
        threads = [threading.Thread(target=trial, args=[is_first]) for is_first in (True, False)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(len(os.listdir("claims")))
    """)
    assert result.stdout == "1\n0\n"
    assert "gpupin.launch(function, wait=True) in each thread" in result.stderr


@pytest.mark.slow
def test_a_block_works_with_torch_in_simulation(host):
    script = """
        import gpupin, torch
        for _ in range(2):
            with gpupin.pin(on=3) as (gpu,):
                print(torch.ones(1, device=gpu.device).device, gpu.index, torch.cuda.device_count())
    """
    assert host.python(script, GPUPIN_SIMULATE="4").stdout == "cuda:0 3 1\n" * 2
