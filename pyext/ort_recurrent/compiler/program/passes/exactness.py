"""Telling where a rule may round differently.

Stock ORT gives `Floor(Conv(x, ones) / 7)` exactly if x holds whole numbers. With the 1/7 folded
into the weights, a sum of 7 comes out as 0.99999994, and the Floor is off by one. So a rule that
rounds differently needs one of two things:

- Its input `is_rounded`: it comes from a sum over trained weights, whose last bits already depend
  on the order of the terms.
- Its result `tolerates_rounding`: only continuous functions read it, until it meets such a sum.
"""

import numpy as np

from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.program.instructions.convolutions import ConvTranspose
from ort_recurrent.compiler.program.instructions.layers import Recurrent
from ort_recurrent.compiler.program.instructions.moves import Concat, Move, Pad
from ort_recurrent.compiler.program.passes.patterns import float_product, operands_of
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import FLOAT, Instruction, Register

_SUMS = {"Add", "Affine", "Mul", "MulAdd", "Neg", "Sub"}
_CONTINUOUS = {
    *("Abs", "Clip", "Elu", "Erf", "Exp", "HardSigmoid", "LeakyRelu", "Max", "Min", "PRelu"),
    *("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "Conv", "ConvTranspose", "Linear"),
    *("AveragePool", "LayerNorm", "MatMul", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("LogAddExp", "LogSoftmax", "ReduceSum", "Silu", "Softmax"),
}
_STEPS = {
    *("Ceil", "Equal", "Floor", "FMod", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Round", "Sign"),
}
# The low bits of a float32 that are zero in a short number, such as 3, 0.25 or 32767.
_LOW_BITS = 0xFF
# Looking no further keeps a long program from costing its square.
_MOST_VISITS = 256
# A bias larger than this, and than this many times its weights, may be there to round the sum.
_LARGE_BIAS = 64


def rounds_anyway(instruction: Instruction) -> bool:
    """Return whether it is a recurrent op, or a product in which every output sums long numbers."""
    if isinstance(instruction.operation, Recurrent):
        return True
    product = float_product(instruction)
    if product is None:
        return False
    weights = product.values
    if isinstance(instruction.operation, ConvTranspose) and instruction.operation.groups == 1:
        weights = weights.swapaxes(0, 1)
    rows = np.ascontiguousarray(weights).reshape(len(weights), -1)
    long_numbers = np.count_nonzero(rows.view(np.uint32) & _LOW_BITS, axis=1)
    return bool(((long_numbers >= 2) | ~rows.any(axis=1)).all())


def is_rounded(register: Register) -> bool:
    """Return whether such a product or op goes into every element of the register."""
    pending = [register]
    for _ in range(_MOST_VISITS):
        if not pending:
            break
        maker = pending.pop().instruction
        if maker is None:
            continue
        if rounds_anyway(maker):
            return True
        if maker.operation.name in _SUMS:
            pending += maker.reads
        elif isinstance(maker.operation, Move) and not isinstance(maker.operation, Concat | Pad):
            pending.append(maker.reads[0])
    return False


def tolerates_rounding(b: Rewriter, register: Register) -> bool:
    """Return whether a change in the register's last bits stays as small in all that follows.

    What leaves the program may meet anything.
    """
    pending, seen = [register], {register}
    while pending:
        register = pending.pop()
        if b.leaves_program(register) or len(seen) > _MOST_VISITS:
            return False
        for reader in b.readers_of(register):
            if _ends_the_way(reader) or (_squares(reader) and not meets_a_step(b, reader.result)):
                continue
            if not _is_continuous_in(reader, register):
                return False
            if reader.result not in seen:
                seen.add(reader.result)
                pending.append(reader.result)
    return True


def meets_a_step(b: Rewriter, register: Register) -> bool:
    """Return whether the register's last bits are seen to reach a Floor, a comparison or such."""
    pending, seen = [register], {register}
    while pending and len(seen) <= _MOST_VISITS:
        for reader in b.readers_of(pending.pop()):
            if _is_step(reader):
                return True
            if not _ends_the_way(reader):
                pending += [result for result in reader.results if result not in seen]
                seen.update(reader.results)
    return False


def _ends_the_way(reader: Instruction) -> bool:
    return rounds_anyway(reader) or reader.operation.name == "Shape"


def _is_step(instruction: Instruction) -> bool:
    name = instruction.operation.name
    if name == "Sqrt":  # of a difference, which may be just below 0
        return bool(operands_of(instruction.reads[0], "Sub"))
    return name in _STEPS or (name == "Cast" and instruction.result.type != FLOAT)


def _squares(instruction: Instruction) -> bool:
    """Return whether it is x * x, whose sign cannot change with the last bits of x."""
    return instruction.operation.name == "Mul" and len(set(instruction.reads)) == 1


def _is_continuous_in(instruction: Instruction, operand: Register) -> bool:
    name = instruction.operation.name
    if name == "Div":
        return instruction.reads[1] is not operand
    return isinstance(instruction.operation, Move) or name in _SUMS or name in _CONTINUOUS


def is_large_bias(bias: Array, weights: Array) -> bool:
    """Return whether adding it rounds a sum coarsely, as in `x + 12582912 - 12582912`."""
    largest = np.abs(bias).max(initial=0)
    if largest <= _LARGE_BIAS:
        return False
    return bool(largest > _LARGE_BIAS * np.abs(weights).reshape(len(weights), -1).sum(1).mean())
