"""Replace a recurrence by a TensorIterator, with its body compiled."""

import onnx_ir as ir

from ort_recurrent.editing.programs import add_program
from ort_recurrent.graph.fact import Fact, Shape
from ort_recurrent.graph.nodes import Declined, is_used, reads
from ort_recurrent.graph.symbols import Expr, Int, new_size, symbols_in
from ort_recurrent.ops import arguments as args
from ort_recurrent.ops.compiler import Compiler
from ort_recurrent.program.instructions import Register
from ort_recurrent.program.operations.moves import with_size
from ort_recurrent.program.ports import BackEdge, ConcatenatedOutput, SlicedInput, StateOutput
from ort_recurrent.recurrence.form import Recurrence, Sliced, Stacked, State
from ort_recurrent.recurrence.sink_preludes import sink_preludes


def emit_iterator(recurrence: Recurrence) -> ir.Node:
    recurrence.keep_fallible_work_inside()
    facts = recurrence.editor.facts
    compiler = Compiler(facts, recurrence.varying.__contains__, recurrence.outside_or_array)
    program = compiler.program
    stepped = _bind_slices(recurrence, compiler)
    for state in recurrence.states:
        _check_state(recurrence, state)
        compiler.bind_input(state.inner, state.initial)
    # The registers of the prelude hold one step, under whatever name they are read.
    compiler.may_measure(
        v
        for v in reads(recurrence.anchor)
        if v not in recurrence.varying and facts.source(v) not in stepped
    )
    for node in recurrence.nodes:
        compiler.lower(node)

    results, shapes = [], []
    for state in recurrence.states:
        register = compiler[state.inner]
        program.back_edges.append(BackEdge(register, compiler[state.next]))
        if state.final and is_used(state.final):
            program.outputs.append(StateOutput(register, type=facts(state.inner).dtype))
            results.append(state.final)
            shapes.append(_final_shape(recurrence, state))
    for port in recurrence.stacked:
        stride, dtype = -1 if port.reverse else 1, facts(port.inner).dtype
        program.outputs.append(
            ConcatenatedOutput(compiler[port.inner], port.axis, stride, port.adds_axis, type=dtype)
        )
        results.append(port.result)
        shapes.append(_stacked_shape(recurrence, port))
    node = add_program(recurrence.editor, recurrence.anchor, compiler.finish(), shapes)
    recurrence.commit(list(zip(results, node.outputs, strict=True)))
    return node


def _bind_slices(recurrence: Recurrence, compiler: Compiler) -> set[ir.Value]:
    """Give each step its entries. Return the outer values whose registers now hold one step."""

    def add_port(register: Register, like: Sliced, keeps_axis: bool) -> None:
        start, end, stride = (-1, 0, -1) if like.reverse else (0, -1, 1)
        port = SlicedInput(register, like.axis, start, end, stride, keeps_axis=keeps_axis)
        compiler.program.sliced_inputs.append(port)

    roots, prelude = sink_preludes(recurrence)
    made = {node.outputs[0] for node in prelude}
    if prelude:
        first, one_step = recurrence.slices[0], recurrence.editor.facts.supposing()
        for value in (*roots, *made):
            shape = with_size(args.shape_of(one_step, value), first.axis, 1)
            one_step.set(value, Fact(one_step(value).dtype, shape))
        with compiler.with_facts(one_step):
            for value in roots:
                add_port(compiler.bind_input(value, value), first, keeps_axis=True)
            for node in prelude:
                compiler.lower(node)
    for port in recurrence.slices:
        if port.outer not in made:
            add_port(compiler.bind_input(port.inner, port.outer), port, port.keeps_axis)
        elif port.keeps_axis:
            compiler.bind(port.inner, compiler[port.outer])
        else:
            compiler.bind(port.inner, compiler.squeeze(compiler[port.outer], [port.axis]))
    return {*roots, *made}


def _check_state(recurrence: Recurrence, state: State) -> None:
    before, after = recurrence.editor.facts(state.inner), recurrence.editor.facts(state.next)
    for old, new in zip(before.shape or (), after.shape or (), strict=False):
        # Each new shape takes a new plan, which would cost more than ORT's own step.
        if old != new and symbols_in(old) & symbols_in(new):
            raise Declined(f"its state {state.inner.name!r} grows with each step")


def _outer_size(recurrence: Recurrence, dim: Int) -> Int:
    """A size that is the body's own may differ from step to step, so it means nothing outside."""
    outer = [port.outer for port in recurrence.slices] + [
        state.initial for state in recurrence.states
    ]
    is_outer = any(dim in (recurrence.editor.facts(value).shape or ()) for value in outer)
    return new_size() if isinstance(dim, Expr) and not is_outer else dim


def _final_shape(recurrence: Recurrence, state: State) -> Shape:
    facts = recurrence.editor.facts
    pairs = zip(args.shape_of(facts, state.initial), args.shape_of(facts, state.next), strict=True)
    return tuple(a if a == b else new_size() for a, b in pairs)


def _stacked_shape(recurrence: Recurrence, port: Stacked) -> Shape:
    facts, first = recurrence.editor.facts, recurrence.slices[0]
    shape = [_outer_size(recurrence, dim) for dim in args.shape_of(facts, port.inner)]
    if port.adds_axis:
        shape.insert(port.axis, 1)
    shape[port.axis] *= args.shape_of(facts, first.outer)[first.axis]
    return tuple(shape)
