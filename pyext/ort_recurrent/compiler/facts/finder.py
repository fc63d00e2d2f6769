"""The facts of every value in a model.

They rest only on what ORT enforces: the types, ranks and fixed sizes of the inputs. `value_info`
may be wrong, and two inputs' axes may differ even if they share a name, so each has its own symbol.
An input that is declared as a scalar may be given any shape.
"""

import contextlib
import copy
import itertools
from collections import ChainMap
from collections.abc import Hashable, MutableMapping

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler.facts import control_flow, values
from ort_recurrent.compiler.graph.fact import (
    INTEGERS,
    Array,
    Fact,
    LoopFacts,
    Shape,
    constant_fact,
    object_array,
    stored_fact,
)
from ort_recurrent.compiler.graph.geometry import broadcast
from ort_recurrent.compiler.graph.nodes import Declined, is_standard, op_of, operand, subgraphs
from ort_recurrent.compiler.graph.recurrent_node import is_recurrent
from ort_recurrent.compiler.graph.symbols import Expr, Int, new_integer, new_size, sizes_in
from ort_recurrent.compiler.ops.record import RECORDS, Op, unknown_sizes
from ort_recurrent.compiler.ops.table import record_of


def _declared(value: ir.Value) -> Fact:
    if not isinstance(value.type, ir.TensorType):
        return Fact()
    if value.shape is None or len(value.shape) == 0:
        return Fact(value.dtype)
    dims = (dim if isinstance(dim, int) and dim >= 0 else new_size() for dim in value.shape)
    return Fact(value.dtype, tuple(dims))


def _constant_node(node: ir.Node) -> Fact:
    if len(node.attributes) != 1:
        raise Declined("a Constant must have one value")
    (given,) = node.attributes.values()
    if given.name == "value":
        return stored_fact(given.value)
    dtype = {"value_int": np.int64, "value_float": np.float32}.get(given.name.removesuffix("s"))
    return Fact() if dtype is None else constant_fact(np.array(given.value, dtype))


def _types_and_shapes(op: Op) -> list[Fact]:
    try:
        shapes = op.shapes()
    except Declined:
        rank = op.rank()
        shapes = [] if rank is None else [unknown_sizes(rank)]
    return [Fact(dtype, shape) for dtype, shape in itertools.zip_longest(op.types(), shapes)]


