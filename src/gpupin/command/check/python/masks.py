"""The Python rules about CUDA_VISIBLE_DEVICES, which is called the mask here.

The pass finds every write to the mask: to os.environ, to a copy of the environment that is meant for a child
process, and inside a shell command. A write to os.environ after a call that initialises CUDA is
`mask-set-too-late`. Otherwise, a write that discards the old mask is `mask-overwritten`. Reads of the mask are
followed separately, for `mask-parsed-as-int`.

Code that respects the GPUs it was given must not be reported. So a write is not `mask-overwritten` if it hides all
GPUs, or if its value or a test that controls it derives from the old mask or from Slurm's GPU variables.
"""

import ast
import re
from collections.abc import Iterable, Iterator

from gpupin.base.variables import MASK
from gpupin.command.check.python.module import Module, is_branch, start, text_of
from gpupin.command.check.source import Problem

REPLACED = f"this replaces the {MASK} that the user or the scheduler gave"

# device_count() is absent because, since torch 2.4, it asks NVML and does not initialise CUDA.
_STARTS_CUDA = re.compile(
    r"torch\.cuda\.(is_available|init|current_device|set_device|get_device_\w+|synchronize|mem_get_info|Stream)"
)
_SET_IN_COMMAND = re.compile(
    rf"(?:^|[;&|(]|\bexport |\benv )\s*(?:\w+=\S*\s+){{0,9}}{MASK}=(?![\"']?\$|-1|\s|;|\"\"|'')"
)
_RUNS_COMMAND = re.compile(r"os\.(system|popen)|subprocess\.\w+")
_STILL_TEXT = ("split", "strip", "replace", "str", "list", "sorted", "tuple", "get", "enumerate")


def check(module: Module) -> Iterator[Problem]:
    if MASK not in module.source.text:
        return
    reads = module.reads_variable([MASK])
    grants = [*reads, *module.reads_variable(["SLURM_JOB_GPUS", "SLURM_STEP_GPUS"])]
    derived = module.flow([*grants, *_calls_to_enclosing(module, grants)], lambda *_: True)
    keys = module.flow((node for node in module.all(ast.Constant) if node.value == MASK), lambda *_: False)
    starts = _starts_of_cuda(module)

    def overwrites(write: ast.AST, value: ast.AST) -> bool:
        return text_of(value) not in ("", "-1") and not _respects_old_mask(module, write, value, derived)

    for write, value, always in _writes(module, keys):
        if early := next((node for node in starts if _comes_before(module, node, write)), None):
            where = module.source.describe(start(early)[0])
            message = f"CUDA was initialised on {where}, so setting {MASK} here has no effect"
            yield module.problem("mask-set-too-late", write, message)
        elif always and overwrites(write, value):
            yield module.problem("mask-overwritten", write, REPLACED)
    for write, value in (*_writes_for_children(module, keys), *_writes_in_commands(module)):
        if overwrites(write, value):
            yield module.problem("mask-overwritten", write, REPLACED)
    yield from _parsed_as_int(module, reads)


def _writes(module: Module, keys: Iterable[ast.AST]) -> Iterator[tuple[ast.AST, ast.AST, bool]]:
    """Yield each write of the mask to os.environ, its value, and whether it replaces an existing mask."""
    for keyword in module.all(ast.keyword):
        if keyword.arg == MASK and _calls(module, module.parent[keyword], "os.environ.update"):
            yield module.parent[keyword], keyword.value, True
    for key in keys:
        above = module.parent[key]
        statement = module.parent.get(above)
        if isinstance(above, ast.Subscript) and (value := _assigned_to(module, above)):
            if module.name(above.value) == "os.environ":
                yield above, value, True
        elif isinstance(above, ast.Dict) and key in above.keys and _updates(module, statement):
            yield above, above.values[above.keys.index(key)], True
        elif isinstance(above, ast.Call) and _calls(module, above, "os.putenv", "os.environ.setdefault"):
            yield above, above.args[-1], module.called(above) == "putenv"


def _writes_for_children(module: Module, keys: Iterable[ast.AST]) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yield each write of the mask to a copy of the environment, and its value."""

    def copies(above: ast.AST, child: ast.AST) -> bool:
        merged = isinstance(above, (ast.Dict, ast.BinOp)) or getattr(above, "attr", "") == "copy"
        return merged or module.called(above) in ("copy", "deepcopy", "dict")

    names: list[ast.expr] = [*module.all(ast.Attribute), *module.all(ast.Name)]
    own = {node for node in names if module.name(node) == "os.environ"}
    copied = module.flow(own, copies) - own
    for keyword in module.all(ast.keyword):
        if keyword.arg == MASK and module.parent[keyword] in copied:
            yield keyword, keyword.value
    for key in keys:
        above = module.parent[key]
        outer = module.parent.get(above)
        if isinstance(above, ast.Subscript) and (value := _assigned_to(module, above)):
            if above.value in copied:
                yield above, value
        elif isinstance(above, ast.Dict) and key in above.keys:
            index = above.keys.index(key)
            earlier = [outer.left] if isinstance(outer, ast.BinOp) else above.values[:index]
            if any(node in own or node in copied for node in earlier):
                yield above, above.values[index]


def _writes_in_commands(module: Module) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yield each string that sets the mask in a shell command, and the whole command."""

    def joins(above: ast.AST, _: ast.AST) -> bool:
        concatenates = isinstance(above, (ast.JoinedStr, ast.BinOp, ast.Attribute))
        return concatenates or module.called(above) == "format"

    for text in module.all(ast.Constant):
        if MASK in (words := text_of(text) or "") and _SET_IN_COMMAND.search(words):
            for command in sorted(module.flow([text], joins), key=start):
                call = module.parent[command]
                if isinstance(call, ast.Call) and _RUNS_COMMAND.fullmatch(module.name(call.func)):
                    yield text, command
                    break


