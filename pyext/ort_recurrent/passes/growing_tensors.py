"""Make a list of a tensor that a Loop lengthens only now and then. Such lists can be compiled.

    for t in range(T):                       pieces = [zeros]
        if word != blank:                    for t in range(T):
            out = cat([out, word])    ->         if word != blank:
                                                     pieces.append(word)
                                             out = cat([out, cat(pieces)[1:]])

The piece of zeros is there because ORT cannot join an empty list.
"""

import contextlib

import numpy as np
import onnx_ir as ir

from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.nodes import Declined, all_nodes, attribute, op_of, operand, subgraphs
from ort_recurrent.ops import arguments as args

_FIRST_OPSET = 14  # in which Identity, If and Loop all take lists
_MOST_ELEMENTS = 1 << 16  # in one piece


def list_growing_tensors(editor: Editor) -> None:
    if editor.facts.opset < _FIRST_OPSET:
        return
    # Outer loops first, since they take the inner ones along.
    for node in reversed(list(all_nodes(editor.model.graph))):
        for index in range(len(node.inputs) - 2 if op_of(node) == "Loop" else 0):
            with contextlib.suppress(Declined):
                _Growth(editor, node, index).make_list()


class _Growth:
    """All that a carried tensor passes through in a step."""

    def __init__(self, editor: Editor, loop: ir.Node, index: int) -> None:
        self.editor, self.loop, self.index = editor, loop, index
        self.values: set[ir.Value] = set()
        self.uses: set[tuple[ir.Node, int]] = set()
        self.concats: list[ir.Node] = []
        self.branches: set[ir.Graph] = set()
        self._follow_body(loop, index)

    def _follow_body(self, loop: ir.Node, index: int) -> None:
        body: ir.Graph = attribute(loop, "body")
        if (
            index + 2 >= len(body.inputs)
            or self._follow(body, index + 1) is not body.inputs[index + 2]
        ):
            raise Declined("it is not a value that is carried on")

    def _follow(self, graph: ir.Graph, index: int) -> ir.Value:
        """Go back from a graph's output, and return the value that enters the graph."""
        value, times_returned = graph.outputs[index], 1
        while value.graph is graph:
            if list(graph.outputs).count(value) != times_returned:
                raise Declined("it is handed on twice")
            self.values.add(value)
            if (node := value.producer()) is None:
                break
            value, times_returned = self._before(node, list(node.outputs).index(value)), 0
        return value

    def _before(self, node: ir.Node, index: int) -> ir.Value:
        op = op_of(node)
        if op == "If":
            self.branches.update(subgraphs(node))
            first, second = (self._follow(branch, index) for branch in subgraphs(node))
            if first is second:
                return first
        elif op == "Loop":
            self._follow_body(node, index)
            self.uses.add((node, index + 2))
            return operand(node, index + 2)
        elif op == "Identity" or (op == "Concat" and len(node.inputs) == 2):
            self.concats += [node] if op == "Concat" else []
            self.uses.add((node, 0))
            return operand(node)
        raise Declined("it does more than grow")

    def _piece(self) -> tuple[ir.DataType, list[int], int]:
        """Return the type and the shape of every piece, and the axis along which they join."""
        facts, first = self.editor.facts, self.editor.facts(operand(self.loop, self.index + 2))
        pieces = [(facts(operand(node, 1)), attribute(node, "axis")) for node in self.concats]
        if len({(piece.dtype, piece.shape, axis) for piece, axis in pieces}) != 1:
            raise Declined("its pieces differ")
        piece, axis = pieces[0]
        if piece.dtype is None or not 0 < (piece.size or 0) <= _MOST_ELEMENTS:
            raise Declined("its pieces have no fixed size")
        shape = [size for size in piece.shape or () if isinstance(size, int)]
        axis, start = args.positive_axis(axis, len(shape)), list(first.shape or ())
        if len(start) != len(shape) or [*start[:axis], shape[axis], *start[axis + 1 :]] != shape:
            raise Declined("its pieces may not fit its first value")
        return piece.dtype, shape, axis

    def make_list(self) -> None:
        editor, loop, final = self.editor, self.loop, self.loop.outputs[self.index : self.index + 1]
        if not final or self.branches.isdisjoint(node.graph for node in self.concats):
            raise Declined("it grows in every step, or in none")
        if any(not self.uses.issuperset(value.uses()) for value in self.values):
            raise Declined("the loop reads it")
        dtype, shape, axis = self._piece()
        seed = editor.add(loop, "SequenceConstruct", np.zeros(shape, dtype.numpy()))
        join = editor.add_node(loop, "ConcatFromSequence", [seed], {"axis": axis})
        end = np.iinfo(np.int64).max
        added = editor.add(
            loop, "Slice", join.outputs[0], starts=[shape[axis]], ends=[end], axes=[axis]
        )
        first = operand(loop, self.index + 2)
        editor.replace(final[0], editor.add(loop, "Concat", first, added, axis=axis))
        join.replace_input_with(0, final[0])
        loop.replace_input_with(self.index + 2, seed)
        for node in self.concats:
            node.op_type = "SequenceInsert"
            node.attributes.clear()
        for value in (*self.values, *final):
            value.type, value.shape = ir.SequenceType(ir.TensorType(dtype)), None
