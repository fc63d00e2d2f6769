"""Bring a Loop or a Scan to the one form."""

import onnx_ir as ir

from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.nodes import op_of
from ort_recurrent.recurrence.form import Recurrence
from ort_recurrent.recurrence.lift_loop import lift_loop
from ort_recurrent.recurrence.lift_scan import lift_scan


def lift(editor: Editor, node: ir.Node) -> Recurrence:
    """This adds nodes that the ports need. To look without changing anything, use `ports_of`."""
    return lift_loop(editor, node) if op_of(node) == "Loop" else lift_scan(editor, node)
