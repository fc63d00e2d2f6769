"""Store the matrices of our ops, and the constant products of programs, in a smaller type.

Biases and peepholes stay as they are, and so do float64 nodes, weights that arrive at run time and
matrices that are int8 already. So do programs that hold no recurrence, but only the layers
around one.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.precision import PrecisionError, WeightType, shrink
from ort_recurrent.base.signatures import INPUTS, MATRICES
from ort_recurrent.editing.editor import Editor
from ort_recurrent.editing.programs import read_program, reissue_program
from ort_recurrent.graph.fact import Array
from ort_recurrent.graph.nodes import all_nodes, describe, label
from ort_recurrent.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.program.builder import Builder
from ort_recurrent.program.decoding import is_program
from ort_recurrent.program.instructions import Instruction

_LINEAR_OPERANDS = ("X", "W", "B", "W_scale")


def shrink_weights(editor: Editor, weights: WeightType, keep_float: Collection[str]) -> None:
    """Raises PrecisionError for a weight that does not fit, or a name that is no node's."""
    nodes = [
        node
        for node in all_nodes(editor.model.graph)
        if is_program(node) or (node.domain and is_recurrent(node))
    ]
    names = {
        node: {label(node), *(each.node for each in editor.made.get(node, []))} for node in nodes
    }
    known = {decision.node for decision in editor.decisions}.union(*names.values())
    if unknown := sorted(set(keep_float) - known):
        raise PrecisionError(
            f"keep_float names {unknown[0]!r}, but the recurrent nodes are {sorted(known)}"
        )
    for node in nodes:
        if names[node].isdisjoint(keep_float):
            (_shrink_recurrent if is_recurrent(node) else _shrink_program)(editor, node, weights)


def _smaller(
    node: ir.Node, name: str, matrix: Array | None, weights: WeightType
) -> dict[str, Array]:
    if (
        matrix is None
        or matrix.dtype in (np.float64, np.int16, np.int8)
        or matrix.dtype.name == weights
    ):
        return {}
    small, scales = shrink(matrix, weights, f"{name} of {describe(node)}")
    return {name: small} if scales is None else {name: small, f"{name}_scale": scales}


def _shrink_recurrent(editor: Editor, node: ir.Node, weights: WeightType) -> None:
    recurrent = RecurrentNode.read(node)
    changes: dict[str, Array] = {}
    for name in MATRICES:
        changes |= _smaller(node, name, recurrent.array(editor.facts, name), weights)
    if changes:
        recurrent.inputs |= changes
        editor.reissue(node, recurrent)


def _shrink_instruction(node: ir.Node, instruction: Instruction, weights: WeightType) -> bool:
    op = instruction.operation.name
    names = _LINEAR_OPERANDS if op == "Linear" else INPUTS.get(op, ())
    operands = dict(zip(names, instruction.operands, strict=False))
    changes: dict[str, Array] = {}
    for name in MATRICES:
        if (register := operands.get(name)) is not None:
            changes |= _smaller(node, name, register.constant, weights)
    if changes:
        operands |= {name: Builder().constant(array) for name, array in changes.items()}
        instruction.operands = [operands.get(name) for name in names]
    return bool(changes)


def _shrink_program(editor: Editor, node: ir.Node, weights: WeightType) -> None:
    program = read_program(editor, node)
    has_cell = any(each.operation.name in INPUTS for each in program.instructions)
    if not has_cell and not program.is_loop:
        return
    if sum(_shrink_instruction(node, each, weights) for each in program.instructions):
        reissue_program(editor, node, program)
