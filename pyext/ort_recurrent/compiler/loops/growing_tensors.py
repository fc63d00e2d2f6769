"""Turn a tensor that a Loop lengthens in only some steps into a list, which can be compiled.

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

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.loop_node import LoopNode
from ort_recurrent.compiler.graph.nodes import Declined, all_nodes, attribute, op_of, operand
from ort_recurrent.compiler.loops.appends import AppendTrace
from ort_recurrent.compiler.ops import arguments as args

_FIRST_OPSET = 14  # in which Identity, If and Loop all take lists
_MOST_ELEMENTS = 1 << 16  # in one piece


def list_growing_tensors(editor: Editor) -> None:
    if editor.facts.opset < _FIRST_OPSET:
        return
    # Outer loops first, since they take the inner ones along.
    for node in reversed(list(all_nodes(editor.model.graph))):
        if op_of(node) == "Loop":
            loop = LoopNode(node)
            for index in range(loop.state_count):
                with contextlib.suppress(Declined):
                    _make_list(editor, loop, index)


def _is_append(node: ir.Node) -> bool:
    return op_of(node) == "Concat" and len(node.inputs) == 2


def _make_list(editor: Editor, loop: LoopNode, index: int) -> None:
    trace = AppendTrace(loop, index, _is_append)
    if trace.branches.isdisjoint(concat.graph for concat in trace.appenders):
        raise Declined("it grows in every step, or in none")
    if trace.is_read():
        raise Declined("the loop reads it")
    node, first, final = loop.node, loop.state(index).initial, loop.node.outputs[index]
    dtype, shape, axis = _piece(editor.facts, first, trace.appenders)
    seed = editor.add(node, "SequenceConstruct", np.zeros(shape, dtype.numpy()))
    join = editor.add_node(node, "ConcatFromSequence", [seed], {"axis": axis})
    start, end = shape[axis], np.iinfo(np.int64).max
    added = editor.add(node, "Slice", join.outputs[0], starts=[start], ends=[end], axes=[axis])
    editor.replace(final, editor.add(node, "Concat", first, added, axis=axis))
    join.replace_input_with(0, final)
    node.replace_input_with(loop.input_index(index), seed)
    for concat in trace.appenders:
        concat.op_type = "SequenceInsert"
        concat.attributes.clear()
    for value in (*trace.values, final):
        value.type, value.shape = ir.SequenceType(ir.TensorType(dtype)), None


def _piece(
    facts: Facts, first: ir.Value, concats: list[ir.Node]
) -> tuple[ir.DataType, list[int], int]:
    """Return the type and the shape of every piece, and the axis along which they join."""
    pieces = [(facts(operand(node, 1)), attribute(node, "axis")) for node in concats]
    if len({(piece.dtype, piece.shape, axis) for piece, axis in pieces}) != 1:
        raise Declined("its pieces differ")
    piece, axis = pieces[0]
    if piece.dtype is None or not 0 < (piece.size or 0) <= _MOST_ELEMENTS:
        raise Declined("its pieces have no fixed size")
    shape = [size for size in piece.shape or () if isinstance(size, int)]
    axis, start = args.positive_axis(axis, len(shape)), list(facts(first).shape or ())
    if len(start) != len(shape) or [*start[:axis], shape[axis], *start[axis + 1 :]] != shape:
        raise Declined("its pieces may not fit its first value")
    return piece.dtype, shape, axis
