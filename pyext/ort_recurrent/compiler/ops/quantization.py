"""Records of quantisation, and of products on 8-bit integers.

A level, which is a quantised value, is held as a float. Sums of products are exact below 2^24.
"""

import functools

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array, Shape
from ort_recurrent.compiler.ops.axes import AxisUse, kept_except
from ort_recurrent.compiler.ops.convolutions import Convolution
from ort_recurrent.compiler.ops.emitter import Emitter, shape_in
from ort_recurrent.compiler.ops.products import TOO_LARGE, MatrixProduct
from ort_recurrent.compiler.ops.record import Op, SameShape, Trait, describes
from ort_recurrent.compiler.program.instructions.elementwise import Cast
from ort_recurrent.compiler.program.instructions.layers import IntegerLinear
from ort_recurrent.compiler.program.passes.patterns import operands_of
from ort_recurrent.compiler.program.registers import FLOAT, INT64, LEVELS, Register

_LARGEST_EXACT_SUM = 2**24
_WIDEST_SPAN = 255  # between a level and its zero point


def _range_of(op: Op, dtype: ir.DataType | None) -> tuple[int, int]:
    if dtype is None or dtype not in LEVELS:
        raise op.declined("is compiled only for levels of 8 bits")
    limits = np.iinfo(dtype.numpy())
    return int(limits.min), int(limits.max)


def _is_zero(register: Register) -> bool:
    return register.constant is not None and not register.constant.any()


def _quantized(
    b: Emitter, x: Register, scale: Register, zero: Register, levels: tuple[int, int]
) -> Register:
    steps = b.elementwise("Quantize", x, scale, zero, alpha=levels[0], beta=levels[1])
    return steps if _is_zero(zero) else b.elementwise("Add", steps, zero)


def _steps_from(b: Emitter, levels: Register, zero: Register) -> Register:
    """Return the levels less the zero point, undoing the Add if a Quantize has just made them."""
    if _is_zero(zero):
        return levels
    match operands_of(levels, "Add"):
        case [steps, added] if operands_of(steps, "Quantize") and _is_same(added, zero):
            return steps
    return b.elementwise("Sub", levels, zero)


def _is_same(a: Register, b: Register) -> bool:
    if a.constant is None or b.constant is None:
        return a is b
    return np.array_equal(a.constant, b.constant)


def _one_value(op: Op, b: Emitter, index: int) -> Register:
    """Return a scale or a zero point for a whole tensor. One that is left out is 0."""
    if op.optional(index) is None:
        return b.constant(0.0)
    if op.fact(index).size != 1:
        raise op.declined(f"has more than one value in input {index}")
    register = b[op.input(index)]
    if register.constant is not None:
        return b.constant(register.constant.reshape(()))
    return b.reshape(register, []) if register.rank else register


class Quantization(SameShape):
    folds = True
    keeps_small_types = True
    limits = "8 bits, with a float32 scale for the tensor or for each entry of an axis"

    def data_axes(self) -> list[AxisUse]:
        if self.fact(1).size == 1:
            return kept_except(self.input_rank())
        if self.attribute("block_size", 0):
            return super().data_axes()
        return kept_except(self.input_rank(), [self.axis(1)])

    def cannot_fail(self) -> bool:
        return self.has_fixed_work()

    def parameter(self, b: Emitter, index: int) -> Register:
        """Return the scale or the zero point, ready to broadcast."""
        if self.attribute("block_size", 0) or self.attribute("precision", 0) not in (0, FLOAT):
            raise self.declined("works in blocks, or not in float32")
        if self.fact(1).dtype != FLOAT:
            raise self.declined("has a scale that is not float32")
        if self.optional(index) is None or self.fact(1).size == 1:
            return _one_value(self, b, index)
        axis = self.axis(1)
        if self.input_shape(index) != (self.input_shape()[axis],):
            raise self.declined("is not known to have one scale for each entry of its axis")
        return b.unsqueeze(b[self.input(index)], range(1, self.input_rank() - axis))


