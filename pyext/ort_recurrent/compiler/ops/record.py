"""The base class of op records, whose methods give the safe answers, and the traits of ops."""

import contextlib
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, ClassVar, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from ort_recurrent.base.interrupts import ignoring
from ort_recurrent.compiler.graph.fact import Array, Fact, FactSource, Shape
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    attribute,
    describe,
    op_of,
    operand,
    operands,
    optional_input,
)
from ort_recurrent.compiler.graph.symbols import Int, new_size
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import MIXED, AxisUse, Counting, Window
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.program.instructions.elementwise import Cast
from ort_recurrent.compiler.program.registers import FLOAT, HALF, LEVELS, Register

Types = list[ir.DataType | None]
Lowered = Register | Sequence[Register]
MakeConstant = Callable[[Array], ir.Value]
# Returns by how many entries a symbolic length is shorter than an axis. It returns None unless that
# is a fixed number, and the length is never below the second argument.
Shortfall = Callable[[Int, int], int | None]


class Trait(Flag):
    """What kind of op it is. Passes ask for a trait, and keep no lists of names."""

    NONE = 0

    # Products
    MATRIX_PRODUCT = auto()
    CONVOLUTION = auto()  # not a transposed one
    CONTRACTION = auto()  # over any axes
    FOURIER = auto()
    QUANTIZED = auto()  # it multiplies integers of 8 bits
    INTEGER_SUMS = auto()  # and gives their sums as int32
    RECURRENT_LAYER = auto()  # it has steps of its own, and becomes part of a program

    # Functions
    ACTIVATION = auto()
    BOUNDED = auto()  # an activation that saturates at both ends
    IN_CELLS = auto()  # an activation that the recurrent ops can apply
    NORMALIZES = auto()  # its result does not grow with its input
    MAGNITUDE = auto()  # it may be how a front end measures a band: a power, a logarithm, a phase

    # Data
    PASSES_ON = auto()  # it is no Move, but its result is its data, converted or overwritten
    # Integers
    TAKES_POSITIONS = auto()  # its inputs, but for any data, are sizes or indices
    INDEX_ARITHMETIC = auto()  # exporters compute sizes and indices with it

    # Windows
    BATCH_FIRST = auto()  # its first axis is the batch
    PADS = auto()  # its window only adds entries at the ends
    CUTS = auto()  # its window only drops entries


