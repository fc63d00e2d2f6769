"""Replace a recurrence by a TensorIterator, with its body compiled."""

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.programs import add_program
from ort_recurrent.compiler.graph.fact import Fact, Shape
from ort_recurrent.compiler.graph.geometry import END, with_size
from ort_recurrent.compiler.graph.loop_node import State
from ort_recurrent.compiler.graph.nodes import Declined, is_used, op_of, reads
from ort_recurrent.compiler.graph.symbols import Expr, Int, new_size
from ort_recurrent.compiler.loops.batches import add_in_batches
from ort_recurrent.compiler.loops.form import ConcatenatedOutput, Recurrence, SlicedInput
from ort_recurrent.compiler.loops.sink_preludes import sink_preludes
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.branching import note_steady_states
from ort_recurrent.compiler.ops.compiler import Compiler
from ort_recurrent.compiler.ops.emitter import shape_in
from ort_recurrent.compiler.program import ports
from ort_recurrent.compiler.program.instructions.control import FirstStep
from ort_recurrent.compiler.program.registers import BOOL, INT64, Register


def emit_iterator(recurrence: Recurrence) -> ir.Node:
    recurrence.keep_fallible_work_inside()
    facts = recurrence.editor.facts
    compiler = Compiler(facts, recurrence.varying.__contains__, recurrence.hoist, takes_steps=True)
    program = compiler.program
    stepped = _bind_slices(recurrence, compiler)
    for state in recurrence.states:
        compiler.bind_input(state.inner, state.initial)
    _bind_first_step_tests(recurrence, compiler)
    # The registers of the prelude hold one step, under whatever name they are read.
    compiler.may_measure(
        v
        for v in reads(recurrence.anchor)
        if v not in recurrence.varying and facts.source(v) not in stepped
    )
    for node in recurrence.nodes:
        compiler.lower(node)
    _bind_count_and_exit(recurrence, compiler)

    results: list[ir.Value] = []
    shapes: list[Shape | None] = []
    for state in recurrence.states:
        register = compiler[state.inner]
        program.back_edges.append(ports.BackEdge(register, compiler[state.next]))
        if state.final and is_used(state.final):
            program.outputs.append(ports.StateOutput(register, type=facts(state.inner).dtype))
            results.append(state.final)
            shapes.append(_final_shape(recurrence, state))
    for port in recurrence.concatenated:
        if recurrence.has_open_end and (port.axis or port.reverse):
            port = _concatenated_in_front(recurrence, compiler, port)
        part, stride = compiler[port.inner], -1 if port.reverse else 1
        output = ports.ConcatenatedOutput(part, port.axis, stride, port.adds_axis)
        output.type = facts(port.inner).dtype
        program.outputs.append(output)
        results.append(port.result)
        shapes.append(shape := _concatenated_shape(recurrence, port))
        if shape is not None:  # as in ORT, a size that is not known is 0
            sizes = [max(size, 0) if isinstance(size, int) else 0 for size in shape]
            sizes[port.axis] = 0
            output.empty_shape = tuple(sizes)

    editor, anchor, program = recurrence.editor, recurrence.anchor, compiler.finish()
    if recurrence.is_bounded:
        node = add_program(editor, anchor, program, shapes)
        values = list(node.outputs)
    else:
        node, values = add_in_batches(editor, anchor, program, shapes)
    if _keeps_shapes(recurrence):
        note_steady_states(node)
    recurrence.commit(list(zip(results, values, strict=True)))
    return node


def _bind_count_and_exit(recurrence: Recurrence, compiler: Compiler) -> None:
    if not recurrence.sliced_inputs:
        assert recurrence.step_count is not None
        compiler.program.step_count = compiler.input(recurrence.step_count, INT64, ())
    if recurrence.continue_while:
        goes_on = compiler[recurrence.continue_while]
        if recurrence.editor.facts(recurrence.continue_while).size != 1:
            goes_on = compiler.slice(compiler.reshape(goes_on, [-1]), 0, 0, 1)  # as ORT reads it
        compiler.program.continue_while = goes_on


def _bind_first_step_tests(recurrence: Recurrence, compiler: Compiler) -> None:
    """Compute each condition of the form `t == 0` or `t > 0` from a FirstStep instruction."""
    if not recurrence.first_step_tests:
        return
    is_first = compiler.apply(FirstStep(), compiler.input(np.array(True), BOOL, ()))
    for condition, in_first_step in recurrence.first_step_tests.items():
        holds = is_first if in_first_step else compiler.elementwise("Not", is_first)
        shape = args.shape_of(compiler.facts, condition)
        compiler.bind(condition, compiler.reshape_to(holds, shape))


