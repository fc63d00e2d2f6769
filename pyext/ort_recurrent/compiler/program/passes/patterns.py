"""Questions that several passes ask of a register."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.program.instructions.convolutions import Convolution
from ort_recurrent.compiler.program.instructions.layers import Linear
from ort_recurrent.compiler.program.registers import Instruction, Register


def operands_of(register: Register, name: str) -> list[Register]:
    """Return the operands of the instruction that makes the register, if it has that name."""
    maker = register.instruction
    return maker.reads if maker and maker.operation.name == name else []


def either_order(register: Register, name: str) -> Iterator[tuple[Register, Register]]:
    """Yield (a, b) and (b, a), if the register is that function of a and b."""
    match operands_of(register, name):
        case [a, b]:
            yield from ((a, b), (b, a))


def scalar_beside(register: Register, x: Register) -> float | None:
    """Return the value of a constant of one element, if it adds no axes to x."""
    constant = register.constant
    if constant is None or constant.size != 1 or constant.ndim > (x.rank or 0):
        return None
    return float(constant.item())


def for_each_channel(values: Array, shape: Shape, axis: int) -> Array | None:
    """Return one value for each channel, if the values vary along no other axis."""
    channels = shape[axis]
    if values.ndim > len(shape) or not isinstance(channels, int):
        return None
    aligned = (1,) * (len(shape) - values.ndim) + values.shape
    if aligned[axis] != values.size or values.size not in (1, channels):
        return None
    return np.broadcast_to(values.reshape(-1), channels)


class Product(NamedTuple):
    """The operands of a Linear, Conv or ConvTranspose."""

    x: Register
    weights: Register
    bias: Register | None
    values: Array  # of the weights


def float_product(instruction: Instruction | None) -> Product | None:
    """Return the operands of a well-formed product, if its weights and bias are float32."""
    if instruction is None or not isinstance(instruction.operation, Linear | Convolution):
        return None
    operation, shape = instruction.operation, instruction.result.shape
    x, weights, bias, scales = map(instruction.optional, range(4))
    values = weights.float_constant if weights else None
    if not (x and x.shape and weights and shape) or scales or values is None or not values.size:
        return None
    if isinstance(operation, Convolution):
        rank, outputs = 2 + len(operation.sweeps), shape[1]
        is_valid = x.rank == rank and operation.groups > 0 and len(values) % operation.groups == 0
    else:
        rank, outputs, is_valid = 2, shape[-1], True
    if bias and (bias.float_constant is None or bias.shape != (outputs,)):
        return None
    return Product(x, weights, bias, values) if is_valid and values.ndim == rank else None
