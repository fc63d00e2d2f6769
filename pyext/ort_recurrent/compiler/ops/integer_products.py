"""Records of products on 8-bit integers, whose sums are exact."""

import functools

import numpy as np
import onnx_ir as ir

from ort_recurrent._core import MAX_INT8_DEPTH
from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.nodes import attribute, op_of
from ort_recurrent.compiler.ops.axes import AxisUse, kept_except
from ort_recurrent.compiler.ops.convolutions import Convolution
from ort_recurrent.compiler.ops.emitter import Emitter, shape_in
from ort_recurrent.compiler.ops.products import MatrixProduct
from ort_recurrent.compiler.ops.quantization import one_value, quantized, range_of, steps_from
from ort_recurrent.compiler.ops.record import Op, Trait, describes
from ort_recurrent.compiler.program.instructions.elementwise import Cast
from ort_recurrent.compiler.program.instructions.layers import QuantizedLinear
from ort_recurrent.compiler.program.passes.window_products import explicit_sweeps, on_windows
from ort_recurrent.compiler.program.registers import FLOAT, INT64, Register

_LARGEST_EXACT_SUM = 2**24
_WIDEST_SPAN = 255  # between a level and its zero point


class LevelMatrix:
    """Constant weights [outputs, inputs] of 8 bits, with a zero point for each output, as int8."""

    def __init__(self, op: Op, levels: Array, zero_points: Array) -> None:
        lowest, _ = range_of(op, ir.DataType.from_numpy(levels.dtype))
        if zero_points.dtype != levels.dtype:
            raise op.declined("is not valid")
        # Flipping the top bit of a uint8 takes 128 from it.
        self.levels, self.zero_points = (
            each if lowest else each.view(np.int8) ^ np.int8(-128)
            for each in (np.ascontiguousarray(levels), np.resize(zero_points, len(levels)))
        )
        self.largest_sum = int(self._sizes().sum(axis=1).max()) * _WIDEST_SPAN
        if self.largest_sum >= 2**31 or 2 * levels.shape[1] > MAX_INT8_DEPTH:
            raise op.declined("has sums that could overflow")

    def _sizes(self) -> Array:
        return np.asarray(np.abs(self.levels.astype(np.int16) - self.zero_points[:, None]))

    def operands(self, part: slice = slice(None)) -> tuple[Array, Array | None]:
        """Return the weights and the zero points that a QuantizedLinear takes for these inputs."""
        zero_points = self.zero_points if self.zero_points.any() else None
        return np.ascontiguousarray(self.levels[:, part]), zero_points

    def exact_parts(self) -> list[slice]:
        """Split the inputs, so that no sum over a part rounds as a float."""
        terms, parts, start = self._sizes().astype(np.int64) * _WIDEST_SPAN, [], 0
        while start < terms.shape[1]:
            sums = np.cumsum(terms[:, start:], axis=1).max(axis=0)
            parts.append(slice(start, start + int((sums <= _LARGEST_EXACT_SUM).sum())))
            start = parts[-1].stop
        return parts


def sums_as_floats(b: Emitter, sums: Register) -> Register:
    """Return the sums of an integer product as floats, without a cast if they were floats."""
    if isinstance(sums.operation, Cast) and sums.instruction:
        return sums.instruction.reads[0]
    return b.cast(sums, FLOAT)


def _is_only_cast_to_floats(value: ir.Value) -> bool:
    casts = (op_of(node) == "Cast" and attribute(node, "to") == FLOAT for node in value.consumers())
    return not value.is_graph_output() and all(casts)


def _sums(op: Op, b: Emitter, steps: Register, zero: Register, matrix: LevelMatrix) -> Register:
    """Multiply levels, less their zero point, by the matrix. The result is int64, or a float."""
    if op.fact().dtype == ir.DataType.INT8:
        zero = b.elementwise("Add", zero, 128.0)
    # A sum that the model makes a float anyway may round on the way.
    may_round = op.result.dtype != ir.DataType.INT32 or _is_only_cast_to_floats(op.node.outputs[0])
    if may_round or matrix.largest_sum <= _LARGEST_EXACT_SUM:
        return b.apply(QuantizedLinear(), steps, 1.0, zero, *matrix.operands())
    parts = []
    for part in matrix.exact_parts():
        x = b.slice(steps, -1, part.start, part.stop)
        parts.append(
            b.cast(b.apply(QuantizedLinear(), x, 1.0, zero, *matrix.operands(part)), INT64)
        )
    return functools.reduce(functools.partial(b.elementwise, "Add"), parts)


