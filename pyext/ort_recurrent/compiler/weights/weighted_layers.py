"""The layers whose weights can be made smaller, and for which types that is likely to be faster."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.precision import INTEGER_TYPES, WEIGHT_TYPES, WeightType
from ort_recurrent.base.signatures import DOMAIN, INPUTS, MATRICES
from ort_recurrent.compiler import policy
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.programs import program_of
from ort_recurrent.compiler.facts.better_in_ort import better_in_ort
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.nodes import all_nodes, attribute, label, op_of, optional_input
from ort_recurrent.compiler.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.compiler.program.decoding import is_program
from ort_recurrent.compiler.program.instructions.control import nested_instructions
from ort_recurrent.compiler.program.passes.window_products import window_matrix
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import Instruction
from ort_recurrent.compiler.weights.front_ends import front_end

OPERANDS = INPUTS | {"Linear": ("X", "W", "B", "W_scale")}
_FLOATS = set(WEIGHT_TYPES) - set(INTEGER_TYPES)


@dataclass(eq=False)
class Layer:
    """One of our recurrent nodes, an instruction of a program, or a MatMul or Gemm of ORT's."""

    name: str
    op: str
    node: ir.Node
    matrices: dict[str, Array]  # by operand, each [..., outputs, inputs]
    program: Program | None = None
    instruction: Instruction | None = None
    is_front_end: bool = False

    @property
    def weight_count(self) -> int:
        return sum(matrix.size for matrix in self.matrices.values())

    @property
    def is_recurrent(self) -> bool:
        """Whether it is one of our recurrent ops, or a dense layer in a loop."""
        in_loop = self.program is not None and self.program.is_loop
        return self.op in INPUTS or (self.op == "Linear" and in_loop)

    def suits(self, weights: WeightType) -> bool:
        """Return whether it takes the type when that is asked for the whole model."""
        if self.is_front_end or (weights in INTEGER_TYPES and self._is_small_cell_in_step()):
            return False
        return self.is_recurrent or self._repays(weights)

    def faster_types(self) -> tuple[WeightType, ...]:
        """Return the types that are likely to be faster than float32, the fastest first."""
        types: tuple[WeightType, ...] = ("int8", "int16")
        if self.weight_count >= policy.FEWEST_BEYOND_L2:
            types += ("float16",)
        return tuple(filter(self._repays, types))

    def _is_small_cell_in_step(self) -> bool:
        if self.program is None or self.program.is_loop or "R" not in self.matrices:
            return False
        return bool(self.matrices["R"].shape[-1] <= policy.SMALL_CELL)

    def _repays(self, weights: WeightType) -> bool:
        is_integer = weights in INTEGER_TYPES
        outputs = max(each.shape[-2] for each in self.matrices.values())
        if is_integer and outputs < policy.FEWEST_INTEGER_OUTPUTS:
            return False
        if self.node.domain != DOMAIN:
            return self.weight_count >= policy.FEWEST_WEIGHTS_ALONE
        return self.weight_count >= (policy.FEWEST_INTEGERS if is_integer else policy.FEWEST_HALVES)


def _shrinkable(matrices: dict[str, Array | None]) -> dict[str, Array]:
    return {
        name: matrix
        for name, matrix in matrices.items()
        if matrix is not None and matrix.ndim >= 2 and matrix.dtype.name in _FLOATS
    }


def layers_of_program(node: ir.Node, program: Program) -> Iterator[Layer]:
    counts: Counter[str] = Counter()
    outermost = set(program.instructions)
    for instruction in nested_instructions(program):
        op = instruction.operation.name
        counts[op] += 1
        operands = zip(OPERANDS.get(op, ()), instruction.operands, strict=False)
        found = {name: each.constant for name, each in operands if each and name in MATRICES}
        filters = window_matrix(instruction) if instruction in outermost else None
        if matrices := _shrinkable({"W": filters} | found):
            yield Layer(f"{label(node)}/{op}{counts[op]}", op, node, matrices, program, instruction)


def _dense_matrix(editor: Editor, node: ir.Node) -> Array | None:
    is_dense = op_of(node) in ("MatMul", "Gemm")
    if not is_dense or better_in_ort(editor.facts, [node], runs_per_frame=False):
        return None
    matrix = editor.facts.constant(optional_input(node, 1))
    if matrix is None or matrix.ndim != 2 or matrix.dtype != np.float32:
        return None
    return matrix if attribute(node, "transB", 0) else matrix.T


def find_layers(editor: Editor) -> list[Layer]:
    """Return the layers with constant float weights, or none if the model has no op of ours."""
    nodes = list(all_nodes(editor.model.graph))
    if not any(node.domain == DOMAIN for node in nodes):
        return []
    programs = {node: program_of(editor, node) for node in nodes if is_program(node)}
    layers: list[Layer] = []
    for node in nodes:
        if node in programs:
            layers += layers_of_program(node, programs[node])
            continue
        if node.domain and is_recurrent(node):
            recurrent = RecurrentNode.read(node)
            found = {name: recurrent.array(editor.facts, name) for name in MATRICES}
        else:
            found = {"W": _dense_matrix(editor, node)}
        if matrices := _shrinkable(found):
            layers.append(Layer(label(node), node.op_type, node, matrices))
    in_front = front_end(editor.model.graph, programs)
    for layer in layers:
        layer.is_front_end = (layer.instruction or layer.node) in in_front
    return layers
