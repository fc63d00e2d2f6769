"""What all ops that work element by element have in common."""

from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import INTEGERS, Array, Shape, object_array
from ort_recurrent.compiler.graph.geometry import broadcasts_into
from ort_recurrent.compiler.graph.symbols import AllPositive, Expr
from ort_recurrent.compiler.ops.axes import AxisUse, broadcast_into
from ort_recurrent.compiler.ops.record import Op
from ort_recurrent.compiler.ops.wrapping import cannot_wrap, is_only_a_position
from ort_recurrent.compiler.program.registers import BOOL

_LARGEST_EXACT_FLOAT = 2**24


def _as_exact(element: Any) -> Any:
    """Return an element as an integer, symbol or condition. Loops may count in whole floats."""
    if isinstance(element, float):
        is_exact = element.is_integer() and abs(element) <= _LARGEST_EXACT_FLOAT
        return int(element) if is_exact else None
    return element if isinstance(element, int | Expr | AllPositive) else None


class Elementwise(Op):
    """An op that computes each element on its own, from inputs that broadcast."""

    keeps_type = True
    folds = True
    # Whether `element` stays right if an operand has wrapped, as a sum does and a comparison not.
    is_modular: ClassVar[bool] = False

    def shape(self) -> Shape:
        return self.facts.broadcast(*map(self.input_shape, range(len(self.inputs))))

    def axes(self, index: int) -> list[AxisUse]:
        return broadcast_into(self.input_rank(index), len(self.result_shape()))

    def cannot_fail(self) -> bool:
        shapes = map(self.input_shape, range(len(self.inputs)))
        return all(broadcasts_into(shape, self.result_shape()) for shape in shapes)

    def element(self, *operands: Any) -> Any:
        """Return one element of the result, from integers, symbols or conditions; or None."""
        return None

    def exact_operands(self) -> list[Array] | None:
        """Return the elements of all inputs, if each is an integer, a symbol or a condition."""
        arrays = []
        for value in self.inputs:
            elements = self.facts(value).elements
            if elements is None or not self._can_trust(elements, self.facts(value).dtype):
                return None
            arrays.append(object_array(np.frompyfunc(_as_exact, 1, 1)(elements)))
        return None if any(each is None for array in arrays for each in array.flat) else arrays

    def _can_trust(self, elements: Array, dtype: ir.DataType | None) -> bool:
        if self.is_modular or all(cannot_wrap(element, dtype) for element in elements.flat):
            return True
        return self.result.dtype in INTEGERS and is_only_a_position(self.node.outputs[0])

    def elements(self, index: int) -> Array | None:
        arrays = self.exact_operands() if self.result.dtype in (*INTEGERS, BOOL) else None
        if arrays is None:
            return None
        return object_array(np.frompyfunc(self.element, len(arrays), 1)(*arrays))


class Unary(Elementwise):
    """An element-wise function of the first input. Other inputs are parameters."""

    def shape(self) -> Shape:
        return self.input_shape()

    def axes(self, index: int) -> list[AxisUse]:
        return super().axes(index) if index == 0 else Op.axes(self, index)

    def cannot_fail(self) -> bool:
        return True


def are_numbers(*elements: Any) -> bool:
    return all(isinstance(element, int | Expr) for element in elements)
