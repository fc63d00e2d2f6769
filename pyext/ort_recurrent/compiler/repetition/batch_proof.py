"""Prove that a model keeps the entries of its own batch apart, so that callers can share a run.

The batch gets a symbol, and is followed from the inputs as `streaming` follows time. A value then
has *rows*, one for each entry; or is arithmetic on the batch's size, which may only give other
values their shapes; or is the same whatever the batch holds.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ort_recurrent.base.draws import is_drawing
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_nodes,
    describe,
    is_standard,
    is_used,
    op_of,
    operand,
    operands,
    reads,
    subgraphs,
)
from ort_recurrent.compiler.graph.recurrent_node import (
    INPUT_LAYOUTS,
    OUTPUT_LAYOUTS,
    RecurrentNode,
    is_recurrent,
)
from ort_recurrent.compiler.graph.symbols import AllPositive, Expr, new_size, product
from ort_recurrent.compiler.ops.record import RECORDS
from ort_recurrent.compiler.pipeline import Pass, restructure, run_in_order
from ort_recurrent.compiler.prepare.decided_branches import inline_decided_branches
from ort_recurrent.compiler.prepare.unfuse import unfuse
from ort_recurrent.compiler.streaming.time_axis import (
    TimeAxis,
    depends_on_length,
    follow_time,
    repeated_over_time,
    time_axis_in,
)

# The inputs of these after the first give only the result's shape.
_SIZED_OPS = ("Expand", "Reshape", "Resize", "Tile")
# Chunks of time would not get the draws that the whole does, so the records give these no axes.
_DRAWS_FOR_EACH_ENTRY = ("Bernoulli", "RandomNormalLike", "RandomUniformLike")
# These treat each entry of a first axis on its own, if all of their first few inputs have it. A
# record cannot say that, or gives no axes, which `streaming` would take as leave to cut chunks.
_BATCH_FIRST = {"ConvInteger": 1, "GridSample": 2, "LRN": 1, "Multinomial": 1, "QLinearConv": 1}
_MIXES = "it is not known to keep the entries of the batch apart"


class BatchAxes(NamedTuple):
    """Where the batch is, by name. An input or output that is not listed is the same for all."""

    inputs: dict[str, int]
    outputs: dict[str, int]


def find_batch_axes(
    model: onnx.ModelProto, varying: Collection[str], scalars: Collection[str]
) -> BatchAxes:
    """Return a batch that all ``varying`` inputs have, or raise Declined.

    ``scalars`` are the inputs that are known to be given with rank 0.
    """
    reasons = []
    for axes in _proposals(model.graph, varying):
        try:
            return BatchAxes(axes, prove_batch(model, axes, scalars))
        except Declined as declined:
            reasons.append(str(declined))
    raise Declined(reasons[0] if reasons else "its inputs have no free axis for a batch")


def prove_batch(
    model: onnx.ModelProto, axes: Mapping[str, int], scalars: Collection[str]
) -> dict[str, int]:
    """Return the outputs' batch axes, given those of the inputs; or raise Declined."""
    editor, size = Editor(normalize(model)), new_size()
    facts, graph = editor.facts, editor.model.graph
    assume_scalars(facts, graph, scalars)
    rows = {v: TimeAxis(axes[v.name]) for v in graph.inputs if v.name and v.name in axes}
    for value, place in rows.items():
        shape = facts(value).shape or ()
        facts(value).shape = (*shape[: place.axis], size, *shape[place.axis + 1 :])
    editor.refresh()
    if any(op_of(node) in ("Loop", "Scan") for node in all_nodes(graph)):
        restructure(editor)  # a loop over a cell becomes an op whose rows are known
    else:
        run_in_order(editor, [Pass(unfuse), Pass(inline_decided_branches)])
    places = _Proof(facts, size, rows).through(graph)
    return {v.name or "": p.axis for v, p in zip(graph.outputs, places, strict=True) if p}


