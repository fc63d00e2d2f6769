"""Records of comparisons, logic and casts."""

from typing import Any

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import INTEGERS, Array
from ort_recurrent.compiler.graph.symbols import AllPositive, Expr, Int, bounds_of, is_size
from ort_recurrent.compiler.ops.arithmetic import Binary
from ort_recurrent.compiler.ops.elementwise import Elementwise, Unary, are_numbers
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.integer_products import sums_as_floats
from ort_recurrent.compiler.ops.record import Trait, Types, describes, has_trait, named_type
from ort_recurrent.compiler.ops.wrapping import fits
from ort_recurrent.compiler.program.registers import BOOL, FLOAT, Register

INT32 = ir.DataType.INT32


class Comparison(Binary):
    def types(self) -> Types:
        return [BOOL]


@describes("Equal")
class Equal(Comparison):
    def element(self, *operands: Any) -> Any:
        a, b = operands
        if not are_numbers(a, b):
            return None
        if isinstance(a - b, int):
            return a == b
        differ_in_sign = (is_size(a) and _is_negative(b)) or (is_size(b) and _is_negative(a))
        return False if differ_in_sign else None


def _is_negative(value: Int) -> bool:
    return is_size(-value - 1)


@describes("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
class Ordering(Comparison):
    def element(self, *operands: Any) -> Any:
        if not are_numbers(*operands):
            return None
        smaller, larger = operands if self.name.startswith("Less") else reversed(operands)
        margin = larger - smaller + (1 if self.name.endswith("OrEqual") else 0)
        return margin > 0 if isinstance(margin, int) else AllPositive(frozenset({margin}))


@describes("Or", "Xor")
class Connective(Binary):
    limits = ""


@describes("And")
class And(Connective):
    def element(self, *operands: Any) -> Any:
        a, b = operands
        if isinstance(a, AllPositive) and isinstance(b, AllPositive):
            return AllPositive(a.values | b.values)
        if isinstance(a, bool):
            return b if a else False
        if isinstance(b, bool):
            return a if b else False
        return None


@describes("Not")
class Not(Unary):
    def element(self, *operands: Any) -> Any:
        (condition,) = operands
        if isinstance(condition, bool):
            return not condition
        if not isinstance(condition, AllPositive) or len(condition.values) != 1:
            return None
        (margin,) = condition.values
        return AllPositive(frozenset({1 - margin}))

    def lower(self, b: Emitter) -> Register:
        return b.elementwise("Not", b[self.input()])


@describes("IsNaN")
class IsNaN(Unary):
    def types(self) -> Types:
        return [BOOL]

    def lower(self, b: Emitter) -> Register:
        return b.elementwise("IsNaN", self.floats(b))


@describes("IsInf")
class IsInf(IsNaN):
    def lower(self, b: Emitter) -> Register:
        x, found = self.floats(b), []
        for name, infinity in (("detect_negative", "-inf"), ("detect_positive", "inf")):
            # Nothing equals NaN.
            wanted = float(infinity if self.attribute(name, 1) else "nan")
            found.append(b.elementwise("Equal", x, wanted))
        return b.elementwise("Or", *found)


@describes("Where")
class Where(Elementwise):
    limits = "integers too"
    is_modular = True

    def types(self) -> Types:
        return [self.fact(1).dtype]

    def element(self, *operands: Any) -> Any:
        condition, if_true, if_false = operands
        if not isinstance(condition, bool):
            return None
        return if_true if condition else if_false

    def lower(self, b: Emitter) -> Register:
        return b.elementwise("Where", *(b[value] for value in self.inputs))


@describes("CastLike")
class CastLike(Unary):
    limits = "between float32, float16, int32, int64 and bool, and from 8 bits"

    def types(self) -> Types:
        return [self.fact(1).dtype]

    def changes_nothing(self) -> bool:
        return self.result.dtype is not None and self.result.dtype == self.fact().dtype

    def lower(self, b: Emitter) -> Register:
        to = self.result.dtype
        if to is None:
            raise self.declined("casts to a type that is not known")
        producer = self.facts.source(self.input()).producer()
        if to == FLOAT and has_trait(producer, Trait.INTEGER_SUMS):
            return sums_as_floats(b, b[self.input()])
        return b.cast(b[self.input()], to)


@describes("Cast", traits=Trait.INDEX_ARITHMETIC | Trait.PASSES_ON)
class Cast(CastLike):
    def types(self) -> Types:
        return [named_type(self.attribute("to"))]

    def elements(self, index: int) -> Array | None:
        source, to = self.fact(), self.result.dtype
        if (source.dtype == BOOL) != (to == BOOL):
            return None
        if to in (FLOAT, ir.DataType.DOUBLE):
            if source.symbolic is None:
                return None  # a constant, which is folded
        elif to not in (*INTEGERS, BOOL):
            return None
        elif source.dtype == FLOAT and source.symbolic is not None:
            return None  # it may have been rounded on its way to float
        arrays = self.exact_operands()
        if not arrays:
            return None
        if to == INT32 and source.dtype != INT32 and any(map(_is_any_integer, arrays[0].flat)):
            return None  # such a symbol, standing alone, is taken to be the very value
        return arrays[0]

    def fill(self) -> Any:
        fill = self.fact().cheap_fill
        to = self.result.dtype
        survives = fill in (0, 1) or (is_size(fill) and to in INTEGERS and fits(fill, to))
        return fill if survives else None


def _is_any_integer(element: object) -> bool:
    return isinstance(element, Expr) and bounds_of(element) is None
