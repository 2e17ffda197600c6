"""Compiled code. Each captured graph is cut in two: a body that the script's backend compiles, and the loss's tail.

The tail is the few operators from the sums over the samples on. It runs eagerly and is followed, and the body has a
summary, as a trusted module has. A graph has no branches, so following it once shows all that it can do.
"""

import copy
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.loss import (
    entering,
    following,
    internals,
    modules,
    propagation,
    sites,
    sizes,
    summaries,
    tags,
)
from gpupin.in_job.training.loss.following import kinds_in
from gpupin.in_job.training.loss.kinds import Kind, Node, Scaled, is_penalty
from gpupin.in_job.training.loss.step import step, thread

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ELEMENTWISE_LOSSES = {
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
}


class _Compiler:
    # Tilted shares have shapes that never come again. Compiling for them would waste time, and would make torch
    # compile all later graphs for a batch of any size. So the graphs of those steps run eagerly, and are then dropped.
    is_waiting = False
    has_drafts = False


compiler = _Compiler()


@cache
def intercept() -> None:
    internals.forget_compiled_code()
    internals.around_backends(_compile)
    internals.around_tracing(_tracing)


@contextmanager
def _tracing() -> Iterator[None]:
    outer, thread.in_compiler = thread.in_compiler, True
    try:
        with sizes.unwatched():
            yield
    finally:
        thread.in_compiler = outer


def drop_drafts() -> None:
    compiler.is_waiting = False
    if compiler.has_drafts:
        compiler.has_drafts = False
        internals.forget_compiled_code()


def _compile(graph: fx.GraphModule, inputs: list[Any], backend: Callable[[fx.GraphModule], Any]) -> Any:
    runner = _Runner(graph, inputs)
    if thread.is_followed and any(runner.kinds_of(inputs)):
        if compiler.is_waiting:
            compiler.has_drafts = True
            return runner.run
        runner.cut(inputs)
    if runner.body is not None:
        runner.compiled = backend(runner.body)
    return runner.run


class _Interpreter(fx.Interpreter):
    """It gives each node the site from which it was traced, and shows each result to `watch`."""

    def __init__(
        self, graph: fx.GraphModule, watch: Callable[[fx.Node, Any], None] = lambda *_: None
    ) -> None:
        super().__init__(graph)
        self._watch, self.extra_traceback = watch, False

    def run_node(self, node: fx.Node) -> Any:
        outer, sites.graph.site = sites.graph.site, node.meta.get("gpupin_site")
        try:
            result = super().run_node(node)
        finally:
            sites.graph.site = outer
        self._watch(node, result)
        return result