def assume_scalars(facts: Facts, graph: ir.Graph, scalars: Collection[str]) -> None:
    """Give rank 0 to these inputs. The other facts are then stale."""
    for value in graph.inputs:
        if value.name in scalars and facts(value).shape is None:
            facts(value).shape = ()


def may_differ_between_runs(node: ir.Node) -> bool:
    """Return whether a node may draw random numbers, as one of an unknown op may."""
    nested = [node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))]
    return any(
        is_drawing(each.op_type, each.inputs) or not (is_standard(each) or op_of(each) in RECORDS)
        for each in nested
    )


def weight_bytes(model: onnx.ModelProto) -> int:
    """Return about how many bytes of weights a run reads. A table of entries does not count."""
    tables = {node.input[0] for node in model.graph.node if node.op_type == "Gather"}
    tensors = [each for each in model.graph.initializer if each.name not in tables]
    tensors += [a.t for node in model.graph.node for a in node.attribute if a.HasField("t")]
    return sum(math.prod(each.dims) * ir.DataType(each.data_type).bitwidth // 8 for each in tensors)


def _proposals(graph: onnx.GraphProto, varying: Collection[str]) -> Iterator[dict[str, int]]:
    """Yield axes that may be the batch: those that share a name, and the first free ones."""
    free: dict[str, dict[int, str]] = {}
    weights = {each.name for each in graph.initializer}
    for value in graph.input:
        dims = enumerate(value.type.tensor_type.shape.dim)
        if value.name not in weights:
            free[value.name] = {i: dim.dim_param for i, dim in dims if dim.dim_value <= 0}
    names = dict.fromkeys(dim for dims in free.values() for dim in dims.values() if dim)
    found = [
        {name: axis for name, dims in free.items() for axis, dim in dims.items() if dim == chosen}
        for chosen in names
    ]
    first = {name: min(dims) for name, dims in free.items() if dims}
    found += [first, {name: axis for name, axis in first.items() if name in varying}]
    for index, axes in enumerate(found):
        if axes.keys() >= set(varying) and axes not in found[:index]:
            yield axes


class _Proof:
    def __init__(self, facts: Facts, size: Expr, rows: dict[ir.Value, TimeAxis]) -> None:
        self.facts, self.size, self.rows = facts, size, rows

    def through(self, graph: ir.Graph) -> list[TimeAxis | None]:
        """Return where the batch is in each of the graph's outputs."""
        for node in graph:
            if op_of(node) == "If" and not self._varies(operand(node)):
                self._visit_branches(node)
                continue
            try:
                self._visit(node)
            except Declined as why:
                raise Declined(f"{describe(node)} may mix the entries of the batch") from why
        places = [self.rows.get(value) for value in graph.outputs]
        for value, place in zip(graph.outputs, places, strict=True):
            if place.merged_after is not None if place else self._varies(value):
                raise Declined(f"{value.name!r} does not have one entry for each of the batch")
        return places

    def _varies(self, value: ir.Value) -> bool:
        return value in self.rows or depends_on_length(self.facts, value, self.size)

    def _visit_branches(self, node: ir.Node) -> None:
        first, second = map(self.through, subgraphs(node))
        if first != second:
            raise Declined(f"the branches of {describe(node)} differ in where the batch is")
        self.rows |= {v: place for v, place in zip(node.outputs, first, strict=True) if place}

    def _visit(self, node: ir.Node) -> None:
        op, varying = op_of(node), list(filter(self._varies, reads(node)))
        if not varying:
            if may_differ_between_runs(node):
                raise Declined("all entries would get the same draw")
            return
        has_rows = any(value in self.rows for value in varying)
        if (op in ("Shape", "Size") or not has_rows) and self._gives_sizes(node):
            return
        sizes = node.inputs[1:] if op in _SIZED_OPS else ()
        if op == "ConstantOfShape" and not has_rows:
            places = [self._own_axis(node.outputs[0])]
        elif any(value not in self.rows and value not in sizes for value in varying):
            raise Declined("it computes with the size of the batch")
        elif not has_rows:
            if self._varies(operand(node)) or not repeated_over_time(self.facts, node, self.size):
                raise Declined(_MIXES)
            places = [self._own_axis(node.outputs[0])]
        else:
            places = self._follow(node)
        for value, place in zip(node.outputs, places, strict=False):
            self.rows[value] = place
            # ORT builds on a declared size, even if the inputs' axes were freed later.
            declared = list(value.shape or ())[place.axis : place.axis + 1]
            if any(isinstance(size, int) for size in declared):
                raise Declined("the model declares a fixed batch for it")

    def _own_axis(self, value: ir.Value) -> TimeAxis:
        axis = time_axis_in(self.facts, value, self.size)
        if (self.facts(value).shape or ())[axis] != self.size:
            raise Declined(_MIXES)
        return TimeAxis(axis)

    def _gives_sizes(self, node: ir.Node) -> bool:
        """Return whether the facts say exactly how the node's results follow from sizes."""
        known = self._symbols_in(reads(node))
        return (
            not subgraphs(node)
            and all(
                fact.load or (fact.symbolic is not None and self._symbols_in([value]) <= known)
                for value in node.outputs
                for fact in [self.facts(value)]
                if is_used(value)
            )
            and not any(self.facts(value).is_opaque for value in node.outputs)
        )

    def _symbols_in(self, values: list[ir.Value]) -> set[Expr]:
        numbers: list[object] = []
        for fact in map(self.facts, values):
            numbers += [*(fact.shape or ()), *(() if fact.symbolic is None else fact.symbolic.flat)]
        numbers += [v for n in numbers if isinstance(n, AllPositive) for v in n.values]
        return {size for n in numbers if isinstance(n, Expr) for size in self.facts.roots(n)}

    def _follow(self, node: ir.Node) -> list[TimeAxis]:
        if is_recurrent(node):
            return self._follow_recurrent(node)
        if op_of(node) in _DRAWS_FOR_EACH_ENTRY:
            return [self.rows[operand(node)]]
        if count := _BATCH_FIRST.get(op_of(node)):
            places = [self.rows.get(value) for value in operands(node)]
            if places[:count] != [TimeAxis(0)] * count or any(places[count:]):
                raise Declined(_MIXES)
            return [self._own_axis(node.outputs[0])]
        return follow_time(self.facts, node, self.rows, self.size)

    def _follow_recurrent(self, node: ir.Node) -> list[TimeAxis]:
        """Follow the batch through a recurrent op, whose rows it must be, or be a part of."""
        own = RecurrentNode.read(node)

        def axis_of_rows(layout: str) -> int:
            axes = layouts.axes_of(layout)
            if "N" not in axes:
                raise Declined(_MIXES)
            return axes.index("N")

        merged = set()
        for name in own.inputs:
            value = own.value(name)
            place = None if value is None else self.rows.get(value)
            if name not in INPUT_LAYOUTS and name != "lengths":
                if place is not None:
                    raise Declined(_MIXES)
                continue
            axis = 0 if name == "lengths" else axis_of_rows(own.layout(INPUT_LAYOUTS[name]))
            if place is None or place.axis != axis:
                raise Declined(_MIXES)
            merged.add(self._is_inside_rows(own.shape(self.facts, name) or (), place))
        if len(merged) != 1:
            raise Declined(_MIXES)
        places = []
        for value, name in zip(node.outputs, own.output_names, strict=False):
            axis = axis_of_rows(own.layout(OUTPUT_LAYOUTS[name]))
            if time_axis_in(self.facts, value, self.size) != axis:
                raise Declined(_MIXES)
            earlier = product((self.facts(value).shape or ())[:axis])
            places.append(TimeAxis(axis, earlier if True in merged else None))
        return places

    def _is_inside_rows(self, shape: Shape, place: TimeAxis) -> bool:
        """Return whether each entry has several rows, as with sub-bands. They must be together."""
        if place.merged_after not in (None, product(shape[: place.axis])):
            raise Declined(_MIXES)
        return place.merged_after is not None
