"""compat.py is the only file of the simulator that asks which torch it runs on."""

import ast

import pytest
from support import ROOT

SIMULATOR = ROOT / "src" / "gpupin" / "in_job" / "simulator"
TORCH = {"torch", "C", "dist", "c10d", "Tensor"}  # the names under which the simulator holds parts of torch
VERSIONS = {"__version__", "torch_version", "_RELEASE"}


def is_torchs(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id in TORCH


def is_call(node, *names):
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in names


def lists_torchs_names(node):
    if is_call(node, "set"):
        return any(map(lists_torchs_names, node.args))
    return is_call(node, "vars", "dir") and is_torchs(node.args[0])


def asks_which_torch(node):
    if isinstance(node, ast.Attribute):
        return node.attr in VERSIONS
    if isinstance(node, ast.alias):
        return node.name in VERSIONS
    if is_call(node, "hasattr") or (is_call(node, "getattr") and len(node.args) == 3):
        return is_torchs(node.args[0])
    if isinstance(node, ast.Compare):
        return any(map(lists_torchs_names, node.comparators))
    if isinstance(node, ast.BinOp):
        return lists_torchs_names(node.left) or lists_torchs_names(node.right)
    if isinstance(node, ast.ExceptHandler) and node.type is not None:
        return ast.unparse(node.type) in ("AttributeError", "ImportError", "ModuleNotFoundError")
    return False


def questions_in(source):
    return {ast.unparse(node) for node in ast.walk(ast.parse(source)) if asks_which_torch(node)}


def test_no_other_file_asks_which_torch_it_is():
    found = {path.name: questions_in(path.read_text()) for path in SIMULATOR.glob("*.py")}
    assert found.pop("compat.py")
    found["install.py"].discard("torch.__version__")  # it names the release in its messages
    found["functions.py"].discard("hasattr(C.TensorBase, name)")  # it sorts Tensor's methods, on any torch
    assert {name: questions for name, questions in found.items() if questions} == {}


@pytest.mark.parametrize(
    "source",
    [
        "torch.__version__ < '2.8'",
        "from torch import __version__",
        "compat._RELEASE",
        "hasattr(torch.compiler, 'set_stance')",
        "getattr(C, '_new', None)",
        "'_new' in vars(C)",
        "{'_new'} & set(dir(dist))",
        "try:\n    from torch import new\nexcept ImportError:\n    pass",
    ],
)
def test_each_way_of_asking_is_seen(source):
    assert questions_in(source)
