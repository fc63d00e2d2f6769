"""Work out moves and plain arithmetic on constants, so that other passes see their values.

The executor computes all the rest of what is known, once for each plan.
"""

import math
from typing import Any

import numpy as np

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.program.instructions import moves
from ort_recurrent.compiler.program.instructions.elementwise import Elementwise
from ort_recurrent.compiler.program.instructions.resizing import Reshape
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Register

_MAX_ELEMENTS = 1 << 16

# Each is exactly rounded, so NumPy and the executor agree.
_ARITHMETIC: dict[str, Any] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_FLOAT_ARITHMETIC: dict[str, Any] = _ARITHMETIC | {
    "Div": np.divide,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
}


def fold_constants(b: Rewriter, instruction: Instruction) -> Register | None:
    operands, result = instruction.reads, instruction.result
    if isinstance(instruction.operation, moves.ShapeOf) and operands[0].fixed_shape is not None:
        return b.constant(np.array(operands[0].fixed_shape, np.int64))
    arrays = [each.constant for each in operands if each.constant is not None]
    shape = result.fixed_shape
    if shape is None or not arrays or len(arrays) < len(operands):
        return None
    freed = sum(
        array.size for each, array in zip(operands, arrays, strict=True) if b.has_one_reader(each)
    )
    if math.prod(shape) > min(max(freed, policy.FEW_ELEMENTS), _MAX_ELEMENTS):
        return None
    try:
        with np.errstate(all="ignore"):
            value = _evaluate(instruction, arrays, shape)
    except (ValueError, IndexError, TypeError) as error:
        reraise_interrupt(error)
        return None  # the executor reports it, if it is ever run
    if value is None or value.shape != shape or value.dtype != result.type.numpy():
        return None
    return b.constant(np.array(value))


def _evaluate(
    instruction: Instruction, arrays: list[Array], shape: tuple[int, ...]
) -> Array | None:
    x = arrays[0]
    match instruction.operation:
        case Reshape() | moves.Squeeze() | moves.Unsqueeze():
            return x.reshape(shape)
        case moves.Transpose(axes):
            return x.transpose(axes)
        case moves.Slice(axis) as bounds if len(arrays) == 1:
            return x.take(np.array(bounds.indices(x.shape[axis]), np.int64), axis)
        case moves.Gather(axis):
            return np.asarray(x.take(arrays[1], axis))
        case moves.Concat(axis):
            return np.concatenate(arrays, axis)
        case Elementwise(name):
            function = (_FLOAT_ARITHMETIC if x.dtype == np.float32 else _ARITHMETIC).get(name)
            if function and function.nin == len(arrays):
                return np.asarray(function(*arrays))
    return None