def _assigned_to(module: Module, target: ast.Subscript) -> ast.expr | None:
    statement = module.parent[target]
    return statement.value if isinstance(statement, ast.Assign) and target in statement.targets else None


def _updates(module: Module, node: ast.AST | None) -> bool:
    merges = isinstance(node, ast.AugAssign) and module.name(node.target) == "os.environ"
    return merges or _calls(module, node, "os.environ.update")


def _calls(module: Module, node: ast.AST | None, *names: str) -> bool:
    return isinstance(node, ast.Call) and module.name(node.func) in names


def _respects_old_mask(module: Module, write: ast.AST, value: ast.AST, derived: set[ast.AST]) -> bool:
    """Whether the new value derives from the old mask, or a test of the old mask controls the write."""
    if value in derived:
        return True
    for above, child in module.climb(write):
        if isinstance(above, ast.If) and above.test in derived:
            return True
        if isinstance(above, ast.Try) and isinstance(child, ast.ExceptHandler):
            return any(node in derived for statement in above.body for node in ast.walk(statement))
    tests = (node for node in module.all(ast.If) if node.test in derived and start(node) < start(write))
    return any(module.scope[node] is module.scope[write] and _leaves(node) for node in tests)


def _leaves(test: ast.If) -> bool:
    return isinstance(test.body[-1], (ast.Return, ast.Raise, ast.Continue))


def _starts_of_cuda(module: Module) -> list[ast.Call]:
    """Return the calls that initialise CUDA, directly or through one function of this file, in source order."""

    def starts(call: ast.Call) -> bool:
        targets = [keyword.value for keyword in call.keywords if keyword.arg == "device"]
        if module.called(call) == "to":
            targets += call.args[:1]
        moves = isinstance(call.func, ast.Attribute) and call.func.attr == "cuda"
        named = any(target in on_cuda for target in targets)
        return moves or named or bool(_STARTS_CUDA.fullmatch(module.name(call.func)))

    words = [node for node in module.all(ast.Constant) if re.match(r"cuda(:|$)", text_of(node) or "")]
    on_cuda = module.flow(
        words, lambda above, _: isinstance(above, ast.JoinedStr) or module.called(above) == "device"
    )
    direct = list(filter(starts, module.all(ast.Call)))
    return sorted(direct + _calls_to_enclosing(module, direct), key=start)


def _calls_to_enclosing(module: Module, nodes: Iterable[ast.AST]) -> list[ast.Call]:
    """Return the calls to the functions that contain `nodes`."""
    helpers = {getattr(module.scope[node], "name", None) for node in nodes}
    return [call for call in module.all(ast.Call) if module.name(call.func) in helpers]


def _comes_before(module: Module, call: ast.Call, write: ast.AST) -> bool:
    same_statement = any(above is module.parent[write] for above, _ in module.climb(call))
    if same_statement and isinstance(write, ast.Subscript):
        return True  # the call computes the value that is assigned
    if module.scope[call] is module.scope[write]:
        return start(call) < start(write) and not module.exclusive(call, write)
    # Module-level code runs at import, before any function that is defined below it.
    return module.scope[call] is module.tree and start(call) < start(write)


def _parsed_as_int(module: Module, reads: list[ast.AST]) -> Iterator[Problem]:
    def still_text(above: ast.AST, child: ast.AST) -> bool:
        if isinstance(above, ast.Subscript):
            return child is above.value
        kept = isinstance(above, (ast.Attribute, ast.BoolOp)) or module.called(above) in _STILL_TEXT
        return kept or is_branch(above, child)

    entries = module.flow((node for node in reads if not isinstance(node, ast.Compare)), still_text)
    careful = {
        module.scope[node]
        for node in module.all(ast.Attribute)
        if node.attr in ("isdigit", "isdecimal", "isnumeric", "startswith") and node in entries
    }
    for prefix in module.all(ast.Constant):
        joined = module.parent[prefix]
        if prefix.value == "cuda:" and isinstance(joined, (ast.BinOp, ast.JoinedStr)):
            parts = (
                part.value if isinstance(part, ast.FormattedValue) else part
                for part in ast.iter_child_nodes(joined)
            )
            if not entries.isdisjoint(parts):
                message = f"torch numbers the GPUs in {MASK} from 0, whatever its entries are"
                yield module.problem("mask-parsed-as-int", joined, message)
    for call in module.all(ast.Call):
        words = [module.name(node) for node in (call.func, *call.args[:1])]
        converts = words[:1] == ["int"] or words == ["map", "int"]
        if converts and call.args and call.args[-1] in entries and module.scope[call] not in careful:
            blocks = (above for above, _ in module.climb(call) if isinstance(above, ast.Try))
            handlers = (handler for block in blocks for handler in block.handlers)
            if not any(_catches_value_error(module, handler) for handler in handlers):
                message = f"{MASK} can hold UUIDs, as it does for MIG and in many containers"
                yield module.problem("mask-parsed-as-int", call, message)


def _catches_value_error(module: Module, handler: ast.ExceptHandler) -> bool:
    kinds = ast.walk(handler.type) if handler.type else None
    return kinds is None or any(module.name(kind) in ("ValueError", "Exception") for kind in kinds)
