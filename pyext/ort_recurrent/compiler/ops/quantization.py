"""Records of quantisation. A level, which is a quantised value, is held as a float."""

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.ops.axes import AxisUse, kept_except
from ort_recurrent.compiler.ops.emitter import Emitter, shape_in
from ort_recurrent.compiler.ops.record import Op, SameShape, describes
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.passes.patterns import operands_of
from ort_recurrent.compiler.program.registers import FLOAT, LEVELS, Register


def range_of(op: Op, dtype: ir.DataType | None) -> tuple[int, int]:
    """Return the lowest and the highest level of a type."""
    if dtype is None or dtype not in LEVELS:
        raise op.declined("is compiled only for levels of 8 bits")
    limits = np.iinfo(dtype.numpy())
    return int(limits.min), int(limits.max)


def _is_zero(register: Register) -> bool:
    return register.constant is not None and not register.constant.any()


def quantized(
    b: Builder, x: Register, scale: Register, zero: Register, levels: tuple[int, int]
) -> Register:
    """Return the levels of x."""
    steps = b.elementwise("Quantize", x, scale, zero, alpha=levels[0], beta=levels[1])
    return steps if _is_zero(zero) else b.elementwise("Add", steps, zero)


def steps_from(b: Emitter, levels: Register, zero: Register) -> Register:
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


def one_value(op: Op, b: Emitter, index: int) -> Register:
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
            return one_value(self, b, index)
        axis = self.axis(1)
        if self.input_shape(index) != (self.input_shape()[axis],):
            raise self.declined("is not known to have one scale for each entry of its axis")
        return b.unsqueeze(b[self.input(index)], range(1, self.input_rank() - axis))


@describes("QuantizeLinear")
class QuantizeLinear(Quantization):
    def lower(self, b: Emitter) -> Register:
        levels = range_of(self, self.result.dtype)
        return quantized(b, self.floats(b), self.parameter(b, 1), self.parameter(b, 2), levels)


@describes("DequantizeLinear")
class DequantizeLinear(Quantization):
    def lower(self, b: Emitter) -> Register:
        range_of(self, self.fact().dtype)
        steps = steps_from(b, b[self.input()], self.parameter(b, 2))
        return b.elementwise("Mul", steps, self.parameter(b, 1))


@describes("DynamicQuantizeLinear")
class DynamicQuantizeLinear(SameShape):
    folds = True
    keeps_small_types = True

    def shapes(self) -> list[Shape]:
        return [self.shape(), (), ()]

    def lower(self, b: Emitter) -> list[Register]:
        x = self.floats(b)
        scale, zero = dynamic_scale_and_zero(b, x)
        return [quantized(b, x, scale, zero, (0, 255)), scale, zero]


def dynamic_scale_and_zero(b: Builder, x: Register) -> tuple[Register, Register]:
    """Return the scale and the zero point at which 256 levels span all of x, and zero."""
    axes = range(len(shape_in(x)))
    low, high = (
        b.reduce(name, x, axes, keepdims=False) if axes else x
        for name in ("ReduceMin", "ReduceMax")
    )
    scale = b.elementwise("QuantizationScale", low, high, alpha=255)
    return scale, quantized(b, b.elementwise("Neg", low), scale, b.constant(0.0), (0, 255))
