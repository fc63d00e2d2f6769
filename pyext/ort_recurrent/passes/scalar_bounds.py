"""Let a Loop be counted by an input of the model that is declared as a scalar.

ORT lets such an input have any shape, so nothing is known of it. But a Loop fails unless its trip
count and its condition have one element each, and then so has all that they are computed from. So
these, and the loop's exit, may as well be computed from the input reshaped to a scalar.
"""

import onnx_ir as ir

from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.loop_node import LoopNode
from ort_recurrent.graph.nodes import all_nodes, made_by, op_of, operands
from ort_recurrent.ops.table import COMPARISONS

_ELEMENTWISE = (*COMPARISONS, "Add", "And", "Cast", "Div", "Identity", "Mul", "Neg", "Not", "Sub")


def pin_scalar_bounds(editor: Editor) -> None:
    for node in list(all_nodes(editor.model.graph)):
        if op_of(node) == "Loop":
            _pin(editor, LoopNode(node))


def _pin(editor: Editor, view: LoopNode) -> None:
    loop, body = view.node, view.body
    copies: dict[ir.Value, ir.Value] = {}

    def pinned(value: ir.Value, is_enforced: bool) -> ir.Value:
        if value in copies or editor.facts(value).rank is not None:
            return copies.get(value, value)
        copies[value] = value
        if is_enforced and value.is_graph_input() and value.graph is editor.model.graph:
            copies[value] = editor.as_scalar(loop, value)
        elif node := made_by(value, *_ELEMENTWISE):
            inputs = [pinned(each, is_enforced) for each in operands(node)]
            if inputs != operands(node):
                before = node if node.graph is body else loop
                copy = editor.add_node(before, node.op_type, inputs, node.attributes)
                copies[value] = copy.outputs[0]
        return copies[value]

    for index, value in enumerate((view.trip_count, view.condition)):
        if value is not None and (new := pinned(value, is_enforced=True)) is not value:
            loop.replace_input_with(index, new)
            editor.note_change()
    # The body may never run, so it proves nothing about an input that only it reads.
    goes_on = view.continue_while
    if (new := pinned(goes_on, is_enforced=False)) is not goes_on and new.graph is body:
        new.type, new.shape = goes_on.type, goes_on.shape
        body.outputs[0] = new
