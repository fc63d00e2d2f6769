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


def emit_iterator(r: Recurrence) -> ir.Node:
    r.keep_fallible_work_inside()
    facts = r.editor.facts
    compiler = Compiler(facts, r.varying.__contains__, r.outside_or_array)
    program = compiler.program
    stepped = _bind_slices(r, compiler)
    for state in r.states:
        _check_state(r, state)
        compiler.bind_input(state.inner, state.initial)
    # The registers of the prelude hold one step, under whatever name they are read.
    compiler.may_measure(
        v for v in reads(r.anchor) if v not in r.varying and facts.source(v) not in stepped
    )
    for node in r.nodes:
        compiler.lower(node)

    results, shapes = [], []
    for state in r.states:
        register = compiler[state.inner]
        program.back_edges.append(BackEdge(register, compiler[state.next]))
        if state.final and is_used(state.final):
            program.outputs.append(StateOutput(register, type=facts(state.inner).dtype))
            results.append(state.final)
            shapes.append(_final_shape(r, state))
    for port in r.stacked:
        stride, dtype = -1 if port.reverse else 1, facts(port.inner).dtype
        program.outputs.append(
            ConcatenatedOutput(compiler[port.inner], port.axis, stride, port.adds_axis, type=dtype)
        )
        results.append(port.result)
        shapes.append(_stacked_shape(r, port))
    node = add_program(r.editor, r.anchor, compiler.finish(), shapes)
    r.commit(list(zip(results, node.outputs, strict=True)))
    return node


def _bind_slices(r: Recurrence, compiler: Compiler) -> set[ir.Value]:
    """Give each step its entries. Return the outer values whose registers now hold one step."""

    def add_port(register: Register, like: Sliced, keeps_axis: bool) -> None:
        start, end, stride = (-1, 0, -1) if like.reverse else (0, -1, 1)
        port = SlicedInput(register, like.axis, start, end, stride, keeps_axis=keeps_axis)
        compiler.program.sliced_inputs.append(port)

    roots, prelude = sink_preludes(r)
    made = {node.outputs[0] for node in prelude}
    if prelude:
        first, one_step = r.slices[0], r.editor.facts.supposing()
        for value in (*roots, *made):
            shape = with_size(args.shape_of(one_step, value), first.axis, 1)
            one_step.set(value, Fact(one_step(value).dtype, shape))
        with compiler.with_facts(one_step):
            for value in roots:
                add_port(compiler.bind_input(value, value), first, keeps_axis=True)
            for node in prelude:
                compiler.lower(node)
    for port in r.slices:
        if port.outer not in made:
            add_port(compiler.bind_input(port.inner, port.outer), port, port.keeps_axis)
        elif port.keeps_axis:
            compiler.bind(port.inner, compiler[port.outer])
        else:
            compiler.bind(port.inner, compiler.squeeze(compiler[port.outer], [port.axis]))
    return {*roots, *made}


def _check_state(r: Recurrence, state: State) -> None:
    before, after = r.editor.facts(state.inner), r.editor.facts(state.next)
    for old, new in zip(before.shape or (), after.shape or (), strict=False):
        # Each new shape takes a new plan, which would cost more than ORT's own step.
        if old != new and symbols_in(old) & symbols_in(new):
            raise Declined(f"its state {state.inner.name!r} grows with each step")


def _outer_size(r: Recurrence, dim: Int) -> Int:
    """A size that is the body's own may differ from step to step, so it means nothing outside."""
    outer = [port.outer for port in r.slices] + [state.initial for state in r.states]
    is_outer = any(dim in (r.editor.facts(value).shape or ()) for value in outer)
    return new_size() if isinstance(dim, Expr) and not is_outer else dim


def _final_shape(r: Recurrence, state: State) -> Shape:
    facts = r.editor.facts
    pairs = zip(args.shape_of(facts, state.initial), args.shape_of(facts, state.next), strict=True)
    return tuple(a if a == b else new_size() for a, b in pairs)


def _stacked_shape(r: Recurrence, port: Stacked) -> Shape:
    facts, first = r.editor.facts, r.slices[0]
    shape = [_outer_size(r, dim) for dim in args.shape_of(facts, port.inner)]
    if port.adds_axis:
        shape.insert(port.axis, 1)
    shape[port.axis] *= args.shape_of(facts, first.outer)[first.axis]
    return tuple(shape)
