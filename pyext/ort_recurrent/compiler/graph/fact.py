"""What is known about one value, on any run of the model that does not fail."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.compiler.graph.symbols import Expr, Int

Array = NDArray[Any]
Shape = tuple[Int, ...]

INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
# Shape arithmetic works on tensors no larger than this.
MAX_SYMBOLIC_SIZE = 16


@dataclass(eq=False)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    # Computes a constant. Most are never asked for, so none is computed until then.
    load: Callable[[], Array | None] | None = None
    # The elements of a small tensor that is not constant: integers, symbols or conditions.
    symbolic: Array | None = None
    # The value of every element, if they are all the same.
    fill: Any = None
    # Its symbol stands for nothing but this value.
    is_opaque: bool = False

    @cached_property
    def constant(self) -> Array | None:
        return self.load() if self.load else None

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def size(self) -> int | None:
        """The number of elements, if it is fixed."""
        if self.shape is None or not all(isinstance(dim, int) for dim in self.shape):
            return None
        return int(math.prod(self.shape))  # type: ignore[arg-type]

    @property
    def is_small(self) -> bool:
        return self.size is not None and self.size <= MAX_SYMBOLIC_SIZE

    @property
    def elements(self) -> Array | None:
        """A small tensor's elements as Python objects, whether constant or symbolic."""
        if self.is_small and self.constant is not None:
            return self.constant.astype(object)
        return self.symbolic

    @property
    def scalar(self) -> Any:
        """The only element, or None."""
        elements = self.elements if self.size == 1 else None
        return None if elements is None else elements.item()

    @property
    def uniform(self) -> Any:
        """The value of every element, or None."""
        if self.fill is not None:
            return self.fill
        values = self.symbolic if self.constant is None else self.constant
        if values is None or values.size == 0 or not np.all(values == values.flat[0]):
            return None
        return values.reshape(-1)[:1].item()

    @property
    def cheap_fill(self) -> Any:
        """The value of every element, if that is known without computing a large constant."""
        return self.uniform if self.is_small else self.fill


@dataclass
class LoopFacts:
    iteration: Expr
    # For each carried integer that grows by a constant: its first value and that constant.
    counters: dict[ir.Value, tuple[Int, int]] = field(default_factory=dict)


class FactSource(Protocol):
    """The facts as a rule reads them. `facts.finder.Facts` provides and explains each method."""

    opset: int
    loops: dict[ir.Node, LoopFacts]
    counts_below: dict[Int, Int]
    required_conditions: dict[ir.Node, bool]

    def __call__(self, value: ir.Value) -> Fact: ...
    def constant(self, value: ir.Value | None) -> Array | None: ...
    def source(self, value: ir.Value) -> ir.Value: ...
    def size_for(self, key: Hashable) -> Expr: ...
    def roots(self, dim: Int) -> frozenset[Expr]: ...
    def broadcast(self, *given: Shape) -> Shape: ...


class FactFinder(FactSource, Protocol):
    """The facts while they are being found, for the rules of nodes with graphs in them."""

    depth: int
    is_tentative: bool
    carried_from: dict[ir.Value, ir.Value]

    def set(self, value: ir.Value, fact: Fact) -> None: ...
    def add_node(self, node: ir.Node) -> None: ...
    def add_graph(self, graph: ir.Graph, inputs: list[Fact]) -> list[Fact]: ...
    def supposing(self) -> "FactFinder": ...


def constant_fact(array: Array) -> Fact:
    return Fact(ir.DataType.from_numpy(array.dtype), array.shape, lambda: array)


def stored_fact(tensor: ir.TensorProtocol) -> Fact:
    # The data of an external tensor that was not loaded with the model is not ours to look for.
    readable = not isinstance(tensor, ir.ExternalTensor) and tensor.dtype != ir.DataType.STRING
    shape = tuple(tensor.shape.numpy())
    if min(shape, default=0) < 0 or tensor.dtype == ir.DataType.UNDEFINED:
        return Fact()

    def load() -> Array | None:
        try:
            return tensor.numpy()
        except ValueError as error:  # its data do not fit its shape
            reraise_interrupt(error)
            return None

    return Fact(tensor.dtype, shape, load if readable else None)


def object_array(elements: Any, shape: tuple[int, ...] | None = None) -> Array:
    array = np.array(elements, dtype=object)
    return array if shape is None else array.reshape(shape)
