import dataclasses
import shutil
import sys
import sysconfig

import pytest
from support import TESTBED, build_library

import gpupin

two_gpus = pytest.mark.gpus(2, mode="simulated")


def compile_plain_extension(folder):
    target = folder / f"plain_extension{sysconfig.get_config_var('EXT_SUFFIX')}"
    build_library(TESTBED / "plain_extension.c", target, f"-I{sysconfig.get_path('include')}")


@pytest.fixture
def extension(tmp_path, monkeypatch):
    compile_plain_extension(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return __import__("plain_extension")


@dataclasses.dataclass
class Rays:
    origins: object


@two_gpus
def test_a_call_runs_on_its_tensors_gpu_and_leaves_nothing_on_gpu_0(extension, monkeypatch):
    import torch

    monkeypatch.setattr(sys.modules[__name__], "imported_earlier", extension.launch, raising=False)
    assert gpupin.guard(extension) is extension
    x = torch.ones(2, device="cuda:1")
    for launch in (extension.launch, globals()["imported_earlier"]):
        assert launch(gpupin.testing.kernel(torch.neg), x).tolist() == [-1, -1]
    for nested in ([[1.0, x]], {"a": (x,)}, Rays(x)):
        assert (
            extension.launch(lambda *_, **__: torch.cuda.current_device(), 3, torch.ones(1), rays=nested) == 1
        )
    with pytest.raises(ZeroDivisionError):
        extension.launch(lambda _: 1 / 0, x)
    assert (torch.cuda.current_device(), torch._C._cuda_hasPrimaryContext(0)) == (0, False)
    assert extension.launch.__doc__ == "Run a kernel."


@two_gpus
def test_tensors_on_two_gpus_are_refused_before_the_kernel_runs():
    import torch

    with pytest.raises(gpupin.GpupinError, match=r"print\(\) got tensors on two GPUs, cuda:0 and cuda:1"):
        gpupin.guard(print)(torch.ones(1, device=0), [torch.ones(1, device=1)])


@two_gpus
def test_it_covers_backward_and_python_operators(extension):
    import torch

    launch, double = gpupin.guard(extension).launch, gpupin.testing.kernel(lambda x: x * 2)

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(double, x))
        backward = staticmethod(lambda ctx, gradient: launch(double, gradient))

    x = torch.ones(1, device="cuda:1", requires_grad=True)
    Double.apply(x).backward()
    assert x.grad.item() == 2

    operator = torch.library.custom_op("mine::double", double, mutates_args=(), schema="(Tensor x) -> Tensor")
    gpupin.guard(torch.ops.mine)
    assert torch.ops.mine.double(x.detach()).item() == operator(x.detach()).item() == 2


def test_what_is_no_function_is_refused():
    with pytest.raises(gpupin.GpupinError, match="not str"):
        gpupin.guard("extension")


@pytest.mark.slow
def test_the_option_guards_an_unedited_script(host):
    compile_plain_extension(host.folder)
    script = host.script("""
        from plain_extension import launch
        import torch, gpupin.testing
        launch(gpupin.testing.kernel(torch.neg), torch.ones(1, device="cuda:1"))
    """)
    words = ["run", "--simulate", "8", "--on", "6,7", "--no-hooks"]
    assert "illegal memory access" in host.gpupin(*words, script, status=1).stderr
    stderr = host.gpupin(*words, "--guard", "plain_extension", "--guard", "misspelt", script).stderr
    assert "touched cuda:0" not in stderr
    assert stderr.count("did nothing") == stderr.count("--guard misspelt did nothing") == 1


@pytest.mark.skipif(not shutil.which("c++"), reason="it needs a C++ compiler")
@pytest.mark.slow
def test_an_extension_that_torch_builds(host):
    script = host.script(f"""
        import sys, torch, gpupin
        from torch.utils.cpp_extension import load
        ext = load("fields", "{TESTBED / "torch_extension.cpp"}", build_directory=".", with_cuda=False)
        if "call" in sys.argv:
            gpupin.guard(ext)
        x = torch.ones(1, device="cuda:1")
        grid, march = ext.Grid(x), torch.ops.radiance.march
        print(ext.encode(x), ext.inner.decode(x), grid.built_on, grid.query(x), ext.Grid.probe(x))
        print(march(x), march.default(x))
    """)
    words = ["run", "--simulate", "2", "--gpus", "2"]
    assert host.gpupin(*words, script).stdout.split() == ["0"] * 7
    assert host.gpupin(*words, "--guard", "fields", script).stdout.split() == ["1"] * 7
    assert host.gpupin(*words, script, "call").stdout.split() == ["1"] * 7
    assert host.gpupin(*words, "--guard", "radiance", script).stdout.split() == ["0"] * 5 + ["1"] * 2


def test_a_model_is_not_turned_into_a_function():
    import torch

    with pytest.raises(gpupin.GpupinError, match=r"guard\(type\(model\)\)"):
        gpupin.guard(torch.nn.ReLU())