@describes("QuantizeLinear")
class QuantizeLinear(Quantization):
    def lower(self, b: Emitter) -> Register:
        levels = _range_of(self, self.result.dtype)
        return _quantized(b, self.floats(b), self.parameter(b, 1), self.parameter(b, 2), levels)


@describes("DequantizeLinear")
class DequantizeLinear(Quantization):
    def lower(self, b: Emitter) -> Register:
        _range_of(self, self.fact().dtype)
        steps = _steps_from(b, b[self.input()], self.parameter(b, 2))
        return b.elementwise("Mul", steps, self.parameter(b, 1))


@describes("DynamicQuantizeLinear")
class DynamicQuantizeLinear(SameShape):
    folds = True
    keeps_small_types = True

    def shapes(self) -> list[Shape]:
        return [self.shape(), (), ()]

    def lower(self, b: Emitter) -> list[Register]:
        x, axes = self.floats(b), range(self.input_rank())
        low, high = (
            b.reduce(name, x, axes, keepdims=False) if axes else x
            for name in ("ReduceMin", "ReduceMax")
        )
        scale = b.elementwise("QuantizationScale", low, high, alpha=255)
        zero = _quantized(b, b.elementwise("Neg", low), scale, b.constant(0.0), (0, 255))
        return [_quantized(b, x, scale, zero, (0, 255)), scale, zero]


def _exact_parts(largest_terms: Array) -> list[range]:
    """Split the inner axis of a product so that no sum rounds, given [depth, columns] of bounds."""
    parts, start = [], 0
    while start < len(largest_terms):
        sums = np.cumsum(largest_terms[start:], axis=0).max(axis=1)
        parts.append(range(start, start + int((sums <= _LARGEST_EXACT_SUM).sum())))
        start = parts[-1].stop
    return parts


def _product_of_bytes(b: Emitter, levels: Register, zero: Register, weights: Array) -> Register:
    """Multiply values from 0 to 255, less their zero point, by [outputs, inputs] of int8."""
    sums = b.apply(IntegerLinear(), levels, np.ascontiguousarray(weights, np.int8))
    return b.elementwise("MulAdd", zero, -weights.sum(axis=1).astype(np.float32), sums)


def sums_as_floats(b: Emitter, sums: Register) -> Register:
    """Return the sums of an integer product as floats, without a cast if they were floats."""
    if isinstance(sums.operation, Cast) and sums.instruction:
        return sums.instruction.reads[0]
    return b.cast(sums, FLOAT)


