"""Run a program that nothing bounds in batches of steps, so that it can be stopped.

A kernel cannot see `RunOptions.terminate`, but ORT checks it between nodes. So an ONNX Loop calls
the program again and again:

    do:
        count = min(left, batch)
        states, results, goes_on = TensorIterator(count, states)
        left -= count
    while goes_on and left > 0
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.programs import add_program, declare_result
from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_nodes,
    attribute,
    label,
    op_of,
    optional_input,
)
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.decoding import is_program
from ort_recurrent.compiler.program.instructions.control import FirstStep
from ort_recurrent.compiler.program.ports import BackEdge, ConcatenatedOutput, Program, StateOutput
from ort_recurrent.compiler.program.registers import BOOL, INT64, Register

_ENDLESS = 2**62  # no machine takes this many steps
_BOOKKEEPING = {"And", "Identity", "Less", "SequenceInsert", "Sub", "Where"}


def runs_in_batches(node: ir.Node) -> bool:
    """Return whether the node is a Loop that `add_in_batches` has made."""
    if op_of(node) != "Loop" or optional_input(node, 0) is not None:
        return False
    work = [inner for inner in attribute(node, "body") if op_of(inner) not in _BOOKKEEPING]
    return len(work) == 1 and is_program(work[0]) and "step_count" in work[0].attributes


def batching_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield each Loop over batches, with its nodes and those that collect its results."""
    for loop in filter(runs_in_batches, all_nodes(graph)):
        yield loop
        yield from attribute(loop, "body")
        neighbours = (*loop.predecessors(), *loop.successors())
        yield from (node for node in neighbours if "Sequence" in node.op_type and not node.domain)


def add_in_batches(
    editor: Editor, before: ir.Node, program: Program, shapes: Sequence[Shape | None]
) -> tuple[ir.Node, list[ir.Value]]:
    """Add the program inside a Loop. Return its node, and the outer values for its outputs.

    It must have a `step_count`, and concatenate its outputs forwards on axis 0.
    """
    outputs = list(program.outputs)
    joins = any(isinstance(output, ConcatenatedOutput) for output in outputs)
    if editor.facts.opset < (13 if joins else 9):
        raise Declined("nothing bounds its steps, and its opset is too old to run them in batches")
    loop = _BatchLoop(editor, before)
    conditions = loop.count_down(program)
    for instruction in program.instructions:
        if isinstance(instruction.operation, FirstStep):
            loop.tell_first_batch(program, instruction.reads[0])
    carried = {edge.state: loop.carry_state(edge.state) for edge in program.back_edges}
    returned = {output.register for output in outputs if isinstance(output, StateOutput)}
    program.outputs += [
        StateOutput(state, type=value.dtype)
        for state, value in carried.items()
        if state not in returned
    ]
    if program.continue_while is not None:
        b = Builder(program)
        goes_on = b.input(np.array(True), BOOL, ())
        program.back_edges.append(BackEdge(goes_on, b.reshape(program.continue_while, [])))
        program.outputs.append(StateOutput(goes_on))
    unknown = [None] * (len(program.outputs) - len(outputs))
    node = add_program(editor, loop.end, program, [*shapes, *unknown])

    places = []
    for output, value in zip(program.outputs, node.outputs, strict=True):
        if isinstance(output, ConcatenatedOutput):
            places.append(loop.collect(value))
        elif output.register in carried:
            places.append(carried[output.register])
            loop.next[places[-1]] = value
        else:
            conditions.append(value)
    finals = loop.close(conditions)

    results = []
    for output, place, shape in zip(outputs, places, shapes, strict=False):
        result = finals[place]
        if isinstance(output, ConcatenatedOutput):
            result = editor.add(before, "ConcatFromSequence", result, axis=0)
            result.meta["is_declared"] = True  # no rule knows the shapes in a sequence
        declare_result(editor, result, output.tensor_type, shape)
        results.append(result)
    return node, results


