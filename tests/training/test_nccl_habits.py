"""Faults that gloo forgives and that real CUDA and NCCL do not. The simulator has their habits."""

import gc
from contextlib import nullcontext
from datetime import timedelta

import pytest
from support import ROOT

import gpupin

SIMULATED_RANKS = ["launch", "--simulate", "2", "--gpus", "2"]
two_simulated_ranks = pytest.mark.gpus(2, ranks=2, mode="simulated")


@pytest.mark.slow
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_ranks_cuda_error_is_its_own(host, when):
    """After a kernel has failed, every later CUDA call of that process raises the same error."""
    script = ROOT / "tests" / "hardware" / "jobs" / "assert_on_rank_1.py"
    stderr = host.gpupin(*SIMULATED_RANKS, script, when, status=1).stderr
    assert "gpupin: device-assert:" in stderr
    assert stderr.splitlines()[-1].startswith("gpupin: rank 1 failed first, on cuda:1")
    assert "another rank" not in stderr.splitlines()[-1]


@pytest.mark.slow
def test_no_timer_ends_a_rank_that_waits_for_a_slow_one(host):
    """NCCL's destroy_process_group waits for the node's other ranks. Here every timer runs 100 times as fast."""
    script = host.script("""
        import faulthandler, time, gpupin
        start_timer = faulthandler.dump_traceback_later
        faulthandler.dump_traceback_later = lambda seconds, **options: start_timer(seconds / 100, **options)
        if gpupin.init().is_main:
            time.sleep(2)
            open("saved", "w").close()
    """)
    host.gpupin(*SIMULATED_RANKS, script)
    assert (host.folder / "saved").exists()


@two_simulated_ranks
def test_there_is_one_extra_copy_of_the_gradients_at_most():
    """A collective's Work object keeps its tensor alive."""
    import torch

    gc.collect()  # the model of an earlier test, and its buckets, must not be freed during this one
    job = gpupin.init(seed=0)
    model = gpupin.parallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(4))))
    x, gradients = torch.randn(1, 256, device=job.device) + job.rank, 4 * model[0].weight.nbytes
    before = torch.cuda.memory_allocated()
    for step in range(20):
        if step == 17:  # the first steps also compare checksums
            torch.cuda.reset_peak_memory_stats()
        model(x).square().mean().backward()
        job.barrier()  # gloo's thread has dropped its own reference by now
        model.zero_grad()
        assert torch.cuda.memory_allocated() - before < 1.01 * gradients
    assert torch.cuda.max_memory_allocated() - before < 2.05 * gradients