def _concatenated_in_front(
    recurrence: Recurrence, compiler: Compiler, port: ConcatenatedOutput
) -> ConcatenatedOutput:
    """Return a port that runs forwards on axis 0. Nodes after the loop put its result right."""
    editor, anchor, part = recurrence.editor, recurrence.anchor, compiler[port.inner]
    if port.adds_axis:
        part = compiler.unsqueeze(part, [port.axis])
    order = [port.axis, *(axis for axis in range(len(shape_in(part))) if axis != port.axis)]
    part = compiler.transpose(part, order)
    joined = result = recurrence.placeholder(port.inner)
    if port.reverse:
        if editor.facts.opset < 10:
            raise Declined("it needs a Slice that runs backwards, which its opset lacks")
        part = compiler.slice(part, 0, -1, -END, -1)
        bounds = [np.array([number], np.int64) for number in (-1, -END, 0, -1)]
        (result,) = editor.add_node(anchor, "Slice", [result, *bounds]).outputs
    if port.axis:
        result = editor.add(anchor, "Transpose", result, perm=np.argsort(order).tolist())
    recurrence.replacements.insert(0, (port.result, result))
    inner = ir.Value(name=port.inner.name)
    editor.facts.set(inner, Fact(editor.facts(port.inner).dtype, part.shape))
    compiler.bind(inner, part)
    return ConcatenatedOutput(inner, joined, adds_axis=False)


def _bind_slices(recurrence: Recurrence, compiler: Compiler) -> set[ir.Value]:
    """Give each step its entries. Return the outer values whose registers now hold one step."""

    def add_port(register: Register, like: SlicedInput, keeps_axis: bool) -> None:
        start, end, stride = (-1, 0, -1) if like.reverse else (0, -1, 1)
        port = ports.SlicedInput(register, like.axis, start, end, stride, keeps_axis=keeps_axis)
        compiler.program.sliced_inputs.append(port)

    roots, prelude = sink_preludes(recurrence)
    made = {node.outputs[0] for node in prelude}
    if prelude:
        first, one_step = recurrence.sliced_inputs[0], recurrence.editor.facts.supposing()
        for value in (*roots, *made):
            shape = with_size(args.shape_of(one_step, value), first.axis, 1)
            one_step.set(value, Fact(one_step(value).dtype, shape))
        with compiler.with_facts(one_step):
            for value in roots:
                add_port(compiler.bind_input(value, value), first, keeps_axis=True)
            for node in prelude:
                compiler.lower(node)
    for port in recurrence.sliced_inputs:
        if port.outer not in made:
            add_port(compiler.bind_input(port.inner, port.outer), port, port.keeps_axis)
        elif port.keeps_axis:
            compiler.bind(port.inner, compiler[port.outer])
        else:
            compiler.bind(port.inner, compiler.squeeze(compiler[port.outer], [port.axis]))
    return {*roots, *made}


def _keeps_shapes(recurrence: Recurrence) -> bool:
    """Return whether every state keeps its first shape. A Scan fails unless they do."""
    facts = recurrence.editor.facts
    pairs = [(facts(state.initial).shape, facts(state.next).shape) for state in recurrence.states]
    is_proved = all(first is not None and first == later for first, later in pairs)
    return (is_proved or op_of(recurrence.anchor) == "Scan") and not recurrence.first_step_tests


def _outer_size(recurrence: Recurrence, dim: Int) -> Int:
    """Return a size as it is outside the loop. One of the body's own may vary, so is unknown."""
    outer = [port.outer for port in recurrence.sliced_inputs]
    outer += [state.initial for state in recurrence.states]
    is_outer = any(dim in (recurrence.editor.facts(value).shape or ()) for value in outer)
    return new_size() if isinstance(dim, Expr) and not is_outer else dim


def _final_shape(recurrence: Recurrence, state: State) -> Shape | None:
    facts = recurrence.editor.facts
    first, later = facts(state.initial).shape, facts(state.next).shape
    if first is None or later is None or len(first) != len(later):
        return None
    return tuple(a if a == b else new_size() for a, b in zip(first, later, strict=True))


def _concatenated_shape(recurrence: Recurrence, port: ConcatenatedOutput) -> Shape | None:
    part = recurrence.editor.facts(port.inner).shape
    if part is None:
        return None
    shape = [_outer_size(recurrence, dim) for dim in part]
    if port.adds_axis:
        shape.insert(port.axis, 1)
    shape[port.axis] *= recurrence.steps()
    return tuple(shape)
