"""The shapes in which extensions expose functions, reach the GPU and guard it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupin.command.check.cpp.problems import check
from gpupin.command.check.source import Source

GUARD = "const at::cuda::OptionalCUDAGuard guard(device_of(x));"
LAUNCH = "k<<<1, 32>>>(x.data_ptr<float>());"
STREAM = "auto s = at::cuda::getCurrentCUDAStream();"
BIND = 'PYBIND11_MODULE(ext, m) { m.def("f", &f); }'
WORKER = f"void f(at::Tensor x) {{ {LAUNCH} }}\n"


def f(body, before=""):
    return f"{before}\nvoid f(at::Tensor x) {{\n{body}\n}}\n{BIND}\n"


def paths(result):
    assert result.unchecked == []
    return [" ".join(found.calls) for found in result.problems if found.rule == "missing-device-guard"]


@pytest.mark.parametrize(
    "binding",
    [
        'PYBIND11_MODULE(e, m) { m.def(\n"other", f, "doc (x) { }", py::arg("x")); }',
        'PYBIND11_MODULE(e, m) { m.def("f", py::overload_cast<at::Tensor>(&f)).def("g", &g); }',
        "#define BIND(name) m.def(#name, &name);\nPYBIND11_MODULE(e, m) { BIND(f) }",
        'TORCH_LIBRARY_IMPL(e, CUDA, m) { m.impl("e::f", TORCH_FN(f)); }',
        'TORCH_LIBRARY(e, m) { m.def("f(Tensor x) -> ()"); m.impl("f", torch::kCUDA, &f); }',
        'static auto registry = torch::RegisterOperators().op("e::g", &g).op("e::f", &f);',
        'static auto registry = torch::RegisterOperators("e::f", &f);',
        '#ifdef A\nPYBIND11_MODULE(a, m) {\n#else\nPYBIND11_MODULE(b, m) {\n#endif\nm.def("f", &f); }',
        'void bind(py::module* m) { m->def("f", &f); }',
        'PYBIND11_MODULE(e, m) { m.attr("f") = py::cpp_function(&f); }',
        "TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, f);",
        'static PyMethodDef all[] = {{"g", g, METH_O, 0}, {"f", (PyCFunction)(void (*)())f, METH_O, "doc"}, {0}};',
        'void init() { static PyMethodDef one = {.ml_name = "f", .ml_meth = f, .ml_flags = METH_VARARGS}; }',
    ],
)
def test_bindings(checked, binding):
    assert paths(checked({"ext.cu": WORKER, "bind/ext.cpp": binding})) == ["f"]


def test_methods_constructors_and_lambdas(checked):
    code = f"""
        namespace a::b {{ class API Grid final : public Base<int> {{
         public:
          Grid(at::Tensor x, int n) : n_{{n}}, x_(x) {{ {LAUNCH} }}
          void fill(at::Tensor x) const;
          int size() {{ return n_; }}
        }}; }}
        void a::b::Grid::fill(at::Tensor x) const {{ {LAUNCH} }}
        PYBIND11_MODULE(e, m) {{
          py::class_<Grid>(m, "Grid").def(py::init<at::Tensor, int>())
            .def("fill", &Grid::fill).def("size", &Grid::size);
          m.def("inline", [](Grid& grid, at::Tensor x) {{ grid.fill(x); }});
          m.def("safe", [](Grid& grid, at::Tensor x) {{ {GUARD} grid.fill(x); }});
        }}"""
    assert paths(checked(code)) == ["Grid", "fill", "inline fill"]


HELPER = f"void g(at::Tensor x) {{ {LAUNCH} }}"
GUARDED_HELPER = f"void g(at::Tensor x) {{ {GUARD} {LAUNCH} }}"
FUNCTOR = f"struct Op {{ void operator()(at::Tensor x) {{ {LAUNCH} }} }};"
UNGUARDED = {
    "dispatch lambda": (f(f'AT_DISPATCH_ALL_TYPES(x.scalar_type(), "f", ([&] {{ {LAUNCH} }}));'), "f"),
    "spaced chevrons": (f("k<float> << <1, 32 >> > (x);"), "f"),
    "macro": (f("RUN(float)", "#define RUN(T) \\\n  k_##T<<<1, 1>>>(x);"), "f"),
    "pasted call": (
        f("CALL(g)(x);", f"#define CALL(n) n##_cuda\nvoid g_cuda(at::Tensor x) {{ {LAUNCH} }}"),
        "f g_cuda",
    ),
    "function from a macro": (f"#define MAKE(n) void n(at::Tensor x) {{ {LAUNCH} }}\nMAKE(f)\n{BIND}", "f"),
    "functor": (
        f("run<Op>(x);", f"{FUNCTOR} template <class F> void run(at::Tensor x) {{ F()(x); }}"),
        "f operator()",
    ),
    "function pointer": (f("auto run = &g; run(x);", HELPER), "f g"),
    "specialisation": (
        f("g<DEVICE>(x);", f"template <> std::tuple<int, int> g<at::kCUDA>(at::Tensor x) {{ {LAUNCH} }}"),
        "f g",
    ),
    "registry": (f("DISPATCH(g_impl, x);", f"{HELPER}\nREGISTER_IMPL(g_impl, CUDA, g);"), "f g"),
    "autograd": (
        f("G::apply(x);", f"struct G {{ static void forward(Ctx* c, at::Tensor x) {{ {LAUNCH} }} }};"),
        "f forward",
    ),
    "cudaLaunchKernel": (f("cudaLaunchKernel(k, 1, 1, args, 0, 0);"), "f"),
    "cuBLAS": (f("cublasSgemm(h, x);"), "f"),
    "gpu_kernel": (f("at::native::gpu_kernel(iter, [] GPU_LAMBDA(float a) { return a; });"), "f"),
    "cub": (f("cub::DeviceScan::InclusiveSum(a, b);"), "f"),
    "cub, with its namespace open": (f("DeviceRadixSort::SortKeys(a, b);"), "f"),
    "ATen's cub": (f("at::cuda::cub::inclusive_scan(a, b);"), "f"),
    "CUTLASS": (f("cutlass::gemm::device::Gemm<float> gemm; gemm(x);"), "f"),
    "a method named like a binding": (f(f'plan.op("sum"); {LAUNCH}'), "f"),
    "a lambda bound by its name": (
        f'PYBIND11_MODULE(e, m) {{ auto run = [](at::Tensor x) {{ {LAUNCH} }}; m.def("f", run); }}',
        "f",
    ),
    "a lambda that runs before the guard": (f(f"auto run = [&] {{ {LAUNCH} }}; run(); {GUARD}"), "f"),
    "guard with empty braces": (f(f"c10::OptionalDeviceGuard guard{{}}; {LAUNCH}"), "f"),
    "guard with no index": (f(f"c10::DeviceGuard guard(at::kCUDA); {LAUNCH}"), "f"),
    "guard for the current device": (f(f"CUDAGuard guard(c10::cuda::current_device()); {LAUNCH}"), "f"),
    "attributes": (
        f(
            "g(x); ",
            f'__attribute__((visibility("default"))) __declspec(noinline) [[deprecated("no")]] {HELPER}',
        ),
        "f g",
    ),
    "only a stream": (f(f"{STREAM} model->run(s);"), "f"),
    "a stream of the right device": (f("gemm.run(getCurrentCUDAStream(x.get_device()));"), "f"),
    "guard in an if": (f(f"if (x.is_cuda()) {{ {GUARD} }}\n{LAUNCH}"), "f"),
    "guard in an earlier callee": (f(f"g(x); {LAUNCH}", GUARDED_HELPER), "f"),
    "guard after the launch": (f(LAUNCH + GUARD), "f"),
    "unnamed guard": (f(f"at::cuda::CUDAGuard(x.device()); {LAUNCH}"), "f"),
    "empty guard": (f(f"at::cuda::OptionalCUDAGuard guard; {LAUNCH}"), "f"),
    "guard in a comment": (f(f'// {GUARD}\nlog("{GUARD}");\n#if 0\n{GUARD}\n#endif\n{LAUNCH}'), "f"),
    "only its include": (f(LAUNCH, "#include <c10/cuda/CUDAGuard.h>"), "f"),
    "parse errors": (f("CHECK(x) CHECK(x)\nWITH(int a = 1; g(x);)\n#pragma unroll\n@", HELPER), "f g"),
    "condition among parameters": (
        f"X(1) API void f(at::Tensor x\n#ifdef N\n, int n = {{}}\n#endif\n) {{ {LAUNCH} }}{BIND}",
        "f",
    ),
    "recursion": (f("h(x);", f"{HELPER} void h(at::Tensor x) {{ h(x); f(x); g(x); }}"), "f h g"),
}


@pytest.mark.parametrize("shape", UNGUARDED)
def test_unguarded(checked, shape):
    code, path = UNGUARDED[shape]
    assert paths(checked(code)) == [path]


GUARDED = {
    "braces": f(f"at::cuda::CUDAGuard guard{{(char)x.get_device()}}; {STREAM} {LAUNCH}"),
    "generic": f(f"torch::DeviceGuard _(x.device()); {LAUNCH}"),
    "auto": f(f"auto guard = c10::cuda::CUDAGuard(x.device()); {LAUNCH}"),
    "set later": f(
        f"c10::OptionalDeviceGuard guard; if (x.is_cuda()) {{ guard.reset_device(x.device()); }} {LAUNCH}"
    ),
    "cudaSetDevice": f(f"if (on) {{ cudaSetDevice(x.get_device()); }} {LAUNCH}"),
    "helper that sets": f(
        f"use(x); {LAUNCH}", "void use(at::Tensor x) { c10::cuda::MaybeSetDevice(x.get_device()); }"
    ),
    "macro": f(f"ON(x) {LAUNCH}", f"#ifdef GPU\n#define ON(x) {GUARD}\n#else\n#define ON(x)\n#endif"),
    "macro with the launch": f("RUN;", f"#define RUN {{ {GUARD} {LAUNCH} }}"),
    "alternatives": f(f"#if NEW\n{GUARD}\n#else\nat::cuda::CUDAGuard guard(x.device());\n#endif\n{LAUNCH}"),
    "callee": f("g(x);", GUARDED_HELPER),
    "caller": f(f"if (x.is_cuda()) {{ {GUARD} g(x); }} else {{ cpu(x); }}", HELPER),
    "callback": f(
        f"on(x, [&] {{ {LAUNCH} }});", f"template <class F> void on(at::Tensor x, F run) {{ {GUARD} run(); }}"
    ),
    "overload": f("g(x, 1);", f"{HELPER} void g(at::Tensor x, int n) {{ {GUARD} g(x); }}"),
    "other namespace": f(
        "cpu::g(x);",
        f"namespace cpu {{ void g(T x) {{}} }} namespace gpu {{ void g(T x) {{ {LAUNCH} }} }}",
    ),
    "a tensor's own method": f("x.sum(); at::sum(x);", "struct S { void sum() { k<<<1, 1>>>(); } };"),
    "device code": f("g(x);", "__device__ void g(float* x) { thrust::tuple<int, int> t; k<<<1, 1>>>(); }"),
    "allocations": f(f"check(x.type() == at::kCUDA); o.device(at::kCUDA, n); {GUARD} o.device(at::kCUDA);"),
    "a device's name in a test": f('check(x.device() == at::Device("cuda")); log("cuda"); log("cuda:0");'),
    "the stable ABI's": f(f"torch::stable::accelerator::DeviceGuard on(x.get_device_index()); {LAUNCH}"),
    "alias": f(f"On on(x.device()); {LAUNCH}", "using On = c10::cuda::CUDAGuard;"),
    "member": f(f"On on(x); {LAUNCH}", "class On { c10::DeviceGuard kept; On(T x) : kept(x.device()) {} };"),
    "returned": f(f"auto kept = on(x); {LAUNCH}", "c10::DeviceGuard on(T x) { return {x.device()}; }"),
    "exchanged": f(f"int old = c10::cuda::ExchangeDevice(x.get_device()); {LAUNCH}"),
    "a lambda that runs after it": f(f"auto run = [&] {{ {STREAM} {LAUNCH} }}; {GUARD} run();"),
    "a cast to one of cuBLAS's types": f("auto op = cublasOperation_t(n);"),
    "no input has a device": f"auto f(int64_t n) {{ {STREAM} return at::empty({{n}}, at::kCUDA); }} {BIND}",
    "a namespace named like the class": f"""
        namespace core::Grid {{ void f(float* x) {{ k<<<1, 1>>>(x); }} }}
        namespace api {{ struct Grid {{ void f(at::Tensor x) {{ {GUARD} {LAUNCH} }} }}; }}
        PYBIND11_MODULE(e, m) {{ grid.def("f", &api::Grid::f); }}""",
    "a typedef is no prototype": f(
        "std::vector<int> n(3);", "typedef std::vector<int> (*Run)(at::Tensor x);"
    ),
    "a CPU twin that shares a template": f"""
        template <> void Map<Gpu>::probe(at::Tensor x) {{ {LAUNCH} }} template <class T> struct Map {{ }};
        void pool_cpu(at::Tensor x, Map<Cpu>* map) {{ map->probe(x); }}
        PYBIND11_MODULE(e, m) {{ m.def("pool", &pool_cpu); }}""",
    "an indexed stream first": f(f"auto s = getCurrentCUDAStream(x.get_device()); {GUARD} {LAUNCH}"),
}


@pytest.mark.parametrize("shape", GUARDED)
def test_guarded(checked, shape):
    assert checked(GUARDED[shape])[:2] == ([], [])


def test_calls_and_macros_are_followed_across_files(checked):
    files = {
        "include/lib/run.cuh": "#define GO(p) k<<<1, 1>>>(p)\ntemplate <class T> void run(T* p) { GO(p); }",
        "src/f.h": "void f(at::Tensor x) { if (x.is_cuda()) {\n#ifdef GPU\nreturn f_cuda(x);\n#endif\n} f_cpu(x); }",
        "src/f.cu": "#include <lib/run.cuh>\nvoid f_cuda(at::Tensor x) { run<float>(x.data_ptr<float>()); }",
        "src/ext.cpp": f'#include "f.h"\n{BIND}',
    }
    (problem,) = checked(files).problems
    assert (problem.source.path, problem.calls) == ("src/f.h", ("f", "f_cuda", "run"))
    assert "launches k (include/lib/run.cuh:2)" in problem.message


def test_cpu_twins_and_other_frameworks_raise_no_alarm(checked):
    files = {
        "a_cpu.cpp": f("loop(x);"),
        "a.cu": f(LAUNCH),
        "tf.cu": f"void Op::Compute(Context* c) {{ {LAUNCH} }}",
    }
    result = checked(files)
    assert ([problem.source.path for problem in result.problems], result.unchecked) == (["a.cu"], [])


def test_a_program_that_python_never_calls_chooses_its_own_device(checked):
    program = "int main(int count, char** words) { auto x = at::ones({1}, at::device(at::kCUDA)); }"
    assert checked({"train.cpp": program})[:2] == ([], [])


def test_a_guard_in_python_counts_if_every_call_has_one(checked):
    inside = "with torch.cuda.device(x.device):\n    ext.f(x)\n"
    assert paths(checked({"ext.cu": f(LAUNCH), "ops.py": inside})) == []
    assert paths(checked({"ops.py": inside + "ext.f(x)"})) == ["f"]


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        (f(f"{STREAM}\n{GUARD} {LAUNCH}"), "late-device-guard"),
        (f(f"auto h = at::cuda::getCurrentCUDABlasHandle(); {GUARD} cublasSgemm(h);"), "late-device-guard"),
        (f(f"auto s = now(); {GUARD} {LAUNCH}", f"auto now() {{ {STREAM} return s; }}"), "late-device-guard"),
        (f(f"auto y = at::zeros({{1}}, torch::kCUDA); {GUARD} {LAUNCH}"), "late-device-guard"),
        (f("auto y = at::zeros({1}, torch::CUDA(at::kInt));"), "unindexed-allocation"),
        (f(f"auto s = getCurrentCUDAStream(current_device()); {GUARD} {LAUNCH}"), "late-device-guard"),
        (f(f"cudaSetDevice(0); {LAUNCH}"), "hard-coded-device"),
        (f(f"at::cuda::CUDAGuard guard{{0}}; {LAUNCH}"), "hard-coded-device"),
        (f("at::ones({1}, x.options().device(torch::kCUDA, 0));"), "hard-coded-device"),
        (f("at::Device gpu(at::kCUDA); x.to(gpu);"), "unindexed-allocation"),
        (f('at::ones({1}, at::device("cuda"));'), "unindexed-allocation"),
        (f("g(x);", 'void g(at::Tensor x) { x.to("cuda"); }'), "unindexed-allocation"),
        (f('at::ones({1}, x.options().device("cuda:0"));'), "hard-coded-device"),
    ],
)
def test_things_taken_unguarded(checked, code, rule):
    assert [problem.rule for problem in checked(code).problems] == [rule]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (WORKER, "no binding was found for unguarded GPU work in f"),
        (f("g(x.data_ptr());", "void g(void* p);"), "it calls g, defined elsewhere"),
        (f"void f(at::Tensor x);\n{BIND}", "it binds f, which is defined elsewhere"),
        (f"TEST_CASE {{ {LAUNCH} }}", "in no function that could be recognised"),
        ("{" * 50_000, "braces nest more than"),
        ("#if A\n" * 5000, "conditions nest more than"),
        (
            "#define M0 x\n"
            + "".join(f"#define M{n + 1} M{n} M{n}\n" for n in range(50))
            + "void f() { M50; }" * 999,
            "M50 expands beyond",
        ),
        ("void g() {" + "a();" * 300_000 + "}", "longer than 1 MiB"),
    ],
    ids=range(8),
)
def test_what_cannot_be_followed_is_listed(checked, code, reason):
    (entry,) = checked(code).unchecked
    assert reason in entry.reason


def test_a_missing_brace_hides_no_other_function(checked):
    result = checked(f(LAUNCH, "void broken() {\n  if (a) {\n}\n"))
    assert [problem.function for problem in result.problems] == ["f"]
    assert "line 1 has no partner" in result.unchecked[0].reason


WORDS = [
    *"AB(),{};#<>\"'",
    "A",
    "B",
    "C",
    "##",
    "x",
    "__VA_ARGS__",
    "...",
    "\\\n",
    "\n#else\n",
    "\n#endif\n",
    "/*",
]
PHRASES = st.lists(
    st.sampled_from([*WORDS, LAUNCH, GUARD, STREAM, BIND, "f", "kCUDA", "struct"]), max_size=14
).map(" ".join)


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.sampled_from(["A", "B(x)", "C(x, ...)", "A()", "B(", "f"]), PHRASES), max_size=4),
    PHRASES,
    PHRASES,
)
def test_any_macros_leave_an_earlier_finding_standing(macros, outside, inside):
    defined = "".join(f"#define {head} {body}\n" for head, body in macros)
    sound = Source("sound.cu", f(LAUNCH).encode())
    problems, _ = check([sound, Source("wild.cu", f(inside, defined + outside).encode())], {})
    assert any(problem.source is sound and problem.rule == "missing-device-guard" for problem in problems)


def test_a_guard_in_python_counts_for_a_function_exported_through_tvm(checked):
    files = {"ext.cu": WORKER + "\nTVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, f);"}
    assert paths(checked(files)) == ["f"]
    assert paths(checked({**files, "use.py": "with torch.cuda.device(x.device):\n    ext.scale(x)\n"})) == []
