"""Records of reductions, searches and running sums."""

import numpy as np

from ort_recurrent.compiler.graph.fact import INTEGERS, Array, Shape, object_array
from ort_recurrent.compiler.graph.geometry import END, reduced_shape
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.arithmetic import LARGEST_FLOAT
from ort_recurrent.compiler.ops.axes import AxisUse, Running, kept_except, kept_without
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.record import Op, SameShape, Trait, Types, describes
from ort_recurrent.compiler.program.registers import BOOL, INT64, Register


class Reducing(Op):
    to_stream = "A running sum, as CumSum gives, or a pool of a fixed size could take its place"

    def reduced(self) -> list[int]:
        return args.reduced_axes(self.facts, self.node)

    @property
    def keeps_axes(self) -> bool:
        return bool(self.attribute("keepdims", 1))

    def shape(self) -> Shape:
        return reduced_shape(self.input_shape(), self.reduced(), self.keeps_axes)

    def rank(self) -> int | None:
        return self.fact().rank if self.keeps_axes else None

    def data_axes(self) -> list[AxisUse]:
        return (kept_except if self.keeps_axes else kept_without)(self.input_rank(), self.reduced())

    def cannot_fail(self) -> bool:
        return self.has_fixed_work()


@describes("ReduceMean")
@describes("ReduceSumSquare", traits=Trait.MAGNITUDE)
class Reduction(Reducing):
    keeps_type = True
    folds = True

    def operand(self, b: Emitter) -> Register:
        return self.floats(b)

    def reduce(self, b: Emitter, x: Register) -> Register:
        return self.total(b, self.name, x)

    def total(self, b: Emitter, instruction: str, x: Register) -> Register:
        return b.reduce(instruction, x, self.reduced(), self.keeps_axes)

    def lower(self, b: Emitter) -> Register:
        if not self.reduced() and self.input_rank():
            raise self.declined("reduces no axis")
        return self.wrapped(b, self.reduce(b, self.operand(b)))


@describes("ReduceMax", "ReduceMin")
class ExactReduction(Reduction):
    limits = "integers and booleans too"

    def reduce(self, b: Emitter, x: Register) -> Register:
        total = self.total(b, self.name, x)
        return b.elementwise("Greater", total, 0.0) if x.type == BOOL else total

    def operand(self, b: Emitter) -> Register:
        if self.fact().dtype == BOOL:
            return b[self.input()]
        # The extreme of no elements depends on the type, and a register does not know int32.
        if self.fact().dtype in INTEGERS and (self.fact().dtype == INT64 or self.fact().size):
            return b[self.input()]
        return self.floats(b)


@describes("ReduceSum")
class ReduceSum(ExactReduction):
    limits = "integers too"

    def operand(self, b: Emitter) -> Register:
        return b[self.input()]

    def cannot_fail(self) -> bool:
        self.reduced()  # declines unless they are valid
        return True


@describes("ReduceProd", traits=Trait.INDEX_ARITHMETIC)
class ReduceProd(ExactReduction):
    limits = "integers too"

    def elements(self, index: int) -> Array | None:
        elements = self.fact().elements if self.fact().dtype in INTEGERS else None
        if elements is None or elements.ndim != 1 or not self.reduced():
            return None
        return object_array(np.prod(elements), (1,) if self.keeps_axes else ())


@describes("ReduceL1", traits=Trait.MAGNITUDE)
class ReduceL1(Reduction):
    def reduce(self, b: Emitter, x: Register) -> Register:
        return self.total(b, "ReduceSum", b.elementwise("Abs", x))


@describes("ReduceL2", traits=Trait.MAGNITUDE)
class ReduceL2(Reduction):
    def reduce(self, b: Emitter, x: Register) -> Register:
        return b.elementwise("Sqrt", self.total(b, "ReduceSumSquare", x))


@describes("ReduceLogSum")
class ReduceLogSum(Reduction):
    def reduce(self, b: Emitter, x: Register) -> Register:
        return b.elementwise("Log", self.total(b, "ReduceSum", x))


@describes("ReduceLogSumExp")
class ReduceLogSumExp(Reduction):
    def reduce(self, b: Emitter, x: Register) -> Register:
        axes = self.reduced()
        # The largest value is kept finite, so that infinities do not cancel into NaN.
        peak = b.elementwise("Clip", b.reduce("ReduceMax", x, axes), -LARGEST_FLOAT, LARGEST_FLOAT)
        total = b.reduce("ReduceSum", b.elementwise("Exp", b.elementwise("Sub", x, peak)), axes)
        result = b.elementwise("Add", b.elementwise("Log", total), peak)
        return result if self.keeps_axes else b.squeeze(result, axes)


@describes("ArgMax", "ArgMin")
class ArgExtreme(Reducing):
    limits = "integers too"

    def reduced(self) -> list[int]:
        return [self.axis()]

    def types(self) -> Types:
        return [INT64]

    def lower(self, b: Emitter) -> Register:
        axis, last = self.axis(), bool(self.attribute("select_last_index"))
        return b.search(self.name, b[self.input()], axis, self.keeps_axes, last)


@describes("CumProd")
class Cumulative(SameShape):
    def along(self) -> int:
        axis = self.fact(1).scalar
        if not isinstance(axis, int):
            raise self.declined("has an axis that is not constant")
        return args.positive_axis(axis, self.input_rank())

    def data_axes(self) -> list[AxisUse]:
        uses = kept_except(self.input_rank(), [axis := self.along()])
        if not self.attribute("reverse"):
            neutral = 0.0 if self.name == "CumSum" else 1.0
            uses[axis] = Running(axis, neutral, bool(self.attribute("exclusive")))
        return uses

    def cannot_fail(self) -> bool:
        self.along()  # declines unless it is valid
        return True


@describes("CumSum")
class CumSum(Cumulative):
    limits = "integers too; a constant axis"

    def lower(self, b: Emitter) -> Register:
        x, axis = b[self.input()], self.along()

        def in_order(x: Register) -> Register:
            return b.slice(x, axis, -1, -END, -1) if self.attribute("reverse") else x

        sums = b.cumsum(in_order(x), axis)
        if self.attribute("exclusive"):
            sums = b.slice(b.pad(sums, [(axis, 1, 0)]), axis, 0, -1)
        return self.wrapped(b, in_order(sums))
