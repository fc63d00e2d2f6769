"""Changing a model's graphs while keeping names unique and facts current."""

import contextlib
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.precision import WeightType, check_weight_type
from ort_recurrent.base.signatures import DOMAIN, FORMAT_VERSION, INPUTS
from ort_recurrent.compiler.editing.report import Decision, Report
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import Array, constant_fact
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_graphs,
    is_used,
    label,
    made_by,
    subgraphs,
    values_in,
)
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.compiler.ops.arguments import input_for, opset_has

Operand = ir.Value | Array | None


@dataclass(frozen=True)
class Settings:
    """What the caller asks of the compiler."""

    weights: WeightType | None = None
    keep_float: Collection[str] = ()
    for_streaming: bool = False  # keep every state and axis of time, so that they can be exposed
    is_mapped: bool = False  # the result's weights will leave memory once they are packed

    def __post_init__(self) -> None:
        check_weight_type(self.weights)


class Editor:
    """Edits a model. A new node is unused until `replace`, so a pass may give up half way."""

    def __init__(self, model: ir.Model, settings: Settings | None = None) -> None:
        self.model = model
        self.settings = settings or Settings()
        self.report = Report()
        self.facts = Facts(model)
        self.facts_are_stale = False
        self.changed = False  # enough to be worth returning a new model
        self.has_compiled_layers = False  # into a program that runs once a call
        # Our new ops, each with the names by which `keep_float` may refer to it.
        self.made: dict[ir.Node, set[str]] = {}
        # What was added since the graph was last tidied.
        self._new_nodes: list[ir.Node] = []
        self._new_constants: list[ir.Value] = []
        self._is_tidy = False
        self._names: dict[str, int] = {}
        self._copies: dict[tuple[ir.Graph, str, tuple[int, ...], int], ir.Value] = {}
        for graph in all_graphs(model.graph):
            self._names |= {item.name or "": 0 for item in (*values_in(graph), *graph)}

    def made_recurrent_ops(self) -> list[ir.Node]:
        """Return the sequence and cell ops that this rewrite has made."""
        return [node for node in self.made if is_recurrent(node)]

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self._names:
            self._names[hint] += 1
            name = f"{hint}_{self._names[hint]}"
        self._names[name] = 0
        return name

    def constant(self, graph: ir.Graph, array: Array, hint: str = "constant") -> ir.Value:
        """Return an initializer of ``graph`` that holds the array. Equal arrays share one."""
        array = np.asarray(array, order="C")
        data = array.reshape(-1).view(np.uint8)
        key = graph, array.dtype.name, array.shape, zlib.crc32(data.data)
        value = self._copies.get(key)
        if value is not None and value.is_initializer():
            known = np.asarray(self.facts.constant(value)).reshape(-1)
            if np.array_equal(known.view(np.uint8), data):
                return value
        name = self.fresh_name(hint)
        value = self._copies[key] = ir.Value(name=name, const_value=ir.tensor(array, name=name))
        graph.register_initializer(value)
        self._new_constants.append(value)
        self.facts.set(value, constant_fact(array))
        return value

    def as_value(self, beside: ir.Node, given: ir.Value | Array) -> ir.Value:
        """Return the operand, with an array made an initializer of the graph of ``beside``."""
        return given if isinstance(given, ir.Value) else self.constant(graph_of(beside), given)

    def add_node(
        self,
        before: ir.Node,
        op: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        domain: str = "",
    ) -> ir.Node:
        values = [None if each is None else self.as_value(before, each) for each in inputs]
        given = {k: v for k, v in (attributes or {}).items() if not (isinstance(v, list) and not v)}
        name = self.fresh_name(f"{label(before)}/{op}")
        results = [ir.Value(name=self.fresh_name(f"{name}:{i}")) for i in range(outputs)]
        node = ir.node(op, values, given, domain=domain, outputs=results, name=name)
        graph_of(before).insert_before(before, node)
        self._new_nodes.append(node)
        self.facts.add_node(node)
        return node

    def add(self, before: ir.Node, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Add a standard node with one output. ``axes`` goes wherever the model's opset has it."""
        if not opset_has(self.facts.opset, op):
            raise Declined(f"it needs a {op} node, which opset {self.facts.opset} lacks")
        for name in ("starts", "ends", "axes"):
            if name in attributes and input_for(op, name, self.facts.opset) is not None:
                inputs = (*inputs, np.array(attributes.pop(name), np.int64))
        return self.add_node(before, op, inputs, attributes).outputs[0]

    def as_scalar(self, before: ir.Node, value: ir.Value) -> ir.Value:
        return self.add(before, "Reshape", value, np.array([], np.int64))

    def add_recurrent(self, before: ir.Node, recurrent: RecurrentNode) -> dict[str, ir.Value]:
        """Add one of our sequence or cell ops, and return its outputs by name."""
        inputs = [recurrent.inputs.get(name) for name in INPUTS[recurrent.op]]
        while inputs[-1] is None:
            inputs.pop()
        for i, (name, given) in enumerate(zip(INPUTS[recurrent.op], inputs, strict=False)):
            if isinstance(given, np.ndarray):
                inputs[i] = self.constant(graph_of(before), given, f"{label(before)}/{name}")
        attributes = recurrent.attributes | {"format_version": FORMAT_VERSION}
        names = recurrent.output_names
        node = self.add_node(
            before, recurrent.op, inputs, attributes, outputs=len(names), domain=DOMAIN
        )
        return dict(zip(names, node.outputs, strict=True))

    def note_change(self) -> None:
        """Record that the graph was changed directly, and not through the editor."""
        self.changed = self.facts_are_stale = True
        self._is_tidy = False

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Replace ``old`` by ``new`` everywhere, and pass on its name where that is possible."""
        self.note_change()
        producer, graph = old.producer(), old.graph
        assert producer is not None and graph is not None
        # An input, an outer value or one already in use must keep its own name.
        is_free = new.producer() is not None and new.graph is graph and not is_used(new)
        if old.is_graph_output() and not is_free:
            new, is_free = self.add(producer, "Identity", new), True
        if is_free and old.name:
            new.name, old.name = old.name, self.fresh_name(f"{old.name}/replaced")
            if old.is_graph_output():
                # ORT cannot infer the types of a program's outputs, unless all are float32.
                needs_type = old.type is None and made_by(new, f"{DOMAIN}.TypedTensorIterator")
                new.type = new.type if needs_type else old.type
                new.shape, new.doc_string = old.shape, old.doc_string
                new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def remove(self, *nodes: ir.Node) -> None:
        """Remove nodes that nothing else reads, without waiting for `tidy`."""
        self.note_change()
        for node in nodes:
            _disconnect(node)
            graph_of(node).remove(node)

    def reissue(
        self, node: ir.Node, recurrent: RecurrentNode, targets: Mapping[str, ir.Value] | None = None
    ) -> ir.Node:
        """Replace one of our ops by ``recurrent``, whose outputs stand in for ``targets``."""
        targets = targets or dict(zip(recurrent.output_names, node.outputs, strict=True))
        outputs = self.add_recurrent(node, recurrent)
        for name, old in targets.items():
            if is_used(old):
                self.replace(old, outputs[name])
        new = outputs["Ho"].producer()
        assert new is not None
        self.succeed(new, node)
        return new

    def succeed(self, new: ir.Node | None, *old: ir.Node, decision: Decision | None = None) -> None:
        """Record that ``new`` has replaced ``old``, and give it the name of the first of those."""
        assert new is not None
        if old and old[0].name:
            new.name, old[0].name = old[0].name, self.fresh_name(f"{old[0].name}/replaced")
            new.doc_string = old[0].doc_string
            new.metadata_props.update(old[0].metadata_props)
        names = {name for node in old for name in self.made.pop(node, ())}
        self.made[new] = names | ({decision.node} if decision else set())
        self.report.replaced(new, old, decision)

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """Undo the nodes and constants that the block adds, but keep their facts."""
        nodes, constants = len(self._new_nodes), len(self._new_constants)
        try:
            yield
        finally:
            for node in reversed(self._new_nodes[nodes:]):
                _disconnect(node)
                graph_of(node).remove(node)
            for value in self._new_constants[constants:]:
                assert value.graph is not None and value.name is not None
                del value.graph.initializers[value.name]
            del self._new_nodes[nodes:], self._new_constants[constants:]

    def refresh(self) -> None:
        """Tidy the graph, and work out its facts again."""
        self.tidy()
        self.facts.refresh()
        self.facts_are_stale = False

    def tidy(self) -> None:
        """Sort the nodes, and remove the nodes and initializers that nothing uses."""
        if self._is_tidy and not self._new_nodes and not self._new_constants:
            return
        self._is_tidy, self._new_nodes, self._new_constants = True, [], []
        self.model.graph.sort()
        sweep(self.model.graph)
        self.made = {node: each for node, each in self.made.items() if node.graph is not None}


def graph_of(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph


def _disconnect(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
    for graph in subgraphs(node):
        for inner in graph:
            _disconnect(inner)
        graph.remove(list(graph))


def sweep(graph: ir.Graph) -> None:
    """Remove the unused nodes and initializers of a sorted graph."""
    unused = []
    for node in reversed(list(graph)):
        if any(map(is_used, node.outputs)):
            for inner in subgraphs(node):
                sweep(inner)
        else:
            _disconnect(node)
            unused.append(node)
    graph.remove(unused)  # all at once, since each call goes through the graph's outputs
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]