def _as_integers(b: Emitter, sums: Register) -> Register:
    return sums if sums.type == INT64 else b.cast(sums, INT64)


@describes("MatMulInteger", traits=Trait.MATRIX_PRODUCT | Trait.QUANTIZED | Trait.INTEGER_SUMS)
class MatMulInteger(MatrixProduct):
    limits = "a constant matrix"

    def data_axes(self) -> list[AxisUse]:
        scales = [self.optional(index) for index in (*range(1, self.weights_index), 2)]
        is_alike = all(each is None or self.facts(each).size == 1 for each in scales)
        if not is_alike or self.input_rank(self.weights_index) != 2:
            return super().data_axes()
        return kept_except(self.input_rank(), [self.input_rank() - 1])

    def for_each_column(self, index: int, dtype: np.dtype[np.generic]) -> Array:
        """Return the matrix's scales or zero points. Those that are left out are 0."""
        values = np.zeros((), dtype) if self.optional(index) is None else self.fact(index).constant
        if values is None or values.shape not in ((), (1,), self.result_shape()[-1:]):
            raise self.declined(f"does not have a constant for each column in input {index}")
        return values.reshape(-1)

    def sums(self, b: Emitter, matrix_zero: int) -> Register:
        """Return the product, given which input is the matrix's zero point."""
        weights = self.fact(self.weights_index).constant
        if weights is None or weights.ndim != 2 or not weights.size:
            raise self.declined("does not multiply by a constant matrix")
        range_of(self, self.fact().dtype)
        levels, zero = b[self.input()], one_value(self, b, 2)
        # The executor checks a size that is not known here.
        inputs = shape_in(levels)[-1:]
        if not inputs or (isinstance(inputs[0], int) and inputs[0] != len(weights)):
            raise self.declined("does not have as many inputs as its matrix has rows")
        matrix = LevelMatrix(self, weights.T, self.for_each_column(matrix_zero, weights.dtype))
        if inputs[0] != len(weights):
            levels = b.reshape_last(levels, self.input_rank() - 1, len(weights))
        return _sums(self, b, steps_from(b, levels, zero), zero, matrix)

    def lower(self, b: Emitter) -> Register:
        return _as_integers(b, self.sums(b, matrix_zero=3))


@describes("ConvInteger", traits=Trait.CONVOLUTION | Trait.QUANTIZED | Trait.INTEGER_SUMS)
class ConvInteger(Convolution):
    limits = "one or two dimensions and constant weights; with groups, sums that stay below 2²⁴"

    def lower(self, b: Emitter) -> Register:
        weights = self.fact(1).constant
        if weights is None:
            raise self.declined("has weights that are not constant")
        weights_zero = self.fact(3).constant if self.optional(3) else np.zeros((), weights.dtype)
        if weights_zero is None or weights_zero.size != 1:
            raise self.declined("does not have one constant zero point for its weights")
        groups = self.checked_groups(weights)
        range_of(self, self.fact().dtype)
        self.check_can_compile()
        rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
        matrix = LevelMatrix(self, rows, weights_zero)
        # ONNX pads with the zero point, which is now 0.
        zero = one_value(self, b, 2)
        steps = steps_from(b, b[self.input()], zero)
        is_exact_in_floats = matrix.largest_sum <= _LARGEST_EXACT_SUM
        sweeps = explicit_sweeps(self.sweeps(), self.padding(), self.kernel())
        repays_bytes = policy.gains_by_bytes(weights.shape) or not is_exact_in_floats
        if groups == 1 and sweeps and repays_bytes and self.input_shape()[1] == weights.shape[1]:
            multiply = functools.partial(_sums, self, b, zero=zero, matrix=matrix)
            return _as_integers(b, on_windows(b, steps, weights.shape, sweeps, multiply))
        if not is_exact_in_floats:
            raise self.declined("has sums that float32 may not hold exactly")
        filters = weights.astype(np.float32) - np.float32(weights_zero.item())
        return b.cast(b.conv(steps, filters, None, self.sweeps(), groups, self.padding()), INT64)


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
        sums = self.sums(b, matrix_zero=5)
        # In ORT's order, which decides the last bit.
        scales = b.elementwise("Mul", one_value(self, b, 1), self.for_each_column(4, np.dtype("f")))
        scaled = b.elementwise("Mul", sums, b.elementwise("Div", scales, one_value(self, b, 6)))
        levels = range_of(self, self.result.dtype)
        return quantized(b, scaled, b.constant(1.0), one_value(self, b, 7), levels)
