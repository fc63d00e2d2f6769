"""Replace a recurrence by a TensorIterator, with its body compiled."""

import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.fact import INTEGERS, Fact
from ort_recurrent.graph.nodes import Declined, is_used, reads
from ort_recurrent.graph.symbols import Expr, Int, new_size, symbols_in
from ort_recurrent.program.compiler import Compiler
from ort_recurrent.program.lowerings import LOWERINGS
from ort_recurrent.program.stored import Register, Stage
from ort_recurrent.recurrence.form import Recurrence, Stacked, State
from ort_recurrent.recurrence.sink_preludes import sink_preludes

# Counters start below 2**22, so for this many steps float32 holds them exactly.
_MAX_COUNTED_STEPS = 3 * 2**22


def emit_iterator(r: Recurrence) -> ir.Node:
    r.keep_fallible_work_inside()
    c = Compiler(r.editor, LOWERINGS, r.varying.__contains__, r.outside_or_array)
    program = c.program
    roots, prelude = sink_preludes(r)
    made = {value for node in prelude for value in node.outputs}
    for port in (*roots, *(port for port in r.slices if port.outer not in made)):
        register = Register.of(port.outer, Stage.CHUNK)
        register.is_exact = port.is_counter
        walk = (-1, 0, -1) if port.reverse else (0, -1, 1)
        program.sliced.append((register, (port.axis, *walk, 1, port.keeps_axis)))
        # A root's shape is the whole sequence's, which its register does not have.
        c.bind(port.inner, register, measurable=port.inner is not port.outer)
    for node in prelude:
        c.lower(node)
    for port in (port for port in r.slices if port.outer in made):
        entry = c[port.outer]
        c.bind(
            port.inner, entry if port.keeps_axis else c.emit("Squeeze", entry, integers=[port.axis])
        )
    for state in r.states:
        _check_state(r, state)
        c.bind(state.inner, Register.of(state.initial, Stage.STEP))
    # The registers of these hold one step, under whatever name they are read.
    stepped = made | {port.outer for port in roots}
    for value in reads(r.anchor):
        if value not in r.varying and c.facts.source(value) not in stepped:
            c.may_measure(value)
    for node in r.nodes:
        c.lower(node)

    program.back_edges = [(c[state.inner], c[state.next]) for state in r.states]
    finals = [(state, state.final) for state in r.states if state.final and is_used(state.final)]
    program.outputs = [("state", c[state.inner], ()) for state, _ in finals]
    program.outputs += [
        ("concatenated", c[p.inner], (p.axis, -1 if p.reverse else 1, p.adds_axis))
        for p in r.stacked
    ]
    outputs = [_final_fact(r, state) for state, _ in finals] + [
        _stacked_fact(r, port) for port in r.stacked
    ]
    program.drop_unused()
    if any(
        register.is_exact and register in set(program.reads()) for register, _ in program.sliced
    ):
        program.max_steps = _MAX_COUNTED_STEPS
    node, results = c.finish(r.anchor, outputs)
    r.commit(
        list(
            zip(
                [final for _, final in finals] + [p.result for p in r.stacked], results, strict=True
            )
        )
    )
    return node


def _check_state(r: Recurrence, state: State) -> None:
    before, after = r.editor.facts(state.inner), r.editor.facts(state.next)
    if before.dtype in INTEGERS:
        raise Declined(f"its state {state.inner.name!r} is an integer but not a counter")
    for old, new in zip(before.shape or (), after.shape or (), strict=False):
        # Each new shape takes a new plan, which would cost more than ORT's own step.
        if old != new and symbols_in(old) & symbols_in(new):
            raise Declined(f"its state {state.inner.name!r} grows with each step")


def _outer_size(r: Recurrence, dim: Int) -> Int:
    """A size that is the body's own may differ from step to step, so it means nothing outside."""
    outer = [port.outer for port in r.slices] + [state.initial for state in r.states]
    is_outer = any(dim in (r.editor.facts(value).shape or ()) for value in outer)
    return new_size() if isinstance(dim, Expr) and not is_outer else dim


def _final_fact(r: Recurrence, state: State) -> Fact:
    facts = r.editor.facts
    pairs = zip(args.shape_of(facts, state.initial), args.shape_of(facts, state.next), strict=True)
    return Fact(facts(state.inner).dtype, tuple(a if a == b else new_size() for a, b in pairs))


def _stacked_fact(r: Recurrence, port: Stacked) -> Fact:
    facts, first = r.editor.facts, r.slices[0]
    shape = [_outer_size(r, dim) for dim in args.shape_of(facts, port.inner)]
    if port.adds_axis:
        shape.insert(port.axis, 1)
    shape[port.axis] *= args.shape_of(facts, first.outer)[first.axis]
    return Fact(facts(port.inner).dtype, tuple(shape))
