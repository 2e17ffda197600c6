"""`check --fix` and `--diff`."""

import codecs
import os
import shutil
import subprocess

import pytest
from support import ROOT

from gpupin.command.check import fixing

INCLUDE = "#include <ATen/DeviceGuard.h>\n"
LAUNCH = "k<<<1, 32>>>(x.data_ptr<float>());"


def guard(tensor, name="device_guard"):
    return f"const at::OptionalDeviceGuard {name}(at::device_of({tensor}));"


def module(functions):
    return f'#include <torch/extension.h>\n{functions}\nPYBIND11_MODULE(e, m) {{ m.def("f", &f); }}\n'


@pytest.fixture
def fixed(checked):
    def run(code):
        (text,) = fixing.edited(checked(code).problems).values()
        assert checked(text).problems == []
        return text

    return run


@pytest.mark.parametrize(
    ("parameters", "body", "tensor"),
    [
        ("float eps, State& state, const torch::Tensor& x", LAUNCH, "x"),
        ("at::Tensor sizes, at::Tensor x", f"int n = sizes.item<int>(); {LAUNCH}", "x"),
        ("at::Tensor a, at::Tensor x", f"CHECK_CPU(a); use(a.data_ptr()); {LAUNCH}", "x"),
        ("at::Tensor a, at::Tensor x", f"use(a.data_ptr()); TORCH_CHECK(x.is_cuda()); {LAUNCH}", "x"),
        ("at::Tensor a, at::Tensor x", f'TORCH_CHECK(!a.is_cuda(), "no"); {LAUNCH}', "x"),
        ("c10::optional<at::Tensor> a, at::Device d, at::Tensor x", f"a->is_cuda(); {LAUNCH}", "x"),
        ("at::Tensor a, at::Tensor x", f"TORCH_CHECK(a.is_cuda() == false); {LAUNCH}", "x"),
        ("at::Tensor a, at::Tensor x", f"int n = a.data_ptr<int>()[0]; {LAUNCH}", "x"),
        ("at::Tensor a, at::Tensor x", f"int* p = a.data_ptr<int>(); int n = p[1]; {LAUNCH}", "x"),
        ("at::Tensor a, at::Tensor x", f"if (a.numel() > 0) {{ CHECK_CUDA(a); }} {LAUNCH}", "x"),
        ("at::Tensor& a, at::Tensor x", f"a = make(n); use(a.options()); {LAUNCH}", "x"),
        ("at::ArrayRef<at::Tensor> xs", f"auto x = xs[0]; {LAUNCH}", "xs"),
        ("at::Tensor x\n#if BIAS\n, at::Tensor a\n#endif\n", f"CHECK_CUDA(a); {LAUNCH}", "x"),
        ("std::vector<at::Tensor> xs", f"auto x = xs[0]; {LAUNCH}", "xs"),
    ],
)
def test_the_guard_comes_from_a_tensor_on_the_gpu(fixed, parameters, body, tensor):
    assert f"{{ {guard(tensor)} " in fixed(module(f"void f({parameters}) {{ {body} }}"))


def test_the_nearest_caller_with_a_tensor_gets_it(fixed):
    functions = (
        "void raw(float* p) { k<<<1, 1>>>(p); }\nvoid g(at::Tensor x) {\n%s\traw(x.data_ptr<float>());\n}\n"
    )
    functions += "void f(at::Tensor x) { g(x); }"
    assert fixed(module(functions % "")) == module(INCLUDE + functions % f"\t{guard('x')}\n")


@pytest.mark.parametrize(
    "callee",
    [
        f"struct Tensor {{ float* p; }}; void g(Tensor x) {{ {LAUNCH} }}",
        f"template <typename Tensor> void g(Tensor x) {{ {LAUNCH} }}",
        f"using torch::stable::Tensor; void g(Tensor x) {{ {LAUNCH} }}",
        "void g(at::Tensor shape) { k<<<shape.size(0), 1>>>(); }",
        "void g(\n#ifdef BIAS\nat::Tensor x\n#endif\n) {\n#ifdef BIAS\n" + LAUNCH + "\n#endif\n}",
    ],
    ids=range(5),
)
def test_a_callee_without_a_sure_tensor_leaves_it_to_the_caller(fixed, callee):
    text = fixed(module(f"{callee}\nvoid f(at::Tensor y) {{ g(wrap(y)); }}"))
    assert callee in text and guard("y") in text


