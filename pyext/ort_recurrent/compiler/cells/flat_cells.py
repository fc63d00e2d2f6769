"""Turn an LSTM or GRU cell that is spelled out in ordinary nodes into a cell op."""

import contextlib

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.cells.algebra import Algebra, row_layout
from ort_recurrent.compiler.cells.recognize import Cell, find_cells
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph import layouts
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_graphs,
    ancestors,
    is_used,
    label,
    op_of,
    operand,
    reads,
    sole_reader,
)
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode
from ort_recurrent.compiler.graph.symbols import product
from ort_recurrent.compiler.ops import arguments as args


def rewrite_flat_cells(editor: Editor) -> None:
    for graph in list(all_graphs(editor.model.graph)):
        replace_cells_in(editor, graph, joins=True)


def replace_cells_in(editor: Editor, graph: ir.Graph, joins: bool = False) -> bool:
    """Replace the cells in one graph, and return whether there were any.

    With ``joins``, a cell's input may be a Concat. A loop does better without such a cell: it
    multiplies the pieces that need no state ahead.
    """
    algebra, found = Algebra(editor.facts), False
    for node in list(graph):
        if op_of(node) not in ("Mul", "Add", "Sub", "Sum") or not is_used(node.outputs[0]):
            continue
        with contextlib.suppress(Declined):
            # A projection after an LSTM's output is part of the cell only if it comes round again.
            for last in (node, *_projection_of(editor, node)):
                cell = next(find_cells(algebra, last.outputs[0], joins=joins), None)
                if cell is not None:
                    _replace(editor, algebra, last, cell)
                    found = True
                    break
    return found


def _projection_of(editor: Editor, node: ir.Node) -> list[ir.Node]:
    reader = sole_reader(node.outputs[0])
    is_product = reader is not None and op_of(reader) in ("MatMul", "Gemm")
    return [reader] if reader and is_product and editor.facts(operand(reader, 1)).load else []


def _replace(editor: Editor, algebra: Algebra, node: ir.Node, cell: Cell) -> None:
    facts = editor.facts
    meanings = {"X": cell.x, "H0": cell.h, "C0": cell.c, "Co": cell.c_next}
    if any(poly is not None and poly not in algebra.value_of for poly in meanings.values()):
        raise Declined("an operand of the cell is not a value of its own")
    values = {name: algebra.value_of[poly] for name, poly in meanings.items() if poly is not None}
    values["Ho"] = node.outputs[0]
    pieces = [values["X"]]
    if cell.more_x:
        pieces = algebra.joined([cell.x, *cell.more_x]) or []
        if not pieces:
            raise Declined("the pieces of the cell's input are not joined")
        axis = len(args.shape_of(facts, pieces[0])) - 1
        values["X"] = editor.add(node, "Concat", *pieces, axis=axis)
    widths = {"X": cell.weights["W"].shape[1], "H0": cell.weights["R"].shape[1]}
    for name, value in values.items():
        width = widths.get(name, cell.attributes["hidden_size"])
        if name != "Ho" and algebra.width(value) != width:
            raise Declined("an operand of the cell is broadcast along its rows")
    targets = {name: values.pop(name) for name in ("Ho", "Co") if name in values}
    states = [value for name, value in values.items() if name != "X"]
    _check_dataflow(node, pieces + states, targets.get("Co"))

    def layout(value: ir.Value, last: str) -> str:
        return layouts.layout_of(row_layout(args.shape_of(facts, value), last))

    def rows(value: ir.Value) -> object:
        return product(args.shape_of(facts, value)[:-1])

    if "C0" in values and layout(values["C0"], "H") != layout(values["H0"], "H"):
        for name in ("H0", "C0"):
            shape = np.array([-1, algebra.width(values[name])], np.int64)
            values[name] = editor.add(node, "Reshape", values[name], shape)
    if len({layout(value, "H") for value in targets.values()}) > 1:
        raise Declined("h and c differ in rank")
    attributes = cell.attributes | {
        "x_layout": layout(values["X"], "I"),
        "state_layout": layout(values["H0"], "H"),
        "final_state_layout": layout(targets["Ho"], "H"),
    }
    distinct = set(map(rows, values.values()))
    if distinct == {1} and rows(targets["Ho"]) != 1:
        raise Declined("a constant adds rows")
    if len(distinct) > 1:
        attributes["broadcast_rows"] = 1
    cell_op = RecurrentNode(cell.kind, "Cell", {**values, **cell.weights}, attributes)
    with editor.report.deciding(label(node), f"spelled-out {cell.kind}") as decision:
        decision.sizes = cell_op.summary(facts)
        outputs = editor.add_recurrent(node, cell_op)
        for name, old in targets.items():
            editor.replace(old, outputs[name])
        editor.succeed(outputs["Ho"].producer(), node, decision=decision)
        algebra.forget()


def _check_dataflow(node: ir.Node, inputs: list[ir.Value], c_next: ir.Value | None) -> None:
    """Check that ``node`` is computed from these very values, and not others of equal meaning."""
    if c_next is not None and c_next.graph is not node.graph:
        raise Declined("the cell is split over two graphs")
    wanted = {*inputs, *([] if c_next is None else [c_next])}
    nodes = ancestors(node.outputs, lambda value: value in inputs)
    if not wanted <= {value for each in nodes for value in reads(each)}:
        raise Declined("the cell's operands are computed twice")
