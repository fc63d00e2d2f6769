"""Describe the ports of a recurrence, whatever kind of node it is.

`ports_of` answers for a standard node, a sequence or cell op, a TensorIterator, and a Loop or Scan
that can be lifted. The ports are named as those of a program are, in program/ports.py.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.base.signatures import INPUTS
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.programs import program_of
from ort_recurrent.compiler.graph.nodes import attribute, op_of, reads
from ort_recurrent.compiler.graph.recurrent_node import (
    FINAL_STATES,
    INPUT_LAYOUTS,
    RecurrentNode,
    is_recurrent,
)
from ort_recurrent.compiler.graph.symbols import Int
from ort_recurrent.compiler.loops.form import Recurrence
from ort_recurrent.compiler.loops.lift import lift
from ort_recurrent.compiler.program import ports as program_ports
from ort_recurrent.compiler.program.decoding import is_program
from ort_recurrent.compiler.program.instructions.control import FirstStep
from ort_recurrent.compiler.program.registers import Register

# Whether a node takes only sizes from a value that it reads.
OnlyMeasures = Callable[[ir.Node, ir.Value], bool]


@dataclass(frozen=True)
class SlicedInput:
    value: ir.Value
    axis: int
    in_order: bool  # step k sees entry k, and no other


@dataclass(frozen=True)
class State:
    input_index: int  # of the node's input that is its first value
    initial: ir.Value
    final: ir.Value | None  # None if the node does not return it
    layout: str = ""  # only the sequence and cell ops say what its axes are


@dataclass(frozen=True)
class ConcatenatedOutput:
    value: ir.Value
    in_order: bool  # step k gives entry k
    adds_axis: bool = True


@dataclass(frozen=True)
class Ports:
    sliced_inputs: list[SlicedInput]  # none for a cell, or for a program that runs once
    states: list[State]  # but for those that start at zero, without an input
    concatenated: list[ConcatenatedOutput]
    # What is read other than a step at a time. One tensor may be here and in `sliced_inputs` too.
    whole: set[ir.Value]
    steps: Int | None
    has_exit: bool = False  # so that it may take fewer steps
    tests_first_step: bool = False

    @property
    def runs_forwards(self) -> bool:
        inputs_in_order = all(port.in_order for port in self.sliced_inputs)
        return inputs_in_order and all(port.in_order for port in self.concatenated)


def ports_of(
    editor: Editor, node: ir.Node, only_measures: OnlyMeasures = lambda node, value: False
) -> Ports | None:
    """Return the node's ports, or None if it is no recurrence. The graph stays as it is.

    Raises Declined for a loop that cannot be lifted.
    """
    if is_recurrent(node):
        return _of_recurrent_op(editor, node)
    if is_program(node):
        return _of_program(editor, node)
    if op_of(node) in ("Loop", "Scan"):
        with editor.drafting():
            return _of_loop(lift(editor, node), only_measures)
    return None


def axes_of_steps(editor: Editor, node: ir.Node) -> dict[ir.Value, int]:
    """Return the outputs of a program that have one entry for each step, and on which axis."""
    axes = {}
    for output, value in zip(program_of(editor, node).outputs, node.outputs, strict=True):
        rank = editor.facts(value).rank
        if isinstance(output, program_ports.ConcatenatedOutput) and rank:
            part = output.register.shape
            if output.adds_axis or (part and part[output.axis] == 1):
                axes[value] = output.axis % rank
    return axes


def _step_count(editor: Editor, sliced_inputs: list[SlicedInput]) -> Int | None:
    shape = editor.facts(sliced_inputs[0].value).shape if sliced_inputs else None
    if shape is None or not -len(shape) <= sliced_inputs[0].axis < len(shape):
        return None
    return shape[sliced_inputs[0].axis]


def _of_recurrent_op(editor: Editor, node: ir.Node) -> Ports:
    recurrent = RecurrentNode.read(node)
    outputs = dict(zip(recurrent.output_names, node.outputs, strict=False))
    is_forward = recurrent.direction == "forward"
    sliced_inputs, states, whole = [], [], set()
    for index, (name, value) in enumerate(zip(INPUTS[node.op_type], node.inputs, strict=False)):
        if value is None:
            continue
        if name not in ("X", "mask"):
            whole.add(value)
        elif "T" in (layout := recurrent.layout(INPUT_LAYOUTS[name])):
            sliced_inputs.append(SlicedInput(value, layout.index("T"), is_forward))
        if name in FINAL_STATES:
            final = outputs.get(FINAL_STATES[name])
            states.append(State(index, value, final, recurrent.layout("state")))
    in_order = is_forward and not recurrent.attributes.get("reverse_y")
    concatenated = [ConcatenatedOutput(outputs["Y"], in_order)] if "Y" in outputs else []
    return Ports(sliced_inputs, states, concatenated, whole, _step_count(editor, sliced_inputs))


def _of_program(editor: Editor, node: ir.Node) -> Ports:
    program = program_of(editor, node)

    def source(register: Register) -> ir.Value:
        assert isinstance(register.source, ir.Value)
        return register.source

    sliced_inputs = []
    for port in program.sliced_inputs:
        is_whole_axis = port.start == 0 and port.end == -1
        in_order = is_whole_axis and port.stride == 1 and port.part_size == 1
        sliced_inputs.append(SlicedInput(source(port.register), port.axis, in_order))
    finals, concatenated = {}, []
    for output, value in zip(program.outputs, node.outputs, strict=True):
        if isinstance(output, program_ports.StateOutput):
            finals[output.register] = value
        elif isinstance(output, program_ports.ConcatenatedOutput):
            concatenated.append(ConcatenatedOutput(value, output.stride > 0, output.adds_axis))
    states = []
    for edge in program.back_edges:
        initial = source(edge.state)
        states.append(State(node.inputs.index(initial), initial, finals.get(edge.state)))
    sliced = {port.register for port in program.sliced_inputs}
    whole = {source(register) for register in program.inputs() if register not in sliced}
    return Ports(
        sliced_inputs,
        states,
        concatenated,
        whole,
        _step_count(editor, sliced_inputs),
        has_exit=program.continue_while is not None,
        tests_first_step=any(isinstance(i.operation, FirstStep) for i in program.instructions),
    )


def _of_loop(recurrence: Recurrence, only_measures: OnlyMeasures) -> Ports:
    # A body's carried inputs are in the same places as the node's.
    body_inputs = list(attribute(recurrence.anchor, "body").inputs)
    sliced_inputs = [
        SlicedInput(port.outer, port.axis, not port.reverse) for port in recurrence.sliced_inputs
    ]
    return Ports(
        sliced_inputs,
        [State(body_inputs.index(s.inner), s.initial, s.final) for s in recurrence.states],
        [ConcatenatedOutput(p.result, not p.reverse, p.adds_axis) for p in recurrence.concatenated],
        _shared_by_steps(recurrence, only_measures),
        _step_count(recurrence.editor, sliced_inputs),
        has_exit=recurrence.continue_while is not None,
    )


def _shared_by_steps(recurrence: Recurrence, only_measures: OnlyMeasures) -> set[ir.Value]:
    """Return the values that are the same in every step, and those that they are made from."""

    def data_of(node: ir.Node) -> list[ir.Value]:
        return [value for value in reads(node) if not only_measures(node, value)]

    body = attribute(recurrence.anchor, "body")
    pending = [value for node in recurrence.nodes for value in data_of(node)]
    pending += recurrence.results() + [state.initial for state in recurrence.states]
    found: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value in found or value in recurrence.varying:
            continue
        found.add(value)
        pending.append(recurrence.editor.facts.source(value))
        if (producer := value.producer()) and producer.graph is body:
            pending += data_of(producer)
    return found
