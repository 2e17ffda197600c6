"""The tail of a loss is all that follows its sums and means over the samples. It is recorded as nodes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupin.in_job.rowwise.layouts import Layout, MixedError, Owners
from gpupin.in_job.rowwise.operators import Operator
from gpupin.in_job.training.loss import internals, rows, sites, tags
from gpupin.in_job.training.loss.kinds import (
    Form,
    Kind,
    Meant,
    Node,
    Number,
    Operation,
    Part,
    Rows,
    Same,
    below,
    newest,
)
from gpupin.in_job.training.loss.step import step

LINEAR = rows.KEEPS_FACTORS | {"add", "sub", "rsub", "stack", "cat", "copy", "split", "write"}
_COPIED_ELEMENTS = 1 << 12  # a larger operand, such as a weight, is only referred to
_MOST_DEPTH, _MOST_ELEMENTS = 4096, 1 << 24  # a running sum must not keep all its terms


class Operands(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


def copy_of(tensor: Tensor) -> Tensor:
    """A copy through which the gradient reaches the tensor as it is now, whatever the script then does to it."""
    if not tensor.requires_grad:
        return tensor.clone()
    with internals.recording_gradients(), torch.enable_grad():
        return tensor.clone()


def node_of(tensor: Tensor, kind: Kind | None) -> Node:
    """A tensor as an operand. Autograd has given it its `grad_fn` by now, which it lacked when its kind was made."""
    if kind is None:
        if rows.is_number(tensor):
            return rows.number(tensor)
        return Same(sites.here(), copy_of(tensor) if tensor.numel() <= _COPIED_ELEMENTS else tensor)
    if tensor.requires_grad and internals.has_hooks(tensor):
        raise MixedError("changes the gradient of this rank's part of the loss with a hook")
    node = kind if isinstance(kind, Node) else _as_part(tensor, kind)
    if (
        internals.comes_from_custom_function(tensor)
        and node is kind
        and not getattr(node, "is_function_result", False)
    ):
        node = _result_of_function(node)
        tags.label(tensor, node)
    if isinstance(node, Part) and node.value is None:
        node.value, node.is_live, node.elements = copy_of(tensor), tensor.requires_grad, tensor.numel()
    if node.is_live and not (tensor.requires_grad and torch.is_grad_enabled()):
        return Operation(node.site, "detach", torch.detach, (node,), {})
    return node


def _as_part(tensor: Tensor, kind: Kind) -> Part:
    """A sum that was made in Python, or a value of the rank's own, which counts by the rank's rows."""
    site = sites.here()
    if isinstance(kind, Meant):
        share = newest(kind.shares)
        values = Rows(Layout(0, Owners(share.samples)), frozenset([share]), is_assumed=share.is_own)
        part = Part(site, values, share.rows, 1 if share.is_own else share.rows)
        part.is_meant = True
        return part
    assert isinstance(kind, Rows)
    rows.check_stand_ins(kind.shares)
    step.note_event(site)
    return Part(
        site, kind, tensor.numel() if kind.layout.is_spread else len(kind.layout.owners.samples), None
    )


def record(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], kinds: dict[int, Kind]
) -> Operands:
    """Call this before the operator runs, since it may overwrite an operand."""
    if operator.is_random:
        raise MixedError("draws random numbers for a sum over this rank's samples")

    def operand(value: Any) -> Any:
        if isinstance(value, Tensor):
            return node_of(value, kinds.get(id(value)))
        if isinstance(value, (list, tuple)):
            return [operand(item) if isinstance(item, Tensor) else item for item in value]
        return rows.number(value) if operator.is_pointwise and rows.is_number(value) else value

    operands = Operands(
        list(map(operand, args)), {name: operand(v) for name, v in kwargs.items() if name != "out"}
    )
    if operator.name == "copy" and id(args[0]) not in kinds:
        operands.args[0] = Same(sites.here(), args[0].detach())  # it gives only its shape
    if operator.name in ("mul", "div") and len(args) == 2:
        operands.args[:] = _factors(operator.name, *operands.args)
    return operands


def _factors(name: str, left: Node, right: Node) -> tuple[Node, Node]:
    for one, other in (right, left), (left, right):
        if isinstance(one, Number) and not isinstance(other, Number) and (name == "mul" or one is right):
            one.power, one.scales_a_sum = 1 if name == "mul" else -1, other.is_sum
            one.scales_a_penalty = other.share is None
    is_own_data = left.share is not None and left.share.is_own
    if (
        name == "div"
        and is_own_data
        and left.is_sum
        and isinstance(right, Number)
        and isinstance(right.value, Tensor)
    ):
        # The masks of data that the script has divided itself are not followed. What divides a sum is its count.
        assert left.share is not None
        count = Part(
            right.site,
            Rows(Layout(0, Owners(left.share.samples)), frozenset([left.share]), is_assumed=True),
            1,
            None,
        )
        count.value = right.value
        return left, count
    return left, right


def operation(operator: Operator, operands: Operands, index: int | None) -> Operation:
    function = operator.overload
    if "out" in operator.written:
        function = operator.overload.overloadpacket
    elif operator.written:
        function = _on_a_copy(operator.overload)
    return made(operator.name, function, operands, index)


def made(name: str, function: Any, operands: Operands, index: int | None = None) -> Operation:
    node = Operation(sites.here(), name, function, *operands, index)
    if node.depth > _MOST_DEPTH or node.elements > _MOST_ELEMENTS:
        raise MixedError("has been added up over too many steps to be added over the ranks")
    if name in ("mul", "div") and len(operands.args) == 2 and not operands.kwargs:
        _describe_product(node, *operands.args)
    elif name not in LINEAR:
        node.form = (
            Form.OTHER
            if any(each.is_live and each.share for each in node.operands)
            else max(node.form, Form.RATIO)
        )
    return node


def _describe_product(node: Operation, left: Node, right: Node) -> None:
    main, factor = (
        (right, left)
        if node.name == "mul" and (not left.share or (right.share and not left.is_live))
        else (left, right)
    )
    if factor.share and factor.is_live:
        node.form = Form.OTHER
    elif factor.share or factor.is_live:
        node.form = max(main.form, Form.RATIO)
    if node.name == "div" and main.share:
        value = factor.value if isinstance(factor, Number) else None
        may_be_count = isinstance(value, (int, float)) and (main.share.is_own or value % main.share.rows == 0)
        node.is_sum = main.is_sum and not (factor.is_sum or may_be_count)


def _on_a_copy(overload: Any) -> Any:
    return lambda first, *args, **kwargs: overload(first.clone(), *args, **kwargs)


def written_into(whole: Node, piece: Node, view: Tensor) -> Operation:
    """The node of a contiguous tensor, after a view of it has got the piece's value."""
    geometry = view.shape, view.stride(), view.storage_offset()

    def write(old: Tensor, new: Tensor) -> Tensor:
        result = old.clone(memory_format=torch.contiguous_format)
        result.as_strided(*geometry).copy_(new)
        return result

    return made("write", write, Operands([whole, piece], {}))