@describes("MatMulInteger", traits=Trait.MATRIX_PRODUCT | Trait.QUANTIZED | Trait.INTEGER_SUMS)
class MatMulInteger(MatrixProduct):
    limits = "a constant matrix, in a product that is not large"

    def data_axes(self) -> list[AxisUse]:
        scales = [self.optional(index) for index in (*range(1, self.weights_index), 2)]
        is_alike = all(each is None or self.facts(each).size == 1 for each in scales)
        if not is_alike or self.input_rank(self.weights_index) != 2:
            return super().data_axes()
        return kept_except(self.input_rank(), [self.input_rank() - 1])

    def why_slower(self, in_loop: bool) -> str | None:
        weights = self.input(self.weights_index)
        is_large = policy.is_large_when_quantized(self.facts, self.node, weights)
        return TOO_LARGE if is_large and self.facts(weights).load else None

    def for_each_column(self, index: int) -> Array:
        """Return the matrix's scales or zero points. Those that are left out are 0."""
        values = np.zeros((), int) if self.optional(index) is None else self.fact(index).constant
        if values is None or values.shape not in ((), (1,), self.result_shape()[-1:]):
            raise self.declined(f"does not have a constant for each column in input {index}")
        return values.reshape(-1)

    def sums(self, b: Emitter, matrix_zero: int) -> Register:
        """Return the product, given which input is the matrix's zero point."""
        weights = self.fact(self.weights_index).constant
        if weights is None or weights.ndim != 2 or not weights.size:
            raise self.declined("does not multiply by a constant matrix")
        for index in (0, self.weights_index):
            _range_of(self, self.fact(index).dtype)
        levels, zero = b[self.input()], _one_value(self, b, 2)
        if shape_in(levels)[-1:] != weights.shape[:1]:
            raise self.declined("is not known to have as many inputs as its matrix has rows")
        weights = weights.astype(np.int64) - self.for_each_column(matrix_zero)
        if np.abs(weights).sum(axis=0).max() * _WIDEST_SPAN >= 2**31:
            raise self.declined("has sums that could overflow")
        in_bytes = weights.size >= policy.FEWEST_WEIGHTS_FOR_BYTES and np.abs(weights).max() <= 127
        if not in_bytes:
            levels = _steps_from(b, levels, zero)
        elif self.fact().dtype == ir.DataType.INT8:
            levels, zero = (b.elementwise("Add", each, 128.0) for each in (levels, zero))
        sums = []
        for part in _exact_parts(np.abs(weights) * _WIDEST_SPAN):
            x, block = b.slice(levels, -1, part.start, part.stop), weights[part.start : part.stop].T
            if in_bytes:
                total = _product_of_bytes(b, x, zero, block)
            else:
                total = b.apply(IntegerLinear(), x, np.ascontiguousarray(block, np.float16))
            sums.append(b.cast(total, INT64))
        return functools.reduce(functools.partial(b.elementwise, "Add"), sums)

    def lower(self, b: Emitter) -> Register:
        return self.sums(b, matrix_zero=3)


@describes("ConvInteger", traits=Trait.CONVOLUTION | Trait.QUANTIZED | Trait.INTEGER_SUMS)
class ConvInteger(Convolution):
    limits = "one or two dimensions, with constant weights whose sums stay below 2²⁴"

    def why_slower(self, in_loop: bool) -> str | None:
        return TOO_LARGE if (self.fact(1).size or 0) > policy.MOST_QUANTIZED_WEIGHTS else None

    def lower(self, b: Emitter) -> Register:
        weights = self.fact(1).constant
        zero = np.zeros((), int) if self.optional(3) is None else self.fact(3).constant
        if weights is None or zero is None or zero.size != 1:
            raise self.declined("does not have constant weights with one zero point")
        groups = self.checked_groups(weights)
        for index in (0, 1):
            _range_of(self, self.fact(index).dtype)
        self.check_can_compile()
        weights = weights.astype(np.float32) - np.float32(zero.item())
        largest = np.abs(weights).reshape(len(weights), -1).sum(axis=1, dtype=np.int64).max()
        if largest * _WIDEST_SPAN > _LARGEST_EXACT_SUM:
            raise self.declined("has sums that float32 may not hold exactly")
        # ONNX pads with the zero point, which is now 0.
        x = _steps_from(b, b[self.input()], _one_value(self, b, 2))
        return b.cast(b.conv(x, weights, None, self.sweeps(), groups, self.padding()), INT64)


@describes("QLinearConv", traits=Trait.CONVOLUTION | Trait.QUANTIZED)
class QLinearConv(Convolution):
    weights_index = 3


@describes("QLinearMatMul", traits=Trait.MATRIX_PRODUCT | Trait.QUANTIZED)
class QLinearMatMul(MatMulInteger):
    weights_index = 3
    keeps_small_types = True

    def lower(self, b: Emitter) -> Register:
        if any(self.fact(index).dtype != FLOAT for index in (1, 4, 6)):
            raise self.declined("has a scale that is not float32")
        sums = sums_as_floats(b, self.sums(b, matrix_zero=5))
        # In ORT's order, which decides the last bit.
        scales = b.elementwise("Mul", _one_value(self, b, 1), self.for_each_column(4))
        scaled = b.elementwise("Mul", sums, b.elementwise("Div", scales, _one_value(self, b, 6)))
        levels = _range_of(self, self.result.dtype)
        return _quantized(b, scaled, b.constant(1.0), _one_value(self, b, 7), levels)
