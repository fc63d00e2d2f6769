"""Lift a Scan, whose attributes are port maps already."""

import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.nodes import Declined, attribute, operands
from ort_recurrent.graph.symbols import is_size
from ort_recurrent.recurrence.form import Recurrence, Sliced, Stacked, State


def lift_scan(editor: Editor, node: ir.Node) -> Recurrence:
    facts = editor.facts
    if facts.opset < 9:
        raise Declined("before opset 9, Scan has a batch axis of its own")
    body: ir.Graph = attribute(node, "body")
    inputs = operands(node)
    count = len(inputs) - attribute(node, "num_scan_inputs")
    r = Recurrence(editor, node, list(body))
    r.mark_varying([value for value in body.inputs if value not in facts.carried_from])

    def ports(kind: str, number: int) -> list[tuple[int, int]]:
        axes, directions = (
            attribute(node, f"scan_{kind}_{name}", [0] * number) for name in ("axes", "directions")
        )
        if not set(directions) <= {0, 1}:
            raise Declined("it is not valid: a direction must be 0 or 1")
        return list(zip(axes, directions, strict=True))

    for i in range(count):
        if body.inputs[i] in facts.carried_from:
            r.replacements.append((node.outputs[i], inputs[i]))
        else:
            r.states.append(State(inputs[i], body.inputs[i], body.outputs[i], node.outputs[i]))
    for outer, inner, (axis, reverse) in zip(
        inputs[count:], body.inputs[count:], ports("input", len(inputs) - count), strict=True
    ):
        r.slices.append(
            Sliced(
                outer,
                inner,
                args.positive_axis(axis, len(args.shape_of(facts, outer))),
                bool(reverse),
            )
        )
    r.takes_a_step = is_size(args.shape_of(facts, r.slices[0].outer)[r.slices[0].axis] - 1)
    results = node.outputs[count:]
    for inner, result, (axis, reverse) in zip(
        body.outputs[count:], results, ports("output", len(results)), strict=True
    ):
        axis = args.positive_axis(axis, len(args.shape_of(facts, result))) if axis < 0 else axis
        r.stacked.append(Stacked(inner, result, axis, bool(reverse)))
    r.prune()
    return r
