"""Fold a constant scale and shift of each channel, such as a BatchNorm, into the product before."""

from typing import NamedTuple

import numpy as np

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.program.instructions.convolutions import ConvTranspose
from ort_recurrent.compiler.program.instructions.elementwise import Elementwise
from ort_recurrent.compiler.program.instructions.layers import Linear
from ort_recurrent.compiler.program.passes.exactness import (
    is_large_bias,
    is_rounded,
    tolerates_rounding,
)
from ort_recurrent.compiler.program.passes.patterns import float_product, for_each_channel
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import Instruction, Operation, Register

_ONE, _ZERO = np.ones((), np.float32), np.zeros((), np.float32)
_TINY, _NEGLIGIBLE = np.finfo(np.float32).tiny, 1e-20


class _Line(NamedTuple):
    """x * scale + shift, or x / scale + shift."""

    x: Register
    scale: Array
    shift: Array
    divides: bool = False


def fold_channel_scales(b: Rewriter, instruction: Instruction) -> Register | None:
    with np.errstate(all="ignore"):
        line = _as_line(instruction)
        return _fold(b, line, instruction.result) if line and b.has_one_reader(line.x) else None


def _as_line(instruction: Instruction) -> _Line | None:
    operation = instruction.operation
    variables = [each for each in instruction.reads if each.float_constant is None]
    if not isinstance(operation, Elementwise) or len(variables) != 1:
        return None
    (x,) = variables
    if not float_product(x.instruction):
        return None
    # None marks the place of x.
    operands = [None if each is x else each.constant for each in instruction.reads]
    match operation.name, *operands:
        case ("Add", None, np.ndarray() as shift) | ("Add", np.ndarray() as shift, None):
            return _Line(x, _ONE, shift)
        case ("Sub", None, np.ndarray() as amount):
            return _Line(x, _ONE, np.asarray(-amount))
        case ("Mul", None, np.ndarray() as scale) | ("Mul", np.ndarray() as scale, None):
            return _Line(x, scale, _ZERO)
        case ("Div", None, np.ndarray() as divisor):
            return _Line(x, divisor, _ZERO, divides=True)
        case ("MulAdd", None, np.ndarray() as scale, np.ndarray() as shift):
            return _Line(x, scale, shift)
        case ("Affine", None):
            return _Line(x, np.array(operation.alpha, "f"), np.array(operation.beta, "f"))
    return None


def _fold(b: Rewriter, line: _Line, result: Register) -> Register | None:
    """Return the product with the scale and shift folded into its weights and bias, in float32."""
    product, operation = float_product(line.x.instruction), line.x.operation
    assert product and operation and line.x.shape
    axis = -1 if isinstance(operation, Linear) else 1
    scale = for_each_channel(line.scale, line.x.shape, axis)
    shift = for_each_channel(line.shift, line.x.shape, axis)
    if scale is None or shift is None:
        return None
    scaled = np.divide if line.divides else np.multiply
    old_bias = _ZERO if product.bias is None else np.asarray(product.bias.constant)
    bias = scaled(old_bias, scale) + shift
    is_power_of_two = np.abs(np.frexp(scale)[0]) == 0.5
    keeps_bits = is_power_of_two.all() and not (old_bias.any() and shift.any())
    if not keeps_bits and not is_rounded(line.x) and not tolerates_rounding(b, result):
        return None
    if any(is_large_bias(each, product.values) for each in (old_bias, shift)):
        return None

    weights: Register | Array = product.weights
    if (scale != 1).any():
        if not b.has_one_reader(product.weights):
            return None  # the model would hold both
        weights = _scaled_weights(operation, product.values, scale, scaled)
        if not np.isfinite(weights).all() or not scale.all():
            return None
        # A new zero would turn an infinite input into NaN. Dead channels have such tiny weights.
        has_vanished = (weights == 0) & (product.values != 0)
        if (np.abs(product.values[has_vanished]) > _NEGLIGIBLE).any():
            return None
        weights = np.where(has_vanished, np.copysign(_TINY, weights), weights)
    if product.bias is None and not shift.any():
        return b.apply(operation, product.x, weights)

    replaces_bias = product.bias is not None and b.has_one_reader(product.bias)
    if not replaces_bias and len(shift) > max(line.shift.size, policy.FEW_ELEMENTS):
        return None
    return b.apply(operation, product.x, weights, bias) if np.isfinite(bias).all() else None


def _scaled_weights(operation: Operation, weights: Array, scale: Array, scaled: np.ufunc) -> Array:
    if isinstance(operation, ConvTranspose):  # [groups * inputs, outputs, ...]
        groups = operation.groups
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        result = scaled(grouped, scale.reshape(groups, 1, -1, 1))
    else:
        result = scaled(weights.reshape(len(weights), -1), scale[:, None])
    return np.asarray(result.reshape(weights.shape), np.float32)
