"""Find what Python can call through pybind11, TORCH_LIBRARY, RegisterOperators, TVM FFI and PyMethodDef.

These are the entry points that need a device guard. A regular expression finds each registration, and the syntax tree
splits it into arguments. The text is ASCII by now, so the tree's byte offsets are also offsets into the string.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpupin.command.check.cpp.actions import NAMED_LAMBDA, Call
from gpupin.command.check.cpp.outline import Function
from gpupin.command.check.cpp.syntax import Tree, descendants

# A registration up to its opening parenthesis, such as `m.def(`. `.impl(` and `.op(` count only before a string.
_BINDS = re.compile(
    r'[.>]\s*(?:template\s+)?(?:def(?:_static|_property\w*)?\s*\(|(?:impl|op)\s*\((?=[^,;]{0,99}"))'
    r"|RegisterOperators\s*\w*\s*\(|cpp_function\s*\(|TVM_FFI_DLL_EXPORT_TYPED_FUNC\s*\("
)
# An entry of a PyMethodDef table: `"name", (PyCFunction)function, METH_VARARGS`.
_METHOD = re.compile(r'"(\w+)"\s*,[^{};"]{0,300}?\b(\w+)[\s)]*,[\s.\w=(]{0,40}\bMETH_')
_CLASS = re.compile(r"\bclass_\s*<\s*(?:\w+\s*::\s*)*(\w+)")  # `py::class_<ns::Name`
# `outer::scope::name`, in three groups. A string matches too, with no group, so that the words in it are passed over.
_IDENTIFIER = re.compile(r'"[^"]*"|(?:(?:\b(\w+)\s*::\s*)?\b(\w+)\s*::\s*)?\b(\w+)\b(?!\s*::)')
_PYTHON_NAME = re.compile(r'"(?:\w+::)?(\w+)')  # `"scale"` or `"mylib::scale"`
# An argument that only describes the binding: a docstring, or `py::arg("x")` and the like.
_DESCRIPTION = re.compile(r'"|(\w+\s*::\s*)?(arg|arg_v|call_guard|keep_alive|return_value_policy)\b')


class Binding(NamedTuple):
    name: str  # the name that Python calls
    mentions: list[Call]  # each identifier in the arguments; the caller finds out which of them are functions
    inline: Function | None  # the lambda, if one is bound in place of a named function


def bindings_in(function: Function) -> Iterator[Binding]:
    """`function` can also be a statement at file scope, such as a PyMethodDef table."""
    text = function.body
    if "METH_" in text:
        for method in _METHOD.finditer(text):
            yield Binding(method[1], [Call(method[2])], None)
    if not (matches := list(_BINDS.finditer(text))):
        return
    tree = Tree(text)
    classes = [(match.start(), match[1]) for match in _CLASS.finditer(text)]
    lambda_variables = {}
    for match in NAMED_LAMBDA.finditer(text):
        tree.go_to(match.end() - 1)  # tree.path now leads from the root down to the lambda's `[`
        lambda_variables[match[1]] = [node for node in tree.path[-3:] if node.type == "lambda_expression"]
    for match in matches:
        tree.go_to(match.end() - 1)
        arguments = tree.path[-2]  # the parent of the opening parenthesis
        parsed = arguments.type == "argument_list"
        parts = (
            list(map(tree.of, arguments.named_children)) if parsed else _split_by_commas(text, match.end())
        )
        name = _python_name(match[0], parts[0] if parts else "")
        lambdas = list(descendants(arguments, "lambda_expression", depth=6)) if parsed else []
        lambdas += (node for part in parts for node in lambda_variables.get(part, ()))
        if lambdas:
            for node in lambdas:
                # The lambda becomes a Function of its own. Its last child is its body.
                start, end = function.start + node.children[-1].start_byte, function.start + node.end_byte
                parameters = tree.parameters(next(descendants(node, "parameter_list", depth=2), None))
                at = function.start + node.start_byte
                inline = Function(
                    function.unit, function.expansion, name, at, start, end, parameters=parameters
                )
                yield Binding(name, [], inline)
        elif parts and re.search(r"\binit\s*<", parts[0]):
            # A constructor. It is taken to belong to the last class_<> before it, as in a chain of .def() calls.
            owner = next((owner for offset, owner in reversed(classes) if offset < match.start()), "")
            yield Binding(owner, [Call(owner, arity=_count_types(parts[0]))], None)
        else:
            words = (
                word for part in parts if not _DESCRIPTION.match(part) for word in _IDENTIFIER.finditer(part)
            )
            mentions = [Call(word[3], word[2] or "", outer=word[1] or "") for word in words if word[3]]
            if mentions:
                yield Binding(name, mentions, None)


def _python_name(registration: str, first_argument: str) -> str:
    if registration.startswith("TVM"):  # its macro takes the name without quotes
        return first_argument
    quoted = _PYTHON_NAME.search(first_argument)
    return quoted[1] if quoted else "__init__"  # pybind11 registers only constructors without a name


def _split_by_commas(text: str, start: int) -> list[str]:
    """Find the arguments after a parse error, in the text up to the next registration or semicolon."""
    return [part.strip() for part in re.split(r";|\)\s*\.", text[start : start + 2000])[0].split(",")]


def _count_types(init: str) -> int:
    """Count the constructor's arguments in `py::init<int, std::pair<int, int>>()`."""
    types = init.partition("<")[2].rpartition(">")[0]
    for _ in range(5):  # each pass removes one level of nested template arguments
        types = re.sub(r"<[^<>]*>", "", types)
    return types.count(",") + 1 if types.strip() else 0
