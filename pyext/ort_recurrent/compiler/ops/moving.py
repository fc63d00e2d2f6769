"""What all ops that only move elements have in common."""

from typing import Any

import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Array, Fact
from ort_recurrent.compiler.graph.symbols import Int, is_size, new_size
from ort_recurrent.compiler.ops.record import Op


class Move(Op):
    """An op that only copies elements of its data, which may be of any type that registers hold."""

    keeps_type = True
    folds = True
    keeps_small_types = True

    def data(self) -> list[ir.Value]:
        return [self.input()]

    def arrange(self, arrays: list[Array], index: int) -> Array:
        """Return the elements of an output in order. The arrays, of the data, may hold symbols."""
        return arrays[0]

    def move(self, arrays: list[Array], index: int) -> Array:
        """Carry out the op, for the output ``index``."""
        fact = self.facts(self.node.outputs[index])
        if fact.size is None:
            raise self.declined("has sizes that are not fixed")
        arranged = self.arrange(arrays, index)
        if arranged.size != fact.size:
            raise self.declined("is not valid")
        shape: Any = fact.shape
        return arranged.reshape(shape)

    def elements(self, index: int) -> Array | None:
        data = [self.facts(value) for value in self.data()]
        holds_floats = self.result.dtype is None or self.result.dtype.is_floating_point()
        if holds_floats and all(fact.symbolic is None for fact in data):
            return None  # a constant is folded only when it is asked for
        arrays = [array for fact in data if (array := fact.elements) is not None]
        return self.move(arrays, index) if len(arrays) == len(data) else None

    def fill(self) -> Any:
        fills = {self.facts(value).cheap_fill for value in self.data()}
        return fills.pop() if len(fills) == 1 else None

    def keeps_shape(self) -> bool:
        return self.result.shape is not None and self.result.shape == self.fact().shape


def listed_integers(op: Op, index: int) -> list[Any]:
    """Return the elements of an input that lists sizes, with None for those that are not known."""
    fact = op.fact(index)
    if fact.rank != 1 or not fact.is_small or fact.dtype is None or not fact.dtype.is_integer():
        raise op.declined("reads a shape whose length is not known")
    return [None] * (fact.size or 0) if fact.elements is None else list(fact.elements)


def listed_sizes(op: Op, index: int) -> tuple[Int, ...]:
    return tuple(size if is_size(size) else new_size() for size in listed_integers(op, index))


def lists_only_sizes(fact: Fact) -> bool:
    return fact.elements is not None and all(map(is_size, fact.elements.flat))
