"""Fold the reversals and transposes around a recurrence into its ports. Each port is judged alone.

A reversal must cover the port's whole axis, in every row. A transpose may move that axis but must
leave the order of the others, which the body sees.
"""

import contextlib

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.analysis.readers import reader_chain
from ort_recurrent.analysis.reversals import Reversal, reversal_of
from ort_recurrent.graph.nodes import Declined, op_of, operand
from ort_recurrent.ops import arguments as args
from ort_recurrent.recurrence.form import Recurrence, Sliced, Stacked


def fold_ports(recurrence: Recurrence) -> None:
    facts = recurrence.editor.facts
    for sliced in recurrence.slices:
        with contextlib.suppress(Declined):
            _fold_input(facts, sliced)
    for stacked in [] if recurrence.has_open_end else recurrence.stacked:
        with contextlib.suppress(Declined):
            _fold_output(facts, stacked)


def _moves_only(facts: Facts, node: ir.Node, axis: int) -> bool:
    """Return whether a Transpose moves nothing but its input's ``axis``."""
    others = [i for i in args.permutation(facts, node) if i != axis]
    return others == sorted(others)


def _fold_input(facts: Facts, port: Sliced) -> None:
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


def _fold_output(facts: Facts, port: Stacked) -> None:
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
