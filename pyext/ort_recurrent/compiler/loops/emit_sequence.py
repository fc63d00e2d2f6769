"""Replace a recurrence whose body is one cell, masked or not, by a sequence op.

A masked body is read twice: `live` is the algebra in which the mask holds, and `dead` the one in
which it does not. With h2 = Where(mask, tanh(x @ W + h @ R), h), the live meaning of h2 must be a
cell, and its dead meaning must be h itself.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.cells.algebra import ZERO, Algebra, row_layout
from ort_recurrent.compiler.cells.recognize import Cell, find_cells
from ort_recurrent.compiler.cells.standard_nodes import drop_needless_inputs
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.fact import Array, Fact
from ort_recurrent.compiler.graph.loop_node import State
from ort_recurrent.compiler.graph.nodes import Declined, is_used, made_by, operand, operands
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode
from ort_recurrent.compiler.graph.symbols import Int, product
from ort_recurrent.compiler.loops.form import ConcatenatedOutput, Recurrence, SlicedInput
from ort_recurrent.compiler.ops import arguments as args


def emit_sequence(recurrence: Recurrence) -> ir.Node:
    """Add the sequence op and return it. If it raises Declined, the graph computes as before."""
    facts, sliced = recurrence.editor.facts, recurrence.sliced_inputs
    ports = {(facts.source(p.outer), p.axis, p.reverse): p for p in reversed(sliced)}
    masks = [p for p in ports.values() if facts(p.inner).dtype == ir.DataType.BOOL]
    inputs = [p for p in ports.values() if facts(p.inner).dtype != ir.DataType.BOOL]
    has_cell_inputs = len(inputs) == 1 and len(masks) <= 1
    if not has_cell_inputs or len(recurrence.concatenated) > 1 or len(recurrence.states) > 3:
        raise Declined("it has more ports than a cell")
    x, mask = inputs[0], masks[0] if masks else None
    leaves = {p.inner: ports[facts.source(p.outer), p.axis, p.reverse].inner for p in sliced}
    leaves |= {state.inner: state.inner for state in recurrence.states}

    def assuming(live: bool) -> Algebra:
        assumed = {inner: live for inner, same in leaves.items() if mask and same is mask.inner}
        return Algebra(facts, leaves, assumed)

    for projected in (False, True):
        live, port = assuming(True), x
        if projected:
            port = _undo_projection(recurrence, x, live)
        for h in recurrence.states:
            for cell in find_cells(live, h.next, live(h.inner)):
                if cell.x == live(port.inner):
                    return _emit(recurrence, cell, h, port, mask, live, assuming(False))
    raise Declined("its body is not one cell")


def _undo_projection(recurrence: Recurrence, port: SlicedInput, algebra: Algebra) -> SlicedInput:
    """Return the port for x, if the loop reads x @ W + b, computed for all steps beforehand."""
    facts, value, bias = recurrence.editor.facts, port.outer, None
    width = algebra.width(port.inner)
    if add := made_by(value, "Add"):
        value, other = sorted(operands(add), key=lambda v: facts(v).load is not None)
        bias = facts.constant(other)
        rank = facts(value).rank or 0
        if bias is None or bias.size != width or bias.shape[-1] != width or bias.ndim > rank:
            raise Declined("its input is not a projection")
    matmul = made_by(value, "MatMul")
    matrix = None if matmul is None else facts.constant(operand(matmul, 1))
    steps_along_features = port.axis + 1 == facts(value).rank
    if matmul is None or matrix is None or matrix.shape[1:] != (width,) or steps_along_features:
        raise Declined("its input is not a projection")
    if add and len(value.uses()) > 1:
        raise Declined("its projected input is needed elsewhere")
    inner = ir.Value(name="x")
    shape = args.shape_of(facts, port.inner)
    facts.set(inner, Fact(facts(port.inner).dtype, (*shape[:-1], len(matrix))))
    algebra.projections[port.inner] = inner, matrix, bias
    return SlicedInput(operand(matmul), inner, port.axis, port.reverse, port.keeps_axis)


def _with_time(letters: list[str], axis: int, has_axis: bool) -> str:
    if not has_axis:
        letters.insert(axis, "T")
    elif letters[axis] == "1":
        letters[axis] = "T"
    else:
        letters[axis] = "T" + letters[axis]
    return layouts.layout_of(letters)


def _input_layout(facts: Facts, port: SlicedInput, last: str) -> str:
    shape = args.shape_of(facts, port.inner)
    if last:
        letters = row_layout(shape, last)
    elif sum(dim != 1 for dim in shape) <= 1:
        letters = ["1" if dim == 1 else "N" for dim in shape]
    else:
        raise Declined("its mask is not one value for each row")
    if port.keeps_axis and letters[port.axis] == "N":
        letters[port.axis] = "1"
    if port.keeps_axis and letters[port.axis] != "1":
        raise Declined("it steps along its features")
    return _with_time(letters, port.axis, port.keeps_axis)


def _masked_output(
    facts: Facts,
    y: ConcatenatedOutput | None,
    h: State,
    extra: list[State],
    live: Algebra,
    dead: Algebra,
) -> str:
    """Return what a masked step outputs. Only the previous output may need a state of its own."""
    output = ZERO if y is None else dead(y.inner)
    if not extra and output == ZERO:
        return "zero"
    if not extra and output == dead(h.inner):
        return "state"
    if len(extra) == 1 and not is_used(extra[0].final) and facts(extra[0].initial).uniform == 0:
        previous = extra[0]
        is_repeated = output == dead(previous.next) == dead(previous.inner)
        if is_repeated and live(previous.next) == live(h.next):
            return "previous"
    raise Declined("its masked steps output something else")


def _output_layout(facts: Facts, y: ConcatenatedOutput) -> str:
    shape = args.shape_of(facts, y.inner)
    letters = row_layout(shape, "H")
    if not y.adds_axis and letters[y.axis] == "N" and shape[y.axis] == 1:
        letters[y.axis] = "1"
    return _with_time(letters, y.axis, has_axis=not y.adds_axis)


def _state_layout(facts: Facts, states: list[State]) -> str:
    found = {layouts.layout_of(row_layout(args.shape_of(facts, s.inner), "H")) for s in states}
    if len(found) > 1:
        raise Declined("h and c differ in rank")
    return found.pop()


def _broadcasts_rows(
    facts: Facts, seen: list[ir.Value], mask: SlicedInput | None, unseen: list[ir.Value]
) -> bool:
    """Return whether the values that the op sees may differ in their number of rows."""

    def rows_of(value: ir.Value) -> Int:
        return product(args.shape_of(facts, value)[:-1])

    counts = {rows_of(value) for value in seen}
    if mask:
        counts.add(product(args.shape_of(facts, mask.inner)))
    rows = facts.broadcast(*[(count,) for count in counts])
    if facts.broadcast(rows, *[(rows_of(value),) for value in unseen]) != rows:
        raise Declined("a value from outside adds rows")
    return len(counts) > 1


def _emit(
    recurrence: Recurrence,
    cell: Cell,
    h: State,
    x: SlicedInput,
    mask: SlicedInput | None,
    live: Algebra,
    dead: Algebra,
) -> ir.Node:
    editor, facts = recurrence.editor, recurrence.editor.facts
    y = recurrence.concatenated[0] if recurrence.concatenated else None
    states = {"H": h}
    for state in recurrence.states:
        if live(state.inner) == cell.c and live(state.next) == cell.c_next:
            states.setdefault("C", state)
    extra = [state for state in recurrence.states if state not in states.values()]
    lacks_c = cell.kind == "LSTM" and "C" not in states
    if lacks_c or (extra and not mask) or (y and live(y.inner) != live(h.next)):
        raise Declined("it keeps or returns more than a cell does")
    if "C" in states and live.width(states["C"].inner) != cell.weights["W"].shape[0] // 4:
        raise Declined("its cell state is broadcast")

    inputs: dict[str, ir.Value | Array] = {name: w[np.newaxis] for name, w in cell.weights.items()}
    inputs["X"] = x.outer
    inputs |= {f"{name}0": state.initial for name, state in states.items()}
    attributes: dict[str, Any] = cell.attributes | {
        "direction": "reverse" if x.reverse else "forward",
        "empty_rows": "initial",
        "x_layout": _input_layout(facts, x, "I"),
        "state_layout": _state_layout(facts, list(states.values())),
    }
    if y:
        if live.width(y.inner) != live.width(h.inner):
            raise Declined("its output is broadcast")
        attributes["y_layout"] = _output_layout(facts, y)
        if y.reverse != x.reverse:
            attributes["reverse_y"] = 1
    if mask:
        if mask.reverse != x.reverse or any(dead(s.next) != dead(s.inner) for s in states.values()):
            raise Declined("its masked steps do not keep the state")
        inputs["mask"] = mask.outer
        attributes["mask_layout"] = _input_layout(facts, mask, "")
        attributes["masked_output"] = _masked_output(facts, y, h, extra, live, dead)
        if extra and editor.settings.for_streaming and facts(h.initial).uniform != 0:
            raise Declined("its previous output must stay a state of its own")
    for name, layout in attributes.items():
        if name.endswith("_layout"):
            layouts.check_length(layout)

    seen = [x.inner] + [state.initial for state in states.values()]
    unseen = [state.initial for state in extra]
    unseen += [v for v in (live.visited() | dead.visited()) - recurrence.varying if v.graph]
    attributes.pop("broadcast_rows", None)
    if _broadcasts_rows(facts, seen, mask, unseen):
        attributes["broadcast_rows"] = 1

    sequence_op = RecurrentNode(cell.kind, "Sequence", inputs, attributes)
    drop_needless_inputs(editor, sequence_op)
    outputs = editor.add_recurrent(recurrence.anchor, sequence_op)
    results = [(s.final, outputs[f"{name}o"]) for name, s in states.items() if s.final is not None]
    if y:
        results.append((y.result, outputs["Y"]))
    recurrence.commit(results)
    new = outputs["Ho"].producer()
    assert new is not None
    return new