class _Runner:
    def __init__(self, graph: fx.GraphModule, inputs: list[Any]) -> None:
        _name_sites(graph)
        self.whole = _copy(graph, graph.graph.nodes)
        self.body: fx.GraphModule | None = graph
        self.tail: fx.GraphModule | None = None  # it takes the graph's inputs, and then the body's results
        self.compiled: Any = None
        self._in_tail: set[str] = set()
        self._handed_on: list[Any] = [getattr(node, "name", None) for node in _results(graph)]
        self._summaries: dict[Hashable, summaries.Summary | None] = {}
        buffers = entering.current.buffers()
        has_weights = any(isinstance(each, nn.Parameter) for each in (*inputs, *graph.parameters()))
        self._data = [
            n for n, x in enumerate(inputs) if has_weights and isinstance(x, Tensor) and id(x) not in buffers
        ]

    def kinds_of(self, inputs: Sequence[Any]) -> list[Kind | None]:
        kinds = [kind for _, kind in kinds_in(inputs)]
        if not any(kinds) and entering.assume_rows(inputs[n] for n in self._data):
            return [kind for _, kind in kinds_in(inputs)]
        return kinds

    def run(self, *inputs: Any) -> Any:
        if not thread.is_followed or not any(kinds := self.kinds_of(inputs)):
            with following.switched(False):
                if self.compiled is None:
                    return self.whole(*inputs)
                results = self.compiled(*inputs)
                return results if self.tail is None else self.tail(*inputs, *results)
        modules.distrust_open_calls()  # the compiled code would be guarded anew without the mode
        sizes.askers.add(None)
        key: Any = (
            tuple((type(kind), getattr(getattr(kind, "layout", None), "dim", None)) for kind in kinds),
            thread.in_per_rank,
        )
        if self.compiled is None or (summary := self._summaries.get(key)) is None:
            return self._follow(inputs, kinds, key)
        for kind in filter(None, kinds):
            propagation.note_use(kind)
        with following.switched(False):
            results = self.compiled(*inputs)
        summaries.apply(summary, kinds, [tensor for tensor, _ in kinds_in(results)])
        return results if self.tail is None else _Interpreter(self.tail).run(*inputs, *results)

    def _follow(self, inputs: Sequence[Any], kinds: list[Kind | None], key: Hashable) -> Any:
        handed_on, strays = {}, []

        def watch(node: fx.Node, result: Any) -> None:
            if node.name in self._handed_on:
                handed_on[node.name] = [(t, None if _is_penalty(t) else kind) for t, kind in kinds_in(result)]
            if (
                node.name not in self._in_tail
                and node.op not in ("placeholder", "output")
                and _is_of_tail(result)
            ):
                strays.append(node)

        results = _Interpreter(self.whole, watch).run(*inputs)
        found = [pair for name in self._handed_on for pair in handed_on.get(name, ())]
        self._summaries[key] = None if strays else summaries.summarize(kinds, found)
        return results

    def cut(self, inputs: list[Any]) -> None:
        """Find the tail in a rehearsal."""
        try:
            _split_losses(self.whole)
            self._in_tail = _rehearse(self.whole, inputs)
        except Exception as error:
            warn_once(
                f"a graph of torch.compile runs eagerly, because its loss cannot be told from the rest: {error!r}"
            )
            self.body = None
            return
        if not self._in_tail:
            return
        nodes = list(self.whole.graph.nodes)
        shared = {node for node in nodes if node.op == "placeholder" or internals.is_context_node(node)}
        later = {node for node in nodes if node.name in self._in_tail or node.op == "output"}
        sources = {source for node in later for source in node.all_input_nodes} - later - shared
        handed_on = [node for node in nodes if node in sources]
        self._handed_on = [node.name for node in handed_on]
        self.tail = _copy(
            self.whole, [node for node in nodes if node in shared or node in later], takes=handed_on
        )
        self.body = _copy(self.whole, [node for node in nodes if node not in later], gives=handed_on)


def _results(graph: fx.GraphModule) -> Any:
    return next(node for node in reversed(graph.graph.nodes) if node.op == "output").args[0]


def _is_of_tail(result: Any) -> bool:
    return any(
        isinstance(kind, Scaled) or (isinstance(kind, Node) and kind.share) for _, kind in kinds_in(result)
    )


def _is_penalty(value: Any) -> bool:
    return isinstance(value, Tensor) and is_penalty(tags.kind_of(value))


def _name_sites(graph: fx.GraphModule) -> None:
    """Nodes that work out sizes are left out, since only graphs for batches of any size have them."""
    earlier: Counter[Any] = Counter()
    for node in graph.graph.nodes:
        frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
        frames = [frame for frame in reversed(frames) if sites.is_scripts(frame[0])]
        if frames and isinstance(node.meta.get("example_value"), (Tensor, tuple, list)):
            key = (
                tuple(frames),
                getattr(node.target, "__name__", node.target) if node.op != "call_module" else "",
            )
            earlier[key] += 1
            node.meta["gpupin_site"] = sites.site_at(frames, (key[1], earlier[key]))


def _copy(
    source: fx.GraphModule, nodes: Any, *, takes: Sequence[fx.Node] = (), gives: Any = None
) -> fx.GraphModule:
    graph, copies = fx.Graph(), {}
    for node in (node for node in nodes if node.op == "placeholder"):
        copies[node] = graph.node_copy(node)
        vars(copies[node]).update(internals.sources_of(node))
    copies.update({node: graph.placeholder(f"from_body_{number}") for number, node in enumerate(takes)})
    for node in (node for node in nodes if node.op != "placeholder"):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    if gives is not None:
        graph.output(tuple(copies[node] for node in gives))
    result = fx.GraphModule(source, graph)
    result.meta = copy.copy(source.meta)
    for name in vars(source).keys() - vars(result).keys():  # the compiler's notes to its backend
        vars(result)[name] = vars(source)[name]
    return result


