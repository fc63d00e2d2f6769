"""The record of Einsum, which is lowered to transposes, sums and matrix products."""

import re
from typing import NamedTuple

from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.symbols import Int, product
from ort_recurrent.compiler.ops.axes import MIXED, AxisUse, Kept
from ort_recurrent.compiler.ops.emitter import Emitter, shape_in
from ort_recurrent.compiler.ops.products import multiply, transposed
from ort_recurrent.compiler.ops.record import Op, Trait, describes
from ort_recurrent.compiler.program.registers import Register

# A letter, or for an axis under "..." its place counted from the back.
Label = str | int

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class Tensor(NamedTuple):
    register: Register
    labels: list[Label]

    def sizes(self, labels: list[Label]) -> list[Int]:
        return [shape_in(self.register)[self.labels.index(label)] for label in labels]

    def ordered(self, b: Emitter, labels: list[Label]) -> Register:
        return transposed(b, self.register, [self.labels.index(label) for label in labels])


@describes("Einsum", traits=Trait.CONTRACTION)
class Einsum(Op):
    keeps_type = True
    folds = True
    limits = "no diagonals"

    def _parts(self, term: str) -> tuple[str, str | None, str]:
        match = _TERM.fullmatch(term)
        if match is None:
            raise self.declined("is not valid")
        return match[1], match[2], match[3]

    def equation(self) -> tuple[list[list[Label]], list[Label]]:
        """Return the labels of each input's axes, and of the output's."""
        left, arrow, right = str(self.attribute("equation")).replace(" ", "").partition("->")
        terms: list[list[Label]] = []
        for index, term in enumerate(left.split(",")):
            head, dots, tail = self._parts(term)
            unnamed = self.input_rank(index) - len(head) - len(tail)
            if unnamed < 0 or (unnamed and not dots):
                raise self.declined("is not valid")
            terms.append([*head, *range(-unnamed, 0), *tail])
        used = [label for term in terms for label in term]
        places = sorted({label for label in used if isinstance(label, int)})
        if arrow:
            head, dots, tail = self._parts(right)
        else:
            once = [label for label in used if isinstance(label, str) and used.count(label) == 1]
            head, dots, tail = "", "...", "".join(sorted(once))
        output: list[Label] = [*head, *places, *tail]
        is_named_once = len(set(output) & set(used)) == len(output)
        if len(terms) != len(self.inputs) or not is_named_once or (places and not dots):
            raise self.declined("is not valid")
        return terms, output

    def shape(self) -> Shape:
        terms, output = self.equation()
        sizes: dict[Label, Shape] = {}
        for index, term in enumerate(terms):
            for label, size in zip(term, self.input_shape(index), strict=True):
                sizes[label] = self.facts.broadcast(sizes.get(label, ()), (size,))
        return tuple(sizes[label][0] for label in output)

    def axes(self, index: int) -> list[AxisUse]:
        terms, output = self.equation()
        term = terms[index]
        return [
            Kept(output.index(label)) if label in output and term.count(label) == 1 else MIXED
            for label in term
        ]

    def is_product(self) -> bool:
        return len(self.inputs) == 2

    def sums_over(self, first_axis: int, second_axis: int) -> bool:
        (first, second), output = self.equation()
        label = first[first_axis]
        is_summed = label not in output and first.count(label) == second.count(label) == 1
        return is_summed and label == second[second_axis]

    def lower(self, b: Emitter) -> Register:
        terms, output = self.equation()
        if any(len(set(term)) < len(term) for term in terms):
            raise self.declined("takes a diagonal")
        result, *others = (Tensor(self.floats(b, i), term) for i, term in enumerate(terms))
        while others:
            other = others.pop(0)
            needed = {*output, *(label for tensor in others for label in tensor.labels)}
            left = _summed_down_to(b, result, needed.union(other.labels))
            right = _summed_down_to(b, other, needed.union(result.labels))
            result = _contract(b, left, right, needed)
        return _summed_down_to(b, result, set(output)).ordered(b, output)


def _summed_down_to(b: Emitter, x: Tensor, needed: set[Label]) -> Tensor:
    axes = [axis for axis, label in enumerate(x.labels) if label not in needed]
    if not axes:
        return x
    total = b.reduce("ReduceSum", x.register, axes, keepdims=False)
    return Tensor(total, [label for label in x.labels if label in needed])


def _stretched(b: Emitter, x: Tensor, other: Tensor, labels: list[Label]) -> Tensor:
    """Broadcast x along the summed axes, as Einsum does and a matrix product does not."""
    if x.sizes(labels) == other.sizes(labels):
        return x
    sizes = [other.sizes([label])[0] if label in labels else 1 for label in x.labels]
    return Tensor(b.expand(x.register, b.sizes(sizes, other.register)), x.labels)


def _as_matrices(
    b: Emitter, x: Tensor, batch: list[Label], rows: list[Label], columns: list[Label]
) -> Register:
    ordered = x.ordered(b, batch + rows + columns)
    shape = (*x.sizes(batch), product(x.sizes(rows)), product(x.sizes(columns)))
    if ordered.constant is not None:
        return b.constant(ordered.constant.reshape([s for s in shape if isinstance(s, int)]))
    return ordered if shape == ordered.shape else b.reshape_to(ordered, shape)


def _contract(b: Emitter, left: Tensor, right: Tensor, needed: set[Label]) -> Tensor:
    """Multiply two tensors, and sum over the labels that they share and nothing later needs."""
    if left.register.constant is not None:
        left, right = right, left  # weights go on the right
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    if 1 in right.sizes(summed) or right.register.fixed_shape is None:
        right = _stretched(b, right, left, summed)
    left = _stretched(b, left, right, summed)

    matrices = _as_matrices(b, right, batch, summed, columns)
    row_sizes, column_sizes = left.sizes(rows), right.sizes(columns)
    weights = matrices.float_constant
    is_grouped = len(batch) == 1 and left.sizes(batch) == right.sizes(batch) and bool(summed)
    most_groups = policy.MOST_SEPARATE_PRODUCTS
    if is_grouped and weights is not None and weights.size and len(weights) <= most_groups:
        x = left.ordered(b, rows + batch + summed)
        x = b.reshape_to(x, (*row_sizes, *weights.shape[:2])) if len(summed) > 1 else x
        axis = len(rows)
        groups = [b.linear(b.slice(x, axis, i, i + 1), w.T) for i, w in enumerate(weights)]
        result, labels = b.concat(groups, axis), rows + batch + columns
        shape = (*row_sizes, len(weights), *column_sizes)
    else:
        result = multiply(b, _as_matrices(b, left, batch, rows, summed), matrices)
        labels = batch + rows + columns
        shape = (*shape_in(result)[:-2], *row_sizes, *column_sizes)
    if shape != result.shape:
        result = b.reshape_to(result, shape, left.register, right.register)
    return Tensor(result, labels)
