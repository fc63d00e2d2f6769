"""What is in an ONNX sequence, which is how exporters write a Python list."""

import onnx_ir as ir

from ort_recurrent.graph.fact import FactSource
from ort_recurrent.graph.nodes import Declined, made_by, operand, operands, optional_input


def appended_by(facts: FactSource, sequence: ir.Value) -> ir.Node | None:
    """Return the node that makes the sequence by adding a tensor to the end of another."""
    node = made_by(facts.source(sequence), "SequenceInsert")
    return node if node is not None and optional_input(node, 2) is None else None


def listed_tensors(facts: FactSource, sequence: ir.Value) -> list[ir.Value]:
    appended: list[ir.Value] = []
    while node := appended_by(facts, sequence):
        appended.append(operand(node, 1))
        sequence = operand(node)
    start = made_by(facts.source(sequence), "SequenceEmpty", "SequenceConstruct")
    if start is None:
        raise Declined(f"the sequence {sequence.name!r} starts with tensors that are not known")
    return operands(start) + appended[::-1]