class Facts:
    def __init__(self, model: ir.Model) -> None:
        self.opset = model.opset_imports.get("", 1)
        self.loops: dict[ir.Node, LoopFacts] = {}
        # For a loop's iteration number, its trip count.
        self.counts_below: dict[Int, Int] = {}
        # For a value that a loop carries unchanged, the outer value that it is.
        self.carried_from: dict[ir.Value, ir.Value] = {}
        # For an If with a branch that leads only to an error, the condition that takes the other.
        self.required_conditions: dict[ir.Node, bool] = {}
        self.depth = 0  # of the graph that is being worked through
        self.is_tentative = False  # whether the facts there rest on something not yet proved
        self._facts: MutableMapping[ir.Value, Fact] = {}
        self._sizes: dict[Hashable, Expr] = {}
        self._broadcast_of: dict[Int, frozenset[Int]] = {}
        self._roots: dict[Int, frozenset[Expr]] = {}
        self._graph = model.graph
        self._inputs = [_declared(value) for value in model.graph.inputs]
        self.refresh()

    def refresh(self) -> None:
        """Work through the whole model again, after a pass has made more provable."""
        self.add_graph(self._graph, self._inputs)

    def supposing(self) -> "Facts":
        """Return facts that start as these, and can be changed without changing these."""
        supposed = copy.copy(self)
        supposed._facts = ChainMap({}, self._facts)
        supposed.loops = dict(self.loops)
        supposed.is_tentative = True
        return supposed

    def __call__(self, value: ir.Value) -> Fact:
        return self._facts.get(value) or Fact()

    def constant(self, value: ir.Value | None) -> Array | None:
        return None if value is None else self(value).constant

    def set(self, value: ir.Value, fact: Fact) -> None:
        if fact.dtype is None and isinstance(value.type, ir.TensorType):
            fact.dtype = value.dtype
        if fact.dtype in INTEGERS and fact.size == 1 and not fact.load and fact.symbolic is None:
            fact.symbolic = object_array(new_integer(), (1,) * (fact.rank or 0))
            fact.is_opaque = True
        self._facts[value] = fact

    def add_input(self, value: ir.Value, fact: Fact) -> None:
        """Record the fact of an input that has just been appended to the model."""
        self._inputs.append(fact)
        self.set(value, fact)

    def share_size(self, first: ir.Value, axis: int, size: Expr) -> None:
        """Give ``size`` to an input's axis, and to other inputs' axes of the same name."""
        name = getattr(first.shape and first.shape[axis], "value", None)
        for value, fact in zip(self._graph.inputs, self._inputs, strict=True):
            names = [getattr(dim, "value", None) for dim in value.shape or ()]
            if fact.shape is not None and (value is first or (name and names.count(name) == 1)):
                own = axis if value is first else names.index(name)
                fact.shape = (*fact.shape[:own], size, *fact.shape[own + 1 :])
        self.refresh()

    def add_graph(self, graph: ir.Graph, inputs: list[Fact]) -> list[Fact]:
        """Work through a graph, given the facts of its inputs; return those of its outputs."""
        for value in graph.initializers.values():
            if value.const_value is not None:
                self.set(value, stored_fact(value.const_value))
        # An initializer that is also an input can be overridden, so this comes second.
        for value, fact in zip(graph.inputs, inputs, strict=True):
            self.set(value, fact)
        for node in graph:
            self.add_node(node)
        return [self(value) for value in graph.outputs]

    def add_node(self, node: ir.Node) -> None:
        try:
            found = self._infer(node)
        except Declined:
            found = []
        for value, fact in itertools.zip_longest(node.outputs, found[: len(node.outputs)]):
            self._facts[value] = fact or Fact()
        if is_standard(node) and not any(
            isinstance(a.value, ir.ExternalTensor) for a in node.attributes.values()
        ):
            with contextlib.suppress(Declined):
                values.evaluate(record_of(self, node))
        for value in node.outputs:
            self.set(value, self(value))

    def _infer(self, node: ir.Node) -> list[Fact]:
        if subgraphs(node):
            return control_flow.infer(self, node)
        if op_of(node) == "Constant":
            return [_constant_node(node)]
        is_declared = any(value.meta.get("is_declared") for value in node.outputs)
        if is_declared or (node.domain == DOMAIN and not is_recurrent(node)):
            # As the pass that made it left them. In a loop, its integers are new in each step.
            return [Fact(self(value).dtype, self(value).shape) for value in node.outputs]
        if is_standard(node) or op_of(node) in RECORDS:
            return _types_and_shapes(record_of(self, node))
        return []

    def size_for(self, key: Hashable) -> Expr:
        """Return a symbol for a size that ``key`` determines."""
        return self._sizes.setdefault(key, new_size())

    def new_size_from(self, size: Expr) -> Expr:
        """Return a new symbol for some function of ``size``."""
        derived = new_size()
        self._roots[derived] = self.roots(size) | {derived}
        return derived

    def roots(self, dim: Int) -> frozenset[Expr]:
        """Return the symbols that ``dim`` is made of, by arithmetic or by broadcasting."""
        return frozenset().union(*(self._roots.get(size, {size}) for size in sizes_in(dim)))

    def broadcast(self, *given: Shape) -> Shape:
        return broadcast(*given, merge=self._broadcast_size)

    def _broadcast_size(self, sizes: frozenset[Int]) -> Expr:
        """Return one symbol for all broadcasts of the same symbols, in any order or grouping."""
        free = frozenset().union(*(self._broadcast_of.get(size, {size}) for size in sizes))
        merged = self.size_for(free)
        self._broadcast_of[merged] = free
        self._roots[merged] = frozenset().union(*map(self.roots, sizes))
        return merged

    def source(self, value: ir.Value) -> ir.Value:
        """Return the earliest value that provably is the same tensor as ``value``."""
        while True:
            node = value.producer()
            if value in self.carried_from:
                value = self.carried_from[value]
            elif node is not None and self._changes_nothing(node, value):
                value = operand(node)
            else:
                return value

    def _changes_nothing(self, node: ir.Node, output: ir.Value) -> bool:
        try:
            return output is node.outputs[0] and record_of(self, node).changes_nothing()
        except Declined:
            return False