@two_simulated_ranks
def test_a_steady_step_does_not_wait_for_the_gpu():
    import torch
    from torch import nn

    gpupin.init(seed=0)
    model = gpupin.parallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer, scale = torch.optim.SGD(model.parameters(), 0.1), torch.tensor(4.0).cuda()
    data = torch.utils.data.TensorDataset(torch.randn(256, 4), torch.tensor([1, 2, 3, -100, -100] * 52)[:256])
    for step, (x, labels) in enumerate(gpupin.shard(torch.utils.data.DataLoader(data, 8))):
        torch.cuda.set_sync_debug_mode("error" if step > 16 else "default")
        output = model(x)
        masked = (output[:, 0] * (labels >= 0)).sum() / (labels >= 0).sum()
        loss = nn.functional.cross_entropy(output, labels) + masked + output.square().mean().sqrt() * len(x)
        (loss * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.set_sync_debug_mode("default")
    assert step == 31


@two_simulated_ranks
def test_a_cuda_graph_may_capture_an_optimizers_step_alone(monkeypatch):
    import torch

    job = gpupin.init(seed=0)
    model = gpupin.parallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model(torch.ones(2, 1, device=job.device)).mean().backward()
    optimizer.step()
    before = model.bias.item()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    torch.cuda.set_sync_debug_mode("error")
    optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    assert model.bias.item() == pytest.approx(before - 0.5)


@two_simulated_ranks
def test_buckets_and_sync_batch_norm_keep_one_order_when_a_rank_leaves_a_layer_out():
    import torch
    from torch import nn

    job = gpupin.init(seed=0)
    stem, extra = (
        nn.Sequential(nn.Linear(4, 520), nn.BatchNorm1d(520), nn.Linear(520, 520)),
        nn.Linear(520, 520),
    )
    model = gpupin.parallel(nn.ModuleList([stem, extra]), sync_batch_norm=True)
    for step in range(3):
        model.zero_grad()
        hidden = stem(torch.randn(8, 4, device=job.device) + job.rank)
        (extra(hidden) if step < 2 or job.is_main else hidden).square().mean().backward()
    assert len(set(gpupin.gather(extra.weight.grad.sum().item()))) == 1


@two_simulated_ranks
@pytest.mark.parametrize("in_local", [True, False])
def test_a_forward_through_sync_batch_norm_on_one_rank(in_local):
    import torch
    from torch import nn

    job = gpupin.init(seed=0)
    model = gpupin.parallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    x = gpupin.shard(torch.randn(16, 4))
    with nullcontext() if in_local else pytest.raises(gpupin.GpupinError, match=r"BatchNorm(.|\n)*local"):
        for _ in range(2):
            model(x).pow(3).mean().backward()
            if job.is_main:
                with gpupin.local() if in_local else nullcontext(), torch.no_grad():
                    assert model(x).mean(0).abs().max() < 1e-5


@two_simulated_ranks
def test_a_cuda_graph_that_captures_backward_is_refused(monkeypatch):
    import torch

    model = gpupin.parallel(torch.nn.Linear(1, 1))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(gpupin.GpupinError, match="make_graphed_callables"):
        model.bias.mean().backward()


@pytest.mark.slow
def test_all_reduces_overlap_a_compiled_backward(host):
    script = host.script("""
        import torch, torch.distributed as dist, gpupin
        from functorch.compile import make_boxed_func
        from torch._dynamo.backends.common import aot_autograd

        job, events, all_reduce = gpupin.init(), [], dist.all_reduce

        def telling(tensor, *args, **options):
            if tensor.is_floating_point():  # The ranks also agree on a few integers after each backward.
                events.append("send")
            return all_reduce(tensor, *args, **options)

        dist.all_reduce = telling

        def compile_backward(graph, _):
            return make_boxed_func(lambda *args: events.append("compute") or graph(*args))

        backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=compile_backward)

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.last = torch.nn.Linear(600, 600), torch.nn.Linear(600, 600)

            def forward(self, x):
                return self.last(self.first(x))

        model = torch.compile(gpupin.parallel(Model()), backend=backend)
        for _ in range(3):
            events.clear()
            model(torch.randn(2, 600)).square().mean().backward()
        job.print(*events)
    """)
    assert host.gpupin("launch", "--cpu", "--nproc", "2", script).stdout.endswith(
        "compute send compute send\n"
    )


@pytest.mark.slow
def test_gpupins_own_groups_follow_the_scripts_timeout_and_interface(host):
    script = host.script("""
        import datetime, os, torch.distributed as dist, gpupin
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=77))
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        new_group = dist.new_group
        def telling(**options):
            print(os.environ["GLOO_SOCKET_IFNAME"], options["timeout"])
            return new_group(**options)
        dist.new_group = telling
        gpupin.init().barrier()
        print(os.environ.get("GLOO_SOCKET_IFNAME"))
    """)
    stdout = host.gpupin("launch", "--cpu", "--nproc", "2", script, NCCL_SOCKET_IFNAME="=nothing,lo").stdout
    assert (stdout.count("lo 0:01:17\n"), stdout.count("None\n")) == (2, 2)


@pytest.mark.slow
def test_a_rank_that_has_raised_does_not_wait_to_destroy_its_group(host):
    script = host.script("""
        import atexit, time, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))
        atexit.register(dist.destroy_process_group)
        atexit.register(lambda: dist.destroy_process_group())
        if dist.get_rank():
            raise KeyError("label")
        time.sleep(600)
    """)
    assert host.gpupin(*SIMULATED_RANKS, script, status=1).stderr.endswith("KeyError: 'label'\n")


@two_simulated_ranks
@pytest.mark.parametrize(("backend", "minutes"), [("nccl", 30), ("nccl", 31), ("cuda:nccl", 5)])
def test_a_group_for_the_buckets_keeps_the_scripts_timeout(backend, minutes):
    """30 minutes is gloo's default, and what Lightning and transformers pass. NCCL's is 10."""
    import torch
    import torch.distributed as dist

    from gpupin.in_job.runtime.process import group_options

    dist.init_process_group(backend, timeout=timedelta(minutes=minutes))
    group = dist.new_group(**group_options())
    assert group._get_backend(torch.device("cuda")).options._timeout == timedelta(minutes=minutes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "reason", "cause"),
    [
        ("cuda", "Cuda failure 2 'out of memory'", "out-of-memory"),
        (
            "system",
            "Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)",
            "shared-memory",
        ),
    ],
)
def test_a_ranks_nccl_error_is_its_own(host, kind, reason, cause):
    """NCCL allocates when an algorithm is first used, which is in the first backward."""
    script = host.script(f"""
        import torch, torch.distributed as dist, gpupin
        job, all_reduce = gpupin.init(), dist.all_reduce
        model = gpupin.parallel(torch.nn.Linear(1, 1))
        def failing(*args, async_op=False, **options):
            if async_op and job.rank:
                raise dist.DistBackendError("NCCL error: unhandled {kind} error\\nLast error:\\n{reason}")
            return all_reduce(*args, async_op=async_op, **options)
        dist.all_reduce = failing
        model(torch.rand(2, 1, device=job.device)).mean().backward()
    """)
    stderr = host.gpupin(*SIMULATED_RANKS, script, status=1).stderr
    assert f"gpupin: {cause}:" in stderr
    assert "gpupin: rank 1 failed first" in stderr
    assert "another rank" not in stderr[stderr.index("gpupin: rank 1 failed first") :]