def _split_losses(graph: fx.GraphModule) -> None:
    """Only the last mean of a loss function belongs to the tail. Its softmax over a vocabulary should be compiled."""
    for node in list(graph.graph.nodes):
        is_labelled = node.target in (functional.cross_entropy, functional.nll_loss)
        if node.op != "call_function" or not (is_labelled or node.target in _ELEMENTWISE_LOSSES):
            continue
        named = internals.arguments_by_name(node)
        if (
            named["reduction"] != "mean"
            or named.get("size_average") is not None
            or named.get("reduce") is not None
        ):
            continue
        if not is_labelled and named.get("weight") is not None:
            continue
        with graph.graph.inserting_before(node):
            each = graph.graph.call_function(node.target, (), {**named, "reduction": "none"})
        each.meta = {key: value for key, value in node.meta.items() if key != "example_value"}
        if is_labelled and not named["target"].meta["example_value"].is_floating_point():
            node.target, node.args = (
                _mean_over_labels,
                (each, named["target"], named["weight"], named["ignore_index"]),
            )
        else:
            node.target, node.args = torch.mean, (each,)
        node.kwargs = {}
    graph.recompile()


def _mean_over_labels(losses: Tensor, labels: Tensor, weights: Tensor | None, ignored: int) -> Tensor:
    counted = labels != ignored
    return losses.sum() / (counted if weights is None else weights[labels * counted] * counted).sum()


def _rehearse(graph: fx.GraphModule, inputs: list[Any]) -> set[str]:
    """Run the graph on copies, and return the names of the nodes in its tail."""
    in_tail: set[str] = set()
    values: dict[fx.Node, Any] = {}
    read: list[tuple[Tensor, int]] = []
    penalties: list[fx.Node] = []

    def watch(node: fx.Node, result: Any) -> None:
        values[node] = result if node.users else None
        if node.op in ("placeholder", "output") or internals.is_context_node(node):
            return
        sources = node.all_input_nodes
        needs_tail = thread.needs_other_ranks or any(source.name in in_tail for source in sources)
        if needs_tail or _is_of_tail([result, *(values[source] for source in sources)]):
            in_tail.add(node.name)
            earlier = [values[source] for source in sources if source.name not in in_tail]
            read.extend((tensor, internals.version(tensor)) for tensor, _ in kinds_in(earlier))
        elif _is_penalty(result):
            penalties.append(node)
        thread.needs_other_ranks = False
        for source in sources:
            if all(user in values for user in source.users):
                values[source] = None

    with _rehearsal(graph, inputs), following.shown_again():
        _Interpreter(graph, watch).run(*map(_stand_in_for, inputs))
    if any(internals.version(tensor) != version for tensor, version in read):
        raise RuntimeError("the body would overwrite a tensor before the tail has read it")
    for node in reversed(penalties):  # the numbers that scale them may be counts
        if all(user.name in in_tail or user.op == "output" for user in node.users):
            in_tail.add(node.name)
    return in_tail


def _stand_in_for(value: Any) -> Any:
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value.node.hint
    if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
        return value
    with following.switched(False):
        copied = value.detach().clone()
    if (kind := tags.kind_of(value)) is not None:
        tags.give(copied, copy.copy(kind))
    return copied


@contextmanager
def _rehearsal(graph: fx.GraphModule, inputs: list[Any]) -> Iterator[None]:
    """Leave buffers, random streams and the record of this step as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in graph.buffers()]
    devices = list({each.device for each in inputs if isinstance(each, Tensor) and each.is_cuda})
    thread.is_rehearsing = True
    try:
        with (
            torch.random.fork_rng(devices),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            step.set_aside(),
        ):
            yield
    finally:
        thread.is_rehearsing = False
        for buffer, value in buffers:
            buffer.data.copy_(value)
