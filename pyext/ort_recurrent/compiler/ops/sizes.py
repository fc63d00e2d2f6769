"""Records of the ops that measure a tensor, or make one from sizes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import INTEGERS, Array, Shape, object_array, stored_fact
from ort_recurrent.compiler.graph.geometry import with_size
from ort_recurrent.compiler.graph.symbols import Int, exact_quotient, new_size, product
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import Counting
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.moving import listed_sizes, lists_only_sizes
from ort_recurrent.compiler.ops.record import Op, SameShape, Trait, Types, describes
from ort_recurrent.compiler.ops.reshaping import Reshape, expanded
from ort_recurrent.compiler.program.registers import FLOAT, INT64, Register, as_held


class Measure(Op):
    """An op that reads the sizes of its input, and none of its elements."""

    def types(self) -> Types:
        return [INT64]


@describes("Shape")
class ShapeOf(Measure):
    def sizes(self) -> tuple[Int, ...]:
        return self.input_shape()[self.attribute("start") : self.attribute("end")]

    def shape(self) -> Shape:
        return (len(self.sizes()),)

    def rank(self) -> int:
        return 1

    def elements(self, index: int) -> Array:
        return object_array(self.sizes())

    def cannot_fail(self) -> bool:
        return True

    def lower(self, b: Emitter) -> Register:
        axes = range(self.input_rank())[self.attribute("start") : self.attribute("end")]
        return b.slice(b.shape(b[self.input()]), 0, axes.start, axes.stop)


@describes("Size")
class Size(Measure):
    def shape(self) -> Shape:
        return ()

    def elements(self, index: int) -> Array:
        return object_array(product(self.input_shape()))

    def cannot_fail(self) -> bool:
        return True

    def lower(self, b: Emitter) -> Register:
        return b.reduce("ReduceProd", b.shape(b[self.input()]), [0], keepdims=False)


@describes("SequenceLength")
class SequenceLength(Measure):
    def shape(self) -> Shape:
        return ()

    def elements(self, index: int) -> Array:
        whole, axis, _ = args.unbound_tensor(self.facts, self.input())
        return object_array(args.shape_of(self.facts, whole)[axis])


@describes("SequenceAt", traits=Trait.TAKES_POSITIONS)
class SequenceAt(Op):
    def types(self) -> Types:
        whole, _, _ = args.unbound_tensor(self.facts, self.input())
        return [self.facts(whole).dtype]

    def shape(self) -> Shape:
        whole, axis, keeps_axis = args.unbound_tensor(self.facts, self.input())
        return with_size(args.shape_of(self.facts, whole), axis, *([1] if keeps_axis else []))

    def lower(self, b: Emitter) -> Register:
        whole, axis, keeps_axis = args.unbound_tensor(self.facts, self.input())
        index = b.reshape(b[self.input(1)], [1] if keeps_axis else [])
        return b.gather(b[whole], index, axis)


@describes("SequenceInsert", traits=Trait.TAKES_POSITIONS)
class SequenceInsert(Op):
    """An op with only a trait here. `loops.lists` follows what a sequence holds."""


@describes("ConstantOfShape", traits=Trait.TAKES_POSITIONS)
class ConstantOfShape(Op):
    folds = True
    limits = Reshape.limits

    def value(self) -> Array | None:
        given: ir.TensorProtocol | None = self.attribute("value")
        array = np.zeros((), np.float32) if given is None else stored_fact(given).constant
        return array.reshape(()) if array is not None and array.size == 1 else None

    def types(self) -> Types:
        given = self.attribute("value")
        return [FLOAT if given is None else given.dtype]

    def shape(self) -> Shape:
        return listed_sizes(self, 0)

    def fill(self) -> Any:
        value = self.value()
        return None if value is None else value.item()

    def cannot_fail(self) -> bool:
        return lists_only_sizes(self.fact())

    def lower(self, b: Emitter) -> Register:
        value = self.value()
        if value is None:
            raise self.declined("does not have one value")
        return expanded(self, b, b.constant(as_held(value)), 0)


@describes("Range")
class Range(Op):
    keeps_type = True
    folds = True
    limits = "integers that follow from constants and sizes"

    def shape(self) -> Shape:
        start, limit, step = (self.fact(index).scalar for index in range(3))
        if all(isinstance(bound, int) for bound in (start, limit, step)) and step:
            return (max(-((start - limit) // step), 0),)
        count = args.count_of_range(self.facts, self.node)
        return (new_size() if count is None else count,)

    def counting(self) -> Counting | None:
        start, limit, step = (args.whole_number(self.facts, value) for value in self.inputs)
        if not isinstance(start, int) or not isinstance(step, int) or limit is None:
            return None
        length = exact_quotient(limit - start, step)
        return None if length is None else Counting(0, length, start, step)

    def cannot_fail(self) -> bool:
        step = self.fact(2).scalar
        return isinstance(step, int) and step != 0

    def lower(self, b: Emitter) -> Register:
        if self.result.dtype not in INTEGERS:
            raise self.declined("counts in floats")
        return b.range(*map(b.known, self.inputs))


@describes("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike")
class Like(SameShape):
    """An op that makes a tensor of its input's shape."""


@describes("Multinomial")
class Multinomial(Op):
    def shape(self) -> Shape:
        count = self.attribute("sample_size", 1)
        if self.input_rank() != 2 or count < 1:
            raise self.declined("is not valid")
        return self.input_shape()[0], count


@describes("RandomNormal", "RandomUniform")
class Random(Op):
    def shape(self) -> Shape:
        return tuple(size if size >= 0 else new_size() for size in self.attribute("shape"))