@pytest.mark.slow
def test_a_rank_that_waits_after_its_own_collective_is_named(host):
    """NCCL's all_reduce returns at once, and the host waits later, as in `.item()`."""
    script = host.script("""
        import torch, torch.distributed as dist, gpupin
        job = gpupin.init(timeout=40)
        job.barrier()
        if job.is_main:
            dist.all_reduce(torch.ones(1, device=job.device), async_op=True).wait()
        job.barrier()
    """)
    stderr = host.gpupin(*SIMULATED_RANKS, script, status=None).stderr
    assert (
        "rank 0 waits at script.py:6 for a collective that it has started, and rank 1 at barrier()" in stderr
    )


@pytest.mark.slow
def test_a_slow_rank_that_has_sent_more_than_the_others_is_left_alone(host):
    """gloo, and NCCL in older releases of torch, count a send as they count a collective."""
    script = host.script("""
        import time, torch, torch.distributed as dist, gpupin
        job = gpupin.init()
        for _ in range(2):
            for peer in (1, 2) if job.is_main else ():
                dist.send(torch.ones(1), peer)
            if job.rank:
                dist.recv(torch.ones(1), 0)
            job.barrier()
        time.sleep(6 * job.is_main)
        job.barrier()
    """)
    host.gpupin("launch", "--cpu", "--nproc", "3", script)


@two_simulated_ranks
@pytest.mark.parametrize("as_its_own_context", [True, False])
def test_a_bucket_waits_for_a_stream_that_is_new(monkeypatch, as_its_own_context):
    """`with stream:` does not pass through `torch.cuda.set_stream`."""
    import torch
    from torch import nn

    job = gpupin.init(seed=0)
    first, last = _model = gpupin.parallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    x, awaited = torch.randn(4, 4, device=job.device) + job.rank, []
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda _, other: awaited.append(other))
    for _ in range(2):
        last(first(x)).mean().backward()
    hidden, stream = first(x), torch.cuda.Stream()
    with stream if as_its_own_context else torch.cuda.stream(stream):
        output = last(hidden)
    output.mean().backward()
    assert stream in awaited


@pytest.mark.slow
def test_torchs_own_stream_class_shows_its_switches(host):
    """The simulator's class is written in Python, and torch's in C++."""
    if not hasattr(pytest.importorskip("torch").Stream, "__enter__"):
        pytest.skip("a stream is no context manager in this release")
    stdout = host.python("""
        import torch
        from gpupin.in_job.training import torch_internals
        from gpupin.in_job.hooking.patching import around

        class Derived(torch.Stream):  # as torch.cuda.Stream is
            pass

        def enter_both():
            with torch.Stream("cpu"), Derived("cpu"):
                pass

        enter_both()
        for owner, name in torch_internals.stream_setters():
            around(owner, name)(lambda original, *args, name=name: print(name) or original(*args))
        enter_both()
    """).stdout
    assert stdout.split() == ["__enter__"] * 2 + ["__exit__"] * 2