class Op:
    """One node, read as its op's record says. A rule that cannot tell raises Declined.

    Rules may count on the node's inputs and attributes being as its schema says.
    """

    # The last opset whose changes were checked against the rules. A node whose op has changed
    # since is set aside: opset 29, for one, lets Gemm take any rank.
    newest_opset: ClassVar[int] = 28
    # Whether every output has the type of the first input.
    keeps_type: ClassVar[bool] = False
    # Whether the first output has the rank of the first input, even where its sizes are unknown.
    keeps_rank: ClassVar[bool] = False
    # Whether constant inputs make the outputs constants, which are computed when asked for.
    folds: ClassVar[bool] = False
    # Whether `lower` keeps a result of float16 or 8 bits within that type, though a float holds it.
    keeps_small_types: ClassVar[bool] = False
    # For the docs: what `lower` needs beyond float32 data of a known rank.
    limits: ClassVar[str] = ""
    # What the author of a model could do, if such a node keeps it from streaming.
    to_stream: ClassVar[str] = (
        "Let each frame depend only on earlier ones, or on a fixed number of later ones: through "
        "convolutions, pools, forward recurrences, CumSum, or attention under a causal mask"
    )

    def __init__(self, facts: FactSource, node: ir.Node) -> None:
        self.facts, self.node, self.name = facts, node, node.op_type

    # Types and shapes

    def types(self) -> Types:
        """Return the types of the outputs. ONNX's inference is right here, unlike its shapes."""
        if self.keeps_type:
            return [self.fact().dtype] * len(self.node.outputs)
        return _types_from_onnx(self.facts, self.node)

    def shape(self) -> Shape:
        """Return the shape of the first output."""
        raise self.declined("has no rule for its shape")

    def shapes(self) -> list[Shape]:
        """Return the shapes of the first outputs."""
        return [self.shape()]

    def rank(self) -> int | None:
        """Return the rank of the first output. It is asked only if `shapes` cannot tell."""
        return self.fact().rank if self.keeps_rank else None

    # Values

    def elements(self, index: int) -> Array | None:
        """Return a small output's elements: numbers, symbols, conditions, or None if unknown."""
        return None

    def fill(self) -> Any:
        """Return the value of every element of the outputs, if they are all the same."""
        return None

    def changes_nothing(self) -> bool:
        """Return whether the first output is the first input."""
        return False

    # Axes

    def axes(self, index: int) -> list[AxisUse]:
        """Return what becomes of each axis of an input."""
        return self.data_axes() if index == 0 else [MIXED] * self.input_rank(index)

    def data_axes(self) -> list[AxisUse]:
        """Return what becomes of each axis of the first input."""
        raise Declined("it is not known to treat each step on its own")

    # Windows, for streaming. An op whose window has no padding needs only `data_axes`.

    def window_axes(self) -> Sequence[int]:
        """Return the first input's axes that may have a window, even one of an unknown place."""
        with contextlib.suppress(Declined):
            return [axis for axis, use in enumerate(self.data_axes()) if isinstance(use, Window)]
        return []

    def window_along(self, index: int, axis: int, shortfall: Shortfall) -> Window | None:
        """Return the window through which it reads an input's axis, if it has one."""
        use = self.axes(index)[axis]
        return use if isinstance(use, Window) else None

    def padding_value(self, index: int) -> float | None:
        """Return what the padding around an input holds or acts as; None if it repeats the edge."""
        return 0.0

    def remove_padding(self, index: int, window: Window, constant: MakeConstant) -> None:
        """Change the node so that it reads an input through ``window``, as it must on a chunk."""
        if window not in self.axes(index):
            raise Declined("its padding cannot be taken out")

    def counting(self) -> Counting | None:
        """Return how the result follows from the index along one axis, if it does."""
        return None

    def is_product(self) -> bool:
        """Return whether it multiplies two inputs, and sums over some of their axes."""
        return False

    def sums_over(self, first_axis: int, second_axis: int) -> bool:
        """Return whether such a product pairs these axes of its inputs, and sums over them."""
        return False

    # Failures

    def cannot_fail(self) -> bool:
        """Return whether the node is proved to work on any inputs that fit the facts."""
        return False

    def must_fail(self) -> bool:
        """Return whether the node is proved to fail on all inputs that fit the facts."""
        return False

    # Instructions

    def lower(self, b: Emitter) -> Lowered:
        """Add the instructions, in their plain form, and return the first outputs' registers."""
        raise self.declined("is outside the set of ops that can be compiled")

    def why_slower(self, in_loop: bool) -> str | None:
        """Return why `policy` leaves the node to ORT, though `lower` may be able to do it."""
        return None

    # For rules to use

    def declined(self, reason: str) -> Declined:
        return Declined(f"{describe(self.node)} {reason}")

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def input(self, index: int = 0) -> ir.Value:
        return operand(self.node, index)

    def optional(self, index: int) -> ir.Value | None:
        return optional_input(self.node, index)

    @property
    def inputs(self) -> list[ir.Value]:
        """The inputs that are not left out."""
        return operands(self.node)

    def fact(self, index: int = 0) -> Fact:
        return self.facts(self.input(index))

    def input_shape(self, index: int = 0) -> Shape:
        return args.shape_of(self.facts, self.input(index))

    def input_rank(self, index: int = 0) -> int:
        return len(self.input_shape(index))

    @property
    def result(self) -> Fact:
        return self.facts(self.node.outputs[0])

    def result_shape(self) -> Shape:
        return args.shape_of(self.facts, self.node.outputs[0])

    def axis(self, default: int = 0) -> int:
        """Return the attribute `axis`, counted from the front of the first input."""
        return args.axis_of(self.facts, self.node, default)

    def integers(self, name: str, index: int) -> list[int] | None:
        """Return a constant list, which was an attribute until some opset made it an input."""
        return args.fixed_list(self.facts, self.node, name, index)

    def set_attributes(self, **values: Any) -> None:
        for each in ir.convenience.convert_attributes(values):
            self.node.attributes[each.name] = each

    def set_integers(self, name: str, values: list[int], constant: MakeConstant) -> None:
        """Set a list, as an attribute or as an input, whichever the model's opset has."""
        index = args.input_for(self.name, name, self.facts.opset)
        if index is None:
            self.set_attributes(**{name: values})
        else:
            self.node.resize_inputs(max(len(self.node.inputs), index + 1))
            self.node.replace_input_with(index, constant(np.array(values, np.int64)))

    def floats(self, b: Emitter, index: int = 0) -> Register:
        """Return the register of an input that must be float32."""
        register = b[self.input(index)]
        if register.type != FLOAT:
            raise self.declined("is compiled only for float32")
        return register

    def wrapped(self, b: Emitter, result: Register) -> Register:
        """Make a result of int32 overflow as it would, though its register has 64 bits."""
        is_narrow = self.result.dtype == ir.DataType.INT32
        return b.cast(result, ir.DataType.INT32) if is_narrow else result

    def narrowed(self, b: Emitter, result: Register, dtype: ir.DataType | None) -> Register:
        """Round a result to its own type, if that is smaller than the float that holds it."""
        if dtype in LEVELS and not self.keeps_small_types:
            raise self.declined("is not compiled for integers of 8 bits")
        if dtype != HALF or self.keeps_small_types or result.operation == Cast(HALF):
            return result
        return b.cast(result, HALF)

    def has_fixed_work(self) -> bool:
        """Return whether the data has a fixed size above 0, and all else is constant.

        A fault in such a node shows on every run, and does not depend on the model's inputs.
        """
        return bool(self.fact().size) and all(self.facts(v).load for v in self.inputs[1:])


