"""Making a program, one instruction at a time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.graph.geometry import END, Padding, Sweep
from ort_recurrent.compiler.graph.nodes import Declined
from ort_recurrent.compiler.graph.symbols import Int, could_be_equal, new_size
from ort_recurrent.compiler.program.instructions import (
    convolutions,
    layers,
    moves,
    resizing,
    searches,
)
from ort_recurrent.compiler.program.instructions.control import Choose, Loop
from ort_recurrent.compiler.program.instructions.elementwise import Cast, Elementwise
from ort_recurrent.compiler.program.instructions.moves import Border, PadMode
from ort_recurrent.compiler.program.instructions.resizing import Size, SizeOf
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import (
    Instruction,
    Operation,
    Register,
    Source,
    register_type,
)

# Wherever a register is read, an array or a number stands for a constant. See `Builder.constant`.
Operand = Register | Array | float


class Builder:
    """Adds instructions to `program`. Each helper adds one, and returns its result.

    `apply` adds an operation that has no helper, such as a `Pool`. Shapes that do not fit are no
    error here: the result's shape is then unknown, and the executor reports the cause.
    """

    def __init__(self, program: Program | None = None) -> None:
        self.program = program or Program()
        self.is_in_branch = False  # of an If, for the instructions that are being added

    # Inputs. One becomes part of the program when something reads it.

    def input(
        self, source: Source, type: ir.DataType, shape: Sequence[Int | None] | None
    ) -> Register:
        """Return an input as the body sees it. The shape must hold in every step, of a state too.

        To slice it, carry it or key it, add a port to `program`.
        """
        sizes = None if shape is None else tuple(new_size() if s is None else s for s in shape)
        return Register(register_type(type), sizes, source=source)

    def constant(self, value: Array | float, source: Source | None = None) -> Register:
        """Return a constant. A Python float becomes float32, an int int64 and a bool bool.

        Give the ``source`` that already holds the array, if the node should read that.
        """
        array = np.asarray(value, np.float32) if type(value) is float else np.asarray(value)
        kind = register_type(ir.DataType.from_numpy(array.dtype))
        return Register(kind, array.shape, array, array if source is None else source)

    def declare(self, register: Register, shape: Shape | None) -> Register:
        """Add what the caller knows of a register's shape to what was derived.

        Numbers that disagree mean a node that must fail or a wrong rule, so they raise Declined.
        In a branch they do not, since it may never run.
        """
        if register.shape is None:
            register.shape = shape
        elif shape is not None and len(shape) == len(register.shape):
            if not could_be_equal(register.shape, shape) and not self.is_in_branch:
                raise Declined("the shapes in it do not fit together")
            pairs = zip(register.shape, shape, strict=True)
            register.shape = tuple(own if isinstance(own, int) else given for own, given in pairs)
        return register

    # Any operation

    def add_instruction(self, operation: Operation, *operands: Operand | None) -> Instruction:
        registers = [
            each if each is None or isinstance(each, Register) else self.constant(each)
            for each in operands
        ]
        while registers and registers[-1] is None:
            registers.pop()
        if registers and registers[0] and registers[0].shape is not None:
            operation = operation.for_rank(len(registers[0].shape))
        instruction = Instruction(operation, registers)
        kind, shape = operation.result_type(registers), _derived_shape(instruction)
        for _ in range(operation.result_count):
            instruction.results.append(Register(kind, shape, instruction=instruction))
        self.program.instructions.append(instruction)
        return instruction

    def apply(self, operation: Operation, *operands: Operand | None) -> Register:
        return self.add_instruction(operation, *operands).result

    # Element by element

    def elementwise(
        self,
        name: str,
        *operands: Operand,
        alpha: float = 0.0,
        beta: float = 0.0,
        type: ir.DataType | None = None,
    ) -> Register:
        """Add any element-wise instruction that the executor has.

        The result is int64 if the operands are, bool for comparisons and logic, and else float32.
        ``type`` is for an instruction that follows none of those rules.
        """
        result = self.apply(Elementwise(name, float(alpha), float(beta)), *operands)
        result.type = result.type if type is None else type
        return result

    def cast(self, x: Operand, to: ir.DataType) -> Register:
        return self.apply(Cast(int(to)), x)

    # Shapes and moves

    def shape(self, x: Operand) -> Register:
        return self.apply(moves.ShapeOf(), x)

    def range(self, start: Operand, limit: Operand, delta: Operand) -> Register:
        return self.apply(moves.Range(), start, limit, delta)

    def slice(
        self,
        x: Operand,
        axis: int,
        start: int | Register,
        end: int | Register = END,
        step: int = 1,
    ) -> Register:
        """Slice one axis. A bound that is a register must be known to the planner."""
        if isinstance(start, Register) or isinstance(end, Register):
            return self.apply(moves.Slice(axis, 0, END, step), x, start, end)
        return self.apply(moves.Slice(axis, int(start), int(end), int(step)), x)

    def transpose(self, x: Operand, permutation: Iterable[int]) -> Register:
        return self.apply(moves.Transpose(tuple(permutation)), x)

    def squeeze(self, x: Operand, axes: Iterable[int]) -> Register:
        return self.apply(moves.Squeeze(tuple(axes)), x)

    def unsqueeze(self, x: Operand, axes: Iterable[int]) -> Register:
        return self.apply(moves.Unsqueeze(tuple(axes)), x)

    def reshape(self, x: Register, sizes: Sequence[Size]) -> Register:
        """Reshape x. Each size is a number (one may be -1), a `SizeOf` or a `SizesIn`."""
        pairs, operands = resizing.size_pairs(x, sizes)
        return self.apply(resizing.Reshape(pairs), *operands)

    def reshape_last(self, x: Register, kept: int, *sizes: Size) -> Register:
        """Keep the first ``kept`` axes, and reshape the rest to ``sizes``."""
        return self.reshape(x, [*(SizeOf(x, axis) for axis in range(kept)), *sizes])

    def expand(self, x: Register, sizes: Sequence[Size]) -> Register:
        pairs, operands = resizing.size_pairs(x, sizes)
        return self.apply(resizing.Expand(pairs), *operands)

    def concat(self, pieces: Iterable[Operand], axis: int) -> Register:
        return self.apply(moves.Concat(axis), *pieces)

    def pad(
        self,
        x: Operand,
        borders: Iterable[tuple[int, int, int]],
        mode: PadMode = PadMode.CONSTANT,
        fill: Operand | None = None,
    ) -> Register:
        """Pad x. Each border is an axis, and the amounts before and after it."""
        return self.apply(moves.Pad(mode, tuple(map(Border._make, borders))), x, fill)

    def window(
        self, x: Operand, axis: int, size: int, stride: int = 1, dilation: int = 1
    ) -> Register:
        return self.apply(moves.Window(axis, size, stride, dilation), x)

    def gather(self, table: Operand, indices: Operand, axis: int) -> Register:
        return self.apply(moves.Gather(axis), table, indices)

    def gather_elements(self, table: Operand, indices: Operand, axis: int) -> Register:
        return self.apply(searches.GatherElements(axis), table, indices)

    def put(self, x: Operand, index: Operand, entry: Operand, axis: int) -> Register:
        return self.apply(searches.Put(axis), x, index, entry)

    # Branches and inner loops

    def loop(self, body: Program, operands: Mapping[Register, Register]) -> list[Register]:
        """Add an inner loop, whose inputs ``operands`` feeds. Its results have no shapes yet."""
        results = self.add_instruction(Loop(body), *(operands[r] for r in body.inputs())).results
        for result, output in zip(results, body.outputs, strict=True):
            result.type = register_type(output.tensor_type)
        return results

    def choose(self, condition: Operand, if_true: Operand, if_false: Operand) -> Register:
        return self.apply(Choose(), condition, if_true, if_false)

    # Sums and products

    def reduce(self, name: str, x: Operand, axes: Iterable[int], keepdims: bool = True) -> Register:
        return self.apply(layers.Reduce(tuple(axes), name, bool(keepdims)), x)

    def search(
        self, name: str, x: Operand, axis: int, keepdims: bool = True, last: bool = False
    ) -> Register:
        """Add an ArgMax or an ArgMin. Of equal values the first wins, unless ``last``."""
        return self.apply(searches.Search(axis, name, keepdims, last), x)

    def cumsum(self, x: Operand, axis: int) -> Register:
        return self.apply(searches.CumSum(axis), x)

    def layer_norm(
        self,
        x: Operand,
        axes: Iterable[int],
        epsilon: float,
        scale: Operand | None = None,
        bias: Operand | None = None,
    ) -> Register:
        return self.apply(layers.LayerNorm(tuple(axes), float(epsilon)), x, scale, bias)

    def matmul(self, a: Operand, b: Operand) -> Register:
        return self.apply(layers.MatMul(), a, b)

    def linear(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None = None,
        scales: Operand | None = None,
    ) -> Register:
        """Add x @ weights.T + bias, for constant weights and bias. Integer weights have scales."""
        return self.apply(layers.Linear(), x, weights, bias, scales)

    def conv(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None,
        sweeps: Iterable[Sweep],
        groups: int = 1,
        padding: Padding = Padding.EXPLICIT,
    ) -> Register:
        return self.apply(convolutions.Conv(groups, padding, tuple(sweeps)), x, weights, bias)

    def conv_transpose(
        self,
        x: Operand,
        weights: Operand,
        bias: Operand | None,
        sweeps: Iterable[Sweep],
        groups: int = 1,
    ) -> Register:
        operation = convolutions.ConvTranspose(groups, Padding.EXPLICIT, tuple(sweeps))
        return self.apply(operation, x, weights, bias)

    def recurrent(
        self, op: str, operands: Iterable[Operand | None], attributes: dict[str, Any]
    ) -> list[Register]:
        """Add a sequence or cell op. Its results have no shapes until they are declared."""
        return self.add_instruction(layers.Recurrent.of(op, attributes), *operands).results


def _derived_shape(instruction: Instruction) -> Shape | None:
    try:
        shape = instruction.operation.result_shape(instruction.operands)
    except (Declined, ValueError, IndexError, ZeroDivisionError) as error:
        reraise_interrupt(error)
        return None
    return None if any(isinstance(size, int) and size < 0 for size in shape) else shape
