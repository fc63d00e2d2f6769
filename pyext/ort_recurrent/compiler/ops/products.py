"""Records of matrix products on floats."""

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.geometry import broadcasts_into
from ort_recurrent.compiler.graph.nodes import made_by
from ort_recurrent.compiler.ops.axes import MIXED, AxisUse, Kept, broadcast_into
from ort_recurrent.compiler.ops.emitter import Emitter, shape_in
from ort_recurrent.compiler.ops.record import Op, Trait, describes, unknown_sizes
from ort_recurrent.compiler.program.registers import Register

_TOO_LARGE = "is a large product of 8 bits, which ORT multiplies faster"


def _why_slower_if_quantized(op: Op) -> str | None:
    # ORT may make one kernel on integers of a product and the DequantizeLinears before it.
    is_quantized = all(made_by(value, "DequantizeLinear") for value in op.inputs[:2])
    is_large = is_quantized and policy.is_large_when_quantized(op.facts, op.node, op.input(1))
    return _TOO_LARGE if is_large else None


def multiply(b: Emitter, left: Register, right: Register) -> Register:
    """Add a matrix product, as the cheapest instruction that can do it."""
    rows, columns = shape_in(left), shape_in(right)
    if min(len(rows), len(columns)) >= 2 and rows[-1] == columns[-2] == 1:
        return b.elementwise("Mul", left, right)  # each sum has one term
    matrix = right.float_constant
    if matrix is not None and matrix.ndim == 2 and matrix.size:
        return b.linear(left, matrix.T)
    return b.matmul(left, right)


def transposed(b: Emitter, x: Register, order: list[int]) -> Register:
    """Transpose a register. A constant stays one, so that `multiply` can pack it."""
    if order == sorted(order):
        return x
    return b.transpose(x, order) if x.constant is None else b.constant(x.constant.transpose(order))


class MatrixProduct(Op):
    weights_index = 1

    def shape(self) -> Shape:
        a, b = self.input_shape(), self.input_shape(self.weights_index)
        if not a or not b:
            raise self.declined("multiplies a scalar")
        columns = b[-1:] if len(b) > 1 else ()
        return self.facts.broadcast(a[:-2], b[:-2]) + a[-2:-1] + columns


@describes("MatMul", traits=Trait.MATRIX_PRODUCT)
class MatMul(MatrixProduct):
    keeps_type = True
    folds = True

    def axes(self, index: int) -> list[AxisUse]:
        rank, batch_rank = self.input_rank(index), max(self.input_rank(), self.input_rank(1)) - 2
        if rank < 2:
            return [MIXED] * rank
        batch = broadcast_into(rank - 2, batch_rank)
        if index == 0:
            return [*batch, Kept(batch_rank), MIXED]
        return [*batch, MIXED, Kept(len(self.result_shape()) - 1)]

    def is_product(self) -> bool:
        return True

    def sums_over(self, first_axis: int, second_axis: int) -> bool:
        return (first_axis, second_axis) == (self.input_rank() - 1, self.input_rank(1) - 2)

    def cannot_fail(self) -> bool:
        a, b = self.input_shape(), self.input_shape(1)
        return len(b) in (1, 2) and a[-1:] == b[:1]

    def why_slower(self, in_loop: bool) -> str | None:
        return _why_slower_if_quantized(self)

    def lower(self, b: Emitter) -> Register:
        return multiply(b, self.floats(b), self.floats(b, 1))


@describes("Gemm", traits=Trait.MATRIX_PRODUCT)
class Gemm(Op):
    keeps_type = True
    folds = True

    def order(self, index: int) -> list[int]:
        return [1, 0] if self.attribute(("transA", "transB")[index], 0) else [0, 1]

    def matrix_shape(self, index: int) -> Shape:
        """Return the shape of A or B, once it is transposed."""
        shape = unknown_sizes(2) if self.fact(index).shape is None else self.input_shape(index)
        if len(shape) != 2:
            raise self.declined("does not multiply matrices")
        return tuple(shape[axis] for axis in self.order(index))

    def shape(self) -> Shape:
        return self.matrix_shape(0)[0], self.matrix_shape(1)[1]

    def rank(self) -> int:
        return 2

    def axes(self, index: int) -> list[AxisUse]:
        if index == 2:
            return broadcast_into(self.input_rank(2), 2)
        uses: list[AxisUse] = [Kept(0), MIXED] if index == 0 else [MIXED, Kept(1)]
        return [uses[axis] for axis in self.order(index)]

    def cannot_fail(self) -> bool:
        fits = self.optional(2) is None or broadcasts_into(self.input_shape(2), self.result_shape())
        return fits and self.matrix_shape(0)[1] == self.matrix_shape(1)[0]

    def why_slower(self, in_loop: bool) -> str | None:
        return _why_slower_if_quantized(self)

    def lower(self, b: Emitter) -> Register:
        self.shape()  # declines unless they are matrices
        alpha, beta = self.attribute("alpha", 1.0), self.attribute("beta", 1.0)
        result = multiply(b, *(transposed(b, self.floats(b, i), self.order(i)) for i in (0, 1)))
        if alpha != 1:
            result = b.affine(result, alpha)
        if self.optional(2) is None or beta == 0:
            return result
        addend = self.floats(b, 2)
        return b.elementwise("Add", result, addend if beta == 1 else b.affine(addend, beta))


@describes("com.microsoft.FusedMatMul")
class FusedMatMul(Op):
    """ORT's fused product, whose rank is needed in a loop before it can be spelled out."""

    keeps_type = True

    def rank(self) -> int | None:
        ranks = [self.fact(index).rank or 0 for index in (0, 1)]
        return max(ranks) if min(ranks) >= 2 else None