def _steps_in_a_batch(program: Program) -> int:
    shapes = [register.shape or () for register in program.numbers()]
    elements = sum(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)
    return min(max(policy.ELEMENTS_IN_A_BATCH // max(elements, 1), 1), policy.MOST_STEPS_IN_A_BATCH)


class _BatchLoop:
    def __init__(self, editor: Editor, before: ir.Node) -> None:
        self.editor, self.before = editor, before
        # It gives the condition. All other nodes of the body go before it.
        self.end = ir.node("Identity", [None], outputs=[self._value(ir.TensorType(BOOL), ())])
        number, going = (self._value(ir.TensorType(kind), ()) for kind in (INT64, BOOL))
        name = editor.fresh_name(f"{label(before)}/batch")
        self.body = ir.Graph([number, going], self.end.outputs, nodes=[self.end], name=name)
        self.end.name = editor.fresh_name(f"{name}/Identity")
        self.add = functools.partial(editor.add, self.end)
        # For each value that the body carries:
        self.first: dict[ir.Value, ir.Value] = {}
        self.next: dict[ir.Value, ir.Value] = {}

    def _value(self, type: ir.TypeProtocol, shape: tuple[()] | None = None) -> ir.Value:
        name = self.editor.fresh_name(f"{label(self.before)}/carried")
        return ir.Value(name=name, type=type, shape=None if shape is None else ir.Shape(shape))

    def _carry(self, first: ir.Value, type: ir.TypeProtocol) -> ir.Value:
        value = self._value(type)
        self.body.inputs.append(value)
        self.first[value] = first
        return value

    def _source(self, register: Register) -> ir.Value:
        assert isinstance(register.source, ir.Value | np.ndarray)
        return self.editor.as_value(self.before, register.source)

    def carry_state(self, state: Register) -> ir.Value:
        first = self._source(state)
        dtype = self.editor.facts(first).dtype
        assert dtype is not None
        state.source = self._carry(first, ir.TensorType(dtype))
        return state.source

    def tell_first_batch(self, program: Program, starts_loop: Register) -> None:
        """Make the operand of a FirstStep false in every batch but the first."""
        program.keyed_inputs.append(starts_loop)
        self.next[self.carry_state(starts_loop)] = self.add("Identity", np.array(False))

    def collect(self, part: ir.Value) -> ir.Value:
        assert part.type is not None and part.dtype is not None
        empty = self.editor.add(self.before, "SequenceEmpty", dtype=int(part.dtype))
        parts = self._carry(empty, ir.SequenceType(part.type))
        self.next[parts] = self.add("SequenceInsert", parts, part)
        return parts

    def count_down(self, program: Program) -> list[ir.Value]:
        """Give the program one batch of its steps. Return the condition that more are left."""
        assert program.step_count is not None
        total, batch = self._source(program.step_count), np.array(_steps_in_a_batch(program))
        known = self.editor.facts(total).scalar
        if isinstance(known, int) and known >= _ENDLESS:
            program.step_count.source = batch
            return []
        left = self._carry(total, ir.TensorType(INT64))
        program.step_count.source = self.add("Where", self.add("Less", left, batch), left, batch)
        self.next[left] = self.add("Sub", left, program.step_count.source)
        return [self.add("Less", batch, left)]

    def close(self, conditions: list[ir.Value]) -> dict[ir.Value, ir.Value]:
        """Add the Loop. Return the last value of each that it carries."""
        goes_on = conditions or [self.body.inputs[1]]
        self.end.replace_input_with(0, self.add("And", *goes_on) if goes_on[1:] else goes_on[0])
        self.body.outputs.extend(self.next[value] for value in self.first)
        inputs = [None, np.array(True), *self.first.values()]
        node = self.editor.add_node(
            self.before, "Loop", inputs, {"body": self.body}, outputs=len(self.first)
        )
        return dict(zip(self.first, node.outputs, strict=True))