def test_a_late_guard_does_not_move_above_a_test_of_its_tensor(fixed):
    rest = "  auto s = getCurrentCUDAStream();\n  if (x.is_cpu()) return;\n  CUDAGuard late(x.device());\n"
    assert rest in fixed(module(f"void f(at::Tensor x) {{\n{rest}  {LAUNCH}\n}}"))


def test_a_caller_that_takes_a_stream_gets_it_itself(fixed):
    text = fixed(
        module(
            f"void g(at::Tensor x, S s) {{ {LAUNCH} }}\nvoid f(at::Tensor x) {{ g(x, getCurrentCUDAStream()); }}"
        )
    )
    assert f"void f(at::Tensor x) {{ {guard('x')}" in text and text.count("device_guard") == 1


def test_a_late_guard_moves_up_if_it_can(fixed):
    stream, late = "  auto s = getCurrentCUDAStream();\n", "  at::cuda::CUDAGuard device_guard(%s);  // why\n"
    function = "void f(at::Tensor x) {\n  auto d = x.device();\n%s%s  " + LAUNCH + "\n}"
    movable, stuck = late % "x.device()", late % "d"
    assert fixed(module(function % (stream, movable))) == module(function % (movable, stream))
    assert guard("x", "outer_device_guard") in fixed(module(function % (stream, stuck)))


def test_the_include_is_not_put_under_a_condition(fixed):
    text = fixed(module(f"#ifdef WITH_CUDA\n#include <cuda.h>\n#endif\nvoid f(at::Tensor x) {{ {LAUNCH} }}"))
    assert f"{INCLUDE}#ifdef WITH_CUDA" in text


@pytest.mark.parametrize(
    "function",
    [
        "void f(int64_t pointer) { k<<<1, 1>>>(pointer); }",
        "void f(at::Tensor x) { auto y = x.cuda(); k<<<1, 1>>>(y.data_ptr()); }",
        f"#define MAKE(n) void n(at::Tensor x) {{ {LAUNCH} }}\nMAKE(f)",
    ],
)
def test_without_a_safe_fix_it_says_what_to_do(host, function):
    host.script(module(function), "a.cu")
    assert "try: start the function with" in host.gpupin("check", "--fix", status=1).stdout
    assert (host.folder / "a.cu").read_text() == module(function)


BEFORE = module(f"// caf\xe9\nvoid f(at::Tensor x) {{ // first\n\t{LAUNCH}\n}}").rstrip()
AFTER = BEFORE.replace("// caf", f"{INCLUDE}// caf").replace("\tk<", f"\t{guard('x')}\n\tk<")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("latin-1"),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    ],
    ids=["latin-1", "BOM and CRLF", "UTF-16 BE", "UTF-16 LE and CRLF"],
)
def test_other_bytes_the_mode_and_links_stay(host, save):
    (file := host.folder / "a.cu").write_bytes(save(BEFORE))
    file.chmod(0o751)
    (host.folder / "link.cu").symlink_to("a.cu")
    assert "fixed 1 finding in 1 file" in host.gpupin("check", "--fix", "link.cu").stderr
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (save(AFTER), 0o751)
    written = file.stat().st_ino
    host.gpupin("check", "--fix")
    assert file.stat().st_ino == written
    assert sorted(os.listdir(host.folder)) == ["a.cu", "gpupin.toml", "link.cu", "machine.txt"]


def test_the_diff_is_a_patch_and_changes_nothing(host):
    (file := host.folder / "a.cu").write_text(BEFORE)
    patch = host.gpupin("check", "--diff", status=1).stdout
    assert file.read_text() == BEFORE
    host.call("git", "apply", "-p0", stdin=patch)
    assert file.read_text() == AFTER


def test_a_file_that_changed_meanwhile_is_left_alone(checked, tmp_path):
    ((source, text),) = fixing.edited(checked(BEFORE).problems).items()
    (tmp_path / "ext.cu").write_text("newer work")
    with pytest.raises(OSError, match="changed during"):
        fixing.write(source, text)
    assert (tmp_path / "ext.cu").read_text() == "newer work"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_fixed_extension_compiles(host):
    include = os.path.join(pytest.importorskip("torch").__path__[0], "include")
    sample = shutil.copy(ROOT / "examples" / "unguarded.cu", host.folder)
    assert "fixed 3 findings" in host.gpupin("check", "--fix").stderr
    # torch's CPU build lacks the header that the definition spares.
    flags = ["-std=c++20", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", f"-I{include}"]
    subprocess.run(["nvcc", *flags, "-c", sample], cwd=host.folder, check=True)
