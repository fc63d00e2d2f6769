"""Spell out where ORT's CPU provider computes a float16 model in float32, and where it rounds.

ORT has few float16 kernels. It casts the inputs and outputs of every other node, and then drops
the casts that meet. So from one such *upcast* node to the next, nothing is rounded:

    a = Mul(x, x)            x32 = Cast(x);  a32 = Mul(x32, x32)
    y = GRU(a)        ->     y32 = GRU(a32);  y = Cast(y32)

ORT would not do that for an op of ours, and here `a` may be too large for float16. Values are
still rounded at the ends of every graph, and so a loop's states are in each step. They are also
rounded for a node that has a float16 kernel, unless all its neighbours are upcast. Upcast nodes
also skip a Cast to float16: always from float32, and otherwise if no other node reads it.
"""

import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph.nodes import (
    all_graphs,
    is_standard,
    op_of,
    operand,
    operands,
    subgraphs,
)
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.compiler.ops.record import RECORDS
from ort_recurrent.compiler.ops.table import MOVES, has_lowering

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_CASTS = ("Cast", "CastLike")
_VARIADIC = ("Concat", "Max", "Min")
# As on x86-64.
_HAVE_HALF_KERNELS = {
    *(*MOVES, *_CASTS, "Constant", "ConstantOfShape", "Dropout", "Shape", "ReverseSequence"),
    *("GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    *("Celu", "Clip", "IsInf", "IsNaN", "Max", "Min", "Mod", "Round", "Sign"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("QuantizeLinear", "DequantizeLinear"),
}


def widen_float16(editor: Editor) -> None:
    for graph in list(all_graphs(editor.model.graph)):
        _Widener(editor, graph).widen()


def _lacks_half_kernel(node: ir.Node | None) -> bool:
    if node is None or not is_standard(node) or subgraphs(node) or "Sequence" in node.op_type:
        return False
    return node.op_type not in _HAVE_HALF_KERNELS


class _Widener:
    def __init__(self, editor: Editor, graph: ir.Graph) -> None:
        self.editor, self.facts, self.graph = editor, editor.facts, graph
        self.unrounded: dict[ir.Value, ir.Value] = {}  # for the float16 results of upcast nodes
        self.casts: dict[ir.Value, ir.Value] = {}

    def widen(self) -> None:
        nodes = [node for node in self.graph if self._halves([*operands(node), *node.outputs])]
        widened = set(filter(self._is_widened, nodes))
        bypassing = set(filter(self._bypasses_rounding, nodes))
        for node in nodes:
            if node in bypassing:
                node.replace_input_with(0, self.unrounded.get(operand(node), operand(node)))
            if node in widened:
                self._widen(node)

    def _halves(self, values: list[ir.Value]) -> list[ir.Value]:
        return [value for value in values if self.facts(value).dtype == _HALF]

    def _is_upcast(self, node: ir.Node | None) -> bool:
        if node is None or node.graph is not self.graph:
            return False
        return _lacks_half_kernel(node) or (node in self.editor.made and is_recurrent(node))

    def _has_only_upcast_readers(self, node: ir.Node) -> bool:
        return all(
            not value.is_graph_output() and all(map(self._is_upcast, value.consumers()))
            for value in self._halves(list(node.outputs))
        )

    def _bypasses_rounding(self, node: ir.Node) -> bool:
        """Return whether a Cast or a Shape reads an upcast node's result without rounding."""
        if op_of(node) not in _CASTS:
            return op_of(node) == "Shape"
        value, result = operand(node), node.outputs[0]
        if self.facts(result).dtype == _FLOAT and not result.is_graph_output():
            return True
        return not value.is_graph_output() and all(
            self._is_upcast(each) or op_of(each) in _CASTS for each in value.consumers()
        )

    def _is_widened(self, node: ir.Node) -> bool:
        """Return whether to rewrite the node in float32. ORT casts those that no program takes."""
        if is_recurrent(node) and node.domain:
            neighbours = (*node.predecessors(), *node.successors())
            meets_float32 = any(self._is_upcast(n) or op_of(n) in _CASTS for n in neighbours)
            return node in self.editor.made and meets_float32
        record = RECORDS.get(op_of(node))
        if record is None or not has_lowering(record) or subgraphs(node):
            return False
        if any(self.facts(value).dtype is None for value in (*operands(node), *node.outputs)):
            return False
        if _lacks_half_kernel(node):
            return True
        if not self._halves(list(node.outputs)):
            return False
        if op_of(node) in _CASTS and self.facts(operand(node)).dtype == _FLOAT:
            readers = node.outputs[0].consumers()
            is_cast_again = any(op_of(reader) in _CASTS for reader in readers)
            return not is_cast_again and self.facts(node.outputs[0]).load is None
        if not self._has_only_upcast_readers(node):
            return False
        if op_of(node) in _CASTS:
            return self.facts(node.outputs[0]).load is None
        return not node.op_type.endswith("Linear") and self._has_only_upcast_inputs(node)

    def _has_only_upcast_inputs(self, node: ir.Node) -> bool:
        """Return whether only upcast nodes feed it. Of variadic inputs, ORT checks the first."""
        fed = [
            value
            for value in operands(node)
            if value.producer() and value.graph is self.graph and not self.facts(value).load
        ]
        asked = operands(node)[:1] if node.op_type in _VARIADIC else operands(node)
        makers = [value.producer() for value in self._halves(asked) if value in fed]
        return bool(fed and self._halves(asked)) and all(map(self._is_upcast, makers))

    def _in_float32(self, reader: ir.Node, value: ir.Value | None) -> ir.Value | None:
        if value is None or self.facts(value).dtype != _HALF:
            return value
        if value in self.unrounded:
            return self.unrounded[value]
        if value not in self.casts:
            self.casts[value] = self.editor.add(reader, "Cast", value, to=int(_FLOAT))
        return self.casts[value]

    def _copy_in_float32(self, node: ir.Node) -> ir.Node:
        editor = self.editor
        if op_of(node) in _CASTS:
            return editor.add_node(node, "Cast", [operand(node)], {"to": int(_FLOAT)})
        inputs = list(node.inputs)
        # Our ops take float16 weights as they are.
        data = RecurrentNode.read(node).inputs if node.domain else {}
        weights = [value for name, value in data.items() if name not in ("X", "H0", "C0")]
        inputs = [v if v in weights else self._in_float32(node, v) for v in inputs]
        op, count = node.op_type, len(node.outputs)
        return editor.add_node(node, op, inputs, node.attributes, outputs=count, domain=node.domain)

    def _widen(self, node: ir.Node) -> None:
        editor, copy = self.editor, self._copy_in_float32(node)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            if self.facts(old).dtype == _HALF:
                rounded = editor.add(node, "Cast", new, to=int(_HALF))
                self.unrounded[rounded], new = new, rounded
            editor.replace(old, new)
        if node.domain:
            editor.succeed(copy, node)
        elif node.name:
            copy.name, node.name = node.name, copy.name
