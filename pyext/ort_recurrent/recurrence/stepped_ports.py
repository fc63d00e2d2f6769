"""What any kind of recurrence steps through, and what each of its steps sees whole."""

from collections.abc import Callable

import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.nodes import Declined, attribute, op_of, reads
from ort_recurrent.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.graph.symbols import Int
from ort_recurrent.passes.loops import lift
from ort_recurrent.passes.quantized_lstm import QUANTIZED_LSTM
from ort_recurrent.program.stored import Program, is_program

_STEPPED = {"X": "x", "mask": "mask"}  # inputs, and their layouts


def sliced_inputs(editor: Editor, node: ir.Node) -> list[tuple[ir.Value, int]]:
    """Return what a recurrence steps through, with the axis; nothing for any other node."""
    if is_recurrent(node):
        own = RecurrentNode.read(node)
        return [
            (value, own.layout(of).index("T"))
            for name, of in _STEPPED.items()
            if (value := own.value(name)) and "T" in own.layout(of)
        ]
    if op_of(node) == QUANTIZED_LSTM:
        raise Declined(
            "it takes one scale from all steps of a call, so chunks would round differently; "
            "with weights='int8' each step has its own"
        )
    if is_program(node):
        return [(register.value, rest[0]) for register, rest in Program.decode(node).sliced]
    if op_of(node) in ("Loop", "Scan"):
        return [(port.outer, port.axis) for port in lift(editor, node).slices]
    return []


def step_count(editor: Editor, node: ir.Node) -> Int | None:
    ports = sliced_inputs(editor, node)
    return args.shape_of(editor.facts, ports[0][0])[ports[0][1]] if ports else None


def whole_inputs(
    editor: Editor, node: ir.Node, measures: Callable[[ir.Node, ir.Value], bool]
) -> set[ir.Value]:
    """Return what a recurrence reads other than a step at a time, or only to measure it.

    One tensor may be among these and among the sliced inputs too.
    """
    if is_recurrent(node):
        own = RecurrentNode.read(node)
        return {v for name in own.inputs if name not in _STEPPED and (v := own.value(name))}
    if is_program(node):
        program = Program.decode(node)
        sliced = {register for register, _ in program.sliced}
        return {each.value for each in program.reads() if each.source and each not in sliced}
    r, body = lift(editor, node), attribute(node, "body")
    pending = [v for inner in r.nodes for v in reads(inner) if not measures(inner, v)]
    pending += [v for state in r.states for v in (state.initial, state.next)]
    pending += [port.inner for port in r.stacked]
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value in found or value in r.varying:
            continue
        found.add(value)
        pending.append(editor.facts.source(value))
        if (made := value.producer()) and made.graph is body:
            pending += [v for v in reads(made) if not measures(made, v)]
    return found