def evaluate(nodes: Sequence[Node], values: dict[Node, Any]) -> None:
    """Add the value of each operation among these nodes, which are in order. The others' values must be there."""

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(filled, value))
        return values[value] if isinstance(value, Node) else value

    for node in nodes:
        if isinstance(node, Operation):
            args = list(map(filled, node.args))
            if node.name == "div" and _is_count(node.args[1]):
                # No rank has a label. The script's guard has seen 0 and not NaN, so the weights must not get NaN.
                args[1] = args[1] + (args[1] == 0)
            result = node.function(*args, **{name: filled(value) for name, value in node.kwargs.items()})
            values[node] = result if node.index is None else result[node.index]


def _is_count(node: Any) -> bool:
    return isinstance(node, Node) and node.is_sum and not node.is_live


def local_value(node: Node) -> Tensor:
    nodes = below([node])
    values: dict[Node, Any] = {each: each.value for each in nodes if isinstance(each, (Part, Same, Number))}
    with torch.no_grad():
        evaluate(nodes, values)
    value: Tensor = values[node]
    return value


@dataclasses.dataclass
class Term:
    """A tail that amounts to one sum or one mean. `part` is one of those that it was made of."""

    part: Part
    count: float | Tensor | None
    counts_rows: bool
    scales: tuple[Number, ...]
    constants: tuple[Number, ...] = ()  # numbers that scale only some of it


def as_one_term(node: Node) -> Term | None:
    if isinstance(node, Part):
        return Term(node, node.count, node.counts_rows, node.scales) if node.power == 1 else None
    if not isinstance(node, Operation):
        return None
    terms = [each for each in node.operands if each.share]
    if node.name in ("mul", "div") and len(node.args) == 2:
        main, factor = node.args if node.name == "div" or node.args[0].share else reversed(node.args)
        if (term := as_one_term(main)) is None:
            return None
        if isinstance(factor, Number):
            term.scales += (factor,)
        elif factor.share:
            if node.name == "mul" or term.count is not None or (count := _count_in(factor)) is None:
                return None
            term.count = local_value(count).reshape(())
        return term
    if node.name not in LINEAR:
        return None
    found = [term for term in map(as_one_term, terms) if term]
    if not found or len(found) < len(terms):
        return None
    first, *others = found
    if first.count is None and any(each.is_live and not each.share for each in node.operands):
        return None
    for other in others:
        is_alike = first.count is other.count or (first.counts_rows and other.counts_rows)
        if not (is_alike or _are_equal(first.count, other.count)):
            return None
        first.constants += first.scales + other.scales + other.constants
        first.scales = ()
    return first


def _are_equal(one: float | Tensor | None, other: float | Tensor | None) -> bool:
    return one is not None and other is not None and float(one) == float(other)


def _count_in(divisor: Node) -> Node | None:
    """The sum in a divisor such as `mask.sum().clamp(min=1)`."""
    while (
        isinstance(divisor, Operation)
        and divisor.name in ("clamp", "clamp_min", "add")
        and divisor.args[0].share
    ):
        if any(each.share for each in divisor.operands[1:]):
            break
        divisor = divisor.args[0]
    is_count = divisor.is_sum and divisor.form is Form.LINEAR and not divisor.is_live
    return divisor if is_count and local_value(divisor).numel() == 1 else None


def _result_of_function(node: Node) -> Part:
    """The backward of a custom Function cannot be started from within, so its result must be a single part."""
    term = as_one_term(node)
    if term is None:
        raise MixedError(
            "is the result of a custom Function that computes more than one sum or mean over the samples"
        )
    old = term.part
    notes = old.notes.union(*(each.as_note() for each in term.constants))
    values = Rows(Layout(0, Owners(old.samples)), old.shares, notes, term.scales, old.is_assumed)
    part = Part(old.site, values, old.size, term.count)
    part.counts_rows, part.is_function_result = term.counts_rows, True
    return part
