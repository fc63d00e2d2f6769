"""Replace a recurrence by one of our ops, and record what it became."""

import onnx_ir as ir

from ort_recurrent.editing.report import Decision
from ort_recurrent.graph.nodes import Declined
from ort_recurrent.graph.recurrent_node import RecurrentNode
from ort_recurrent.recurrence.emit_iterator import emit_iterator
from ort_recurrent.recurrence.emit_sequence import emit_sequence
from ort_recurrent.recurrence.fold_ports import fold_ports
from ort_recurrent.recurrence.form import Recurrence


def emit_if_one_cell(recurrence: Recurrence, decision: Decision) -> bool:
    """Return whether the body was one cell, and so became a sequence op."""
    if recurrence.goes_on or recurrence.first_step_tests:
        return False
    fold_ports(recurrence)
    try:
        new = emit_sequence(recurrence)
    except Declined:
        return False
    decision.sizes = RecurrentNode.read(new).summary(recurrence.editor.facts)
    _record(recurrence, new, decision)
    return True


def emit_compiled(recurrence: Recurrence, decision: Decision) -> None:
    fold_ports(recurrence)
    decision.sizes = _summary(recurrence)
    _record(recurrence, emit_iterator(recurrence), decision)


def _record(recurrence: Recurrence, new: ir.Node, decision: Decision) -> None:
    recurrence.editor.succeed(new, recurrence.anchor, *recurrence.nodes, decision=decision)


def _summary(recurrence: Recurrence) -> dict[str, int | None]:
    """Return the number of steps and the width of the first state; None for a free size."""
    facts, sizes = recurrence.editor.facts, {"T": recurrence.steps()}
    if recurrence.states:
        state_shape = facts(recurrence.states[0].inner).shape
        sizes["H"] = state_shape[-1] if state_shape else 1
    return {name: size if isinstance(size, int) else None for name, size in sizes.items()}
