"""Judge the rules and the probe on torch's own operator samples (OpInfo), and print the outcomes as JSON.

Each dimension of each operator's first tensor is taken for the samples in turn. Where `rowwise` says that they stay
apart, autograd is the judge: the part of the result that is said to belong to one sample must have no gradient from
any other. Where it says that they add up, the two halves of the batch must add up to the whole.

python tests/rowwise/operator_samples.py [NAME...]
"""

import json
import sys
import warnings
from collections import Counter
from itertools import islice

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpupin.in_job.rowwise import probing, reductions, rules
from gpupin.in_job.rowwise.layouts import Layout, MixedError, Owners
from gpupin.in_job.rowwise.operators import Call, describe, tensors_in

SAMPLES = 6
# Their results are not functions of their arguments.
UNINITIALISED = {"empty_like", "new_empty", "new_empty_strided", "resize", "resize_as"}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(
            (func, [a.detach().clone() if torch.is_tensor(a) else a for a in args], kwargs or {})
        )
        return func(*args, **(kwargs or {}))


def calls_of(info):
    for sample in islice(info.sample_inputs("cpu", torch.float64), SAMPLES):
        with Recorder() as recorder:
            try:
                info(sample.input, *sample.args, **sample.kwargs)
            except Exception:
                continue
        yield from recorder.calls[:8]


def owners_along(layout, length):
    owners = layout.owners
    return [owners.samples[index // owners.repeat % len(owners.samples)] for index in range(length)]


def judge_apart(x, dim, outputs, layouts):
    for output, layout in zip(outputs, layouts, strict=True):
        if not output.requires_grad or output.is_complex() or not output.numel():
            continue
        if layout is None:
            (gradient,) = torch.autograd.grad(output, x, torch.rand_like(output), True, allow_unused=True)
            if gradient is not None and gradient.nan_to_num(0, 0, 0).any():
                return "wrong"
        if layout is None or not layout.owners.repeat:
            continue
        for sample in list(dict.fromkeys(layout.owners.samples))[:3]:
            weights = torch.rand_like(output) + 0.5
            if layout.is_spread:
                others = [owner != sample for owner in owners_along(layout, output.shape[layout.dim])]
                weights.movedim(layout.dim, 0)[torch.tensor(others)] = 0
            (gradient,) = torch.autograd.grad(output, x, weights, retain_graph=True, allow_unused=True)
            if gradient is not None:
                gradient = gradient.nan_to_num(0, 0, 0).movedim(dim, 0).clone()
                gradient[sample] = 0
                if gradient.abs().max() > 1e-9:
                    return "wrong"
    return "apart"


def judge_sum(func, args, kwargs, dim, whole, reduction):
    """Losses are left to the training tests, because their targets would have to be cut too."""
    if len(tensors_in(args)) > 1 or whole.dtype == torch.bool:
        return "adds up"
    halves = args[0].detach().tensor_split(2, dim)
    total = 0
    for half in halves:
        weight = half.shape[dim] / args[0].shape[dim] if reduction.count else 1
        total = total + func(half, *args[1:], **kwargs) ** reduction.power * weight
    return (
        "adds up"
        if torch.allclose((total ** (1 / reduction.power)).to(whole), whole, equal_nan=True)
        else "wrong"
    )


def judge(func, args, kwargs, dim):
    operator, x = describe(func), args[0].detach().clone().requires_grad_()
    args = [x, *args[1:]]
    try:
        outputs = [leaf for leaf in tree_leaves(func(*args, **kwargs)) if torch.is_tensor(leaf)]
    except RuntimeError:  # it takes no gradient, or needs more of its argument's storage than a copy has
        return None
    if not outputs or any(output.layout != torch.strided for output in outputs):
        return None
    batched = [(x, Layout(dim, Owners(tuple(range(x.shape[dim])))))]
    call = Call(operator, operator.bind(args, kwargs), batched, outputs)
    try:
        if reduction := reductions.over_samples(call):
            return judge_sum(func, args, kwargs, dim, outputs[0], reduction)
        if (layouts := rules.layouts_after(call)) is not None:
            return judge_apart(x, dim, outputs, layouts)
        if (findings := probing.probe(func, args, kwargs, batched)) is None:
            return "unknown"
        layouts = [finding.layout(batched, output) for finding, output in zip(findings, outputs, strict=True)]
        return "probed " + judge_apart(x, dim, outputs, layouts)
    except MixedError:
        return "mixed"


def main(names):
    from torch.testing._internal.common_methods_invocations import op_db

    counts, faults, operators, seen = Counter(), {}, set(), set()
    for info in op_db:
        if torch.float64 not in info.supported_dtypes("cpu") or (names and info.name not in names):
            continue
        torch.manual_seed(0)
        for func, args, kwargs in calls_of(info):
            first, operator = args[0] if args else None, describe(func)
            if not torch.is_tensor(first) or first.dtype != torch.float64 or first.layout != torch.strided:
                continue
            form = str((func, [a.shape if torch.is_tensor(a) else a for a in tree_leaves(args)], kwargs))
            if operator.written or operator.name in UNINITIALISED or form in seen or first.numel() > 5000:
                continue
            seen.add(form)
            for dim in (dim for dim, size in enumerate(first.shape) if size > 1 and first.numel()):
                try:
                    outcome = judge(func, args, kwargs, dim)
                except (NotImplementedError, RuntimeError) as error:  # autograd has no formula for some
                    outcome = (
                        None if "derivative" in str(error) or "not implemented" in str(error) else repr(error)
                    )
                if outcome in ("apart", "probed apart", "adds up", "mixed", "unknown"):
                    counts[outcome] += 1
                    operators.add(operator.name)
                elif outcome:
                    faults[f"{func} along {dim}"] = f"{outcome}: {form}"[:300]
    print(json.dumps({"operators": len(operators), "counts": counts, "faults": faults}, indent=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
