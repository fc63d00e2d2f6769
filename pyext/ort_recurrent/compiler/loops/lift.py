"""Lift a Loop or a Scan to a `Recurrence`."""

import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph.loop_node import State
from ort_recurrent.compiler.graph.nodes import Declined, attribute, op_of, operands
from ort_recurrent.compiler.graph.symbols import is_size
from ort_recurrent.compiler.loops.form import ConcatenatedOutput, Recurrence, SlicedInput
from ort_recurrent.compiler.loops.lift_loop import lift_loop
from ort_recurrent.compiler.ops import arguments as args


def lift(editor: Editor, node: ir.Node) -> Recurrence:
    """Lift the loop, adding the nodes that its ports need. `ports_of` looks without adding any."""
    return lift_loop(editor, node) if op_of(node) == "Loop" else _lift_scan(editor, node)


def _lift_scan(editor: Editor, node: ir.Node) -> Recurrence:
    facts = editor.facts
    if facts.opset < 9:
        raise Declined("before opset 9, Scan has a batch axis of its own")
    body: ir.Graph = attribute(node, "body")
    inputs = operands(node)
    state_count = len(inputs) - attribute(node, "num_scan_inputs")
    recurrence = Recurrence(editor, node, list(body))
    recurrence.mark_varying([value for value in body.inputs if value not in facts.carried_from])

    for i in range(state_count):
        if body.inputs[i] in facts.carried_from:  # the body hands it on unchanged
            recurrence.replacements.append((node.outputs[i], inputs[i]))
        else:
            state = State(inputs[i], body.inputs[i], body.outputs[i], node.outputs[i])
            recurrence.states.append(state)

    for i in range(state_count, len(inputs)):
        axis, reverse = _walk(node, "input", i - state_count)
        axis = args.positive_axis(axis, len(args.shape_of(facts, inputs[i])))
        recurrence.sliced_inputs.append(SlicedInput(inputs[i], body.inputs[i], axis, reverse))
    first = recurrence.sliced_inputs[0]
    steps = args.shape_of(facts, first.outer)[first.axis]
    recurrence.takes_a_step = is_size(steps - 1)

    for i in range(state_count, len(node.outputs)):
        axis, reverse = _walk(node, "output", i - state_count)
        if axis < 0:
            axis = args.positive_axis(axis, len(args.shape_of(facts, node.outputs[i])))
        recurrence.concatenated.append(
            ConcatenatedOutput(body.outputs[i], node.outputs[i], axis, reverse)
        )
    recurrence.prune()
    return recurrence


def _walk(scan: ir.Node, side: str, index: int) -> tuple[int, bool]:
    """Return the axis of one scanned input or output, and whether it is walked backwards."""
    axes = attribute(scan, f"scan_{side}_axes")
    directions = attribute(scan, f"scan_{side}_directions")
    direction = directions[index] if directions else 0
    if direction not in (0, 1):
        raise Declined("it is not valid: a direction must be 0 or 1")
    return axes[index] if axes else 0, direction == 1
