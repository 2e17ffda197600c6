"""The rule about calling a model's own methods after DataParallel or DistributedDataParallel has wrapped it."""

import ast
import re
from collections.abc import Iterator

from gpupin.command.check.python.module import Module, is_branch
from gpupin.command.check.source import Problem

_RULE = "wrapper-hides-method"
_WRAPPERS = ("DataParallel", "DistributedDataParallel")
_RETURN_SELF = ("cuda", "to", "train", "eval", "half", "float")
# The attributes that the wrapper itself has, most of them from nn.Module.
_ITS_OWN = re.compile(
    r"_\w*|module|forward|train|training|eval|to|to_empty|cuda|cpu|half|float|double|bfloat16|type|apply|compile"
    r"|(named_)?(parameters|buffers|modules|children)|(load_)?state_dict|zero_grad|requires_grad_|share_memory"
    r"|register_\w+|add_module|[gs]et_(submodule|parameter|buffer|extra_state)|extra_repr|no_sync|join\w*|require_\w+"
    r"|device\w*|output_device|src_device_obj|dim|process_group|reducer|find_unused_parameters|static_graph"
    r"|broadcast_buffers|scatter|gather|replicate|parallel_apply|logger"
)
# The names of methods that are unlikely to compute anything for a backward pass.
_NO_TRAINING = re.compile(
    r"_?(get|set|is|has|num|save|load|init|reset|update|configure|freeze|unfreeze|enable|disable|export|generate"
    r"|sample|predict|infer|eval|test|valid|estimate|no_weight|flops|print|log|from|resize)(?!.*loss)\w*"
)


def check(module: Module) -> Iterator[Problem]:
    if "DataParallel" not in module.source.text:
        return
    # A subclass may forward attributes, which turns the crash into a silent bypass.
    subclasses = {
        node.name: {getattr(member, "name", "") for member in node.body}
        for node in module.all(ast.ClassDef)
        if any(module.name(base).endswith(_WRAPPERS) for base in node.bases)
    }
    seen: set[ast.AST] = set()
    for wrap in module.all(ast.Call):
        kind = module.called(wrap)
        if kind not in _WRAPPERS and kind not in subclasses:
            continue
        own = subclasses.get(kind, set())
        carriers = module.flow([wrap], _keeps_the_wrapper)
        inner = _inner_uses(module, wrap, carriers)
        # Calls that use the output of the wrapper's forward are fine: their gradients reach the wrapper, and a loss
        # is meant to be computed on one GPU.
        forwards = (call for call in module.all(ast.Call) if call.func in carriers)
        outputs = module.flow(forwards, lambda *_: True)
        for carrier in carriers - seen:
            access = module.parent[carrier]
            if (
                not isinstance(access, ast.Attribute)
                or isinstance(access.ctx, ast.Store)
                or module.exclusive(wrap, access)
            ):
                continue
            if access.attr == "module":
                inner += module.flow([access], is_branch)
            elif "__getattr__" in own:
                if access.attr not in own:
                    inner.append(carrier)
            elif not (_ITS_OWN.fullmatch(access.attr) or access.attr in own or _is_handled(module, access)):
                message = f"{kind} has no attribute {access.attr!r}, which belongs to the model inside it"
                yield module.problem(_RULE, access, message, origin=wrap)
        for model in inner:
            access = module.parent[model]
            if access in seen or module.parent[access] in outputs:
                continue
            if isinstance(access, ast.Attribute) and _trains_through(module, access):
                seen.add(access)
                harm = "its gradients are not averaged over the ranks"
                if kind == "DataParallel":
                    harm = "it runs on one GPU"
                message = f"{access.attr}() bypasses {kind}, so {harm}"
                yield module.problem(_RULE, access, message, origin=wrap)
        seen |= carriers


def _keeps_the_wrapper(above: ast.AST, child: ast.AST) -> bool:
    if isinstance(above, ast.IfExp):
        return child is not above.test and isinstance(child, ast.Call)
    method = child if isinstance(above, ast.Call) and child is above.func else above
    return isinstance(method, ast.Attribute) and method.attr in _RETURN_SELF


def _inner_uses(module: Module, wrap: ast.Call, carriers: set[ast.AST]) -> list[ast.AST]:
    """Return the later uses of the bare model, when the wrapper was assigned to another variable."""
    uses = module.uses_of(wrap.args[:1], module.parent[wrap])
    return [use for use in uses if use not in carriers and module.scope[use] is module.scope[wrap]]


def _is_handled(module: Module, access: ast.Attribute) -> bool:
    """Whether the script sets this attribute on the wrapper, or handles both wrapped and bare models."""
    name = module.name(access)
    stores = (node for node in module.all(ast.Attribute) if isinstance(node.ctx, ast.Store))
    if name in map(module.name, stores):
        return True
    for above, _ in module.climb(access):
        if isinstance(above, ast.Try) and any(
            "AttributeError" in ast.dump(handler) for handler in above.handlers
        ):
            return True
        if isinstance(above, (ast.If, ast.IfExp)):
            twin = f"{module.name(access.value)}.module.{access.attr}"
            if any(module.name(node) == twin for node in ast.walk(above)):
                return True
            if any(module.called(node) in ("isinstance", "hasattr") for node in ast.walk(above.test)):
                return True
    return False


def _trains_through(module: Module, access: ast.Attribute) -> bool:
    """Whether `access` is a method call whose result is probably used in a backward pass."""
    call = module.parent[access]
    if not isinstance(call, ast.Call) or call.func is not access or isinstance(module.parent[call], ast.Expr):
        return False
    if _ITS_OWN.fullmatch(access.attr) and access.attr != "forward":
        return False
    for above, _ in module.climb(call):
        heads = [*getattr(above, "decorator_list", ()), *getattr(above, "items", ())]
        names = (module.name(node) for head in heads for node in ast.walk(head))
        if any(name.endswith(("no_grad", "inference_mode")) for name in names):
            return False
    onward = module.flow([call], lambda above, _: module.called(above) not in ("detach", "item"))
    if any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in onward):
        return not access.attr.startswith("get_") or "loss" in access.attr
    where = getattr(module.scope[call], "name", "")
    harmless = _NO_TRAINING.fullmatch(access.attr) or _NO_TRAINING.fullmatch(where)
    return bool(call.args or call.keywords) and not harmless
