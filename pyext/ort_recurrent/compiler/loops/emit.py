"""Replace a recurrence by one of our ops, and record what it became."""

import contextlib

import onnx_ir as ir

from ort_recurrent.compiler.editing.report import Decision
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.facts.queries import Reversal, reader_chain, reversal_of
from ort_recurrent.compiler.graph.nodes import Declined, op_of, operand
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode
from ort_recurrent.compiler.loops.emit_iterator import emit_iterator
from ort_recurrent.compiler.loops.emit_sequence import emit_sequence
from ort_recurrent.compiler.loops.form import ConcatenatedOutput, Recurrence, SlicedInput
from ort_recurrent.compiler.ops import arguments as args


def emit_if_one_cell(recurrence: Recurrence, decision: Decision) -> bool:
    """Replace the recurrence by a sequence op if its body is one cell. Return whether it is."""
    if recurrence.continue_while or recurrence.first_step_tests:
        return False
    _fold_ports(recurrence)
    try:
        new = emit_sequence(recurrence)
    except Declined:
        return False
    decision.sizes = RecurrentNode.read(new).summary(recurrence.editor.facts)
    recurrence.editor.succeed(new, recurrence.anchor, *recurrence.nodes, decision=decision)
    return True


def emit_compiled(recurrence: Recurrence, decision: Decision) -> None:
    _fold_ports(recurrence)
    decision.sizes = _summary(recurrence)
    new = emit_iterator(recurrence)
    recurrence.editor.succeed(new, recurrence.anchor, *recurrence.nodes, decision=decision)


def _summary(recurrence: Recurrence) -> dict[str, int | None]:
    """Return the number of steps and the width of the first state; None for a free size."""
    facts, sizes = recurrence.editor.facts, {"T": recurrence.steps()}
    if recurrence.states:
        state_shape = facts(recurrence.states[0].inner).shape
        sizes["H"] = state_shape[-1] if state_shape else 1
    return {name: size if isinstance(size, int) else None for name, size in sizes.items()}


def _fold_ports(recurrence: Recurrence) -> None:
    """Fold the reversals and transposes around a recurrence into its ports.

    A reversal must cover the port's whole axis, in every row. A transpose may move that axis but
    must leave the order of the others, which the body sees.
    """
    facts = recurrence.editor.facts
    for sliced in recurrence.sliced_inputs:
        with contextlib.suppress(Declined):
            _fold_input(facts, sliced)
    for output in [] if recurrence.has_open_end else recurrence.concatenated:
        with contextlib.suppress(Declined):
            _fold_output(facts, output)


def _moves_only(facts: Facts, node: ir.Node, axis: int) -> bool:
    """Return whether a Transpose moves nothing but its input's ``axis``."""
    others = [i for i in args.permutation(facts, node) if i != axis]
    return others == sorted(others)


def _fold_input(facts: Facts, port: SlicedInput) -> None:
    while (node := facts.source(port.outer).producer()) is not None:
        if reversal_of(facts, node) == Reversal(port.axis):
            port.reverse = not port.reverse
        elif op_of(node) == "Transpose" and not port.keeps_axis:
            axis = args.permutation(facts, node)[port.axis]
            if not _moves_only(facts, node, axis):
                return
            port.axis = axis
        else:
            return
        port.outer = operand(node)


def _fold_output(facts: Facts, port: ConcatenatedOutput) -> None:
    one_entry = port.adds_axis or args.shape_of(facts, port.inner)[port.axis] == 1
    axis, reverse = port.axis, port.reverse
    for node, is_only_use in reader_chain(facts, port.result):
        if one_entry and reversal_of(facts, node) == Reversal(axis):
            reverse = not reverse
        elif op_of(node) == "Transpose" and port.adds_axis and _moves_only(facts, node, axis):
            axis = args.permutation(facts, node).index(axis)
        elif op_of(node) != "Identity":
            return
        if is_only_use:
            port.result, port.axis, port.reverse = node.outputs[0], axis, reverse