class SameShape(Op):
    """An op whose first output has the shape of its first input."""

    def shape(self) -> Shape:
        return self.input_shape()


RECORDS: dict[str, type[Op]] = {}
TRAITS: dict[str, Trait] = {}
_Record = TypeVar("_Record", bound=type[Op])


def describes(*ops: str, traits: Trait = Trait.NONE) -> Callable[[_Record], _Record]:
    """Enter a class as the record of these ops. One of another domain is "domain.Op"."""

    def enter(record: _Record) -> _Record:
        assert RECORDS.keys().isdisjoint(ops), "an op has one record"
        RECORDS.update(dict.fromkeys(ops, record))
        TRAITS.update(dict.fromkeys(ops, traits))
        return record

    return enter


def has_trait(node: ir.Node | None, traits: Trait) -> bool:
    """Return whether the node's op has all of the traits."""
    return traits in TRAITS.get(op_of(node), Trait.NONE)


def unknown_sizes(rank: int) -> Shape:
    return tuple(new_size() for _ in range(rank))


def named_type(number: int) -> ir.DataType | None:
    return next((dtype for dtype in ir.DataType if dtype == number), None) or None


def _types_from_onnx(facts: FactSource, node: ir.Node) -> Types:
    types = {
        value.name or "": onnx.helper.make_tensor_type_proto(int(facts(value).dtype or 0), None)
        for value in operands(node)
    }
    schema, proto = onnx.defs.get_schema(node.op_type, facts.opset), ir.serde.serialize_node(node)
    inferred = {}  # if an input's type is not known, or the node is not valid
    with ignoring(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types)
    found = (inferred.get(value.name or "", onnx.TypeProto()) for value in node.outputs)
    return [named_type(each.tensor_type.elem_type) for each in found]
