"""Records of element-wise arithmetic."""

import functools
import operator
from typing import Any

import numpy as np

from ort_recurrent.compiler.graph.fact import INTEGERS
from ort_recurrent.compiler.graph.symbols import exact_quotient
from ort_recurrent.compiler.ops.elementwise import Elementwise, Unary, are_numbers
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.record import Op, Trait, describes
from ort_recurrent.compiler.program.registers import FLOAT, HALF, Register

LARGEST_FLOAT = float(np.finfo(np.float32).max)


@describes("Atan", "Log", "Sqrt", traits=Trait.MAGNITUDE)
@describes("Ceil", "Cos", "Exp", "Floor", "Reciprocal", "Round", "Sin")
@describes("Erf", traits=Trait.BOUNDED)
class FloatFunction(Unary):
    """A function of floats, computed by the instruction of the same name."""

    def lower(self, b: Emitter) -> Register:
        return b.elementwise(self.name, self.floats(b))


@describes("Acos", "Acosh", "Asin", "Asinh", "Atanh", "BitwiseNot", "Cosh", "Shrink", "Sinh", "Tan")
class OtherFunction(Unary):
    """A function that no instruction computes, so that it stays with ORT."""


@describes("BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
class Bitwise(Elementwise):
    """An operation on bits, which stays with ORT."""


@describes("Abs", traits=Trait.MAGNITUDE)
@describes("Neg", "Sign")
class SignFunction(Unary):
    limits = "integers too"
    is_modular = True

    def element(self, *operands: Any) -> Any:
        return -operands[0] if self.name == "Neg" and are_numbers(*operands) else None

    def lower(self, b: Emitter) -> Register:
        return self.wrapped(b, b.elementwise(self.name, b[self.input()]))


class Binary(Elementwise):
    limits = "integers too"

    def operands(self, b: Emitter) -> list[Register]:
        if "axis" in self.node.attributes:
            raise self.declined("broadcasts as opsets before 7 did")
        registers = [b[value] for value in self.inputs]
        if len({register.type for register in registers}) > 1:
            raise self.declined("is not valid: its inputs differ in type")
        return registers

    def lower(self, b: Emitter) -> Register:
        return self.wrapped(b, b.elementwise(self.name, *self.operands(b)))


@describes("Add", "Mul", "Sub", traits=Trait.INDEX_ARITHMETIC)
class Ring(Binary):
    is_modular = True

    def element(self, *operands: Any) -> Any:
        function = {"Add": operator.add, "Mul": operator.mul, "Sub": operator.sub}[self.name]
        return function(*operands) if are_numbers(*operands) else None


class Division(Binary):
    def cannot_fail(self) -> bool:
        if self.fact().dtype in INTEGERS:
            divisor = self.fact(1).constant
            if divisor is None or not divisor.all():
                return False
        return super().cannot_fail()


@describes("Div", traits=Trait.INDEX_ARITHMETIC)
class Div(Division):
    def element(self, *operands: Any) -> Any:
        a, b = operands
        if not are_numbers(a, b) or b == 0:
            return None
        if isinstance(a, int) and isinstance(b, int):
            return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # towards zero
        return exact_quotient(a, b)


@describes("Mod")
class Mod(Division):
    limits = "integers too; floats need `fmod`"

    def lower(self, b: Emitter) -> Register:
        dividend, divisor = self.operands(b)
        if self.attribute("fmod", 0):
            return b.elementwise("FMod", dividend, divisor)
        if dividend.type == FLOAT:
            raise self.declined("takes floats without fmod")
        return b.elementwise("Mod", dividend, divisor)


@describes("Max", "Mean", "Min", "Sum")
class Variadic(Binary):
    def lower(self, b: Emitter) -> Register:
        name = self.name if self.name in ("Min", "Max") else "Add"
        result = functools.reduce(functools.partial(b.elementwise, name), self.operands(b))
        if self.name == "Mean":  # ORT multiplies by the reciprocal too
            return b.elementwise("Mul", result, 1 / len(self.inputs))
        return result


@describes("Pow", traits=Trait.MAGNITUDE)
class Pow(Elementwise):
    limits = "an integer only to the constant power 2 or 3"

    def lower(self, b: Emitter) -> Register:
        x, exponent = b[self.input()], self.fact(1)
        adds_no_axis = self.input_rank() == len(self.result_shape())
        if adds_no_axis and exponent.constant is not None and exponent.scalar in (2, 3):
            if x.type != FLOAT and exponent.dtype not in INTEGERS:
                raise self.declined("raises an integer to a float")
            square = b.elementwise("Mul", x, x)
            power = square if exponent.scalar == 2 else b.elementwise("Mul", square, x)
            return self.wrapped(b, power)
        return b.elementwise("Pow", self.floats(b), b[self.input(1)])


@describes("Clip")
class Clip(Unary):
    limits = "integers too"

    def cannot_fail(self) -> bool:
        return all(self.facts(bound).shape in ((), (1,)) for bound in self.inputs[1:])

    def lower(self, b: Emitter) -> Register:
        x = b[self.input()]
        # A bound that is left out still brings an infinity down to the type's largest number.
        largest = float(np.finfo(np.float16).max) if self.result.dtype == HALF else LARGEST_FLOAT
        integers = np.iinfo(np.int64)
        low, high = (-largest, largest) if x.type == FLOAT else (integers.min, integers.max)
        bounds = [
            b.constant(self.attribute(name, default))
            if self.optional(index) is None
            else as_scalar(self, b, index)
            for index, name, default in ((1, "min", low), (2, "max", high))
        ]
        return b.elementwise("Clip", x, *bounds)


def as_scalar(op: Op, b: Emitter, index: int) -> Register:
    """Return an input without its axes, since ORT takes a vector of one as a scalar."""
    register, rank = b[op.input(index)], op.input_rank(index)
    return b.squeeze(register, range(rank)) if rank else register
