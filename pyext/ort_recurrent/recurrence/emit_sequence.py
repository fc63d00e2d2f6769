"""Replace a recurrence whose body is one cell, masked or not, by a sequence op."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis import arguments as args
from ort_recurrent.analysis.algebra import ZERO, Algebra, row_layout
from ort_recurrent.analysis.cells import Cell, find_cells
from ort_recurrent.analysis.fact import Array, Fact
from ort_recurrent.analysis.facts import Facts
from ort_recurrent.analysis.shapes import product
from ort_recurrent.graph import layouts
from ort_recurrent.graph.nodes import Declined, is_used, made_by, operand, operands
from ort_recurrent.graph.recurrent_node import RecurrentNode
from ort_recurrent.recurrence.form import Recurrence, Sliced, Stacked, State
from ort_recurrent.recurrence.needless_inputs import drop_needless_inputs


def emit_sequence(r: Recurrence) -> ir.Node:
    """Return the new op, or raise Declined with the graph as good as it was."""
    facts = r.editor.facts
    ports = {(facts.source(p.outer), p.axis, p.reverse): p for p in reversed(r.slices)}
    masks = [p for p in ports.values() if facts(p.inner).dtype == ir.DataType.BOOL]
    inputs = [p for p in ports.values() if facts(p.inner).dtype != ir.DataType.BOOL]
    if len(inputs) != 1 or len(masks) > 1 or len(r.stacked) > 1 or len(r.states) > 3:
        raise Declined("it has more ports than a cell")
    x, mask = inputs[0], masks[0] if masks else None
    leaves = {p.inner: ports[facts.source(p.outer), p.axis, p.reverse].inner for p in r.slices}
    leaves |= {state.inner: state.inner for state in r.states}

    def assuming(live: bool) -> Algebra:
        assumed = {inner: live for inner, same in leaves.items() if mask and same is mask.inner}
        return Algebra(facts, leaves, assumed)

    for projected in (False, True):
        live, port = assuming(True), x
        if projected:
            port = _undo_projection(r, x, live)
        for h in r.states:
            for cell in find_cells(live, h.next, live(h.inner)):
                if cell.x == live(port.inner):
                    return _emit(r, cell, h, port, mask, live, assuming(False))
    raise Declined("its body is not one cell")


def _undo_projection(r: Recurrence, port: Sliced, algebra: Algebra) -> Sliced:
    """Return the port for x, if the loop reads x @ W + b, computed for all steps beforehand."""
    facts, value, bias = r.editor.facts, port.outer, None
    width = algebra.width(port.inner)
    if add := made_by(value, "Add"):
        value, other = sorted(operands(add), key=lambda v: facts(v).load is not None)
        bias = facts.constant(other)
        if (
            bias is None
            or bias.size != width
            or bias.shape[-1] != width
            or bias.ndim > (facts(value).rank or 0)
        ):
            raise Declined("its input is not a projection")
    matmul = made_by(value, "MatMul")
    matrix = None if matmul is None else facts.constant(operand(matmul, 1))
    if (
        matmul is None
        or matrix is None
        or matrix.shape[1:] != (width,)
        or port.axis + 1 == facts(value).rank
    ):
        raise Declined("its input is not a projection")
    if add and len(value.uses()) > 1:
        raise Declined("its projected input is needed elsewhere")
    inner = ir.Value(name="x")
    shape = args.shape_of(facts, port.inner)
    facts.set(inner, Fact(facts(port.inner).dtype, (*shape[:-1], len(matrix))))
    algebra.projections[port.inner] = inner, matrix, bias
    return Sliced(operand(matmul), inner, port.axis, port.reverse, port.keeps_axis)


def _with_time(letters: list[str], axis: int, has_axis: bool) -> str:
    if not has_axis:
        letters.insert(axis, "T")
    elif letters[axis] == "1":
        letters[axis] = "T"
    else:
        letters[axis] = "T" + letters[axis]
    return layouts.layout_of(letters)


def _input_layout(facts: Facts, port: Sliced, last: str) -> str:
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
    facts: Facts, y: Stacked | None, h: State, extra: list[State], live: Algebra, dead: Algebra
) -> str:
    """Return what a masked step outputs. Only the previous output may need a state of its own."""
    held = ZERO if y is None else dead(y.inner)
    if not extra and held in (ZERO, dead(h.inner)):
        return "zero" if held == ZERO else "state"
    if len(extra) == 1 and not is_used(extra[0].final) and facts(extra[0].initial).uniform == 0:
        (previous,) = extra
        if held == dead(previous.next) == dead(previous.inner) and live(previous.next) == live(
            h.next
        ):
            return "previous"
    raise Declined("its masked steps output something else")


def _emit(
    r: Recurrence,
    cell: Cell,
    h: State,
    x: Sliced,
    mask: Sliced | None,
    live: Algebra,
    dead: Algebra,
) -> ir.Node:
    facts, y = r.editor.facts, r.stacked[0] if r.stacked else None
    cells = [s for s in r.states if (live(s.inner), live(s.next)) == (cell.c, cell.c_next)]
    states = dict(zip("HC", [h, *cells], strict=False))
    extra = [state for state in r.states if state not in states.values()]
    if (
        len(states) != 1 + (cell.kind == "LSTM")
        or (extra and not mask)
        or (y and live(y.inner) != live(h.next))
    ):
        raise Declined("it keeps or returns more than a cell does")
    if "C" in states and live.width(states["C"].inner) != cell.weights["W"].shape[0] // 4:
        raise Declined("its cell state is broadcast")
    state_layouts = {
        layouts.layout_of(row_layout(args.shape_of(facts, s.inner), "H")) for s in states.values()
    }
    if len(state_layouts) > 1:
        raise Declined("h and c differ in rank")

    inputs: dict[str, ir.Value | Array] = {name: w[np.newaxis] for name, w in cell.weights.items()}
    inputs |= {"X": x.outer} | {f"{name}0": state.initial for name, state in states.items()}
    attributes: dict[str, Any] = cell.attributes | {
        "direction": "reverse" if x.reverse else "forward",
        "empty_rows": "initial",
        "x_layout": _input_layout(facts, x, "I"),
        "state_layout": state_layouts.pop(),
    }
    if y:
        letters = row_layout(args.shape_of(facts, y.inner), "H")
        if live.width(y.inner) != live.width(h.inner):
            raise Declined("its output is broadcast")
        if (
            not y.adds_axis
            and letters[y.axis] == "N"
            and args.shape_of(facts, y.inner)[y.axis] == 1
        ):
            letters[y.axis] = "1"
        attributes["y_layout"] = _with_time(letters, y.axis, not y.adds_axis)
        if y.reverse != x.reverse:
            attributes["reverse_y"] = 1
    if mask:
        if mask.reverse != x.reverse or any(dead(s.next) != dead(s.inner) for s in states.values()):
            raise Declined("its masked steps do not keep the state")
        inputs["mask"] = mask.outer
        attributes["mask_layout"] = _input_layout(facts, mask, "")
        attributes["masked_output"] = _masked_output(facts, y, h, extra, live, dead)
        if extra and r.editor.keeps_every_state and facts(h.initial).uniform != 0:
            raise Declined("its previous output must stay a state of its own")
    if any(
        len("".join(layouts.axes_of(v))) > layouts.MAX_LETTERS
        for k, v in attributes.items()
        if k.endswith("_layout")
    ):
        raise Declined("its tensors have too many axes")

    rows = {
        product(args.shape_of(facts, v)[:-1])
        for v in (x.inner, *(s.initial for s in states.values()))
    }
    if mask:
        rows.add(product(args.shape_of(facts, mask.inner)))
    attributes.pop("broadcast_rows", None)
    if len(rows) > 1:
        attributes["broadcast_rows"] = 1
    # A value that the op never sees must not add rows of its own.
    unseen = [state.initial for state in extra] + [
        v for v in live.visited() | dead.visited() if v not in r.varying and v.graph
    ]
    seen = facts.broadcast(*((count,) for count in rows))
    if facts.broadcast(seen, *((product(args.shape_of(facts, v)[:-1]),) for v in unseen)) != seen:
        raise Declined("a value from outside adds rows")

    own = RecurrentNode(cell.kind, "Sequence", inputs, attributes)
    drop_needless_inputs(r.editor, own)
    outputs = r.editor.add_recurrent(r.anchor, own)
    results = [(s.final, outputs[f"{name}o"]) for name, s in states.items() if s.final is not None]
    r.commit(results + ([(y.result, outputs["Y"])] if y else []))
    new = outputs["Ho"].producer()
    assert new is not None
    return new
